"""`bench savings` and `bench generation`: whole first generations, with and without what saves reads."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from offload_disk.bench.checkpoint import provide_checkpoint
from offload_disk.bench.models import Job
from offload_disk.bench.modes import RESIDENT, SAVINGS_OFF, available_peers, ours
from offload_disk.bench.race import START, Case, Race
from offload_disk.bench.report import Report, progress, ratio
from offload_disk.bench.runner import Mode, Runner, Setup

_BUDGET_SHARE = 4
_TIME_MARGIN = 1.10
# The most that is read, of the model's size in every call: by whether it is guided, and the prompts together.
_READS = {
    "flux-denoiser": {(False, 1): 0.78, (False, 4): 0.22},
    "wan-denoiser": {(False, 1): 0.88, (True, 1): 0.48},
    "qwen-image-denoiser": {(False, 1): 0.72, (True, 1): 0.40},
}
_COMPRESSED_READS = {
    "flux-denoiser": {(False, 1): 0.57},
    "wan-denoiser": {(True, 1): 0.35},
    "qwen-image-denoiser": {(True, 4): 0.08},
}


def compare_generations(setup: Setup, report: Report, tokens: int, with_peers: bool) -> None:
    """A guided generation of a whole pipeline, within a quarter of its size."""
    job, budget = Job(setup.model.fit(tokens), guided=True), setup.model_bytes // _BUDGET_SHARE
    off, on = ours("savings off", **SAVINGS_OFF, max_host_memory=budget), ours("offload-disk", max_host_memory=budget)
    compressed = ours("offload-disk, compressed", compress=True, max_host_memory=budget)
    race = _run(setup, report, job, [compressed, on, off, *(available_peers(setup, report) if with_peers else ())])
    report.tables["generations"] = [race.row(case, "generation") for case in race.samples]
    if _is_disk_bound(race, Case(off, job)):
        for name, mode, limit in (("defaults", on, 0.40), ("compressed", compressed, 0.25)):
            report.at_most(f"{name} / savings off", race.time_ratio(Case(mode, job), off), limit)


def compare_savings(setup: Setup, report: Report, tokens: int, heavy_tokens: int) -> None:
    """A denoiser alone, with nothing resident."""
    off, on = ours("savings off", **SAVINGS_OFF), ours("defaults", together=True)
    for (guided, prompts), limit in _READS[setup.model.name].items():
        job = Job(tokens, guided=guided, calls=prompts)
        race = _run(setup, report, job, [off, on])
        read = _report_reads(race, Case(on, job), limit)
        _report_time(race, job, on, off, _TIME_MARGIN * read if _is_disk_bound(race, Case(on, job)) else None)

    # Passes are always shared here, or the bytes read would depend on the speed of the disk.
    compressed = ours("compressed", together=True, compress=True, share_passes=True)
    model = replace(setup.model, dtype=torch.bfloat16)
    in_bf16 = replace(setup, model=model, checkpoint=provide_checkpoint(model, setup.checkpoint.parent, copies=1))
    for (guided, prompts), limit in _COMPRESSED_READS[model.name].items():
        job = Job(tokens, guided=guided, calls=prompts)
        _report_reads(_run(in_bf16, report, job, [compressed]), Case(compressed, job), limit)

    if heavy_tokens:
        roomy = [ours(f"{m.name}, all resident", **m.options, max_host_memory=2 * setup.model_bytes) for m in (on, off)]
        for job, (first, second) in ((Job(heavy_tokens, guided=True), (on, off)), (Job(tokens, guided=True), roomy)):
            _report_time(_run(setup, report, job, [first, second]), job, first, second, 1.02)


def _run(setup: Setup, report: Report, job: Job, modes: Sequence[Mode]) -> Race:
    progress(_name(job))
    with Race(setup, report) as race:
        race.measure_floor()
        for mode in (mode for mode in modes if mode.options.get("compress")):  # a user makes that copy only once
            worker = race.open(mode)
            worker.call(Runner.load)
            worker.call(Runner.enable)
            race.leave(mode)
        race.run_starts([*modes, RESIDENT], job)
    return race


def _name(job: Job) -> str:
    return f"{'guided, ' * job.guided}{f'{job.calls} prompts together, ' * (job.calls > 1)}{job.tokens} tokens"


def _is_disk_bound(race: Race, case: Case) -> bool:
    reading = ratio(race.median(case, "disk_bytes"), race.disk_speed()) or 0
    if not (is_bound := reading >= 2 * (race.resident_seconds(case.job, START) or 0)):
        race.report.note("The disk is too fast to bind a generation, so its time has no target.")
    return is_bound


def _report_reads(race: Race, case: Case, limit: float) -> float:
    name, job = f"{case.mode.name}, {_name(case.job)}", case.job
    read = (race.median(case, "disk_bytes") or 0) / (race.setup.call_bytes * (1 + job.guided) * job.calls)
    race.report.at_most(f"{name}: read / the model's size in every call", read, limit)
    return read


def _report_time(race: Race, job: Job, on: Mode, off: Mode, limit: float | None) -> None:
    name, seconds = f"{on.name}, {_name(job)}", race.time_ratio(Case(on, job), off)
    times = {f"{key}_seconds": race.figures(Case(m, job)) for key, m in dict(on=on, off=off, resident=RESIDENT).items()}
    race.report.add("savings", {"case": name, "time_ratio": seconds} | times)
    if limit:
        race.report.at_most(f"{name}: time / savings off", seconds, limit)
