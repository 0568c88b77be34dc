"""Two blocks of each large denoiser at its real size, whole and in chunks: memory, time and bits."""

import time
from functools import partial
from typing import Any

import torch

from offload_disk.activations.peaks import PeakCounter
from offload_disk.activations.tokens.prediction import predict
from offload_disk.bench.activations import NARROW, REAL_SIZES, Denoiser
from scripts.gpu_checks.trial import Trial

_ROUNDING = 0.02
"""Of the result's norm. In bf16, a kernel that sums in another order differs by less than half of this."""
_WORKSPACES = 1.1


def denoisers(trial: Trial) -> None:
    cases = [REAL_SIZES[0], REAL_SIZES[2]] if trial.on_gpu else [NARROW[0].with_sizes(4, 16, 16)]
    for case in cases:
        _compare(trial, case)


@torch.no_grad()
def _compare(trial: Trial, case: Denoiser) -> None:
    with trial.device:
        model = torch.nn.Module.to(case.build(num_layers=2), trial.dtype)
        inputs = case.arguments(model, lambda *shape: torch.rand(shape, dtype=trial.dtype))
    predicted = predict(model, (), inputs, device=trial.device).device
    budget = int(case.target) or predicted * 3 // 4
    figures = trial.figures[case.name] = dict[str, Any](budget_bytes=budget, predicted_whole_bytes=predicted)
    results = {}
    for name, limit in ("chunked", budget), ("whole", None):
        if limit is None and trial.on_gpu and predicted * _WORKSPACES**2 > torch.cuda.mem_get_info(trial.device)[0]:
            figures[name] = "does not fit this card"
            continue
        with trial.offloaded(model, max_activation_memory=limit, reuse_results=False) as offload:
            model(**inputs)  # It predicts, and fills the slots.
            results[name], figures[f"{name}_bytes"], figures[f"{name}_seconds"] = _measure(
                trial, partial(model, **inputs)
            )
            assert bool(offload.stats().chunked_calls) == bool(limit), f"{case.name}: {name} is not what it ran as"
            offload.close(restore=True)
        if trial.on_gpu:
            torch.cuda.empty_cache()
    assert figures["chunked_bytes"] <= budget * _WORKSPACES, f"{case.name}: over its budget"
    assert results["chunked"].isfinite().all(), f"{case.name}: the output is not finite"
    if "whole" in results:
        figures["same_bits"] = torch.equal(results["chunked"], results["whole"])
        figures["difference"] = float((results["chunked"] - results["whole"]).norm() / results["whole"].norm())
        assert figures["difference"] < _ROUNDING, f"{case.name}: differs by more than rounding"


def _measure(trial: Trial, call: Any) -> tuple[torch.Tensor, int, float]:
    trial.synchronize()
    started = time.perf_counter()
    if trial.on_gpu:
        torch.cuda.reset_peak_memory_stats(trial.device)
        before, result = torch.cuda.memory_allocated(trial.device), call()[0]
        peak = torch.cuda.max_memory_allocated(trial.device) - before
    else:
        with PeakCounter() as counter:
            result = call()[0]
        peak = counter.peak.device
    trial.synchronize()
    seconds = time.perf_counter() - started
    return result.float().cpu(), peak, seconds
