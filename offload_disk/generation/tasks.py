"""One job, from its seed to its results.

A task works on a copy of the pipeline that shares only the models. Whatever it sets there is its own, so tasks with
different settings still share each read of the weights.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from offload_disk.activations.budget import recording_chunks
from offload_disk.activations.repeating import is_out_of_memory
from offload_disk.errors import OffloadError
from offload_disk.generation.arguments import Calls
from offload_disk.generation.clip_prompts import ClipPrompts
from offload_disk.generation.estimates import Estimates
from offload_disk.generation.long_prompts import reporting_cut_prompts
from offload_disk.generation.media import Clip
from offload_disk.generation.metadata import Result, results_of
from offload_disk.generation.overflow import checking_generation
from offload_disk.generation.request import Job
from offload_disk.generation.results import clips_of
from offload_disk.generation.samplers import Sampling
from offload_disk.generation.schedulers import scheduler_for
from offload_disk.generation.upscaling import InLatents, InPixels
from offload_disk.integrations.methods import intercepted
from offload_disk.integrations.pipelines import copy_for_a_call, driven_by, is_pipeline, observing_steps
from offload_disk.recipes.failures import explained
from offload_disk.recipes.interfaces import put
from offload_disk.recipes.loading import as_class_of
from offload_disk.recipes.loras import adapter_name
from offload_disk.recipes.recipe import Recipe

OnStep = Callable[[int, int, torch.Tensor], Any]
"""Is shown the numbers of finished and of all steps of a stage, and an estimate of the finished latents."""


@dataclass(frozen=True)
class Task:
    calls: Calls
    job: Job
    on_step: OnStep | None = None
    upsampling: Any = None  # the pipeline of the model's latent upsampler

    @property
    def adapters(self) -> dict[str, float] | None:
        """The scales that the models must have while it runs."""
        return {adapter_name(number): scale for number, scale in enumerate(self.job.lora_scales, 1)} or None

    def __call__(self, loaded: Any) -> list[Result]:
        """Each try starts from the seed, so the result does not depend on how many there were."""
        calls, job, upscaling = self.calls, self.job, self.calls.upscaling
        torch.manual_seed(job.seed)  # for the noise that some pipelines draw without the generator
        pipe = self.own_pipeline(loaded)
        prompts = ClipPrompts(pipe) if calls.weighs_prompts else None
        keywords = calls.keywords(job, pipe)
        with recording_chunks() as chunks:
            if isinstance(upscaling, InLatents):
                latents = self._call(pipe, prompts, keywords | {"output_type": "latent"})
                sampling = upscaling.sampling(calls.sampling, pipe.scheduler)
                pipe = self.own_pipeline(loaded, sampling=sampling)
                keywords = upscaling.keywords(keywords, latents, self.upsampling, sampling)
            clips = self._clips(pipe, prompts, keywords)
            if isinstance(upscaling, InPixels):
                for index, clip in enumerate(clips):
                    second = self.own_pipeline(loaded, upscaling.recipe)
                    [large] = self._clips(second, prompts, upscaling.keywords(calls.keywords(job, pipe), clip, second))
                    clips[index] = replace(clip, frames=large.frames)
        return results_of(
            calls, job, clips, pipe, has_weighted_prompt=prompts is not None and prompts.has_acted, chunks=chunks
        )

    def own_pipeline(self, loaded: Any, recipe: Recipe | None = None, sampling: Sampling | None = None) -> Any:
        """`recipe` and `sampling` are those of a second stage."""
        pipe = as_class_of(recipe or self.calls.recipe, copy_for_a_call(loaded))
        if sampling := sampling or self.calls.sampling:
            _set_scheduler(pipe, sampling)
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

    def _clips(self, pipe: Any, prompts: ClipPrompts | None, keywords: dict[str, Any]) -> list[Clip]:
        returned = self._call(pipe, prompts, keywords)
        with explained(f"Cannot make a file of what {type(pipe).__name__} returned"):
            return clips_of(returned, pipe, self.calls, self.job)

    def _call(self, pipe: Any, prompts: ClipPrompts | None, keywords: dict[str, Any]) -> Any:
        calls, on_step = self.calls, self.on_step
        with ExitStack() as stack:
            stack.enter_context(driven_by(pipe))
            stack.enter_context(reporting_cut_prompts(pipe, calls.value_of("max_sequence_length"), calls.warn))
            if prompts is not None:
                stack.enter_context(intercepted(pipe, "encode_prompt", prompts))
            stack.enter_context(checking_generation(pipe, calls.recipe))
            if on_step is not None:
                estimate = Estimates(getattr(pipe, "scheduler", None))
                stack.enter_context(observing_steps(pipe, lambda step, x: on_step(step, _steps(pipe), estimate(x))))
            return pipe(**keywords)


def _set_scheduler(pipe: Any, sampling: Sampling) -> None:
    """A combined pipeline leaves the denoising to an inner one."""
    own = pipe.scheduler
    new = scheduler_for(sampling, own)
    for owner in (pipe, *filter(is_pipeline, vars(pipe).values())) if new is not own else ():
        if getattr(owner, "scheduler", None) is own:
            put(owner, scheduler=new)


def _set_guiders(pipe: Any, scale: float) -> None:
    """A second denoiser has a guider of its own. One that the checkpoint has turned off is turned on."""
    for name, guider in pipe.components.items():
        if name.startswith("guider") and guider is not None:
            with explained(f"Cannot set --guidance on {type(guider).__name__}"):
                new = guider.new(guidance_scale=scale)
            new.enable()
            put(pipe, **{name: new})


def _steps(pipe: Any) -> int:
    """A generation that starts from an image leaves out the first ones."""
    scheduler = pipe.scheduler
    calls = len(scheduler.timesteps) - (getattr(scheduler, "begin_index", None) or 0)
    return -(-calls // int(getattr(scheduler, "order", 1)))
