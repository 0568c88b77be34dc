"""A file that is not exactly the model is refused by name, by a load and by a plan alike."""

import importlib.util

import diffusers
import pytest
import torch

from offload_disk import OffloadError, low_memory_loading
from offload_disk.integrations.loading import empty_component
from tests.support import models
from tests.support.quantized_files import as_bytes, quantize, save, save_quantized
from tests.support.single_files import original_sd3, renamed, run_sd3, sd3, write_gguf
from tests.support.twins.autoencoders import autoencoder

SD3 = diffusers.SD3Transformer2DModel
PREFIX = "model.diffusion_model."
QKV = f"{PREFIX}joint_blocks.0.x_block.attn.qkv"
ONE = torch.ones(())


def edited(tensors, changes):
    return {name: tensor for name, tensor in (tensors | changes).items() if tensor is not None}


# The format, what is changed in the file (None takes a tensor out), and the message.
FAULTS = {
    "unused": ("fp8", {f"{PREFIX}extra.weight": ONE}, r"Nothing uses its model\.diffusion_model\.extra\.weight"),
    "unknown extra tensor": ("weight_scale", {f"{QKV}.weight_zero": ONE}, r"Nothing uses its \S*qkv\.weight_zero"),
    "scale of a plain weight": (
        "scale_weight",
        {f"{PREFIX}x_embedder.proj.scale_weight": 2 * ONE},
        r"Nothing uses its \S*x_embedder\.proj\.scale_weight",
    ),
    "missing": ("fp8", {f"{QKV}.bias": None}, r"It lacks joint_blocks\.0\.x_block\.attn\.qkv\.bias"),
    "misshapen": ("fp8", {f"{QKV}.bias": torch.ones(30)}, r"to_q\.bias as \[10\] instead of \[32\]"),
    "lost scale": ("weight_scale", {f"{QKV}.weight_scale": None}, r"qkv\.weight\. Its weight_scale is missing"),
    "lost scale, old spelling": (
        "scale_weight",
        {f"{QKV}.scale_weight": None, f"{QKV}.scale_input": None},
        r"qkv\.weight\. Its weight_scale is missing",
    ),
    "lost global scale": ("nvfp4", {f"{QKV}.weight_scale_2": None}, "weight_scale_2"),
    "block scales": ("weight_scale", {f"{QKV}.weight_scale": torch.ones(3, 2)}, r"\[3, 2\] .* no known layout"),
    "unknown format": ("int8", {f"{QKV}.comfy_quant": as_bytes({"format": "ternary"})}, "is ternary"),
    "endless description": ("int8", {f"{QKV}.comfy_quant": torch.zeros(70_000, dtype=torch.uint8)}, "limit of 65,536"),
    "unknown marker": ("fp8", {"x0_pred": torch.empty(0)}, "Nothing uses its x0_pred"),
    "marker of a variant": ("fp8", {f"{PREFIX}__index_timestep_zero__": torch.empty(0)}, "Nothing uses its .*zero__"),
    "wrong format": ("int8", {f"{QKV}.comfy_quant": as_bytes({"format": "mxfp8"})}, "which mxfp8 is not"),
    "broken description": ("int8", {f"{QKV}.comfy_quant": as_bytes({"format": 1})[:-1]}, "no JSON object"),
    "int8 that may be rotated": ("int8-rotated", {f"{QKV}.comfy_quant": None}, "Nothing says how"),
    "nvfp4 of either kind": ("nvfp4", {f"{QKV}.comfy_quant": None, f"{QKV}.input_scale": ONE}, "Nothing says how"),
    "bare integers": ("fp8", {f"{QKV}.weight": torch.ones(96, 32, dtype=torch.int8)}, "as torch.int8, in no known"),
}


@pytest.mark.parametrize(("format", "changes", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_named_and_nothing_is_spilled(format, changes, message, tmp_path, load, spill):
    file = save(edited(quantize(original_sd3(sd3()), format)[0], changes), tmp_path / "bad.safetensors")
    with pytest.raises(OffloadError, match=f"bad.safetensors.*{message}"):
        load(sd3(), file, torch.bfloat16)
    with pytest.raises(OffloadError, match=message):
        empty_component(SD3, file, tmp_path, torch.bfloat16)
    with low_memory_loading(spill), pytest.raises(OffloadError, match=message):
        SD3.from_single_file(file, config=str(tmp_path))
    assert not list(spill.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"proj_out.bias": None}, r"It lacks proj_out\.bias\."),
        ({"transformer_blocks.2.attn.to_q.bias": ONE}, r"Nothing uses its transformer_blocks\.2\.attn\.to_q\.bias\."),
    ],
)
def test_a_file_under_diffusers_names_is_checked_too(changes, message, tmp_path, load):
    with pytest.raises(OffloadError, match=message):
        load(sd3(), save(edited(sd3().state_dict(), changes), tmp_path / "bad.safetensors"))


@pytest.mark.parametrize("suffix", [".safetensors", ".gguf"])
@pytest.mark.parametrize("length", [0, 60, 100_000])
def test_a_file_that_is_cut_short_is_refused(suffix, length, tmp_path, load):
    file, weights = tmp_path / f"cut{suffix}", original_sd3(sd3())
    write_gguf(weights, file, "sd3") if suffix == ".gguf" else save(weights, file)
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(OffloadError, match=r"Cannot read .*cut\..* Download or save it again"):
        load(sd3(), file)


def test_what_is_known_to_be_harmless_passes(tmp_path, load):
    harmless = {
        "first_stage_model.decoder.conv_in.weight": ONE,  # another component
        "model_ema.decay": ONE,
        "sqrt_one_minus_alphas_cumprod": ONE,
        f"{PREFIX}model_sampling.sigmas": ONE,
        f"{PREFIX}joint_blocks.0.x_block.attn.comfy_attention.config": as_bytes({"attention": "sdpa"}),
        f"{PREFIX}rope.inv_freq": ONE,
        f"{PREFIX}x_embedder.proj.scale_weight": ONE,  # a scale that changes nothing
    }
    file = save(original_sd3(sd3()) | harmless, tmp_path / "whole.safetensors")
    assert load(sd3(), file).proj_out.weight.equal(sd3().proj_out.weight)


def test_what_a_converter_or_a_class_is_known_to_drop_passes(tmp_path, load):
    weights = models.wan().state_dict() | {"blocks.0.attn2.norm_added_q.weight": ONE}
    assert load(models.wan(), save(weights, tmp_path / "wan.safetensors")).proj_out.bias.equal(weights["proj_out.bias"])
    config = dict(in_channels=4, dim=32, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2, axes_dims=[8, 4, 4])
    saved = models.build(diffusers.ZImageTransformer2DModel, **config)
    weights = {name.replace("all_", "").replace(".2-1", ""): w for name, w in saved.state_dict().items()}
    file = save(weights | {"norm_final.weight": ONE}, tmp_path / "z.safetensors")
    assert load(saved, file).x_pad_token.equal(saved.x_pad_token)


def test_a_class_without_from_single_file_loads_under_its_own_names(tmp_path, load):
    saved = autoencoder("AutoencoderTiny")
    model = load(saved, save(saved.state_dict(), tmp_path / "taesd.safetensors"))
    assert all(map(torch.equal, model.parameters(), saved.parameters()))


_WAN_VAE = {
    r"^quant_conv": "conv1",
    r"^post_quant_conv": "conv2",
    r"up_blocks\.(\d)\.resnets\.(\d)": lambda found: f"upsamples.{4 * int(found[1]) + int(found[2])}",
    r"up_blocks\.(\d)\.upsamplers\.0": lambda found: f"upsamples.{4 * int(found[1]) + 3}",
    r"down_blocks": "downsamples",
    r"mid_block\.resnets\.(\d)": lambda found: f"middle.{2 * int(found[1])}",
    r"mid_block\.attentions\.0": "middle.1",
    r"(\d)\.norm(\d)": lambda found: f"{found[1]}.residual.{3 * int(found[2]) - 3}",
    r"(\d)\.conv(\d)": lambda found: f"{found[1]}.residual.{4 * int(found[2]) - 2}",
    r"conv_shortcut": "shortcut",
    r"conv_in": "conv1",
    r"norm_out": "head.0",
    r"conv_out": "head.2",
}


def test_qwen_images_vae_loads_from_wans_layout(tmp_path, load):
    saved = autoencoder("AutoencoderKLQwenImage", dim_mult=[1, 2, 4, 4], num_res_blocks=2)
    file = save({renamed(name, _WAN_VAE): w for name, w in saved.state_dict().items()}, tmp_path / "vae.safetensors")
    assert all(map(torch.equal, load(saved, file).parameters(), saved.parameters()))


def test_a_format_that_needs_the_extra_says_so(tmp_path, load, monkeypatch):
    save_quantized(original_sd3(sd3()), tmp_path / "nvfp4.safetensors", "nvfp4")
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "comfy_kitchen" else find(name))
    with pytest.raises(OffloadError, match=r"offload-disk\[comfy-kitchen\]"):
        load(sd3(), tmp_path / "nvfp4.safetensors")


@pytest.mark.parametrize("format", ["bfl-nvfp4", "nvfp4"])
def test_a_quantizer_that_the_caller_names_gets_only_files_that_it_reads_right(format, tmp_path, spill):
    sd3().save_config(tmp_path)
    file = tmp_path / "nvfp4.safetensors"
    values = save_quantized(original_sd3(sd3()), file, format, in_header=True)
    options = dict(config=str(tmp_path), quantization_config=diffusers.BFLQuantizationConfig(torch.float32))
    with low_memory_loading(spill):
        if format == "nvfp4":
            with pytest.raises(OffloadError, match="bfl quantizer would misread"):
                SD3.from_single_file(file, **options)
            return
        model = SD3.from_single_file(file, **options)
    assert type(model.proj_out).__name__ == "BFLNVFP4Linear"
    torch.testing.assert_close(run_sd3(model), run_sd3(SD3.from_single_file(str(values), config=str(tmp_path))))
