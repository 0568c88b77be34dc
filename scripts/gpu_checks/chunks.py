"""Decoders, and two blocks of large denoisers, at real sizes: memory, time and bits, in chunks and whole."""

import math
from dataclasses import replace
from typing import Any

import torch

from offload_disk import enable_group_offload
from offload_disk.bench.activations import measure_call
from offload_disk.bench.large_calls import NARROW, REAL_DECODERS, REAL_DENOISERS, Call
from scripts.gpu_checks.trial import DISK, Trial

_WORKSPACES = 1.1  # kernels take some memory that no budget foresees


def denoisers(trial: Trial) -> None:
    """In bf16, a kernel that sums in another order differs by less than 1% of the result's norm."""
    wan, _, minimax_h3, *_ = REAL_DENOISERS
    for call in (wan, minimax_h3) if trial.on_gpu else [replace(NARROW[0], sizes=(4, 16, 16))]:
        _compare(trial, replace(call, config=call.config | {"num_layers": 2}), norm=2, tolerance=0.02)


def decoders(trial: Trial) -> None:
    """In bf16, each layer may round differently for another shape."""
    flux, _, wan, *_ = REAL_DECODERS
    real = (flux, replace(wan, name="Wan's decoder, 1280x720x17", sizes=(16, 5, 90, 160)))
    tiny = (replace(NARROW[3], sizes=(16, 8, 8)), replace(NARROW[4], sizes=(16, 2, 4, 4)))
    for call in real if trial.on_gpu else tiny:
        _compare(trial, call, norm=math.inf, tolerance=0.05)


def _compare(trial: Trial, call: Call, norm: float, tolerance: float) -> None:
    with trial.device:
        model = (call := replace(call, dtype=trial.dtype)).build()
        inputs = call.arguments(model)
    predicted = call.method(model, trial.device).predict((), inputs, None).device
    budget = call.budget if trial.on_gpu else predicted * 3 // 4
    figures = trial.figures[call.name] = dict[str, Any](budget_bytes=budget, predicted_whole_bytes=predicted)
    options: dict[str, Any] = DISK.options | {"offload_to_disk_path": trial.scratch, "reuse_results": False}
    offload = enable_group_offload(model, trial.device, max_activation_memory=budget, **options)
    chunked, stats = measure_call(call, model, trial.device), offload.stats()
    offload.close(restore=True)
    figures.update(chunked_bytes=chunked.peak_bytes, chunked_seconds=chunked.seconds.median, fallbacks=stats.fallbacks)
    assert stats.bytes_read and stats.chunked_calls, f"{call.name}: nothing was streamed and computed in chunks"
    assert not trial.on_gpu or chunked.peak_bytes <= budget * _WORKSPACES, f"{call.name}: over its budget"
    assert chunked.output.isfinite().all(), f"{call.name}: the output is not finite"
    try:
        whole = measure_call(call, model.to(trial.device), trial.device)
    except torch.OutOfMemoryError:
        figures["whole"] = "does not fit this card"
        return
    difference = float(torch.dist(chunked.output, whole.output, norm) / whole.output.norm(norm))
    figures.update(whole_bytes=whole.peak_bytes, whole_seconds=whole.seconds.median, difference=difference)
    assert difference < tolerance, f"{call.name}: off by {difference:.3g}, which is more than rounding"
