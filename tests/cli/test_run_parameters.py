"""The `parameters` text of an output holds every setting, and can be read back."""

import json
import shlex
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file

from offload_disk.generation.parameters import format_parameters, parse_parameters, settings_of_grid
from tests.support import models
from tests.support.commands import SHORT, run
from tests.support.loras import lora_for

pytestmark = pytest.mark.usefixtures("workplace")
STORED = json.loads((Path(__file__).parent / "data/parameters-0.1.0.json").read_bytes())


def settings_in(file):
    return parse_parameters(Image.open(file).info["parameters"])


def test_the_text_of_version_0_1_is_read_whole():
    assert parse_parameters(STORED["everything"]) == {
        "Prompt": "un café, 狐",
        "Negative prompt": "fog: thick",
        "Steps": "2",
        "Sampler": "DDPMScheduler",
        "CFG scale": "7.5",
        "Seed": "7",
        "Size": "16x16",
        "Model": "sd",
        "Denoising strength": "0.9",
        "Batch size": "2",
        "Pipeline": "StableDiffusionInpaintPipeline",
        "Dtype": "float32,vae=float32",
        "VAE tiling": "True",
        "Components": "vae=vae",
        "LoRAs": "style.safetensors:0.5",
        "Image": "start.png",
        "Mask": "mask.png",
        "Args": '{"strength": 0.9}',
        "Software": "offload-disk",
    }
    misleading = parse_parameters(STORED["misleading prompt"])
    assert (misleading["Prompt"], misleading["Steps"]) == ("a fox\nNegative prompt: owl\nSteps: 99", "1")
    assert "Negative prompt" not in misleading
    assert [format_parameters(parse_parameters(text)) for text in STORED.values()] == list(STORED.values())


TEXT = st.lists(st.sampled_from(["a", " ", ", ", ":", '"', "\\", "\n", "\r", "\u2028", "Negative prompt: "])).map(
    "".join
)


@given(st.fixed_dictionaries({"Seed": TEXT}, optional=dict.fromkeys(["Prompt", "Negative prompt", "Model"], TEXT)))
@example({"Prompt": "a", "Negative prompt": "", "Seed": "1"})
def test_any_settings_are_read_back_as_they_were(settings):
    assert parse_parameters(format_parameters(settings)) == settings


@pytest.mark.parametrize("text", ["", "a fox", 'a fox\nSteps: "2', "a fox\nSteps: 2, and more"])
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match="not a list of settings"):
        parse_parameters(text)


def test_a_grid_tells_its_prompts_apart():
    cells = [{"Prompt": prompt, "Seed": seed, "Steps": "2"} for prompt in ("a\nb", "c") for seed in "12"]
    settings = parse_parameters(format_parameters(settings_of_grid(cells)))
    assert json.loads(settings["Grid"]) == {"Prompt": ["a\nb", "c"], "Seed": ["1", "2"]}


@pytest.mark.slow
def test_each_picture_of_a_batch_is_made_again_from_its_own_settings():
    save_file(lora_for(models.unet(), "unet"), "style.safetensors")
    run("sd -p 'a fox' --seed 5 --count 2 --steps 2 --size 16 --lora style.safetensors:0.123456789")
    flags = {"Prompt": "-p", "Seed": "--seed", "Batch size": "--count", "Steps": "--steps", "Size": "--size"}
    flags |= {"LoRAs": "--lora", "CFG scale": "--guidance", "Sampler": "--scheduler", "Pipeline": "--pipeline"}
    for file in "output-1.png", "output-2.png":
        settings = settings_in(file)
        assert settings["LoRAs"] == "style.safetensors:0.123456789"
        line = shlex.join(word for name, flag in flags.items() for word in (flag, settings[name]))
        run(f"{settings['Model']} {line} -o again.png")
        assert Path(f"again-{settings['Batch position']}.png").read_bytes() == Path(file).read_bytes()


def test_flags_that_the_result_does_not_show_are_recorded():
    run(f"wan -p a {SHORT} --steps 1 --size 16 --frames 1 --negative-prompt ''")
    settings = settings_in("output.png")
    assert (settings["Requested frames"], settings["Negative prompt"]) == ("1", "")
    assert "Requested size" not in settings
