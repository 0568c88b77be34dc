"""`bench`: a step of offload-disk beside its peers and between its two limits, the disk and the compute."""

from collections.abc import Callable
from functools import cache
from statistics import median

import torch

from offload_disk.bench import modes
from offload_disk.bench.choices import FEWEST_TOKENS, FLOOR, StepChoices
from offload_disk.bench.machine import seconds_of
from offload_disk.bench.models import Job
from offload_disk.bench.modes import DIFFUSERS, OURS, OURS_COMPRESSED, OURS_LEAF, RESIDENT, RESIDENT_HUGE
from offload_disk.bench.race import COLD, WARM, Case, Race
from offload_disk.bench.report import Report, progress, ratio
from offload_disk.bench.runner import Mode, Runner, Setup
from offload_disk.codec import Decoder, Encoder, Target
from offload_disk.errors import Fallbacks
from offload_disk.io import host_buffer

_MOST_TOKENS = 16384


def compare_steps(setup: Setup, report: Report, choices: StepChoices, starts: int) -> None:
    def chosen(*offered: Mode) -> tuple[Mode, ...]:
        return tuple(mode for mode in offered if mode.name in choices.modes)

    # diffusers starts last because it leaves the checkpoint in the page cache, where the resident copy wants it.
    peers = modes.available_peers(setup, report, chosen(*modes.FROM_DISK))
    from_disk = [*chosen(OURS, OURS_LEAF, OURS_COMPRESSED), *peers]
    # Mapped weights cannot be dropped from the page cache, so the modes that have some join after the cold rounds.
    unmapped, mapped = list(chosen(RESIDENT)), modes.available_peers(setup, report, chosen(*modes.FROM_RAM))
    if unmapped and setup.device.type == "cpu":
        unmapped, mapped = [RESIDENT_HUGE], [RESIDENT]
    first = Job(setup.model.fit(min(choices.token_counts, default=FEWEST_TOKENS)))

    with Race(setup, report) as race:
        for mode in chosen(OURS, DIFFUSERS) * (starts - 1):
            race.enter(mode, first)
            race.leave(mode)
        for mode in from_disk + unmapped:
            race.enter(mode, first)
        found = _find_tokens(race, unmapped[0], choices.multiples) if choices.multiples else []
        jobs = sorted({Job(setup.model.fit(tokens)) for tokens in choices.token_counts + found})

        race.run_turns(from_disk * (COLD in choices.caches) + unmapped, jobs, COLD, with_floor=FLOOR in choices.modes)
        for mode in unmapped:
            race.leave(mode)  # the page cache needs its RAM
        for mode in mapped:
            race.enter(mode, first)
        if warm := [mode for mode in from_disk if mode is not OURS_LEAF] * (WARM in choices.caches) + mapped:
            race.run_turns(warm, jobs, WARM)

    _report_starts(race, [Case(mode, first) for mode in from_disk])
    turns = sorted((case for case in race.samples if case.kind in (COLD, WARM)), key=lambda case: case[1:])
    report.tables["steps"] = [
        {"tokens": case.job.tokens, "cache": case.kind if case.mode.offloads else None} | race.row(case)
        for case in turns
    ]
    for job in jobs:
        _report_limits(race, job)
        over_blocks = race.time_ratio(Case(OURS_LEAF, job, COLD), OURS)
        report.at_most(f"leaf level / block level, {job.tokens} tokens", over_blocks, 1.10)
        over_diffusers = race.time_ratio(Case(OURS, job, WARM), DIFFUSERS)
        report.at_most(f"warm step / diffusers' warm step, {job.tokens} tokens", over_diffusers, 1.0)
    if ours := [sample for job in jobs for sample in race.samples.get(Case(OURS, job, COLD), [])]:
        peak = max(sample.peak_rss_bytes for sample in ours)
        report.at_most("peak RSS above the imports / model", peak / setup.model_bytes, 0.30, "share")
        report.at_most("hook time per block", median(sample.hook_seconds for sample in ours), 200e-6, "seconds")
    if OURS_COMPRESSED in from_disk:
        _report_compression(race, first, jobs[0])


def tokens_for(goal: float, seconds_at: Callable[[int], float]) -> int:
    """About as many tokens as make a step take `goal` seconds.

    Long steps are what makes the benchmark slow, so this extrapolates from steps of half that length or less.
    """
    few, many = FEWEST_TOKENS, 8 * FEWEST_TOKENS
    if seconds_at(few) >= goal:
        return few
    while many < _MOST_TOKENS and (seconds_at(many) < goal / 3 or seconds_at(many) < 1.5 * seconds_at(few)):
        many *= 2
    few = max(few, many // 4)
    slope = (seconds_at(many) - seconds_at(few)) / (many - few)
    if slope <= 0:
        return many
    return min(_MOST_TOKENS, max(FEWEST_TOKENS, round(many + (goal - seconds_at(many)) / slope)))


def _find_tokens(race: Race, resident: Mode, multiples: list[float]) -> list[int]:
    @cache
    def seconds_at(tokens: int) -> float:
        return race.workers[resident].call(Runner.turn, Job(race.setup.model.fit(tokens)), False).seconds

    progress("finding token counts for this disk and this device")
    race.measure_floor()
    floor = ratio(race.setup.call_bytes, race.disk_speed()) or 0
    return [tokens_for(multiple * floor, seconds_at) for multiple in multiples]


def _report_starts(race: Race, cases: list[Case]) -> None:
    report, starts = race.report, {case.mode: case for case in cases if case in race.samples}
    report.tables["starts"] = [
        {
            "mode": mode.name,
            "enable_seconds": race.figures(case, "enable_seconds"),
            "first_output_seconds": race.figures(case),
            "written_bytes": race.samples[case][-1].written_bytes,
        }
        for mode, case in starts.items()
    ]
    if ours := starts.get(OURS):
        report.at_most("written when enabling", race.samples[ours][-1].written_bytes, 0, "bytes")
        report.at_most("time to enable", race.median(ours, "enable_seconds"), 1, "seconds")
        speedup = race.time_ratio(ours._replace(mode=DIFFUSERS), OURS)
        report.at_least("cold start to first output, diffusers / ours", speedup, 3)


def _report_limits(race: Race, job: Job) -> None:
    report, speed, resident, ours = race.report, race.disk_speed(), race.resident_seconds(job), Case(OURS, job, COLD)
    if not speed or not resident:
        return
    # Weights that we keep in memory must not raise the floor, and neither must bytes that we read twice.
    nbytes = min(race.setup.call_bytes, race.median(ours, "streamed_bytes") or race.setup.call_bytes)
    floor, both = nbytes / speed, race.least_beside_reader(job, nbytes)
    if floor >= 2 * resident:
        regime, limit, target = "disk-bound", "floor", 1.03
    elif resident >= 2 * floor:
        regime, limit, target = "compute-bound", "resident", 1.03
    else:
        regime, limit, target = "balanced", "the larger limit", 1.10
    limits = {"floor_seconds": floor, "resident_seconds": resident, "side_by_side_seconds": both}
    report.add("limits", {"tokens": job.tokens, **limits, "regime": regime})
    if job.tokens <= race.setup.model.fit(FEWEST_TOKENS) and regime != "disk-bound":
        report.note(f"This disk is too fast to bind a step, even at {job.tokens} tokens.")
    for name, least, most in ((limit, max(floor, resident), target), ("resident beside a reader", both, 1.05)):
        report.at_most(f"{regime} step / {name}, {job.tokens} tokens", ratio(race.median(ours), least), most)


def _report_compression(race: Race, first: Job, job: Job) -> None:
    report, setup, case, speed = race.report, race.setup, Case(OURS_COMPRESSED, job, COLD), race.disk_speed()
    report.at_most("read in a compressed step / model", ratio(race.median(case, "disk_bytes"), setup.call_bytes), 0.73)
    floor = ratio(setup.call_bytes, speed)
    if floor and floor < 2 * (race.resident_seconds(job) or 0):
        report.note("This disk is too fast to bind a compressed step, so its time has no target.")
    else:
        report.at_most(f"compressed step / plain floor, {job.tokens} tokens", ratio(race.median(case), floor), 0.78)
    compressing = ratio(setup.model_bytes, race.median(Case(OURS_COMPRESSED, first), "enable_seconds"))
    report.at_least("compressing, from file to file", compressing, min(1e9, speed or 1e9), "speed")
    report.at_least("decoding on one core", _decoding_speed(setup), 8e9, "speed")


def _decoding_speed(setup: Setup) -> float:
    """In plain bytes, from RAM to RAM, on normally distributed weights that are too many for a processor's cache."""
    values = torch.empty(1 << 21 if setup.model.small else 1 << 27, dtype=torch.bfloat16).normal_(std=0.02)
    encoded, slot = Encoder(Fallbacks().note).encode(values), host_buffer(values.nbytes, lock=False).data.zero_()
    assert encoded is not None
    encoding, data = encoded
    decoding = Decoder("cpu", Fallbacks().note).prepare([Target(encoding, 0, 0)])
    return median(values.nbytes / seconds_of(decoding.run, data, slot) for _ in range(setup.repeats))
