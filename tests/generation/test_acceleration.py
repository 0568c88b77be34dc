from functools import partial
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from offload_disk.cli.options import GenerationFlags, ModelFlags, OutputFlags
from offload_disk.cli.request import read_request
from offload_disk.errors import ArgumentError
from offload_disk.generation.acceleration import Acceleration
from offload_disk.generation.parameters import parse_parameters
from offload_disk.integrations.accelerators import compile_blocks
from tests.support import models
from tests.support.commands import SHORT, assert_saved, pixels, plain, run


@pytest.mark.usefixtures("workplace")
@pytest.mark.slow
def test_the_flags_make_the_plain_pipelines_picture_and_are_recorded(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    flags = "--attention _native_math --cache first-block:100 --compile"
    run(f"flux -p 'a lighthouse' --steps 3 --size 16 {SHORT} {flags}")
    pipe, arguments = plain("flux"), dict(num_inference_steps=3)
    without = pixels(pipe, **arguments)[0]
    pipe.transformer.set_attention_backend("_native_math")
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(100))
    compile_blocks(pipe.transformer)
    assert_saved("output.png", expected := pixels(pipe, **arguments)[0])
    assert (expected != without).any()
    settings = parse_parameters(Image.open("output.png").info["parameters"])
    assert [settings[name] for name in ("Attention", "Cache", "Compiled")] == [
        "_native_math",
        "first-block:100",
        "True",
    ]


@pytest.mark.exhaustive
@pytest.mark.usefixtures("workplace")
def test_like_takes_the_cache_through_both_passes_and_wants_the_backend_named():
    flags = "--attention _native_math"
    run(f"flux -p 'a lighthouse' --steps 4 --size 16 {SHORT} --cache first-block:100 --upscale 2 {flags}")
    with pytest.raises(ArgumentError, match="--attention '_native_math'"):
        read_request("flux", GenerationFlags(like=Path("output.png")), OutputFlags(), ModelFlags())
    run(f"flux --like output.png -o again.png {flags}")
    assert_saved("again.png", np.asarray(Image.open("output.png")))


@pytest.mark.parametrize("text", ["tea", "first-block:", "first-block:-1", "first-block:nan", "taylorseer:2.5"])
def test_a_cache_that_makes_no_sense_is_refused_at_once(text):
    with pytest.raises(ArgumentError, match="give first-block"):
        Acceleration(cache=text)


def test_a_pipeline_without_cache_contexts_is_refused():
    with pytest.raises(ArgumentError, match="no step caches for DDPMPipeline"):
        Acceleration(cache="taylorseer").apply(diffusers.DDPMPipeline(models.unet(), diffusers.DDPMScheduler()))


def test_only_flags_that_are_off_and_apply_are_recommended():
    flux, sd = models.flux_pipeline(), models.sd_pipeline()
    assert all(word in Acceleration().advice(flux) for word in ("--compile", "--cache", "changes the picture"))
    assert "--cache" not in Acceleration().advice(sd) and "--compile" in Acceleration().advice(sd)
    assert not Acceleration(cache="first-block", compile=True).advice(flux)
