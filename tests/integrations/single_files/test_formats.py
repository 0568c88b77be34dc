"""A quantized file gives the output of its dequantized weights in plain diffusers, and streams as it is stored."""

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from safetensors.torch import load_file

from offload_disk import low_memory_loading
from offload_disk.api.insight import dry_plan
from offload_disk.integrations.loading import copies, empty_component, single_file_shapes
from offload_disk.integrations.quantized.weight import QuantizedWeight
from offload_disk.store import read_header
from tests.support import models
from tests.support.loras import lora_for
from tests.support.quantized_files import PACKERS, quantize, sampled, save, save_quantized
from tests.support.simulated_gpu import simulated_gpu
from tests.support.single_files import original_sd3, run_sd3, sd3, write_gguf
from tests.support.twins.images import sd3_pipeline

SD3 = diffusers.SD3Transformer2DModel
WIDE = 16  # heads, for projections of 128 rows: one tile of block scales


def by_hand(values, dtype=torch.float32):
    return SD3.from_single_file(str(values), config=str(values.parent), dtype=dtype)


def assert_same_values(model, plain):
    expected = plain.state_dict()
    for name, weight in model.state_dict().items():
        assert weight.dtype == expected[name].dtype and torch.equal(weight, expected[name]), name


def spilled_bytes(spill):
    entries = [item for path in spill.glob("*.safetensors") for item in read_header(path).items()]
    return sum(entry.length for name, entry in entries if not name.startswith("__padding__"))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "denoiser.safetensors"


@pytest.mark.parametrize("format", PACKERS)
def test_a_file_with_fused_and_swapped_weights_streams_its_values(format, file, load, offloaded):
    values = save_quantized(original_sd3(sd3()), file, format)
    model, plain = load(sd3(), file), by_hand(values)
    assert_same_values(model, plain)
    packed = [model.transformer_blocks[0].attn.to_k.weight, model.norm_out.linear.weight]
    assert all(isinstance(weight, QuantizedWeight) and weight.nbytes < weight.numel() * 2 for weight in packed)
    before = run_sd3(model)
    torch.testing.assert_close(before, run_sd3(plain))
    offload = offloaded(model)
    assert torch.equal(run_sd3(model), before)
    assert offload.stats().bytes_read > 0 and not offload.stats().fallbacks


def test_a_file_may_end_in_sft(file, load, offloaded, spill):
    values = save_quantized(sd3().state_dict(), file, "nvfp4", in_header=True)
    model = load(sd3(), file.rename(file.with_suffix(".sft")))
    offload = offloaded(model)
    torch.testing.assert_close(run_sd3(model), run_sd3(by_hand(values)))
    assert offload.stats().bytes_read > 0 and spilled_bytes(spill) == 0


@pytest.mark.parametrize("format", ["weight_scale", "nvfp4"])
def test_from_single_file_reads_the_description_in_the_header(format, file, spill):
    saved = sd3(heads=WIDE)
    saved.save_config(file.parent)
    values = save_quantized(original_sd3(saved), file, format, in_header=True)
    with low_memory_loading(spill), torch.inference_mode():
        model = SD3.from_single_file(file, config=str(file.parent))
    assert_same_values(model, by_hand(values))


@pytest.mark.parametrize("format", sampled(PACKERS, "scale_weight"))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_round_the_values(format, dtype, file, load):
    values = save_quantized(original_sd3(sd3()), file, format)
    model, plain = load(sd3(), file, dtype), by_hand(values, dtype)
    assert model.dtype == dtype
    if "nvfp4" not in format:  # comfy-kitchen multiplies its two scales in 16 bits
        assert_same_values(model, plain)
    torch.testing.assert_close(run_sd3(model), run_sd3(plain), atol=0.05, rtol=0.05)


@pytest.mark.parametrize("format", [*sampled(PACKERS, "weight_scale", "nvfp4"), "gguf", "plain"])
def test_the_plan_knows_what_streams_and_what_spills(format, file, load, offloaded, spill, monkeypatch):
    monkeypatch.setattr(copies, "BATCH_BYTES", 0)
    saved = sd3(heads=WIDE)
    weights = original_sd3(saved)
    if format == "gguf":
        file = write_gguf(weights, file.with_suffix(".gguf"), "sd3")
    elif format == "plain":
        save(weights, file)
    else:
        save_quantized(weights, file, format)
    model = load(saved, file)
    empty = empty_component(SD3, file, file.parent, torch.float32)
    assert empty.quantized == (format != "plain") and all(weight.is_meta for weight in empty.module.parameters())
    # Equal batches share a spill file, and here all layers have the same AWQ scales.
    assert empty.spill_bytes == pytest.approx(spilled_bytes(spill), rel=0.2 if "awq" in format else 0.01)
    shapes, fused = single_file_shapes(file), "model.diffusion_model.joint_blocks.0.x_block.attn.qkv.weight"
    assert shapes.keys() == weights.keys() and shapes[fused].shape == weights[fused].shape

    offload = offloaded(model, reuse_results=False)  # the dry plan is that of a first step
    run_sd3(model)
    step = offload.plan.bytes_per_step
    plan = dry_plan({"model": empty.module}, "cpu", offload_to_disk_path=spill, persistence_threshold=0)
    assert plan.bytes_per_step == pytest.approx(step, rel=0.01)
    assert offload.stats().bytes_read > 0 and offload.stats().bytes_written == 0
    if not format.startswith("fp8"):  # whose biases are widened
        assert step == pytest.approx(file.stat().st_size, rel=0.1)
    if format == "weight_scale":  # only the modulations whose halves change places
        swapped = [model.norm_out.linear, model.transformer_blocks[-1].norm1_context.linear]
        biases = sum(weight.nbytes for name, weight in model.named_parameters() if name.endswith("bias"))
        assert 0 <= spilled_bytes(spill) - sum(layer.weight.codes.nbytes for layer in swapped) <= biases


def h3_layout(model):
    """MiniMax-H3's fused attention with its rows interleaved by head, and its feed-forward with the gate first."""
    weights, heads = model.state_dict(), model.config.num_attention_heads
    for name in [name for name in weights if name.endswith("to_q.weight")]:
        parts = [weights.pop(name.replace("_q", f"_{letter}")).unflatten(0, (heads, -1)) for letter in "qkv"]
        weights[name.replace("to_q", "qkv_proj")] = torch.stack(parts, dim=1).flatten(0, 2)
    return {name: torch.cat(w.chunk(2)[::-1]) if "net.0.proj.w" in name else w for name, w in weights.items()}


@pytest.mark.parametrize("format", sampled(PACKERS, "bfl-fp8", "mxfp8"))
def test_scales_follow_rows_that_are_interleaved(format, file, spill):
    sizes = dict(hidden_size=32, ffn_dim=32, text_dim=32, freq_dim=32, time_embed_hidden_dim=32, time_embed_dim=32)
    cls = diffusers.MiniMaxH3Transformer3DModel
    saved = models.build(cls, num_attention_heads=2, attention_head_dim=16, num_layers=1, rope_freq_dim=2, **sizes)
    saved.save_config(file.parent)
    values = save_quantized(h3_layout(saved), file, format)
    options = dict(config=str(file.parent), qkv_layout="interleaved")
    with low_memory_loading(spill):
        model = cls.from_single_file(file, **options)
    assert isinstance(model.transformer_blocks[0].attn.to_v.weight, QuantizedWeight)
    assert_same_values(model, cls.from_single_file(str(values), **options))


@pytest.mark.parametrize(
    "change",
    [
        lambda w, other: w.T,
        lambda w, other: torch.cat(w.chunk(2, dim=1)[::-1], dim=1),
        lambda w, other: w.flip(1),
        lambda w, other: w - 1,
        lambda w, other: torch.cat([w[:16], other[16:]]),
    ],
)
def test_a_conversion_that_does_more_than_move_rows_gets_the_values(change, file, load, monkeypatch):
    name, other = (f"transformer_blocks.0.attn.to_{letter}.weight" for letter in "qk")

    def convert(checkpoint, **_):
        return checkpoint | {name: change(checkpoint["theirs.weight"], checkpoint[other])}

    monkeypatch.setitem(SINGLE_FILE_LOADABLE_CLASSES[SD3.__name__], "checkpoint_mapping_fn", convert)
    weights = sd3().state_dict()
    weights["theirs.weight"] = weights.pop(name)
    values = load_file(save_quantized(weights, file, "bfl-fp8"))
    assert torch.equal(load(sd3(), file).get_parameter(name), convert(values)[name])


@pytest.mark.parametrize("format", sampled(PACKERS, "scale_weight", "nvfp4"))
def test_a_lora_applies_and_fuses(format, file, load, offloaded):
    values = save_quantized(original_sd3(sd3()), file, format)
    model, plain = load(sd3(), file), by_hand(values)
    offload, without = offloaded(model), run_sd3(plain)
    written = offload.stats().bytes_written
    steps = [
        lambda m: m.load_lora_adapter(lora_for(sd3(), "transformer")),
        lambda m: m.fuse_lora(),
        lambda m: m.unload_lora(),
    ]
    for index, step in enumerate(steps):
        step(model), step(plain)
        torch.testing.assert_close(run_sd3(model), run_sd3(plain))
        assert not torch.allclose(run_sd3(model), without, atol=1e-3)
        assert (offload.stats().bytes_written > written) == (index > 0)


@pytest.mark.parametrize("format", sampled(PACKERS, "weight_scale"))
def test_it_streams_to_a_gpu(format, file, load, offloaded):
    save_quantized(original_sd3(sd3()), file, format)
    model = load(sd3(), file)
    expected = run_sd3(model)
    with simulated_gpu():
        offload = offloaded(model, offload_type="leaf_level")
        for _ in range(2):
            torch.testing.assert_close(run_sd3(model), expected)
        assert offload.stats().bytes_read > 0
        offload.close()


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", ["scale_weight", "nvfp4"])
def test_its_blocks_compile_whole(format, file, load, offloaded):
    save_quantized(original_sd3(sd3()), file, format)
    model = load(sd3(), file)
    expected, offload = run_sd3(model), offloaded(model)
    for block in model.transformer_blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    assert torch.equal(run_sd3(model), expected) and offload.stats().bytes_read > 0


def test_models_that_read_their_weights_directly_and_ask_their_dtype(file, load, offloaded):
    """Wan adds a table to its activations, and casts the timestep to the dtype of a weight."""
    values = save_quantized(
        {f"model.diffusion_model.{n}": w for n, w in models.wan().state_dict().items()}, file, "fp8"
    )
    model, plain = load(models.wan(), file), models.wan()
    plain.load_state_dict({name.split(".", 2)[2]: value for name, value in load_file(values).items()})
    offloaded(model)
    inputs = models.noise(1, 16, 1, 4, 4), torch.tensor([500]), models.noise(1, 8, models.WIDTH)
    with torch.inference_mode():
        torch.testing.assert_close(model(*inputs).sample, plain(*inputs).sample)


def test_a_whole_checkpoint_in_fp8_keeps_every_component_packed(tmp_path, spill):
    pipe = sd3_pipeline()
    pipe.transformer, pipe.text_encoder_3 = sd3(), models.t5()
    pipe.save_pretrained(tmp_path / "configs")
    weights = original_sd3(pipe.transformer)
    weights |= {f"text_encoders.t5xxl.transformer.{n}": w for n, w in pipe.text_encoder_3.state_dict().items()}
    weights |= {f"text_encoders.clip_l.transformer.{n}": w for n, w in pipe.text_encoder.state_dict().items()}
    file = tmp_path / "whole.safetensors"
    values = save_quantized(weights, file, "bfl-fp8")

    def load(path, **given):
        given |= dict(vae=pipe.vae, text_encoder_2=pipe.text_encoder_2)
        return type(pipe).from_single_file(str(path), config=str(tmp_path / "configs"), **given)

    with low_memory_loading(spill):
        loaded = load(file)
        by_bfl = load(file, quantization_config=diffusers.BFLQuantizationConfig(torch.float32))
    assert type(by_bfl.transformer.proj_out).__name__ == "BFLFP8RLinear"
    assert_same_values(by_bfl.text_encoder_3, loaded.text_encoder_3)
    plain = load(values)
    for name in ("transformer", "text_encoder", "text_encoder_3"):
        assert any(isinstance(weight, QuantizedWeight) for weight in getattr(loaded, name).parameters())
        assert_same_values(getattr(loaded, name), getattr(plain, name))


def test_a_state_dict_that_the_caller_read_keeps_its_scales(file, spill):
    sd3().save_config(file.parent)
    tensors, _, values = quantize(original_sd3(sd3()), "scale_weight")
    with low_memory_loading(spill):
        model = SD3.from_single_file(tensors, config=str(file.parent))
    assert_same_values(model, by_hand(save(values, file)))


def test_a_gguf_denoiser_has_the_bits_that_diffusers_gives_it(tmp_path, load):
    file = write_gguf(original_sd3(sd3()), tmp_path / "sd3.gguf", "sd3")
    model = load(sd3(), file, torch.bfloat16)
    config = diffusers.GGUFQuantizationConfig(compute_dtype=torch.bfloat16)
    plain = SD3.from_single_file(str(file), config=str(tmp_path), dtype=torch.bfloat16, quantization_config=config)
    assert torch.equal(run_sd3(model), run_sd3(plain))
