"""`run --like`: the same pixels from an output's metadata, which opens nothing by itself."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import save_file

from offload_disk.cli.options import GenerationFlags, ModelFlags, OutputFlags
from offload_disk.cli.request import read_request
from offload_disk.errors import ArgumentError, OffloadWarning
from offload_disk.generation.media import Clip
from offload_disk.generation.parameters import format_parameters
from offload_disk.generation.sounds import Sound
from offload_disk.generation.stored import read_settings
from offload_disk.generation.writing import SUFFIXES, write
from offload_disk.recipes.interfaces import Medium
from tests.support import models
from tests.support.commands import SHORT, SMALL, args, assert_saved, pixels, plain, refusal, run
from tests.support.loras import lora_for
from tests.support.twins.twin import picture

pytestmark = pytest.mark.usefixtures("workplace")

FIRST_VERSION = json.loads((Path(__file__).parent.parent / "cli/data/parameters-0.1.0.json").read_text("utf-8"))
LEAST = {"Prompt": "a fox", "Steps": "2", "Size": "16x16", "Model": "sd", "Software": "offload-disk"}


def assert_same(first, second):
    with Image.open(first) as one, Image.open(second) as other:
        assert one.tobytes() == other.tobytes() and one.info == other.info


def output_with(settings, name="old.png", size=(16, 16)):
    text = settings if isinstance(settings, str) else format_parameters(LEAST | settings)
    write(Clip([Image.new("RGB", size)]), Path(name), text)
    return Path(name)


def request_like(settings, model_flags=None, **flags):
    generation = GenerationFlags(like=output_with(settings), **flags)
    return read_request("sd", generation, OutputFlags(), ModelFlags(**model_flags or {}))


@pytest.mark.parametrize(
    ("model", "settings", "named"),
    [
        (
            "sd",
            "-p 'a (red:1.4) fox, by the sea' --negative-prompt fog --steps 3 --guidance 2.5 --seed random "
            "--scheduler 'DPM++ 2M SDE Karras' --prediction v --upscale 2 --size 24x16 "
            "--lora loras/ink.safetensors:0.35 --dtype bf16",
            "--lora loras/ink.safetensors",
        ),
        ("sd", f"-p fox --image a.png {args(strength=0.5, num_inference_steps=4, guidance_scale=2)}", "--image a.png"),
        ("flux", f"{SMALL} {SHORT} --sigmas 1,0.3 --shift 2 --fp8 --guidance 2 {args(true_cfg_scale=2)}", ""),
        ("flux", f"{SMALL} {SHORT} --pipeline FluxModularPipeline", ""),
        ("wan", f"{SMALL} {SHORT} --frames 1 --scheduler euler_a", ""),
        ("sd", "-p fox -p 'an owl' --steps 1 --size 16 --lora ink.safetensors:0.0,1 --grid", "--lora ink.safetensors"),
    ],
    ids=["sampling", "image and arguments", "two scales", "pipeline", "still", "grid"],
)
@pytest.mark.slow
def test_the_result_has_the_same_pixels_and_settings(model, settings, named):
    Path("loras").mkdir()
    for file in "ink.safetensors", "loras/ink.safetensors":
        save_file(lora_for(models.unet(), "unet"), file)
    picture().save("a.png")
    run(f"{model} {settings} -o first.png")
    run(f"{model} --like first.png {named} -o again.png")
    assert_same("first.png", "again.png")


@pytest.mark.filterwarnings("ignore:The prompt is too long")
def test_an_output_of_the_first_version_had_its_prompt_read_literally():
    prompt = "a (red:1.5) lighthouse at dusk"
    settings = "Steps: 2, Sampler: DDIMScheduler, CFG scale: 7.5, Seed: 0, Size: 16x16, Model: sd, Pipeline: "
    output_with(f"{prompt}\n{settings}StableDiffusionPipeline, Dtype: float32, Software: offload-disk")
    run("sd --like old.png")
    assert_saved("output.png", pixels(plain("sd"), prompt=prompt)[0])

    run("ddpm --steps 2 -o first.png")
    output_with(
        "\nSteps: 2, Sampler: DDPMScheduler, Seed: 0, Size: 8x8, Model: ddpm, Software: offload-disk", size=(8, 8)
    )
    run("ddpm --like old.png -o again.png")
    assert_same("first.png", "again.png")


def test_the_stored_texts_of_the_first_version_become_requests():
    grid = GenerationFlags(like=output_with(FIRST_VERSION["grid"], size=(32, 60)))
    request = read_request("sd", grid, OutputFlags(), ModelFlags())
    assert (request.prompts, request.seeds, request.is_grid) == (["fox", "owl"], [1, 2], True)
    assert request_like(FIRST_VERSION["misleading prompt"]).prompts == ["a fox\nNegative prompt: owl\nSteps: 99"]
    Path("style.safetensors").touch()
    named = {"lora": ["./style.safetensors"], "component": ["vae=vae"]}
    request = request_like(FIRST_VERSION["everything"], named, image=[Path("start.png")], mask=[Path("mask.png")])
    assert (request.lora_scales, request.count, request.others) == ([[0.5]], 2, {"strength": 0.9})
    assert request.vae_tiling and request.negative_prompts == ["fog: thick"] and request.sampling.scheduler


def test_typed_flags_win():
    stored = {"Seed": "5", "Sigmas": "karras", "Upscale": "2", "Upscale strength": "0.3", "CFG scale": "2"}
    stored |= {"Args": '{"guidance_scale": 2, "eta": 1, "width": 32}', "LoRAs": "unet=a/b:0.5"}
    request = request_like(stored, {"lora": ["a/b:2"]}, prompt=["owl"], guidance="4", size="8", without=["upscale"])
    assert (request.prompts, request.guidances, request.size, request.seeds) == (["owl"], [4], (8, 8), [5])
    assert request.others == {"eta": 1} and request.upscale is None and not request.literal_prompts
    assert request.model.loras == [("unet", "a/b")] and request.lora_scales == [[2]]
    request = request_like(stored, scheduler="euler simple", args=['{"num_inference_steps": 9}'], without=["lora"])
    assert request.sampling.sigmas == "trailing" and not request.steps and not request.guidances
    with pytest.warns(OffloadWarning, match="made with the model 'other/model'"):
        assert request_like({"Model": "other/model"}).model.model == "sd"


@pytest.mark.parametrize(
    "settings",
    [
        *({name: "a.png"} for name in ("Image", "Video", "Mask")),
        *({name: "someone/files"} for name in ("LoRAs", "IP-Adapters", "Textual inversions", "Configs", "Revision")),
        {"Components": "vae=someone/files"},
        {"Args": '{"ip_adapter_image": "a.png"}'},
        {"Args": '{"conditions": [{"file": "a.png"}]}'},
    ],
    ids=str,
)
def test_metadata_names_nothing_to_open(settings):
    picture().save("a.png")
    with pytest.raises(ArgumentError, match="is opened unless you name it"):
        request_like(settings)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"Pipeline": "KandinskyV22CombinedPipeline"}, "Add --pipeline"),
        ({"Steps": "1000000000"}, "limit"),
        ({"Batch size": "many"}, "Cannot follow the settings in old.png"),
        ({"Seed": "\x1b]0;title\x07"}, r"--seed \x1b]0;title\x07:"),
        ({"Variant": "../other"}, "is no variant"),
        ({"Software": "another"}, "offload-disk did not write it"),
    ],
)
def test_metadata_is_checked_like_typed_flags(settings, problem):
    assert problem in refusal(f"sd --like {output_with(settings)}")


@pytest.mark.parametrize(("medium", "suffix"), [(m, s) for m in SUFFIXES for s in SUFFIXES[m] if s != ".bmp"])
def test_the_settings_come_back_from_every_format(medium, suffix):
    settings = LEAST | {"Prompt": "un café\n狐, 🦊"}
    clips = {
        Medium.IMAGE: Clip([picture().resize((16, 16))]),
        Medium.VIDEO: Clip([picture(seed).resize((16, 16)) for seed in (0, 1)], 8),
        Medium.SOUND: Clip([], sound=Sound(np.zeros((1, 8000), np.float32), 8000)),
    }
    write(clips[medium], Path(f"a{suffix}"), format_parameters(settings))
    assert read_settings(Path(f"a{suffix}")).settings == settings


@pytest.mark.parametrize(
    ("stored", "typed", "loras", "scales"),
    [
        ({"LoRAs": "a.sft:0.5, a.sft:2"}, ["x/a.sft", "y/a.sft"], [(None, "x/a.sft"), (None, "y/a.sft")], [[0.5], [2]]),
        (
            {"LoRAs": "transformer=a.sft:1, transformer_2=a.sft:3"},
            ["x/a.sft", "y/a.sft"],
            [("transformer", "x/a.sft"), ("transformer_2", "y/a.sft")],
            [[1], [3]],
        ),
        (
            {"LoRAs": "a.sft:0, a.sft:2, a.sft:1, a.sft:2", "Grid": "{}"},
            ["x/a.sft", "y/a.sft"],
            [(None, "x/a.sft"), (None, "y/a.sft")],
            [[0, 1], [2]],
        ),
        ({"LoRAs": "unet=owner/name/a.sft:0.5"}, ["x/a.sft"], [("unet", "x/a.sft")], [[0.5]]),
        ({"LoRAs": "a.sft:0.5"}, ["owner/name/a.sft"], [(None, "owner/name/a.sft")], [[0.5]]),
    ],
    ids=["one name", "experts", "grid", "downloaded since", "deleted since"],
)
def test_each_lora_gets_the_scale_and_the_component_that_it_had(stored, typed, loras, scales):
    for folder in "xy":
        Path(folder).mkdir()
        Path(folder, "a.sft").touch()
    request = request_like(stored, {"lora": typed})
    assert (request.model.loras, request.lora_scales) == (loras, scales)


def test_a_file_with_a_similar_name_is_another_file():
    with pytest.warns(OffloadWarning, match="made with --lora 'pink.sft:0.5', which you have not named"):
        request_like({"LoRAs": "pink.sft:0.5"}, {"lora": ["ink.sft"]})
