"""`--upscale`, beside two stages that are made by hand in diffusers."""

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES, STAGE_2_DISTILLED_SIGMA_VALUES
from PIL import Image

from offload_disk.cli.run.pending import PendingOutputs
from offload_disk.recipes import loading
from tests.support import models
from tests.support.commands import SHORT, SMALL, args, assert_saved, pixels, plain, refusal, run, saved_twin
from tests.support.tokenizers import MAX_LENGTH
from tests.support.twins.twin import picture

pytestmark = pytest.mark.usefixtures("workplace")


@pytest.fixture
def clips(monkeypatch):
    """What the run has made, before a lossy format gets it."""
    made, add = [], PendingOutputs.add
    monkeypatch.setattr(PendingOutputs, "add", lambda *call: made.extend(each.clip for each in call[2]) or add(*call))
    return made


def enlarged(array, side):
    return Image.fromarray(array).resize((side, side), Image.Resampling.LANCZOS)


@pytest.mark.parametrize(
    ("name", "second", "guidance"),
    [("sd", diffusers.StableDiffusionImg2ImgPipeline, 7.5), ("flux", diffusers.FluxImg2ImgPipeline, 3.5)],
)
def test_each_picture_is_enlarged_and_denoised_again_by_the_loaded_models(name, second, guidance, monkeypatch):
    loads, load = [], loading.load
    monkeypatch.setattr(loading, "load", lambda *call: loads.append(call) or load(*call))
    run(f"{name} {SMALL} {SHORT if name == 'flux' else ''} --steps 4 --count 2 --upscale 1.5 --upscale-strength 0.5")
    small = pixels(plain(name), num_inference_steps=4, num_images_per_prompt=2)[1]
    keywords = {"num_inference_steps": 4, "strength": 0.5, "guidance_scale": guidance, "width": 24, "height": 24}
    assert_saved("output-2.png", pixels(plain(name, second), image=enlarged(small, 24), **keywords)[0])
    assert len(loads) == 1


def test_a_video_goes_through_video_to_video(clips):
    models.wan_pipeline().save_pretrained("single")
    run(f"single {SMALL} {SHORT} --frames 5 --upscale 2 --upscale-strength 0.5")
    video = [enlarged(frame, 32) for frame in pixels(plain("single"))[0]]
    expected = pixels(
        plain("single", diffusers.WanVideoToVideoPipeline), video=video, strength=0.5, width=32, height=32
    )
    assert np.array_equal(np.stack(clips[0].frames), expected[0])


@pytest.mark.slow
def test_a_controlnet_guides_both_stages():
    pipe = saved_twin("ControlNet", "controlled")
    picture().save("edges.png")
    run(f"controlled {SMALL} --image edges.png --upscale 2")
    second = plain("controlled", diffusers.StableDiffusionControlNetImg2ImgPipeline)
    keywords = {"control_image": picture(), "strength": 0.5, "width": 32, "height": 32}  # the least that makes a step
    assert_saved("output.png", pixels(second, image=enlarged(pixels(pipe, image=picture())[0], 32), **keywords)[0])


@pytest.mark.slow
def test_ltx_2_uses_its_own_latent_upsampler(clips):
    pipe = saved_twin("LTX-2", "ltx")
    upsampler = models.build(diffusers.LTX2LatentUpsamplerModel, in_channels=4, mid_channels=32, num_blocks_per_stage=1)
    upsampler.save_pretrained("ltx/latent_upsampler")
    unguided = {"stg_scale": 0, "audio_stg_scale": 0, "modality_scale": 1, "audio_modality_scale": 1}
    sigmas = DISTILLED_SIGMA_VALUES[-5:]
    line = f"ltx -p 'a lighthouse' --size 32 --frames 5 --max-host-memory 400kB {SHORT} {args(**unguided)}"
    shown = run(f"{line} --sigmas {','.join(map(str, sigmas))} --shift 1 --upscale 2 --seed 0,1").stdout
    assert "2 generations shared a read" in shown

    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, shift=1, use_dynamic_shifting=False)
    keywords = {"prompt": "a lighthouse", "num_frames": 5, "max_sequence_length": MAX_LENGTH, **unguided}
    keywords |= {"generator": torch.Generator().manual_seed(0), "return_dict": False}
    video, audio = pipe(**keywords, width=32, height=32, sigmas=sigmas, output_type="latent")
    upsampling = diffusers.LTX2LatentUpsamplePipeline(pipe.vae, type(upsampler).from_pretrained("ltx/latent_upsampler"))
    large = upsampling(latents=video, output_type="latent")[0]
    later = {"sigmas": STAGE_2_DISTILLED_SIGMA_VALUES, "noise_scale": STAGE_2_DISTILLED_SIGMA_VALUES[0]}
    frames, sound = pipe(**keywords, **later, width=64, height=64, latents=large, audio_latents=audio)
    assert clips[0].frames[0].size == (64, 64) and np.array_equal(np.stack(clips[0].frames), np.stack(frames[0]))
    assert np.allclose(clips[0].sound.samples, sound[0].numpy(), atol=1e-5)
    assert "enlarges by 2, not by 3" in refusal(f"{line} --upscale 3")


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("ddpm --upscale 2", "no image-to-image pipeline for DDPMPipeline"),
        ("wan -p a --upscale 2", "would not use the transformer_2"),
        ("sd -p a --image a.png --mask a.png --upscale 2", "would paint over"),
        ("sd -p a --upscale 1", "above 1"),
        ("sd -p a --upscale 8 --size 4096", "limit"),
        ("sd -p a --upscale-strength 0.5", "needs --upscale"),
    ],
)
def test_what_cannot_be_upscaled_is_refused_before_loading(line, problem, monkeypatch):
    monkeypatch.setattr(loading, "load", lambda *_: pytest.fail("the weights were loaded"))
    picture().save("a.png")
    assert problem in refusal(line)
