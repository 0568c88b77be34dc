"""What a denoiser's file says about its sampling and its dtype, and the limits on configs."""

import json
import shutil
from pathlib import Path

import diffusers
import pytest
import torch

from offload_disk import OffloadError, low_memory_loading
from offload_disk.integrations.loading import scheduler_for_file
from offload_disk.recipes.choices import Choices, Named
from offload_disk.recipes.loading import assemble
from offload_disk.recipes.recipe import resolve
from offload_disk.recipes.schedulers import converted
from tests.support import models
from tests.support.commands import SMALL, assert_saved, pixels, plain, refusal, run
from tests.support.quantized_files import save
from tests.support.single_files import save_gguf

pytestmark = pytest.mark.usefixtures("workplace")

EMPTY = torch.empty(0)
V_AT_ZERO_SNR = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}


def scheduler_for(markers, header=None, scheduler=None):
    file = save({"weight": torch.ones(1)} | markers, Path("model.safetensors"), header)
    return scheduler_for_file(file, scheduler or diffusers.EulerDiscreteScheduler())


def test_the_markers_of_a_denoiser_decide_unless_a_scheduler_is_given():
    save(models.unet().state_dict() | {"v_pred": EMPTY, "ztsnr": EMPTY}, "v.safetensors")
    pipe = plain("sd")
    run(f"sd {SMALL} --denoiser v.safetensors --component scheduler=sd -o given.png")
    assert_saved("given.png", pixels(pipe)[0])
    run(f"sd {SMALL} --denoiser v.safetensors --scheduler EulerDiscrete -o followed.png")
    pipe.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipe.scheduler.config, **V_AT_ZERO_SNR)
    assert_saved("followed.png", pixels(pipe)[0])


def test_a_pipeline_from_python_follows_them_too(tmp_path):
    pipe = plain("sd")
    weights = {f"model.diffusion_model.{name}": weight for name, weight in pipe.unet.state_dict().items()}
    save(weights | {"v_pred": EMPTY}, "whole.safetensors")
    with low_memory_loading(tmp_path / "spill"):
        loaded = type(pipe).from_single_file(
            "whole.safetensors", config="sd", vae=pipe.vae, text_encoder=pipe.text_encoder
        )
    assert loaded.scheduler.config.prediction_type == "v_prediction"


@pytest.mark.parametrize(
    ("markers", "header", "expected"),
    [
        ({}, {"modelspec.prediction_type": "v"}, ("v_prediction", False)),
        ({}, {"modelspec.predict_key": "v"}, ("v_prediction", False)),
        ({}, {"ss_v_parameterization": "True", "ss_zero_terminal_snr": "True"}, ("v_prediction", True)),
        ({"v_pred": EMPTY}, {"modelspec.prediction_type": "epsilon"}, ("v_prediction", False)),
        ({}, {"modelspec.prediction_type": "epsilon", "ss_zero_terminal_snr": "False"}, ("epsilon", False)),
    ],
)
def test_the_header_counts_after_the_markers(markers, header, expected):
    config = scheduler_for(markers, header).config
    assert (config.prediction_type, config.rescale_betas_zero_snr) == expected


def test_a_scheduler_without_the_setting_still_ends_at_zero_snr():
    expected = diffusers.EulerDiscreteScheduler(**V_AT_ZERO_SNR).alphas_cumprod
    own = scheduler_for({"v_pred": EMPTY, "ztsnr": EMPTY}, scheduler=diffusers.PNDMScheduler())
    chosen = converted(diffusers.EulerDiscreteScheduler(**V_AT_ZERO_SNR), diffusers.HeunDiscreteScheduler)
    for scheduler in own, chosen, converted(own, diffusers.EulerDiscreteScheduler):
        assert scheduler.config.prediction_type == "v_prediction"
        torch.testing.assert_close(scheduler.alphas_cumprod, expected, atol=0, rtol=1e-3)


def test_a_range_of_sigmas_chooses_the_edm_scheduler():
    scheduler = scheduler_for({"edm_vpred.sigma_max": torch.tensor(120.0), "edm_vpred.sigma_min": torch.tensor(0.25)})
    assert isinstance(scheduler, diffusers.EDMEulerScheduler) and scheduler.config.prediction_type == "v_prediction"
    assert (scheduler.config.sigma_min, scheduler.config.sigma_max) == (0.25, 120)


def test_the_editing_model_of_cosxl_scales_the_latents_of_its_image():
    pipe = models.sdxl_pipeline(cls=diffusers.StableDiffusionXLInstructPix2PixPipeline)
    pipe.save_pretrained("edit")
    save(pipe.unet.state_dict() | {"edm_vpred.sigma_max": torch.tensor(120.0)}, "cosxl.safetensors")
    parts = {name: model for name, model in pipe.components.items() if isinstance(model, torch.nn.Module)}
    assert not assemble(resolve(Choices("edit")), parts).is_cosxl_edit
    assert assemble(resolve(Choices("edit", components=[Named(None, "cosxl.safetensors")])), parts).is_cosxl_edit


def test_what_cannot_be_followed_is_refused():
    flow = diffusers.FlowMatchEulerDiscreteScheduler()
    assert scheduler_for({}, {"modelspec.prediction_type": "epsilon"}, flow) is flow
    for arguments in ({"v_pred": EMPTY}, None, flow), ({"edm_mean": EMPTY},), ({}, {"prediction_type": "x0"}):
        with pytest.raises(OffloadError, match=r"cannot follow|predicts 'x0'"):
            scheduler_for(*arguments)


@pytest.mark.parametrize("own", [torch.bfloat16, torch.float32, None])
@pytest.mark.parametrize("encoders", [torch.float16, torch.float32])
def test_an_encoder_does_not_decide_the_dtype_of_a_gguf_denoiser(own, encoders):
    models.flux_pipeline().to(own or torch.float32).save_pretrained("base")
    if own is None:
        next(Path("base/transformer").glob("*.safetensors")).unlink()
    save_gguf(models.flux(), "flux.gguf")
    save(models.t5().to(encoders).state_dict() | {"ballast": torch.ones(10**6, dtype=encoders)}, "t5.safetensors")
    encoder = Named("text_encoder_2", "t5.safetensors")
    assert resolve(Choices("base", components=[Named(None, "flux.gguf"), encoder])).dtype_of("default") is (
        own or torch.bfloat16
    )
    if own is not None:
        assert resolve(Choices("base", components=[encoder])).dtype_of("default") is own


@pytest.mark.parametrize("command", ["run", "plan"])
@pytest.mark.parametrize(
    ("change", "message"),
    [({"layers_per_block": [1, 10**9]}, "layers_per_block above the limit"), ({"x": " " * 2**25}, "the limit is")],
    ids=["layers", "bytes"],
)
def test_a_config_past_a_limit_is_refused(command, change, message):
    config = Path(shutil.copytree("sd", "huge"), "unet/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert message in refusal(f"huge {SMALL} --device cpu", command)
