"""The libraries' harmless notices are quiet, and their warnings are not."""

import os
import shlex
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from offload_disk.cli.notices import warn_of_missing_bf16
from tests.support import models
from tests.support.loras import lora_for


@pytest.mark.exhaustive
def test_a_run_shows_its_bar_and_a_real_warning_and_nothing_else(workplace, request):
    save_file(lora_for(models.unet(), "unet"), "style.safetensors")
    line = (
        f"-m offload_disk run sd -p '{'a long prompt ' * 9}' --literal-prompts --steps 1 --size 16 "
        "--dtype bf16 --lora style.safetensors"
    )
    environment = os.environ | {"PYTHONPATH": str(request.config.rootpath)}
    ran = subprocess.run([sys.executable, *shlex.split(line)], env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    lines = [line for line in ran.stderr.splitlines() if line.strip() and "step" not in line]
    assert any("The prompt is too long" in line for line in lines), lines
    assert all("The prompt is too long" in line or "sequence length" in line for line in lines), lines


@pytest.mark.parametrize(
    ("capability", "dtype", "is_warned"),
    [((7, 5), torch.bfloat16, True), ((7, 5), torch.float16, False), ((8, 6), torch.bfloat16, False)],
)
def test_bf16_on_a_card_without_it_gets_a_warning(capability, dtype, is_warned, monkeypatch, recwarn):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    warn_of_missing_bf16(torch.device("cuda"), [torch.float32, dtype])
    assert any("--dtype fp16" in str(warning.message) for warning in recwarn) == is_warned
