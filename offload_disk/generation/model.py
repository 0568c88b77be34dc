"""A pipeline that is loaded and offloaded once, and then makes any number of generations."""

import gc
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from offload_disk.api import Offload, enable_group_offload, holds_less_after, low_memory_loading, offload_of, run_tasks
from offload_disk.api.submitting import Submitted
from offload_disk.api.tasks import stop_tasks, submit_task
from offload_disk.errors import ArgumentError, OffloadError
from offload_disk.generation.arguments import Calls
from offload_disk.generation.long_prompts import watching_tokenizers
from offload_disk.generation.metadata import Result
from offload_disk.generation.overflow import checking_autoencoders
from offload_disk.generation.rehearsal import empty_pipeline, rehearse
from offload_disk.generation.request import Job, Request
from offload_disk.generation.settings import Settings, defaults_of
from offload_disk.generation.tasks import OnStep, Task
from offload_disk.recipes import loading
from offload_disk.recipes.conditioners import scale_ip_adapters
from offload_disk.recipes.loras import scale_loras
from offload_disk.recipes.recipe import Recipe
from offload_disk.recipes.skeletons import store_in_fp8
from offload_disk.store import default_folder

_MOST_RETRIES = 4  # of one job that runs out of device memory


class Generation(Future[list[Result]]):
    """The `Future` of a submitted task, through all of its tries."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._lock = threading.RLock()
        self._is_stopped = False
        self._try: Submitted | None = None

    def stop(self) -> None:
        """End it, whether it waits or runs. Unless it was finished already, `result` raises `CancelledError`."""
        with self._lock:
            self._is_stopped = True
            if (submitted := self._try) is not None:  # `end` clears it without the lock
                submitted.stop()

    def follow(self, submitted: Submitted) -> None:
        with self._lock:
            self._try = submitted
            if self._is_stopped:
                submitted.stop()

    def end(self, outcome: list[Result] | BaseException) -> None:
        self._try = None  # its callback refers to this object, and a cycle would keep the pictures in memory
        self.set_exception(outcome) if isinstance(outcome, BaseException) else self.set_result(outcome)


class LoadedModel:
    def __init__(
        self, recipe: Recipe, request: Request, offload_options: dict[str, Any], first_task: Task | None = None
    ) -> None:
        """Download, load and offload. What can be refused without the weights is refused before that.

        Args:
            recipe: What `request.choices` resolves to.
            request: Its settings are the defaults of `prepare`.
            offload_options: For `enable_group_offload`.
            first_task: Is tried on the empty pipeline.
        """
        self.recipe, self.request = recipe, request
        self._empty = empty_pipeline(recipe, offload_options)
        self._rehearsing = threading.Lock()  # a tokenizer serves one thread at a time
        if self._empty is not None:
            request.acceleration.apply(self._empty)
        if self._empty is not None and request.vae_tiling:
            _check_tiling(self._empty)
        if self._empty is not None and first_task is not None:
            rehearse(first_task, self._empty)
        self.pipe, self.offload = _load(recipe, request, offload_options)
        self._upsampling = _load_upsampling(recipe, self.pipe, offload_options)
        self.offload.together = request.together
        self._checks = ExitStack()
        self._checks.enter_context(checking_autoencoders(self.pipe, recipe))
        self._checks.enter_context(watching_tokenizers(self.pipe))

    def close(self) -> None:
        """Stops what was submitted."""
        stop_tasks(self.offload)
        self._checks.close()
        if self._upsampling is not None and (handle := offload_of(self._upsampling)):
            handle.close()
        self.offload.close()

    def defaults(self) -> dict[str, Any]:
        """The fields of `Settings` that this model takes, each with its default or None."""
        return defaults_of(self.recipe, self.request, self.pipe)

    def prepare(self, settings: Settings, on_warning: Callable[[str], None] | None = None) -> Task:
        """Read the input files, and raise `ArgumentError` for what the pipeline cannot take. For any thread.

        `on_warning` hears, now or while the task runs, of what has no effect, such as the end of a long prompt.
        """
        request = settings.applied_to(self.request)
        calls = Calls(self.recipe.for_arguments(request.choices), request, on_warning)
        if len(calls.jobs) > 1:
            raise ArgumentError(f"These settings make {len(calls.jobs)} generations. Give one value of each.")
        task = Task(calls, calls.jobs[0])
        # Rehearsing a modular pipeline hooks every module of the process, also those that are running.
        if self._empty is not None and not calls.interface.is_modular:
            with self._rehearsing:
                rehearse(task, self._empty)
        return task

    def submit(self, task: Task, on_step: OnStep | None = None) -> Generation:
        """Queue a task, from any thread. It joins the running ones at their next step, and fails by `OffloadError`."""
        generation = Generation()
        self._submit(replace(task, on_step=on_step, upsampling=self._upsampling), generation, _MOST_RETRIES)
        return generation

    def run(self, tasks: Sequence[Task], on_done: Callable[[Job, list[Result] | OffloadError], None]) -> None:
        """Make these in the calling thread. `on_done` gets each job as soon as it has ended."""
        batches: dict[tuple[float, ...], list[Task]] = {}
        for task in tasks:
            batches.setdefault(task.job.lora_scales, []).append(replace(task, upsampling=self._upsampling))
        for scales, batch in batches.items():
            scale_loras(self.pipe, self.recipe.loras, scales)
            self._run(batch, self.request.together, on_done, _MOST_RETRIES)

    def _run(
        self, tasks: Sequence[Task], together: int | Literal["auto"], on_done: Callable[[Job, Any], None], retries: int
    ) -> None:
        def finish(index: int, outcome: Any) -> None:
            task = tasks[index]
            if not isinstance(outcome, Exception):
                on_done(task.job, outcome)
            elif retries and self._makes_room(task, outcome):
                self._run([task], 1, on_done, retries - 1)
            else:
                on_done(task.job, task.explanation(outcome, self.pipe))

        run_tasks(self.pipe, tasks, together, finish, seeded=True)

    def _submit(self, task: Task, generation: Generation, retries: int) -> None:
        def finish(submitted: Future[Any]) -> None:
            error = CancelledError() if submitted.cancelled() else submitted.exception()
            try:
                if error is None or isinstance(error, CancelledError) or not isinstance(error, Exception):
                    generation.end(error or submitted.result())
                elif retries and self._makes_room(task, error):
                    self._submit(task, generation, retries - 1)
                else:
                    generation.end(task.explanation(error, self.pipe))
            except Exception as failure:  # a `Future` only logs what its callback raises
                generation.end(failure)

        submitted = submit_task(self.offload, task, task.adapters)
        generation.follow(submitted)
        submitted.add_done_callback(finish)

    def _makes_room(self, task: Task, error: Exception) -> bool:
        """Whether another try is worth it."""
        if not isinstance(error, RuntimeError) or not holds_less_after(self.offload, error):
            return False
        task.calls.warn("The device ran out of memory, so this generation starts again with fewer weights on it.")
        gc.collect()
        self.offload.release()
        return True


def _load(recipe: Recipe, request: Request, options: dict[str, Any]) -> tuple[Any, Offload]:
    loading.download(recipe)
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
        _check_tiling(pipe)
    for part in recipe.denoisers if recipe.fp8 else ():
        if offload_of(denoiser := getattr(pipe, part.name)) is None:
            offload_early(denoiser)
        store_in_fp8(denoiser)
    request.acceleration.apply(pipe)
    offload = enable_group_offload(pipe, **options)
    if request.vae_tiling:
        pipe.vae.enable_tiling()
    return pipe, offload


def _check_tiling(pipe: Any) -> None:
    # diffusers gives `enable_tiling` to every autoencoder, and `use_tiling` to those where it works.
    vae = getattr(pipe, "vae", None)
    if not (hasattr(vae, "enable_tiling") and hasattr(vae, "use_tiling")):
        raise ArgumentError(f"--vae-tiling: this {type(pipe).__name__} has no VAE that decodes in tiles.")


def _load_upsampling(recipe: Recipe, pipe: Any, options: dict[str, Any]) -> Any:
    """It has the VAE in common with `pipe`, and so the two share their budgets."""
    with low_memory_loading(options["offload_to_disk_path"]):
        upsampling = loading.load_upsampling(recipe, getattr(pipe, "vae", None))
    if upsampling is not None:
        excluded = [name for name in options["exclude_modules"] if name in upsampling.components]
        options = {**options, "exclude_modules": excluded}
        enable_group_offload(upsampling, **options)
    return upsampling
