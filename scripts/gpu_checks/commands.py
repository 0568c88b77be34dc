"""What the machine is, and checks that are other programs: the suite's GPU tests, and `offload-disk doctor`."""

import json
import subprocess
import sys

from offload_disk.bench.machine import describe
from scripts.gpu_checks.environment import ROOT
from scripts.gpu_checks.trial import Skipped, Trial


def machine(trial: Trial) -> None:
    trial.figures.update(describe(trial.device, trial.scratch))


def gpu_tests(trial: Trial, selection: str = "not gds") -> None:
    trial.need_gpu()
    options = ["-q", "--tb=short", "--timeout=40", "-p", "no:cacheprovider", f"--basetemp={trial.scratch / 'tests'}"]
    done = _run("pytest", *options, "-m", "gpu", "-k", selection, "tests/device", "tests/io")
    trial.figures["summary"] = done.stdout.strip().rpartition("\n")[2]
    assert done.returncode == 0, f"{trial.figures['summary']}\n{done.stdout[-20_000:]}{done.stderr[-2000:]}"
    if " passed" not in trial.figures["summary"]:
        raise Skipped("every test was skipped")


def doctor(trial: Trial) -> None:
    done = _run("offload_disk", "doctor", "--json", str(trial.scratch))
    assert done.returncode == 0, done.stderr
    findings = json.loads(done.stdout)["findings"]
    trial.figures.update({each["check"]: f"{each['status']}: {each['detail']}" for each in findings})


def _run(module: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
