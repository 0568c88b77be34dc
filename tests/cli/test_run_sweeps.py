"""Several values of a flag make every combination, and each result says how it was made."""

import json
import re
import shutil
from itertools import product
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from safetensors.torch import save_file

from tests.support import models
from tests.support.commands import SHORT, SMALL, args, assert_saved, pixels, plain, run
from tests.support.loras import lora_for
from tests.support.twins.twin import picture

pytestmark = pytest.mark.usefixtures("workplace")
TINY = "--steps 2 --size 16"


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def pairs_in(parameters):
    pairs = re.findall(r'(\w[\w -]*): ("(?:\\.|[^"\\])*"|[^,]*)', parameters.splitlines()[-1])
    return {name: json.loads(value) if value[0] == '"' else value for name, value in pairs}


@pytest.mark.slow
def test_every_combination_is_the_picture_that_it_is_alone():
    save_file(lora_for(models.flux(), "transformer"), "style.safetensors")
    line = f"flux -p fox -p owl --seed 1,2 --lora style.safetensors:0.5,1 {TINY} {SHORT}"
    result = run(line)
    assert "16/16" in result.stderr and "2/2" not in result.stderr
    pipe = plain("flux")
    pipe.load_lora_weights("style.safetensors", adapter_name="style")
    for (number, prompt), scale, seed in product(enumerate(("fox", "owl"), 1), (0.5, 1), (1, 2)):
        pipe.set_adapters("style", scale)
        (file,) = Path("outputs").glob(f"000{number}-{prompt}-lora-{scale}-seed-{seed}-*.png")
        assert_saved(file, pixels(pipe, prompt=prompt, generator=seeded(seed))[0])
    assert run(line).stdout == "8 of 8 outputs are finished already.\n"


def test_a_grid_has_a_label_over_each_picture():
    run("sd -p fox --guidance 3,5 --seed 1,2,3 --steps 1 --size 64 --grid")
    grid, pipe = np.asarray(Image.open("output.png")), plain("sd")
    cells = [cell for row in np.vsplit(grid, 2) for cell in np.hsplit(row, 3)]
    for cell, (scale, seed) in zip(cells, product((3, 5), (1, 2, 3)), strict=True):
        keywords = dict(prompt="fox", guidance_scale=scale, generator=seeded(seed), num_inference_steps=1)
        assert np.array_equal(cell[-64:], pixels(pipe, height=64, width=64, **keywords)[0])
    assert len({cell[:-64].tobytes() for cell in cells}) == 6
    assert pairs_in(Image.open("output.png").info["parameters"])["Seed"] == "1, 2, 3"


def test_each_of_several_start_images_is_a_job():
    for seed, name in enumerate("ab"):
        picture(seed).save(f"{name}.png")
    run(f"sd {SMALL} --image a.png --image b.png")
    for seed, name in enumerate("ab"):
        (file,) = Path("outputs").glob(f"*-image-{name}-*")
        assert_saved(file, pixels(plain("sd", diffusers.StableDiffusionImg2ImgPipeline), image=picture(seed))[0])


def test_start_images_of_one_name_are_told_apart_by_their_folders(tmp_path):
    for seed, name in enumerate(("day", "night")):
        Path(name).mkdir()
        picture(seed).save(f"{name}/a.png")
    run(f"sd {SMALL} --image {tmp_path}/day/a.png --image {tmp_path}/night/a.png")
    assert [file.name.split("-image-")[1][:-13] for file in sorted(Path("outputs").iterdir())] == [
        "day-a.png",
        "night-a.png",
    ]


def test_the_settings_have_no_folders_and_no_steps_that_were_not_taken(tmp_path):
    picture().save("a.png")
    others = args(image=[str(tmp_path / "a.png")], timesteps=[900, 500, 100], strength=1)
    run(f"sd -p a --pipeline StableDiffusionImg2ImgPipeline --scheduler DDPM {others}")
    pairs = pairs_in(Image.open("output.png").info["parameters"])
    assert json.loads(pairs["Args"])["image"] == ["a.png"] and "Steps" not in pairs


def test_the_settings_are_in_the_picture(tmp_path):
    run(f"{tmp_path / 'sd'} -p 'un café, 狐' --negative-prompt fog --seed 7 {TINY} {args(eta=0.5)}")
    assert Image.open("output.png").info["parameters"] == (
        "un café, 狐\nNegative prompt: fog\n"
        "Steps: 2, Sampler: DDIMScheduler, CFG scale: 7.5, Seed: 7, Size: 16x16, Model: sd, "
        'Pipeline: StableDiffusionPipeline, Dtype: float32, Args: "{\\"eta\\": 0.5}", Software: offload-disk'
    )


@pytest.mark.parametrize("suffix", [".jpg", ".webp"])
def test_a_prompt_that_looks_like_settings_stays_text(suffix):
    prompt = "a fox\nNegative prompt: owl\nSteps: 99, Seed: 5, Size: 1x1"
    run(f"sd -p '{prompt}' {TINY} -o a{suffix}")
    comment = Image.open(f"a{suffix}").getexif().get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment]
    pairs = pairs_in(comment.removeprefix(b"UNICODE\0").decode("utf-16-be"))
    assert (pairs["Exact prompt"], pairs["Steps"], pairs["Seed"]) == (prompt, "2", "0")


def test_a_line_gives_the_same_picture_as_the_flag():
    text = " a\xa0cafe\u0301 "
    Path("prompts.txt").write_text(text, "utf-16")
    run(f"flux --prompts prompts.txt {TINY} {SHORT}")
    run(f"flux -p '{text}' {TINY} {SHORT}")
    assert next(Path("outputs").iterdir()).read_bytes() == Path("output.png").read_bytes()


@pytest.mark.slow
def test_a_rerun_sees_another_scheduler_or_tokenizer():
    shutil.copytree("sd", "mine")
    line = "mine -p a --seed 1,2 --steps 1 --size 16"
    run(line)
    for name, setting in ("scheduler/scheduler", {"beta_end": 0.01}), ("tokenizer/tokenizer", {"model_max_length": 8}):
        file = Path(f"mine/{name}_config.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | setting))
        assert run(line).stdout.count("Saved") == 2
    assert run(f"{line} --scheduler DDPM").stdout.count("Saved") == 2
