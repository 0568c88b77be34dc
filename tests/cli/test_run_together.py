"""Several generations of one run share their reads."""

import json
import re
from pathlib import Path

import diffusers
import pytest

from offload_disk.errors import OffloadWarning
from tests.support.commands import SHORT, STREAMED, invoke, refusal, run

pytestmark = pytest.mark.usefixtures("workplace")
TINY = "--steps 3 --size 16"


def files_in(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


@pytest.mark.slow
def test_a_sweep_makes_the_same_files_on_fewer_reads():
    line = f"sd -p fox -p owl --guidance 1,5 {TINY} --scheduler DDPMScheduler"
    apart, together = run(f"{line} -o apart --together 1"), run(f"{line} -o together")
    assert files_in("together") == files_in("apart") and len(files_in("apart")) == 4
    assert "up to 4 generations shared a read" in together.stdout and "generations shared" not in apart.stdout
    assert "12/12" in together.stderr and "3/3" not in together.stderr
    read = [float(re.search(r"Disk +([\d.]+) MB", result.stdout)[1]) for result in (together, apart)]
    assert read[0] < 0.6 * read[1]


def test_a_generation_that_fails_spares_the_others(monkeypatch):
    encode = diffusers.FluxPipeline.encode_prompt

    def refuse_owls(self, prompt, **others):
        if prompt == "owl":
            raise ValueError("no owls")
        return encode(self, prompt, **others)

    line = f"{STREAMED} flux -p fox -p owl -p elk {TINY} {SHORT}"
    with monkeypatch.context() as patch, pytest.warns(OffloadWarning, match="Prompt 2 with seed 0: .* no owls"):
        patch.setattr(diffusers.FluxPipeline, "encode_prompt", refuse_owls)
        result = invoke(line)
    assert result.exit_code == 1 and result.stderr.splitlines()[-1].startswith("error: 1 of 3 generations failed.")
    assert sorted(name[:8] for name in files_in("outputs")) == ["0001-fox", "0003-elk"]
    assert "2 of 3 prompts are finished already" in invoke(line).stdout and len(files_in("outputs")) == 3


def test_plan_counts_so_many_together():
    savings = json.loads(invoke(f"flux {STREAMED} --disk-speed 1GB/s --together 8 --json", "plan").stdout)["savings"]
    *_, (name, last) = savings.items()
    assert (
        name == "and 8 prompts together" and last["one_pass_bytes"] * 8 <= savings["without savings"]["one_pass_bytes"]
    )


@pytest.mark.parametrize("value", ["0", "many", "2.5"])
def test_a_wrong_number_is_refused(value):
    assert "give auto, or a number" in refusal(f"sd -p fox --together {value}")
