"""One job, from its seed to its results.

A task works on a copy of the pipeline that shares only the models. Whatever it sets there is its own, so tasks with
different settings still share each read of the weights.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from offload_disk.activations.repeating import is_out_of_memory
from offload_disk.errors import OffloadError
from offload_disk.generation.arguments import Calls
from offload_disk.generation.long_prompts import reporting_cut_prompts
from offload_disk.generation.metadata import Result, results_of
from offload_disk.generation.overflow import checking_generation
from offload_disk.generation.request import Job
from offload_disk.generation.results import clips_of
from offload_disk.integrations.pipelines import copy_for_a_call, driven_by, observing_steps
from offload_disk.recipes.failures import explained
from offload_disk.recipes.interfaces import put
from offload_disk.recipes.loading import as_class_of
from offload_disk.recipes.loras import adapter_name

OnStep = Callable[[int, int, torch.Tensor], Any]
"""Is shown the number of finished steps, the number of all steps, and a copy of the latents."""


@dataclass(frozen=True)
class Task:
    calls: Calls
    job: Job
    on_step: OnStep | None = None

    @property
    def adapters(self) -> dict[str, float] | None:
        """The scales that the models must have while it runs."""
        return {adapter_name(number): scale for number, scale in enumerate(self.job.lora_scales, 1)} or None

    def __call__(self, loaded: Any) -> list[Result]:
        """Each try starts from the seed, so the result does not depend on how many there were."""
        calls, job = self.calls, self.job
        torch.manual_seed(job.seed)  # for the noise that some pipelines draw without the generator
        pipe = self.own_pipeline(loaded)
        with reporting_cut_prompts(pipe, calls.value_of("max_sequence_length"), calls.warn):
            returned = self._call(pipe, calls.keywords(job, pipe))
        with explained(f"Cannot make a file of what {calls.interface} returned"):
            clips = clips_of(returned, pipe, calls, job)
        return results_of(calls, job, clips, pipe)

    def own_pipeline(self, loaded: Any) -> Any:
        pipe = as_class_of(self.calls.recipe, copy_for_a_call(loaded))
        if (scale := self.calls.guider_scale(self.job)) is not None:
            _set_guiders(pipe, scale)
        return pipe

    def explanation(self, error: BaseException, loaded: Any) -> OffloadError:
        """What to tell the user of an exception that this task has raised."""
        if isinstance(error, OffloadError) and not isinstance(error, torch.OutOfMemoryError):
            return error
        interface, doubt = self.calls.interface, self.calls.doubt(self.job)
        if interface.is_modular and (absent := [n for n in interface.components if getattr(loaded, n) is None]):
            doubt = f"it has no {', '.join(absent)} (see --component)"
        try:
            if is_out_of_memory(error):
                is_automatic = self.calls.request.together in ("auto", 1)
                flags = "--size, --frames or --count" if is_automatic else "--together or --size"
                raise OffloadError(
                    f"The generation ran out of memory. Lower {flags}, or the memory budgets."
                ) from error
            with explained(f"{interface} failed{f', perhaps because {doubt}' if doubt else ''}"):
                raise error
        except OffloadError as explanation:
            return explanation

    def _call(self, pipe: Any, keywords: dict[str, Any]) -> Any:
        def show(step: int, latents: torch.Tensor) -> None:
            assert self.on_step is not None
            self.on_step(step, _number_of_steps(pipe.scheduler), latents)

        observing = nullcontext() if self.on_step is None else observing_steps(pipe, show)
        with driven_by(pipe), checking_generation(pipe, self.calls.recipe), observing:
            return pipe(**keywords)


def _set_guiders(pipe: Any, scale: float) -> None:
    """A second denoiser has a guider of its own. One that the checkpoint has turned off is turned on."""
    for name, guider in pipe.components.items():
        if name.startswith("guider") and guider is not None:
            with explained(f"Cannot set --guidance on {type(guider).__name__}"):
                new = guider.new(guidance_scale=scale)
            new.enable()
            put(pipe, **{name: new})


def _number_of_steps(scheduler: Any) -> int:
    """A generation that starts from an image leaves out the first ones."""
    calls = len(scheduler.timesteps) - (getattr(scheduler, "begin_index", None) or 0)
    return -(-calls // int(getattr(scheduler, "order", 1)))
