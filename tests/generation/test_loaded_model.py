"""A model that stays loaded gives what `run` gives."""

import threading
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import save_file

from offload_disk.api import what_was_shared
from offload_disk.cli.checks import checked_offload_options, checked_recipe
from offload_disk.cli.options import GenerationFlags, ModelFlags, OffloadFlags, OutputFlags
from offload_disk.cli.request import read_request
from offload_disk.errors import ArgumentError, OffloadError
from offload_disk.generation.model import LoadedModel
from offload_disk.generation.outputs import save_in
from offload_disk.generation.settings import Settings
from tests.support import models
from tests.support.commands import args, run
from tests.support.loras import lora_for
from tests.support.twins.twin import picture

pytestmark = pytest.mark.usefixtures("workplace")


@contextmanager
def loaded(name, **model_flags):
    flags = GenerationFlags(steps="2", size="16", together="4")
    request = read_request(name, flags, OutputFlags(), ModelFlags(**model_flags), assume_prompt=True)
    options = checked_offload_options(OffloadFlags(max_host_memory="100kB", persistence_threshold="0"), "cpu")
    with closing(LoadedModel(checked_recipe(request, options), request, options)) as model:
        yield model
        assert model.offload.stats().bytes_read > 0


@pytest.mark.slow
def test_submitted_settings_give_the_files_of_run():
    save_file(lora_for(models.unet(), "unet"), "style.safetensors")
    picture().save("start.png")
    lines = {
        "--lora style.safetensors:0.5 --seed 3": Settings("a fox", seed=3, lora_scales=[0.5]),
        f"--lora style.safetensors --image start.png {args(strength=0.5)}": Settings(
            "a fox", images=[Path("start.png")], strength=0.5
        ),
        "--lora style.safetensors --steps 3 --guidance 2 --scheduler euler_a": Settings(
            "a fox", steps=3, guidance=2.0, scheduler="Euler a"
        ),
    }
    with loaded("sd", lora=["style.safetensors"]) as model:
        assert model.defaults() == {
            **dict.fromkeys(["prompt", "negative_prompt", "images", "mask", "scheduler", "sigmas", "upscale"]),
            "seed": 0,
            "steps": 2,
            "guidance": 7.5,
            "count": 1,
            "size": (16, 16),
            "strength": 0.8,
            "lora_scales": [1.0],
        }
        tasks = list(map(model.prepare, lines.values()))
        files = [save_in(Path("served"), each.result())[0] for each in list(map(model.submit, tasks))]
        assert what_was_shared(model.offload).most_together > 1
    assert [file.name for file in files] == ["output.png", "output_2.png", "output_3.png"]
    for line, file in zip(lines, files, strict=True):
        run(f"sd -p 'a fox' --steps 2 --size 16 {line} -o run.png")
        with Image.open(file) as served, Image.open("run.png") as expected:
            assert served.tobytes() == expected.tobytes() and served.info == expected.info


def test_a_refused_failed_or_stopped_generation_spares_the_next():
    with loaded("sd") as model:
        for settings, problem in (
            (Settings(), "needs --prompt"),
            (Settings("a fox", size=(20, 20)), "divisible by 8"),
            (Settings("a fox", steps=0), "at least 1"),
            (Settings("a fox", steps=10**9), "limit"),
            (Settings("a fox", frames=5), "takes no --frames"),
            (Settings("a fox", lora_scales=[1.0]), "0 LoRAs"),
        ):
            with pytest.raises(ArgumentError, match=problem):
                model.prepare(settings)
        with pytest.raises(OffloadError, match="NaN"):
            model.submit(model.prepare(Settings("a fox", guidance=1e39))).result()

        started, stopped, steps, notes = threading.Event(), threading.Event(), [], []
        long = model.submit(model.prepare(Settings("a fox", steps=50)), lambda *_: (started.set(), stopped.wait()))
        started.wait()
        long.stop()
        stopped.set()
        with pytest.raises(CancelledError):
            long.result()
        task = model.prepare(Settings("a fox " * 200), notes.append)
        assert model.submit(task, lambda step, total, latents: steps.append((step, total))).result()
        assert steps == [(1, 2), (2, 2)] and len(notes) == 1 and "too long" in notes[0]
