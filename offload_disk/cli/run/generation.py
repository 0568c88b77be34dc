"""One rank's work: load the pipeline, offload it, and make its share of the outputs."""

import time
import warnings
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from offload_disk.api import Offload, enable_group_offload, low_memory_loading, offload_of, record_timeline
from offload_disk.cli.run.arguments import Calls
from offload_disk.cli.run.batches import in_batches, run_batch
from offload_disk.cli.run.decoding import can_tile, check_tiling, retry_in_tiles
from offload_disk.cli.run.metadata import results_of
from offload_disk.cli.run.outputs import Output
from offload_disk.cli.run.pending import PendingOutputs
from offload_disk.cli.run.ranks import Ranks
from offload_disk.cli.run.rehearsal import rehearse
from offload_disk.cli.run.results import clips_of
from offload_disk.cli.run.summary import spilled_bytes, summarize
from offload_disk.cli.sweeps import Job
from offload_disk.errors import OffloadError, OffloadWarning
from offload_disk.integrations.progress import one_bar
from offload_disk.recipes import loading
from offload_disk.recipes.conditioners import scale_ip_adapters
from offload_disk.recipes.failures import explained
from offload_disk.recipes.skeletons import store_in_fp8
from offload_disk.store import default_folder


@dataclass(frozen=True)
class Settings:
    calls: Calls
    offload_options: dict[str, Any]  # for `enable_group_offload`
    trace: Path | None


class Outcome(NamedTuple):
    summary: str | None  # None for a rank that had nothing to make
    errors: list[str]  # of the generations that failed


def generate(settings: Settings, outputs: Sequence[Output], ranks: Ranks) -> Outcome:
    started, started_at = time.monotonic(), time.time()
    pending = PendingOutputs(outputs)
    jobs = pending.resume()
    with ranks.first_on_each_machine():
        if jobs:
            pipe, offload = _set_up(settings, jobs[0])
    if not jobs:
        return Outcome(None, [])
    loaded = time.monotonic()
    trace = settings.trace
    if trace is not None and ranks.count > 1:
        trace = trace.with_stem(f"{trace.stem}-rank{ranks.rank}")
    with closing(offload), closing(pending):
        with nullcontext() if trace is None else record_timeline(offload, trace):
            errors = _make(pipe, offload, settings.calls, jobs, pending)
            finished = time.monotonic()
        spilled = spilled_bytes(settings.offload_options["offload_to_disk_path"], started_at)
        if len(errors) == len(jobs) and ranks.count == 1:
            raise errors[0]
        summary = summarize(offload, pipe.device, len(jobs), loaded - started, finished - loaded, spilled)
        return Outcome(summary, list(map(str, errors)))


def _set_up(settings: Settings, first_job: Job) -> tuple[Any, Offload]:
    recipe, request = settings.calls.recipe, settings.calls.request
    rehearse(settings.calls, first_job, settings.offload_options)
    loading.download(recipe)
    options = settings.offload_options
    # Offloaded like this, a model only records its casts. The pipeline's plan then writes each weight once.
    offload_early = partial(
        enable_group_offload,
        onload_device=options["onload_device"],
        offload_to_disk_path=options["offload_to_disk_path"] or default_folder(),
        io_backend=options["io_backend"],
        persistence_threshold=0,
        stage_checkpoint=False,
    )
    with low_memory_loading(options["offload_to_disk_path"]):
        pipe = loading.load(recipe, offload_early if options["compress"] else None)
    scale_ip_adapters(pipe, request.ip_adapter_scales)
    if request.vae_tiling:
        check_tiling(pipe)
    for part in recipe.denoisers if recipe.fp8 else ():
        if offload_of(denoiser := getattr(pipe, part.name)) is None:
            offload_early(denoiser)
        store_in_fp8(denoiser)
    offload = enable_group_offload(pipe, **options)
    if request.vae_tiling:
        pipe.vae.enable_tiling()
    elif can_tile(getattr(pipe, "vae", None)):
        retry_in_tiles(pipe.vae, offload.release)
    return pipe, offload


def _make(
    pipe: Any, offload: Offload, calls: Calls, jobs: Sequence[Job], pending: PendingOutputs
) -> list[OffloadError]:
    """Returns the errors of the jobs that failed."""
    errors: list[OffloadError] = []

    def finish(job: Job, outcome: Any) -> None:
        if isinstance(outcome, OffloadError):
            errors.append(outcome)
            if len(jobs) > 1:
                warnings.warn(f"Prompt {job.number} with seed {job.seed}: {outcome}", OffloadWarning, stacklevel=1)
            return
        with explained(f"Cannot make a file of what {calls.interface} returned"):
            clips = clips_of(outcome, pipe, calls, job)
        pending.add(job, results_of(calls, job, clips, pipe))

    with one_bar(pipe, len(jobs)):
        for batch in in_batches(calls, jobs):
            run_batch(pipe, offload, calls, batch, finish)
    return errors
