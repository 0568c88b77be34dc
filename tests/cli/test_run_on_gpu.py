"""`run` on the simulated GPU."""

import re

import numpy as np
import pytest
import torch
from diffusers import UNet2DConditionModel
from PIL import Image
from typer.testing import CliRunner

from offload_disk.cli import app
from offload_disk.plan import format_size
from tests.support import models
from tests.support.simulated_gpu import simulated_gpu

pytestmark = pytest.mark.filterwarnings("ignore:--max-device-memory is not used")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sd")
    models.sd_pipeline().save_pretrained(folder)
    return folder


def run(checkpoint, output, *more):
    flags = "-p lighthouse --steps 3 --size 16 --device cpu --max-device-memory auto --persistence-threshold 0"
    return CliRunner().invoke(
        app, ["run", str(checkpoint), *flags.split(), *more, "-o", str(output)], catch_exceptions=False
    )


def before_each_step(monkeypatch, action):
    denoise = UNet2DConditionModel.forward

    def forward(self, *args, **kwargs):
        if not self.conv_in.weight.is_meta:
            action()
        return denoise(self, *args, **kwargs)

    monkeypatch.setattr(UNet2DConditionModel, "forward", forward)


@pytest.mark.parametrize(("activations", "calls"), [("auto", 4), ("none", 5)], ids=["the call", "the job"])
@pytest.mark.slow
def test_what_runs_out_of_memory_is_tried_again(checkpoint, tmp_path, monkeypatch, recwarn, activations, calls):
    steps, spike = [], 50_000_000

    def step():
        steps.append(None)
        if len(steps) == 2:
            torch.empty(spike, dtype=torch.uint8)
            torch.empty(gpu.capacity + 1, dtype=torch.uint8)

    with simulated_gpu():
        assert run(checkpoint, tmp_path / "first.png").exit_code == 0
    before_each_step(monkeypatch, step)
    with simulated_gpu() as gpu:
        result = run(checkpoint, tmp_path / "second.png", "--max-activation-memory", activations)
    assert result.exit_code == 0 and len(steps) == calls
    assert any("starts again" in str(warning.message) for warning in recwarn) == (activations == "none")
    assert np.array_equal(Image.open(tmp_path / "first.png"), Image.open(tmp_path / "second.png"))
    assert gpu.max_memory_reserved() < spike, f"torch's own mark was not reset since {format_size(spike)}"
    assert float(re.search(r"([\d.]+) MB of VRAM", result.stdout)[1]) * 1e6 >= spike


@pytest.mark.filterwarnings("ignore:The device ran out of memory")
@pytest.mark.slow
def test_a_job_that_can_never_fit_ends_in_one_line(checkpoint, tmp_path, monkeypatch):
    before_each_step(monkeypatch, lambda: torch.empty(gpu.capacity + 1, dtype=torch.uint8))
    with simulated_gpu() as gpu:
        result = run(checkpoint, tmp_path / "image.png")
    assert result.exit_code == 1
    assert "ran out of memory" in result.stderr.splitlines()[-1] and "try again" not in result.stderr
