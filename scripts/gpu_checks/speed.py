"""A step at FLUX's width from each tier, beside the peers and the limits: disk, bus and compute."""

import gc
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from offload_disk.bench import floor, peers
from offload_disk.bench.models import Job
from offload_disk.bench.modes import DIFFUSERS, SAVINGS_OFF
from offload_disk.bench.runner import Mode, Runner, Setup
from offload_disk.io import total_memory
from scripts.gpu_checks.trial import Skipped, Trial

_UNIT_BYTES = 1_815_000_000

_measured: dict[Path, tuple[dict[str, Any], dict[Job, str]]] = {}  # once in each process


def limits(trial: Trial) -> None:
    trial.figures.update(_limits(trial)[0])


def from_disk(trial: Trial, **options: Any) -> None:
    found, runner = _limits(trial)[0], trial.load(_setup(trial))
    with trial.offloaded(runner.target, **SAVINGS_OFF, **options) as runner.offload:
        _time_steps(trial, runner)
        stats, plan = runner.offload.stats(), runner.offload.plan
    transfers = max(plan.bytes_per_step / found["disk_speed"], plan.bus_bytes_per_step / found["bus_speed"])
    steps, resident = trial.figures["step_seconds"], found["resident_seconds"]
    trial.figures["step_over_limit"] = {tokens: steps[tokens] / max(transfers, resident[tokens]) for tokens in steps}
    trial.figures.update({key: getattr(plan, key) for key in ("bytes_per_step", "bus_bytes_per_step")})
    for key in ("stall_seconds", "peak_device_bytes", "peak_host_bytes", "io_backend"):
        trial.figures[key] = getattr(stats, key)
    assert trial.figures["same_bits"], "the steps: other bits"
    for name, peak in (("max_device_memory", stats.peak_device_bytes), ("max_host_memory", stats.peak_host_bytes)):
        assert peak <= options.get(name, peak), f"held {peak} bytes under {name}={options[name]}"


def within_budgets(trial: Trial) -> None:
    share = _setup(trial).model_bytes * 2 // 5
    from_disk(trial, max_device_memory=share, max_host_memory=share)


def peer(mode: Mode, trial: Trial) -> None:
    """Its bits are noted, and are not ours to fail on."""
    if reason := peers.why_not(mode, _setup(trial)):
        raise Skipped(reason)
    _limits(trial)
    (runner := trial.load(_setup(trial), mode)).enable()
    _time_steps(trial, runner)


from_ram = partial(from_disk, offload_to_disk_path=None)
diffusers_from_ram = partial(peer, replace(DIFFUSERS, options={"offload_to_disk_path": None}))
diffusers_from_disk = partial(peer, DIFFUSERS)
diffusers_leaf = partial(peer, peers.DIFFUSERS_LEAF)
cache_dit = partial(peer, peers.CACHE_DIT)
diffsynth = partial(peer, peers.DIFFSYNTH)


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
        trial.place((runner := trial.load(setup)).target)
        digests = runner.digests(job._replace(seed=seed) for job in jobs for seed in (1, 2, 3))
        figures["resident_seconds"] = {job.tokens: runner.turn(job, cold=False).seconds for job in jobs}
        _measured[trial.kept] = figures, digests
    return _measured[trial.kept]


def _time_steps(trial: Trial, runner: Runner) -> None:
    gc.collect()  # a dead model that still maps the checkpoint would keep it in the page cache
    samples, plain = {job.tokens: runner.turn(job, cold=True) for job in _jobs(trial)}, _limits(trial)[1]
    trial.figures["step_seconds"] = {tokens: sample.seconds for tokens, sample in samples.items()}
    made = {job: digest for sample in samples.values() for job, digest in sample.digests.items() if job in plain}
    trial.figures["same_bits"] = bool(made) and made.items() <= plain.items()
