"""Each trainer's files, of each kind, give the picture of the model that has them merged by hand."""

from contextlib import closing

import pytest
import torch
from safetensors.torch import save_file

from offload_disk.adapters import load_adapter
from offload_disk.adapters.places import Places
from tests.support import models
from tests.support.commands import twin
from tests.support.offloading import stream
from tests.support.trainers import TRAINERS, train_pipeline
from tests.support.twins import images

pytestmark = pytest.mark.filterwarnings("error::offload_disk.errors.OffloadWarning")


def _wan_experts():
    """One DoRA fits two experts only if they have the same weights."""
    return models.wan_pipeline(transformer_2=models.wan(), boundary_ratio=0.9)


FAMILIES = {
    "sdxl": models.sdxl_pipeline,
    "flux": lambda: models.flux_pipeline(transformer=models.flux(guidance_embeds=True, num_single_layers=1)),
    "qwen-image": images._qwen_image,
    "z-image": images._z_image,
    "wan": _wan_experts,
}
OTHER_FAMILIES = {"sd": models.sd_pipeline, "sd3": images.sd3_pipeline, "flux2": lambda: twin("Flux 2 Klein").build()}
USUAL = {
    ("sdxl", "kohya", "tucker-locon"),
    ("qwen-image", "onetrainer", "dora-of-columns"),
    ("flux", "kohya", "decomposed-lokr"),
    ("flux", "comfyui", "diff"),
    ("qwen-image", "musubi", "loha"),
    ("z-image", "ai-toolkit", "lokr"),
    ("z-image", "diffusers", "dora"),
    ("wan", "lightx2v", "lora"),
}
CASES = [(family, name, kind) for family in FAMILIES for name, trainer in TRAINERS.items() for kind in trainer.kinds]
CASES += [(family, "kohya", kind) for family in OTHER_FAMILIES for kind in ("lora", "diff")]


@pytest.mark.parametrize(
    ("family", "trainer", "kind"),
    [pytest.param(*case, marks=() if case in USUAL else pytest.mark.exhaustive) for case in CASES],
)
def test_the_picture_is_that_of_the_merged_model(family, trainer, kind, tmp_path):
    pipe, merged = ((FAMILIES | OTHER_FAMILIES)[family]() for _ in range(2))
    save_file(train_pipeline(pipe, merged, trainer, kind, scale=0.7), tmp_path / "style.safetensors")
    generate = twin("Flux 2 Klein").use if family == "flux2" else models.generate
    without, expected = generate(pipe), generate(merged)
    with closing(stream(pipe, tmp_path / "spill")) as offload:
        written = offload.stats().bytes_written
        name = load_adapter(pipe, tmp_path / "style.safetensors", scale=0.7)
        assert (generate(pipe) - expected).abs().max() < (without - expected).abs().max() / 300
        assert offload.stats().bytes_read > 0 and offload.stats().bytes_written == written
        pipe.set_adapters(name, 0.0)
        assert torch.equal(generate(pipe), without)


@pytest.mark.parametrize(
    ("build", "layers"),
    [
        (
            lambda: models.wan(in_channels=36, image_dim=32, added_kv_proj_dim=24),
            "blocks.1.cross_attn.k_img blocks.0.cross_attn.norm_k_img blocks.0.self_attn.o blocks.0.norm3 "
            "blocks.0.modulation head.modulation head.head img_emb.proj.0 img_emb.proj.1 img_emb.proj.3 img_emb.proj.4 "
            "text_embedding.2 time_embedding.0 time_projection.1 blocks.1.ffn.0",
        ),
        (
            lambda: images._z_image().transformer,
            "layers.0.attention.qkv noise_refiner.0.attention.out layers.1.attention.k_norm x_embedder "
            "final_layer.linear final_layer.adaLN_modulation.1",
        ),
    ],
)
def test_the_names_of_originals_whose_converter_would_pass_any_name_on(build, layers):
    places = Places(build(), is_encoder=False)
    assert [layer for layer in layers.split() if not places.find(layer)] == []
