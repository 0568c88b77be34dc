"""No check's end, however bad, keeps the next from running or the report from being written."""

import json
import os
import time

import pytest

from scripts.gpu_checks import runner
from scripts.gpu_checks.catalogue import Check


def behave(device, function, kept, scratch, seconds):
    """Takes the place of `run_check`, whose imports would cost each new process many seconds."""
    (scratch / "checkpoint").touch()
    if function == "crash":
        os._exit(9)
    if function == "hang":
        time.sleep(60)
    return {"outcome": function, "figures": {"pid": os.getpid()}}


@pytest.mark.slow
def test_a_failure_a_crash_and_a_hang_each_cost_one_check(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(runner, "run_check", behave)
    kinds = ["passed", "skipped", "failed", "crash", "hang", "passed"]
    checks = [Check(str(number), kind, 0.1 if kind == "hang" else 60) for number, kind in enumerate(kinds)]
    checks.append(Check("alone", "passed", 60, alone=True))
    assert not runner.run_checks(checks, "cpu", tmp_path / "models", tmp_path / "report.json", 200)
    results = list(json.loads((tmp_path / "report.json").read_text())["checks"].values())
    outcomes = [result["outcome"] for result in results]
    assert outcomes == ["passed", "skipped", "failed", "crashed", "out of time", "passed", "passed"]
    pids = [result["figures"]["pid"] for result in results if result["figures"]]
    assert pids[0] == pids[2] and len(set(pids)) == 3
    assert "--only 2,3,4\n" in capsys.readouterr().out
    assert not list((tmp_path / "models").iterdir())


def test_checks_that_find_no_time_are_reported_as_not_run(tmp_path):
    assert not runner.run_checks([Check("late", "passed", 60)], "cpu", tmp_path, tmp_path / "report.json", 9)
    assert json.loads((tmp_path / "report.json").read_text())["checks"] == {"late": {"outcome": "not run"}}


def test_the_figures_of_a_failed_check_are_kept(tmp_path):
    result = runner.run_check("cpu", f"{__name__}:measure_and_fail", tmp_path, tmp_path, 60)
    assert (result["outcome"], result["cause"], result["figures"]) == ("failed", "ValueError: no", {"seconds": 1})
    assert "measure_and_fail" in result["traceback"]


def measure_and_fail(trial):
    trial.figures["seconds"] = 1
    raise ValueError("no")
