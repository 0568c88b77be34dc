"""`bench activations`: peaks counted on fake tensors at real sizes, and measured on narrow models that really run."""

import gc
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from offload_disk.activations.choosing import Room, choose
from offload_disk.activations.fakes import ACCELERATOR, HOST
from offload_disk.api import enable_group_offload
from offload_disk.bench.large_calls import NARROW, REAL_DECODERS, REAL_DENOISERS, Call
from offload_disk.bench.report import Report, Samples, progress
from offload_disk.io import peak_memory
from offload_disk.io.platform.pages import trim_heap

_MOST_RAM = 8_000_000_000


class Measured(NamedTuple):
    output: torch.Tensor
    peak_bytes: int  # above what was held before the call
    seconds: Samples


def measure_activations(scratch: Path, report: Report, small: bool, repeats: int) -> None:
    for call in (REAL_DENOISERS[0], REAL_DECODERS[0]) if small else REAL_DENOISERS + REAL_DECODERS:
        _count(report, call)
    for call in [replace(NARROW[0], sizes=(2, 32, 32))] if small else NARROW:
        _run_narrow(report, call, scratch, repeats)


@torch.no_grad()
def measure_call(call: Call, model: Any, device: torch.device, repeats: int = 1) -> Measured:
    """One more call comes first and is not counted: it predicts, fills the slots and loads the kernels."""
    function, peaks, times = model.decode if call.decodes else model, [], []
    for seed in range(1 + repeats):
        torch.manual_seed(seed)
        with device:
            inputs = call.arguments(model)
        peak_bytes, clock = _reset_peak(device)
        before, started = peak_bytes(), clock()
        output = function(**inputs)[0]
        torch.get_device_module(device).synchronize(device)
        times.append(clock() - started)
        peaks.append(peak_bytes() - before)
    return Measured(output.float().cpu(), max(peaks[1:]), Samples(times[1:]))


def _reset_peak(device: torch.device) -> tuple[Callable[[], int], Callable[[], float]]:
    """Returns what tells the peak from now on, and the clock. On the CPU they are the process's own."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return partial(torch.cuda.max_memory_allocated, device), time.perf_counter
    trim_heap()
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")
    return peak_memory, time.process_time


def _count(report: Report, call: Call) -> None:
    """One pass without a step cache, with the call's budget as `max_activation_memory`."""
    progress(f"counting {call.name}")
    with torch.device("meta"):
        model = call.build()
        inputs = call.arguments(model)
    choice = choose(call.method(model, ACCELERATOR, exact=call.decodes), (), inputs, Room(call.budget, _MOST_RAM))
    assert choice.plain and choice.peak, choice.why_unknown
    exact = choice.peak if call.decodes else call.method(model, ACCELERATOR, True).predict((), inputs, choice.chunks)
    row = {"call": call.name, "whole_bytes": choice.plain.device, "chunks": str(choice.chunks or "none")}
    report.add("counted at real sizes", row)
    report.at_most(call.name, choice.peak.device, call.budget, "bytes")
    report.at_most(f"{call.name}: in RAM", choice.peak.host, _MOST_RAM, "bytes")
    report.at_most(f"{call.name}: arithmetic", exact.flops / choice.plain.flops, 1.03)


def _run_narrow(report: Report, call: Call, scratch: Path, repeats: int) -> None:
    """On the CPU: whole, and then within half of the whole call's peak, or two thirds for a decoder."""
    progress(f"running a narrow {call.name}")
    torch.manual_seed(0)
    model = call.build()
    method, inputs = call.method(model, HOST), call.arguments(model)
    predicted = method.predict((), inputs, None).device
    budget = predicted * 2 // 3 if call.decodes else predicted // 2
    choice = choose(method, (), inputs, Room(budget, 0))
    assert choice.peak, choice.why_unknown
    runs = []
    for kind, limit, foreseen in (("whole", None, predicted), ("chunked", budget, choice.peak.device)):
        offload = enable_group_offload(model, HOST, offload_to_disk_path=scratch, max_activation_memory=limit)
        runs.append(run := measure_call(call, model, HOST, repeats))
        offload.close(restore=True)
        sizes = {"budget_bytes": limit, "predicted_bytes": foreseen, "peak_bytes": run.peak_bytes}
        report.add("narrow models on the CPU", {"model": f"{call.name}, {kind}", **sizes, "call_seconds": run.seconds})
    name, (whole, chunked) = f"narrow {call.name}", runs
    report.at_most(f"{name}: the process's peak over the budget", chunked.peak_bytes / budget, 1.10)
    report.at_most(f"{name}: the prediction's error", abs(chunked.peak_bytes / choice.peak.device - 1), 0.10, "share")
    report.at_most(f"{name}: time", chunked.seconds.median / whole.seconds.median, 1.10)
