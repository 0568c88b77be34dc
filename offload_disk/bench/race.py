"""Modes take turns, one at a time and round after round, so that a slow minute slows them all."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from statistics import median
from typing import Any, NamedTuple

from offload_disk.bench import floor
from offload_disk.bench.models import Job
from offload_disk.bench.modes import RESIDENT, RESIDENT_HUGE
from offload_disk.bench.report import Report, Samples, progress, ratio, rounds
from offload_disk.bench.runner import Mode, Runner, Sample, Setup
from offload_disk.bench.worker import Worker
from offload_disk.errors import OffloadError
from offload_disk.plan import format_size

START, COLD, WARM = "start", "cold", "warm"


class Case(NamedTuple):
    mode: Mode
    job: Job
    kind: str = START


class Race(AbstractContextManager["Race"]):
    """At its end it reports the disk's speed, whether the bits were right, and any cache that was not as claimed."""

    def __init__(self, setup: Setup, report: Report, runner: type[Runner] = Runner) -> None:
        self.setup, self.report, self._runner = setup, report, runner
        self.samples: dict[Case, list[Sample]] = {}
        self.workers: dict[Mode, Worker] = {}
        self.beside_reader: dict[Job, list[floor.SideBySide]] = defaultdict(list)
        self._speeds: dict[str, list[float]] = defaultdict(list)
        self._plain_digests: dict[Job, str] = {}

    def __exit__(self, failure: object, *details: object) -> None:
        try:
            if not failure:
                self._conclude()
        finally:
            for mode in list(self.workers):
                self.leave(mode)

    def open(self, mode: Mode) -> Worker:
        """A fresh process for `mode`."""
        (folder := self.setup.scratch / mode.name).mkdir(exist_ok=True)
        self.workers[mode] = self._runner.in_worker(self.setup, mode, folder)
        return self.workers[mode]

    def enter(self, mode: Mode, job: Job, cold: bool = False) -> None:
        """Take a fresh process to its first output, with other inputs than this mode's last start had."""
        self.open(mode)
        case = Case(mode, job)
        self.take(case, Runner.once, job._replace(seed=-len(self.samples.get(case, ()))), cold)

    def leave(self, mode: Mode) -> None:
        """A compressed copy is kept, as a user's is. The peers write their files at every start."""
        if worker := self.workers.pop(mode, None):
            worker.close()
            if mode.peer:
                shutil.rmtree(self.setup.scratch / mode.name)

    def take(self, case: Case, method: Callable[..., Sample], *arguments: Any) -> None:
        """Add a sample. A peer that fails gets a note and leaves."""
        mode = case.mode
        if mode not in self.workers:
            return
        try:
            sample = self.workers[mode].call(method, *arguments)
        except OffloadError as error:
            if not mode.peer:
                raise
            self.report.note(str(error))
            return self.leave(mode)
        self.samples.setdefault(case, []).append(sample)
        if mode == RESIDENT:
            self._plain_digests |= sample.digests
        progress(f"  {mode.name}, {case.kind}: {sample.seconds:.3g} s, read {format_size(round(sample.disk_bytes))}")

    def run_starts(self, modes: Sequence[Mode], job: Job) -> None:
        for mode in rounds(modes, self.setup.repeats):
            self.enter(mode, job, cold=True)
            self.leave(mode)

    def run_turns(self, modes: Sequence[Mode], jobs: Sequence[Job], kind: str, with_floor: bool = False) -> None:
        for number in range(self.setup.repeats):
            if with_floor:
                self.measure_floor()
            for job in jobs:
                progress(f"round {number + 1} of {self.setup.repeats}, {job.tokens} tokens")
                for mode in modes[:: -1 if number % 2 else 1]:
                    self.take(Case(mode, job, kind if mode.offloads else WARM), Runner.turn, job, kind == COLD)
                if with_floor:
                    self.measure_beside_reader(job)

    def measure_floor(self) -> None:
        for reader, measure in (("fio", floor.fio_pass), ("direct reads", floor.direct_read_speed)):
            if speed := measure(self.setup.shards):
                self._speeds[reader].append(speed)

    def measure_beside_reader(self, job: Job, method: Callable[..., Sample] = Runner.turn) -> None:
        if worker := self.workers.get(RESIDENT_HUGE) or self.workers.get(RESIDENT):
            both = floor.side_by_side(self.setup.shards, lambda: worker.call(method, job, False).seconds)
            self.beside_reader[job].append(both)

    def least_beside_reader(self, job: Job, nbytes: float, kind: str = WARM) -> float | None:
        """What the resident model and a plain read of `nbytes` take together, where they slow each other."""
        speed, resident = self.disk_speed(), self.resident_seconds(job, kind)
        if not (speed and resident and self.beside_reader[job]):
            return None
        both = floor.SideBySide(*map(median, zip(*self.beside_reader[job], strict=True)))
        return both.least_step(nbytes, alone=floor.SideBySide(speed, resident))

    def disk_speed(self) -> float | None:
        return max(map(median, self._speeds.values()), default=None)

    def resident_seconds(self, job: Job, kind: str = WARM) -> float | None:
        both = (self.median(Case(mode, job, kind)) for mode in (RESIDENT, RESIDENT_HUGE))
        return min(filter(None, both), default=None)

    def figures(self, case: Case, figure: str = "seconds") -> Samples | None:
        return Samples([getattr(each, figure) for each in self.samples[case]]) if case in self.samples else None

    def median(self, case: Case, figure: str = "seconds") -> float | None:
        return figures.median if (figures := self.figures(case, figure)) else None

    def time_ratio(self, case: Case, other: Mode) -> float | None:
        return ratio(self.median(case), self.median(case._replace(mode=other)))

    def row(self, case: Case, timed: str = "step") -> dict[str, Any]:
        return {
            "mode": case.mode.name,
            f"{timed}_seconds": self.figures(case),
            "read_bytes": self.median(case, "disk_bytes"),
            "peak_rss_bytes": max(sample.peak_rss_bytes for sample in self.samples[case]),
            "same_bits": self._has_same_bits(case),
        }

    def _has_same_bits(self, case: Case) -> bool | None:
        """Whether every output equals the plain model's. None if that one did not run."""
        plain = self._plain_digests.items()
        return all(sample.digests.items() <= plain for sample in self.samples[case]) if plain else None

    def _conclude(self) -> None:
        # Modes take different numbers of steps. The plain model takes those that only the others have taken.
        jobs = {job for samples in self.samples.values() for sample in samples for job in sample.digests}
        if self._plain_digests and (missing := jobs - self._plain_digests.keys()):
            if RESIDENT not in self.workers:
                self.enter(RESIDENT, next(iter(missing)))
            self._plain_digests |= self.workers[RESIDENT].call(self._runner.digests, missing)
        if self._speeds:
            self.report.tables["disk"] = [{"reader": key, "speed": Samples(each)} for key, each in self._speeds.items()]
        for case in self.samples:
            if case.mode.offloads and not case.mode.peer and self.report.same_bits is not False:
                self.report.same_bits = self._has_same_bits(case)
            self._check_cache(case)

    def _check_cache(self, case: Case) -> None:
        name, samples, model_bytes = case.mode.name, self.samples[case], self.setup.model_bytes
        expected = model_bytes if case.mode.peer else min(model_bytes, samples[0].streamed_bytes)
        # A pipeline's step leaves out the VAE's encoder and most rows of the embedding table.
        if case.kind == COLD and min(sample.disk_bytes for sample in samples) < 0.7 * expected:
            self.report.note(f"{name} may not have run cold: the kernel counted too few reads from the disk.")
        if case.kind == WARM and max(sample.disk_bytes for sample in samples) > 0.1 * model_bytes:
            self.report.note(f"{name} read from the disk in a turn that should have been served from RAM.")
