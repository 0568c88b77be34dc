"""Runs the checks one by one, each within its limit, and reports each as it ends. This process never uses the GPU.

Checks share a worker, to pay for the imports once. After a failure the next gets a new one: a CUDA error lasts.
"""

import faulthandler
import gc
import json
import shutil
import tempfile
import time
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from offload_disk.bench.worker import Worker
from offload_disk.errors import OffloadError
from scripts.gpu_checks.catalogue import Check

_LEAST_SECONDS = 10  # with less left, no check is started
_GRACE_SECONDS = 1.0
_FINE = ("passed", "skipped")


def run_checks(checks: Sequence[Check], device: str, folder: Path, report_path: Path, seconds: float) -> bool:
    """Whether each check passed or was skipped. The report is rewritten after each, so a run that is cut has one."""
    deadline, worker = time.monotonic() + seconds, None
    results: dict[str, dict[str, Any]] = {check.name: {"outcome": "not run"} for check in checks}
    report = {"format": 2, "checks": results}
    report_path.write_text(json.dumps(report, indent=2))
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix="check-gpu-") as kept, ExitStack() as workers:
        for check in checks:
            if (left := deadline - (started := time.monotonic())) < _LEAST_SECONDS:
                break
            if worker is None or check.alone:
                workers.close()
                worker = workers.enter_context(Worker("the checks", str, device))
            result = results[check.name] = _run(check, worker, Path(kept), min(check.seconds, left))
            result["seconds"] = time.monotonic() - started
            if check.alone or result["outcome"] not in _FINE:
                worker = None
            report_path.write_text(json.dumps(report, indent=2))
            details = result.get("cause", "").partition("\n")[0] or _as_text(result["figures"])
            print(f"{check.name:15} {result['outcome']:11} {result['seconds']:4.0f} s  {details}", flush=True)
    if unfinished := [name for name, result in results.items() if result["outcome"] not in _FINE]:
        print(f"Failed or not run: --only {','.join(unfinished)}")
    print(f"The report is {report_path}")
    return not unfinished


def _run(check: Check, worker: Worker, kept: Path, seconds: float) -> dict[str, Any]:
    (scratch := kept / f"check-{check.name}").mkdir()
    try:
        return worker.call(run_check, check.function, kept, scratch, seconds, seconds=seconds + _GRACE_SECONDS)
    except TimeoutError:
        return {"outcome": "out of time", "cause": f"stopped after {seconds:.0f} s", "figures": {}}
    except OffloadError as error:
        return {"outcome": "crashed", "cause": str(error), "figures": {}}
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def run_check(device: str, function: str, kept: Path, scratch: Path, seconds: float) -> dict[str, Any]:
    """Runs in the worker."""
    faulthandler.enable(file=2)
    faulthandler.dump_traceback_later(seconds, file=2)  # shows where a check hangs, just before it is stopped
    import torch

    from scripts.gpu_checks.trial import Skipped, Trial

    trial = Trial(torch.device(device), kept, scratch)
    result: dict[str, Any] = {"outcome": "passed", "figures": trial.figures}
    try:
        with torch.no_grad():
            resolve_name(function)(trial)
        torch.get_device_module(device).synchronize(device)
        gc.collect()
        torch.cuda.empty_cache()
    except Skipped as reason:
        result.update(outcome="skipped", cause=str(reason))
    except Exception as error:
        result.update(outcome="failed", cause=f"{type(error).__name__}: {error}", traceback=traceback.format_exc())
    faulthandler.cancel_dump_traceback_later()
    return result


def _as_text(figures: dict[str, Any]) -> str:
    """On one line, with three digits of each fraction."""
    return json.dumps(json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.3g}")))
