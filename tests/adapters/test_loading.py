"""Where an adapter comes from, which models get it, and what is refused."""

import diffusers
import peft
import pytest
import torch
from safetensors.torch import save_file

from offload_disk import OffloadError
from offload_disk.adapters import load_adapter, scales_of
from offload_disk.errors import ArgumentError, OffloadWarning
from tests.adapters.test_layers import assert_close, flux, output, trained
from tests.support import models
from tests.support.commands import twin
from tests.support.hub import local_hub
from tests.support.loras import lora_for
from tests.support.trainers import TRAINERS, train

pytestmark = pytest.mark.filterwarnings("error::offload_disk.errors.OffloadWarning")
QUERY = "transformer.transformer_blocks.0.attn.to_q"


def pair(layer, rows, columns, roles=("lora_A.weight", "lora_B.weight")):
    return {
        f"{layer}.{roles[0]}": models.noise(2, columns) / 3,
        f"{layer}.{roles[1]}": models.noise(rows, 2, seed=1) / 3,
    }


def randomize(model):
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                weight += 0.2 * models.noise(*weight.shape, seed=len(name))


_PATTERNS = dict(
    r=4, target_modules=["to_q", "to_v", "proj_mlp"], rank_pattern={"to_v": 2}, alpha_pattern={r"1\.proj_mlp": 9}
)
_CONFIGS = {
    "rslora": peft.LoraConfig(**_PATTERNS, lora_alpha=3, use_rslora=True, lora_bias=True),
    "dora": peft.LoraConfig(**_PATTERNS, lora_alpha=3, use_dora=True),
    "loha": peft.LoHaConfig(**_PATTERNS, alpha=3),
    "lokr": peft.LoKrConfig(**_PATTERNS, alpha=3),
}


@pytest.mark.parametrize("kind", _CONFIGS)
def test_a_folder_that_peft_saved(kind, tmp_path):
    expected = peft.get_peft_model(flux(), _CONFIGS[kind]).eval()
    randomize(expected)
    expected.save_pretrained(tmp_path / "my.style")
    model = flux()
    assert load_adapter(model, tmp_path / "my.style") == "my_style"
    assert_close(model, expected.base_model.model)


def test_the_alphas_in_the_header_of_a_file_that_diffusers_saved(tmp_path):
    (expected := flux()).add_adapter(_CONFIGS["rslora"])
    randomize(expected)
    layers, config = peft.get_peft_model_state_dict(expected), expected.peft_config["default"].to_dict()
    diffusers.FluxPipeline.save_lora_weights(tmp_path, layers, transformer_lora_adapter_metadata=config)
    load_adapter(model := flux(), tmp_path)
    assert_close(model, expected)


def test_the_names_of_early_diffusers_in_a_pickle(tmp_path):
    layer, roles = "unet.mid_block.attentions.0.transformer_blocks.0.attn1.processor", ("down.weight", "up.weight")
    file = pair(f"{layer}.to_q_lora", 16, 16, roles) | pair(f"{layer}.to_out_lora", 16, 16, roles)
    file |= pair("text_encoder.text_model.encoder.layers.0.self_attn.to_out_lora", 32, 32, roles)
    torch.save(file, tmp_path / "pytorch_lora_weights.bin")
    ours, theirs = models.sd_pipeline(), models.sd_pipeline()
    load_adapter(ours, tmp_path)
    theirs.load_lora_weights(file)
    assert torch.equal(models.generate(ours), models.generate(theirs))


def test_a_family_without_a_table_goes_through_its_converter_with_its_alphas():
    ours, theirs = (twin("LTX-2").build().transformer for _ in range(2))
    file = pair("diffusion_model.patchify_proj", *ours.proj_in.weight.shape)
    load_adapter(ours, file | {"diffusion_model.patchify_proj.alpha": torch.tensor(3.0)})
    x, (down, up) = models.noise(ours.proj_in.in_features), file.values()
    torch.testing.assert_close(ours.proj_in(x), theirs.proj_in(x) + 1.5 * up @ down @ x)


def test_a_converter_that_leaves_out_a_tensor_is_not_believed():
    model = twin("LTX-2").build().transformer
    file = pair("diffusion_model.patchify_proj", *model.proj_in.weight.shape) | pair("elsewhere", 4, 4)
    with pytest.raises(OffloadError, match="no layer for"):
        load_adapter(model, file)


def test_a_control_lora_widens_the_input_and_replaces_norms():
    file = pair("transformer.x_embedder", 32, 32) | {"transformer.x_embedder.lora_B.bias": models.noise(32)}
    file["transformer.transformer_blocks.0.attn.norm_q.weight"] = models.noise(16)
    ours, theirs = (models.flux_pipeline(cls=diffusers.FluxControlPipeline) for _ in range(2))
    with pytest.raises(OffloadError):
        load_adapter(ours, file | pair("transformer.elsewhere", 4, 4))
    assert ours.transformer.x_embedder.in_features == ours.transformer.config.in_channels == 16
    load_adapter(ours, file)
    theirs.load_lora_weights(file)
    pictures = [models.generate(pipe, control_image=models.noise(1, 3, 16, 16).sigmoid()) for pipe in (ours, theirs)]
    torch.testing.assert_close(*pictures)


def test_a_lora_of_flux_fits_its_models_with_more_input_channels():
    model, file = models.flux(in_channels=32), pair("lora_unet_img_in", 32, 16)
    x, (down, up) = models.noise(32), file.values()
    expected = model.x_embedder(x) + up @ down @ x[:16]
    load_adapter(model, file)
    torch.testing.assert_close(model.x_embedder(x), expected)


def test_a_component_is_adapted_alone():
    pipe = models.wan_pipeline(transformer_2=models.wan(1), boundary_ratio=0.9)
    file, merged = trained("dora", lambda: models.wan(1))
    file |= pair("lora_te_encoder_block_0_layer_0_SelfAttention_q", 32, 32)
    load_adapter(pipe, file, name="low", component="transformer_2")
    assert pipe.get_list_adapters() == {"transformer_2": ["low"]}
    assert_close(pipe.transformer_2, merged)


def test_a_part_for_a_component_that_is_not_there_only_warns():
    pipe, (file, merged) = models.flux_pipeline(transformer=flux(), text_encoder=None), trained("lora")
    with pytest.warns(OffloadWarning, match="text_encoder weights of the LoRA state dict are not used"):
        load_adapter(pipe, file | lora_for(models.clip(), "text_encoder"))
    assert_close(pipe.transformer, merged)


def test_wan_without_an_image_encoder_takes_the_rest_of_an_adapter_for_one():
    model, merged = models.wan(), models.wan()
    file = train(model, merged, TRAINERS["lightx2v"], "lora", "diffusion_model.")
    with pytest.warns(OffloadWarning, match=r"parts that this model does without: .*k_img"):
        load_adapter(model, file | pair("diffusion_model.blocks.0.cross_attn.k_img", 24, 24))
    assert_close(model, merged)


def test_what_comfyui_extracts_from_two_encoders():
    pipe, expected = models.flux_pipeline(), models.flux_pipeline()
    table = expected.text_encoder_2.shared.weight.data
    table += (difference := models.noise(*table.shape))
    file = {"text_encoders.t5xxl.transformer.shared.diff": difference}
    file |= {
        "text_encoders.clip_l.logit_scale.diff": torch.zeros(1),
        "diffusion_model.guidance_in.diff": torch.zeros(4),
    }
    file |= pair("text_encoders.clip_l.transformer.text_projection", 32, 32)
    file["text_encoders.clip_l.transformer.text_model.embeddings.position_embedding.diff"] = torch.zeros(77, 32)
    with pytest.warns(OffloadWarning, match=r"does without: \S*text_projection\S*$"):
        load_adapter(pipe, file)
    assert torch.equal(models.generate(pipe), models.generate(expected))


def test_an_adapter_on_the_hub_with_the_config_of_peft(tmp_path):
    expected = peft.get_peft_model(flux(), _CONFIGS["dora"]).eval()
    randomize(expected)
    expected.save_pretrained(tmp_path / "style")
    with local_hub(tmp_path / "cache") as hub:
        hub.add("artist/style-1.0", tmp_path / "style")
        for source in "artist/style-1.0", "artist/style-1.0/adapter_model.safetensors":
            load_adapter(model := flux(), source)
            assert_close(model, expected.base_model.model)


def _wan_lora():
    return train(models.wan(), models.wan(), TRAINERS["musubi"], "lora", "lora_unet_")


REFUSED = {
    r"no layer for lora_unet_patch_embedding.* and \d+ more\. The file seems to be for Wan\.$": _wan_lora,
    r"no layer for .*blocks\.7": lambda: pair("transformer.transformer_blocks.7.attn.to_q", 32, 32),
    r"to_k\.lora_A\.weight is \[64, 64\] for a weight of \[32, 32\]": lambda: pair(QUERY[:-1] + "k", 64, 64),
    "lacks its up matrix": lambda: {QUERY[:-1] + "k.lora_A.weight": torch.ones(2, 32)},
    "mixes kinds": lambda: {f"{QUERY}.diff": torch.ones(32, 32)},
    "another key changes too": lambda: pair("lora_unet_double_blocks_0_img_attn_qkv", 96, 32),
    r"no layer for .*oft_blocks": lambda: {f"{QUERY}.oft_blocks": torch.ones(2, 2)},
    "magnitudes of": lambda: {f"{QUERY}.dora_scale": torch.ones(5, 1)},
    "no finite number": lambda: {f"{QUERY}.alpha": torch.tensor(float("nan"))},
    "as integers": lambda: {f"{QUERY}.lora_A.weight": torch.ones(2, 32, dtype=torch.int8)},
    r"this text_encoder \(CLIPTextModel\)": lambda: pair("lora_te1_text_model_encoder_layers_9_mlp_fc1", 48, 32),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_file_of_which_anything_does_not_fit_is_refused_whole(message):
    pipe = models.flux_pipeline(transformer=flux())
    modules, file = list(pipe.transformer.modules()), REFUSED[message]()
    with pytest.raises(OffloadError, match=message) as raised:
        load_adapter(pipe, file if "Wan" in message else pair(QUERY, 32, 32) | file)
    assert len(str(raised.value)) < 500
    assert list(pipe.transformer.modules()) == modules and not pipe.get_list_adapters() and not scales_of(pipe)


def test_a_layer_that_fused_projections_bypass_is_refused():
    (model := flux()).fuse_qkv_projections()
    with pytest.raises(OffloadError, match="fuse_qkv_projections"):
        load_adapter(model, pair(QUERY, 32, 32))


def test_wrong_arguments(tmp_path):
    pipe, file = models.flux_pipeline(transformer=flux()), pair(QUERY, 32, 32)
    load_adapter(pipe, file, name="taken")
    before = output(pipe.transformer)
    save_file(file, tmp_path / "cut.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "cut.safetensors").read_bytes()[:-8])
    for message, source, options in [
        ("Cannot read the LoRA .*cut.safetensors", tmp_path / "cut.safetensors", {}),
        ("is no file or folder", "loras/missing.safetensors", {}),
        ("is no tensor", {"a": "b"}, {}),
        ("cannot be called 'taken'", file, {"name": "taken"}),
        ("cannot be called 'a.b'", file, {"name": "a.b"}),
        ("finite number", file, {"scale": float("inf")}),
        ("no model called 'unet'", file, {"component": "unet"}),
    ]:
        with pytest.raises(ArgumentError, match=message):
            load_adapter(pipe, source, **options)
    with pytest.raises(OffloadError, match="is no LoRA or other adapter"):
        load_adapter(pipe, flux().state_dict())
    assert torch.equal(output(pipe.transformer), before)
