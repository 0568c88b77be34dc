"""One rank's work: load the model, and make its share of the outputs."""

import time
import warnings
from collections.abc import Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from offload_disk.api import record_timeline
from offload_disk.cli.run.pending import PendingOutputs
from offload_disk.cli.run.ranks import Ranks
from offload_disk.cli.run.summary import spilled_bytes, summarize
from offload_disk.errors import OffloadError, OffloadWarning
from offload_disk.generation.arguments import Calls
from offload_disk.generation.metadata import Result
from offload_disk.generation.model import LoadedModel
from offload_disk.generation.outputs import Output
from offload_disk.generation.request import Job
from offload_disk.generation.tasks import Task
from offload_disk.integrations.progress import one_bar


class Outcome(NamedTuple):
    summary: str | None  # None for a rank that had nothing to make
    errors: list[str]  # of the generations that failed


def generate(
    calls: Calls, outputs: Sequence[Output], offload_options: dict[str, Any], trace: Path | None, ranks: Ranks
) -> Outcome:
    started, started_at = time.monotonic(), time.time()
    pending = PendingOutputs(outputs)
    tasks = [Task(calls, job) for job in pending.resume()]
    with ranks.first_on_each_machine():
        if tasks:
            model = LoadedModel(calls.recipe, calls.request, offload_options, first_task=tasks[0])
    if not tasks:
        return Outcome(None, [])
    loaded = time.monotonic()
    if trace is not None and ranks.count > 1:
        trace = trace.with_stem(f"{trace.stem}-rank{ranks.rank}")
    with closing(model), closing(pending):
        with nullcontext() if trace is None else record_timeline(model.offload, trace):
            errors = _make(model, tasks, pending)
            finished = time.monotonic()
        spilled = spilled_bytes(offload_options["offload_to_disk_path"], started_at)
        if len(errors) == len(tasks) and ranks.count == 1:
            raise errors[0]
        times, advice = (loaded - started, finished - loaded), model.request.acceleration.advice(model.pipe)
        summary = summarize(model.offload, model.pipe.device, len(tasks), *times, spilled, advice)
        return Outcome(summary, list(map(str, errors)))


def _make(model: LoadedModel, tasks: Sequence[Task], pending: PendingOutputs) -> list[OffloadError]:
    """Returns the errors of the jobs that failed."""
    errors: list[OffloadError] = []

    def finish(job: Job, outcome: list[Result] | OffloadError) -> None:
        if not isinstance(outcome, OffloadError):
            return pending.add(job, outcome)
        errors.append(outcome)
        if len(tasks) > 1:
            warnings.warn(f"Prompt {job.number} with seed {job.seed}: {outcome}", OffloadWarning, stacklevel=1)

    with one_bar(model.pipe, len(tasks)):
        model.run(tasks, finish)
    return errors
