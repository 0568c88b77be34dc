"""A step at FLUX's width from each tier, beside the peers and the limits: disk, bus and compute."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from offload_disk import Offload
from offload_disk.bench import floor, modes
from offload_disk.bench.models import Job
from offload_disk.bench.runner import Mode, Setup
from offload_disk.io import total_memory
from scripts.gpu_checks.trial import DISK, Skipped, Trial

WHOLE_READS = DISK.variant("whole reads", **modes.SAVINGS_OFF)
_UNIT_BYTES = 1_815_000_000

_measured: dict[Path, tuple[dict[str, Any], dict[Job, str]]] = {}  # once in each process


def limits(trial: Trial) -> None:
    trial.figures.update(_limits(trial)[0])


def time_steps(mode: Mode, trial: Trial) -> None:
    """A peer's bits are noted, and are not ours to fail on."""
    if reason := modes.why_not(mode, _setup(trial)):
        raise Skipped(reason)
    plain = _limits(trial)[1]
    with trial.running(_setup(trial), mode) as runner:
        samples = {job.tokens: runner.turn(job, cold=True) for job in _jobs(trial)}
        made = {job: digest for each in samples.values() for job, digest in each.digests.items() if job in plain}
        trial.figures["step_seconds"] = {tokens: sample.seconds for tokens, sample in samples.items()}
        trial.figures["same_bits"] = bool(made) and made.items() <= plain.items()
        if runner.offload:
            _judge(trial, mode, runner.offload)


def within_budgets(trial: Trial) -> None:
    share = _setup(trial).model_bytes * 2 // 5
    time_steps(WHOLE_READS.variant("budgets", max_device_memory=share, max_host_memory=share), trial)


from_disk = partial(time_steps, WHOLE_READS)
from_ram = partial(time_steps, WHOLE_READS.variant("RAM", offload_to_disk_path=None))
diffusers_from_ram = partial(time_steps, modes.DIFFUSERS.variant("diffusers-ram", offload_to_disk_path=None))
diffusers_from_disk = partial(time_steps, modes.DIFFUSERS)
diffusers_leaf = partial(time_steps, modes.DIFFUSERS_LEAF)
cache_dit = partial(time_steps, modes.CACHE_DIT)
diffsynth = partial(time_steps, modes.DIFFSYNTH)


def _judge(trial: Trial, mode: Mode, offload: Offload) -> None:
    found, stats, plan = _limits(trial)[0], offload.stats(), offload.plan
    transfers = max(plan.bytes_per_step / found["disk_speed"], plan.bus_bytes_per_step / found["bus_speed"])
    steps, resident = trial.figures["step_seconds"], found["resident_seconds"]
    trial.figures["step_over_limit"] = {tokens: steps[tokens] / max(transfers, resident[tokens]) for tokens in steps}
    trial.figures.update(bytes_per_step=plan.bytes_per_step, bus_bytes_per_step=plan.bus_bytes_per_step)
    for key in ("stall_seconds", "peak_device_bytes", "peak_host_bytes", "io_backend"):
        trial.figures[key] = getattr(stats, key)
    assert trial.figures["same_bits"], "the steps: other bits"
    for name, peak in (("max_device_memory", stats.peak_device_bytes), ("max_host_memory", stats.peak_host_bytes)):
        assert peak <= mode.options.get(name, peak), f"held {peak} bytes under {name}={mode.options[name]}"


def _setup(trial: Trial) -> Setup:
    """Up to 5.5 GB. The plain model must fit the card, and its pinned copy the RAM."""
    room = total_memory() / 4
    if trial.on_gpu:
        room = min(room, 0.55 * torch.cuda.get_device_properties(trial.device).total_memory)
    return trial.flux(units=min(3, max(1, int(room // _UNIT_BYTES))))


def _jobs(trial: Trial) -> list[Job]:
    return [Job(256), Job(4096)] if trial.on_gpu else [Job(4), Job(8)]


def _limits(trial: Trial) -> tuple[dict[str, Any], dict[Job, str]]:
    """The figures, and the digests of the plain model's first steps."""
    if trial.kept not in _measured:
        setup, jobs = _setup(trial), _jobs(trial)
        figures: dict[str, Any] = {"model_bytes": setup.model_bytes, "bus_speed": floor.bus_speed(trial.device)}
        figures["disk_speed"] = floor.direct_read_speed(setup.shards)
        with trial.running(setup, modes.RESIDENT) as runner:
            digests = runner.digests(job._replace(seed=seed) for job in jobs for seed in (1, 2, 3))
            figures["resident_seconds"] = {job.tokens: runner.turn(job, cold=False).seconds for job in jobs}
        _measured[trial.kept] = figures, digests
    return _measured[trial.kept]
