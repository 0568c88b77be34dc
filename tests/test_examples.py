import runpy
import sys
from pathlib import Path

import diffusers
import pytest
import torch
from PIL import Image

import offload_disk
from offload_disk.api import installation
from tests.support import models

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(monkeypatch):
    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    yield run_example
    offload_disk.uninstall()


@pytest.mark.parametrize("name", ["offload_pipeline.py", "diffusers_script.py"])
def test_an_example_saves_the_image_of_the_plain_pipeline(run, tmp_path, name):
    models.sd_pipeline().save_pretrained(tmp_path / "model")
    pipe = run(name, tmp_path / "model", tmp_path / "spill", tmp_path / "image.png")["pipe"]
    plain = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "model").to(pipe.device)
    expected = plain("a lighthouse at dusk", num_inference_steps=4, generator=torch.Generator().manual_seed(0))
    assert Image.open(tmp_path / "image.png").tobytes() == expected.images[0].tobytes()
    assert offload_disk.offload_of(pipe).stats().bytes_read > 0


def test_diffusers_own_command_gives_its_usual_image(run, tmp_path, monkeypatch):
    pytest.importorskip("diffusers.commands.run")
    models.sd_pipeline().save_pretrained(tmp_path / "model")
    call = '{"prompt": "a fox", "num_inference_steps": 2}'
    flags = ["run", "--model", tmp_path / "model", "--seed", 0, "--pipeline-kwargs", call, "--output"]
    offloads, enable = [], installation.enable
    monkeypatch.setattr(installation, "enable", lambda *given: offloads.append(enable(*given)) or offloads[-1])
    run("diffusers_run.py", *flags, tmp_path / "plain.png")
    run("diffusers_run.py", *flags, tmp_path / "streamed.png", "--cpu-offload", "group")
    assert Image.open(tmp_path / "streamed.png").tobytes() == Image.open(tmp_path / "plain.png").tobytes()
    assert [offload.stats().bytes_read > 0 for offload in offloads] == [True]


def test_training_a_lora_gives_the_losses_of_the_plain_model(run, tmp_path):
    models.unet().save_pretrained(tmp_path / "unet")
    result = run("train_lora.py", tmp_path / "unet", tmp_path / "spill")
    assert result["offloaded_losses"] == result["plain_losses"]
    assert result["offload"].stats().bytes_read > 0
