"""Run a batch: calls that differ only in their keywords, and can therefore share a read of the weights."""

import gc
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch

from offload_disk.api import Offload, holds_less_after, run_tasks
from offload_disk.cli.run.arguments import Calls
from offload_disk.cli.run.decoding import is_out_of_memory
from offload_disk.cli.run.long_prompts import warning_of_cut_prompts
from offload_disk.cli.run.overflow import checking_autoencoders, checking_generation
from offload_disk.cli.sweeps import Job
from offload_disk.errors import OffloadError, OffloadWarning
from offload_disk.recipes.failures import explained
from offload_disk.recipes.interfaces import put
from offload_disk.recipes.loras import scale_loras

_MOST_RETRIES = 4  # of one job that runs out of device memory


def in_batches(calls: Calls, jobs: Sequence[Job]) -> list[list[Job]]:
    """By what is set on the pipeline and not passed to it."""
    batches: dict[Any, list[Job]] = {}
    for job in jobs:
        batches.setdefault((job.lora_scales, calls.guider_scale(job)), []).append(job)
    return list(batches.values())


def run_batch(
    pipe: Any, offload: Offload, calls: Calls, jobs: Sequence[Job], on_done: Callable[[Job, Any], None]
) -> None:
    """`on_done` gets each job as soon as it has ended, with what the pipeline returned or an `OffloadError`."""
    scale_loras(pipe, calls.recipe.loras, jobs[0].lora_scales)
    if (scale := calls.guider_scale(jobs[0])) is not None:
        _set_guiders(pipe, scale)

    def finish(index: int, outcome: Any) -> None:
        outcome = _after_retries(pipe, offload, calls, jobs[index], outcome)
        on_done(jobs[index], _explanation(pipe, calls, outcome) if isinstance(outcome, Exception) else outcome)

    with checking_autoencoders(pipe, calls.recipe), warning_of_cut_prompts(pipe, calls.value_of("max_sequence_length")):
        _start(pipe, calls, jobs, calls.request.together, finish)


def _start(
    pipe: Any, calls: Calls, jobs: Sequence[Job], together: int | Literal["auto"], on_done: Callable[[int, Any], None]
) -> None:
    """`on_done` gets each job's index, with what the pipeline returned or raised."""
    run_tasks(pipe, [partial(_run, calls, job) for job in jobs], together, on_done, seeded=True)


def _set_guiders(pipe: Any, scale: float) -> None:
    """A second denoiser has a guider of its own. One that the checkpoint has turned off is turned on."""
    for name, guider in pipe.components.items():
        if name.startswith("guider") and guider is not None:
            with explained(f"Cannot set --guidance on {type(guider).__name__}"):
                new = guider.new(guidance_scale=scale)
            new.enable()
            put(pipe, **{name: new})


def _run(calls: Calls, job: Job, pipe: Any) -> Any:
    """Each try starts from the seed, so the result does not depend on how many there were."""
    torch.manual_seed(job.seed)  # for the noise that some pipelines draw without the generator
    with checking_generation(pipe, calls.recipe):
        return pipe(**calls.keywords(job, pipe))


def _after_retries(pipe: Any, offload: Offload, calls: Calls, job: Job, outcome: Any) -> Any:
    for _ in range(_MOST_RETRIES):
        if not isinstance(outcome, RuntimeError) or not holds_less_after(offload, outcome):
            break
        message = "The device ran out of memory, so this generation starts again with fewer weights on it."
        warnings.warn(message, OffloadWarning, stacklevel=1)
        gc.collect()
        offload.release()
        outcomes: dict[int, Any] = {}
        _start(pipe, calls, [job], 1, outcomes.__setitem__)
        outcome = outcomes[0]
    return outcome


def _explanation(pipe: Any, calls: Calls, error: Exception) -> OffloadError:
    if isinstance(error, OffloadError) and not isinstance(error, torch.OutOfMemoryError):
        return error
    doubt = calls.doubt
    if calls.interface.is_modular and (absent := [n for n in calls.interface.components if getattr(pipe, n) is None]):
        doubt = f"it has no {', '.join(absent)} (see --component)"
    try:
        if isinstance(error, RuntimeError | MemoryError) and is_out_of_memory(error):
            flags = "--size, --frames or --count" if calls.request.together in ("auto", 1) else "--together or --size"
            raise OffloadError(f"The generation ran out of memory. Lower {flags}, or the memory budgets.") from error
        with explained(f"{type(pipe).__name__} failed{f', perhaps because {doubt}' if doubt else ''}"):
            raise error
    except OffloadError as explanation:
        return explanation
