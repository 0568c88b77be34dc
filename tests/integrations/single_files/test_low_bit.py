"""ComfyUI's formats of four and six bits give the values that comfy-kitchen unpacks, and stream as they are stored."""

import diffusers
import pytest
import torch

from offload_disk import OffloadError, low_memory_loading
from offload_disk.errors import OffloadWarning
from offload_disk.integrations.loading import empty_component
from offload_disk.integrations.loading.single_files.recognition import recognize
from offload_disk.integrations.quantized import kitchen
from offload_disk.integrations.quantized.weight import QuantizedWeight
from tests.support.models import noise
from tests.support.quantized_files import LOW_BIT_PACKERS, as_bytes, quantize, sampled, save, save_quantized
from tests.support.single_files import original_sd3, run_sd3, sd3

SD3 = diffusers.SD3Transformer2DModel
HEADS = 16  # for projections of 128 rows, which is one tile


def layer(format):
    return quantize({"layer.weight": noise(128, 64), "layer.bias": noise(128)}, format)[0]


@pytest.mark.parametrize("format", LOW_BIT_PACKERS)
def test_fused_and_swapped_weights_stream_packed(format, tmp_path, load, offloaded):
    saved, file = sd3(heads=HEADS), tmp_path / "denoiser.safetensors"
    values = save_quantized(original_sd3(saved), file, format)
    model, plain = load(saved, file), SD3.from_single_file(str(values), config=str(tmp_path))
    for name, weight in plain.named_parameters():
        torch.testing.assert_close(model.get_parameter(name).dequantize(), weight, atol=1e-6, rtol=1e-5)
    packed = [model.transformer_blocks[0].attn.to_k.weight, model.norm_out.linear.weight]
    assert all(isinstance(weight, QuantizedWeight) and weight.nbytes < weight.numel() * 1.1 for weight in packed)
    planned = empty_component(SD3, file, tmp_path, torch.float32).module
    assert [weight.nbytes for weight in planned.parameters()] == [weight.nbytes for weight in model.parameters()]
    before, offload = run_sd3(model), offloaded(model)
    torch.testing.assert_close(before, run_sd3(plain), atol=1e-4, rtol=1e-4)
    assert torch.equal(run_sd3(model), before)
    assert offload.stats().bytes_read > 0 and not offload.stats().fallbacks


@pytest.mark.parametrize("format", LOW_BIT_PACKERS)
def test_a_table_is_looked_up_and_sixteen_bits_round_the_values(format):
    weight, indices = recognize(layer(format), None).tensors["layer.weight"], torch.tensor([[5, 100, 5]])
    values = weight.dequantize()
    torch.testing.assert_close(torch.nn.functional.embedding(indices, weight), values[indices])
    torch.testing.assert_close(weight.bfloat16().dequantize(), values.bfloat16(), atol=0.05, rtol=0.02)


def test_svdquants_shift_of_the_input_goes_into_the_bias():
    from comfy_kitchen.tensor import QuantizedTensor, TensorCoreSVDQuantW4A4Layout

    stored = layer("svdquant") | {"layer.comfy_quant": as_bytes({"format": "svdquant_w4a4", "act_unsigned": True})}
    parts = {name: stored[f"layer.{name}"] for name in ("proj_down", "proj_up", "smooth_factor")}
    params = TensorCoreSVDQuantW4A4Layout.Params(
        stored["layer.weight_scale"], torch.float32, (128, 64), **parts, act_unsigned=True
    )
    theirs = QuantizedTensor(stored["layer.weight"], "TensorCoreSVDQuantW4A4Layout", params)
    inputs = (torch.arange(64) % 16) / 15 * parts["smooth_factor"][None] - 0.171875  # exact in its four bits
    ours = recognize(stored, None).tensors
    torch.testing.assert_close(
        torch.nn.functional.linear(inputs, ours["layer.weight"], ours["layer.bias"]),
        torch.nn.functional.linear(inputs, theirs, stored["layer.bias"]),
    )


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        ("awq_w4a16", {"weight_zero": None}, "weight_zeros? is missing"),
        ("svdquant", {"proj_up": torch.ones(4, 128)}, r"proj_up is \[4, 128\] instead of \[128, 4\]"),
        ("w6a8", {"comfy_quant": as_bytes({"format": "asym_w4a8_int8", "convrot_groupsize": 16})}, "weight_s_rel is"),
        ("convrot_w4a4", {"comfy_quant": as_bytes({"format": "convrot_w4a4", "convrot_groupsize": 32})}, "of four"),
    ],
)
def test_parts_that_do_not_fit_are_named(format, changes, message):
    stored = layer(format) | {f"layer.{name}": tensor for name, tensor in changes.items()}
    with pytest.raises(OffloadError, match=message):
        recognize({name: tensor for name, tensor in stored.items() if tensor is not None}, None)


@pytest.mark.parametrize("format", ["weight_scale", "mxfp8"])
def test_fp8_may_be_stored_as_bytes(format):
    stored = layer(format)
    as_uint8 = stored | {"layer.weight": stored["layer.weight"].view(torch.uint8)}
    assert torch.equal(*(recognize(each, None).tensors["layer.weight"].dequantize() for each in (stored, as_uint8)))


@pytest.mark.skipif(not hasattr(diffusers, "ComfyQuantizationConfig"), reason="needs diffusers 0.44")
@pytest.mark.parametrize("format", sampled(["int8", "nvfp4", "awq_w4a16", "w4a8", "svdquant"], "w4a8"))
def test_diffusers_own_quantizer_streams_with_its_own_bits(format, tmp_path, spill, offloaded):
    saved = sd3(heads=HEADS)
    saved.save_config(tmp_path)
    tensors, metadata, _ = quantize(saved.state_dict(), format, in_header=True)
    file = str(save(tensors, tmp_path / "denoiser.safetensors", metadata))
    options = dict(config=str(tmp_path), quantization_config=diffusers.ComfyQuantizationConfig(torch.bfloat16))
    with low_memory_loading(spill):
        model = SD3.from_single_file(file, **options)
    offload = offloaded(model)
    assert torch.equal(run_sd3(model), run_sd3(SD3.from_single_file(file, **options)))
    assert offload.stats().bytes_read > sum(tensor.nbytes for tensor in tensors.values()) / 2


def test_an_old_driver_gets_kitchens_other_kernels(monkeypatch):
    import comfy_kitchen

    monkeypatch.setitem(comfy_kitchen.registry._backends, "cuda", object())
    monkeypatch.setattr(comfy_kitchen.registry, "_disabled", set())
    monkeypatch.setattr(kitchen, "_cuda_of_the_driver", lambda: 12_080)
    with pytest.warns(OffloadWarning, match="driver 580"):
        recognize(layer("w4a8"), None)
    assert not comfy_kitchen.registry.is_available("cuda")
