"""`bench budgets`: what each amount of RAM buys, and whether the plan foresees it."""

from collections.abc import Sequence

from offload_disk.bench.models import Job
from offload_disk.bench.modes import OURS, RESIDENT, RESIDENT_HUGE
from offload_disk.bench.race import COLD, WARM, Case, Race
from offload_disk.bench.report import Report, ratio
from offload_disk.bench.runner import Mode, Runner, Setup
from offload_disk.plan import predict_step

_READS_AT = 60  # the budget, in percent, whose memory and traffic have a target
_PREDICTED_AT = (25, 50, 75)


def compare_budgets(setup: Setup, report: Report, percents: Sequence[int], tokens: int) -> None:
    job, cases = Job(setup.model.fit(tokens)), {}
    for percent in sorted(set(percents)):
        mode = OURS.variant(f"budget-{percent}", max_host_memory=setup.model_bytes * percent // 100)
        cases[percent] = Case(mode, job, WARM if percent > 100 else COLD)
    resident = [RESIDENT, RESIDENT_HUGE] if setup.device.type == "cpu" else [RESIDENT]
    predicted: dict[Mode, float] = {}

    with Race(setup, report) as race:
        # In two heats, because RAM would not hold them all, and mapped weights would keep the cache warm.
        for kind in (WARM, COLD):
            heat = [case.mode for case in cases.values() if case.kind == kind] + resident * (kind == WARM)
            for mode in heat:
                race.enter(mode, job)
            race.run_turns(heat, [job], kind, with_floor=kind == COLD)
            for _ in range(setup.repeats):
                race.measure_beside_reader(job)
            for mode in heat:
                if kind == COLD:
                    predicted[mode] = race.workers[mode].call(_predict, race.disk_speed(), race.resident_seconds(job))
                race.leave(mode)

    report.tables["steps"] = [{"tokens": job.tokens} | race.row(Case(mode, job, WARM)) for mode in resident]
    for percent, case in cases.items():
        budget, foreseen = case.mode.options["max_host_memory"], predicted.get(case.mode)
        row = {"percent": percent, "budget_bytes": budget, "predicted_seconds": foreseen} | race.row(case)
        report.add("budgets", row)
        seconds, streamed = row["step_seconds"].median, race.median(case, "streamed_bytes") or 0
        if percent == _READS_AT:
            read = max(row["read_bytes"], streamed)
            report.at_most(f"peak RSS / budget, at {percent}%", row["peak_rss_bytes"] / budget, 1.05, "share")
            report.at_most(f"read in a step / model, at {percent}%", read / setup.call_bytes, 0.62, "share")
        if foreseen and percent in _PREDICTED_AT:
            report.at_most(f"error of the predicted step, at {percent}%", abs(foreseen / seconds - 1), 0.10, "share")
            alone = max(ratio(streamed, race.disk_speed()) or 0, race.resident_seconds(job) or 0)
            if slowdown := ratio(race.least_beside_reader(job, streamed), alone):
                error = abs(foreseen * slowdown / seconds - 1)
                report.at_most(f"the same, given how reads slow the kernels, at {percent}%", error, 0.10, "share")
        if percent > 100:
            over = ratio(seconds, race.resident_seconds(job))
            report.at_most(f"step with all weights in the budget / resident, at {percent}%", over, 1.02)


def _predict(runner: Runner, disk_speed: float, compute_seconds: float) -> float:
    assert runner.offload is not None
    return predict_step(runner.offload.plan, disk_speed, compute_seconds=compute_seconds)
