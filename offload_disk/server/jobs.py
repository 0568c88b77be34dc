"""The server's jobs: admitting, saving and forgetting them, and what happens to the model while there are none.

All of this runs on the event loop. One thread prepares requests and looks after the idle model, so neither waits for a
running generation and they never overlap. Other threads save.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from fastapi import Request

from offload_disk.api import bottleneck, step_plan
from offload_disk.errors import ArgumentError
from offload_disk.generation.metadata import Result
from offload_disk.generation.model import Generation, LoadedModel
from offload_disk.generation.outputs import save_in
from offload_disk.generation.tasks import Task
from offload_disk.plan import bytes_by_place, format_size
from offload_disk.recipes.interfaces import Medium
from offload_disk.server import limits
from offload_disk.server.errors import ApiError
from offload_disk.server.fields import in_field_names, read_body
from offload_disk.server.job import Job, Saved, identity_of
from offload_disk.server.preparing import Preparer
from offload_disk.server.previews import Previews

_PLACES = {"in VRAM": ("device",), "in RAM": ("RAM",), "on disk": ("disk", "rows")}
_RELEASED = "The weights have left memory, since the server was idle. The next request reads them again."
_CLOSING = 503, "The server is shutting down.", "shutting_down"
_FULL = 429, "The queue is full. Try again when some jobs have ended.", "queue_full"


class Options(NamedTuple):
    folder: Path
    draws_seeds: bool = True  # for requests that have none
    idle_release: float | None = None  # seconds
    on_end: Callable[[Job], None] = lambda job: None


class Jobs:
    def __init__(self, model: LoadedModel, options: Options) -> None:
        self.model, self._options = model, options
        self.preparer, self.previews = Preparer(model, options.draws_seeds), Previews(model.pipe)
        self._preparing = ThreadPoolExecutor(1, "offload-disk-prepare")
        self._saving = ThreadPoolExecutor(2, "offload-disk-save")
        self._jobs: dict[str, Job] = {}  # oldest first
        self._running: dict[Job, asyncio.Task[None]] = {}
        self._admitted = 0  # also those that are being prepared
        self._busy_since = self._busy_seconds = 0.0
        self._resting: asyncio.Task[None] | None = None
        self._is_closing = self._is_released = self._has_results = False
        self._description = self._describe()

    def __iter__(self) -> Iterator[Job]:
        return iter(self._jobs.values())

    @property
    def weights(self) -> str:
        """Where they are, and what limits the speed."""
        return _RELEASED if self._is_released else self._description

    def get(self, job_id: str) -> Job:
        if job_id not in self._jobs:
            raise ApiError(404, "There is no such job. Its files, if it made any, are in the folder.", "not_found")
        return self._jobs[job_id]

    def forget(self, job: Job) -> None:
        job.stop()
        del self._jobs[job.id]

    async def start(self, request: Request, wanted: Medium | None = None, needs_image: bool = False) -> Job:
        self._check_room()
        async with read_body(request) as body:
            if needs_image and not body.images:
                raise ApiError(400, "Upload the image to edit.", param="image")
            self._check_room()
            self._enter()
            try:
                loop = asyncio.get_running_loop()
                return self._submit(*await loop.run_in_executor(self._preparing, self.preparer.prepare, body, wanted))
            except BaseException:
                self._leave()
                raise

    async def close(self) -> None:
        """Stops the unfinished jobs, and waits for those that are being saved."""
        self._is_closing = True
        for job in self._running:
            job.stop()
        await asyncio.gather(*self._running.values(), return_exceptions=True)
        if self._resting is not None:
            self._resting.cancel()
        for threads in self._preparing, self._saving:
            threads.shutdown(wait=False)

    def _check_room(self) -> None:
        if self._is_closing:
            raise ApiError(*_CLOSING)
        if self._admitted >= limits.UNFINISHED_JOBS:
            raise ApiError(*_FULL)

    def _enter(self) -> None:
        if not self._admitted:
            self._busy_since = time.monotonic()
            if self._resting is not None:
                self._resting.cancel()
        self._admitted += 1

    def _leave(self) -> None:
        self._admitted -= 1
        if not self._admitted and not self._is_closing:
            self._busy_seconds += time.monotonic() - self._busy_since
            self._resting = asyncio.create_task(self._rest())

    def _submit(self, job: Job, task: Task) -> Job:
        def on_step(step: int, steps: int, latents: torch.Tensor) -> None:
            grid = None if job.medium is Medium.SOUND else self.previews.grid(latents, job.size)
            job.progress = job.progress.after(step, steps, grid)

        if self._is_closing:
            raise ApiError(*_CLOSING)
        if sum(each.input_pixels for each in (job, *self._running)) > limits.WAITING_INPUT_PIXELS:
            raise ApiError(*_FULL)
        job.generation = self.model.submit(task, on_step)
        self._jobs[job.id], self._is_released = job, False
        self._running[job] = asyncio.create_task(self._finish(job, job.generation))
        return job

    async def _finish(self, job: Job, generation: Generation) -> None:
        loop, made = asyncio.get_running_loop(), asyncio.Event()
        generation.add_done_callback(lambda _: loop.call_soon_threadsafe(made.set))
        await made.wait()
        if (error := generation.exception()) is None:
            saving = loop.run_in_executor(self._saving, self._save, job, generation.result())
            await asyncio.wait([saving])
            if (error := saving.exception()) is None:
                job.saved, self._has_results = saving.result(), True
        job.error = None if error is None else self._explained(error)
        job.generation, job.progress, job.ended_at = None, job.progress._replace(grid=None), time.time()
        job.ended.set()
        del self._running[job]
        finished = sorted((each for each in self if each.ended_at), key=lambda each: each.ended_at or 0)
        for old in finished[: -limits.FINISHED_JOBS]:
            self.forget(old)
        self._leave()
        self._options.on_end(job)

    def _save(self, job: Job, results: list[Result]) -> list[Saved]:
        kind = job.fields.get("output_format")
        files = save_in(self._options.folder, results, kind and f".{kind}")
        if job.progress.grid is not None:
            self.previews.learn(job.progress.grid, results[0].clip.frames[0])
        return [Saved(file, identity_of(file), result.settings) for file, result in zip(files, results, strict=True)]

    def _explained(self, error: BaseException) -> ApiError:
        """Without the traceback, which would keep the job's tensors in memory."""
        if isinstance(error, CancelledError):
            return ApiError(*_CLOSING) if self._is_closing else ApiError(409, "The job was stopped.", "stopped")
        return ApiError(400 if isinstance(error, ArgumentError) else 500, in_field_names(str(error)), "failed")

    async def _rest(self) -> None:
        loop = asyncio.get_running_loop()
        self._description = await loop.run_in_executor(self._preparing, self._describe)
        if self._options.idle_release is not None and not self._is_released:
            await asyncio.sleep(self._options.idle_release)
            await loop.run_in_executor(self._preparing, self.model.offload.release)
            self._is_released = True

    def _describe(self) -> str:
        offload = self.model.offload
        components = bytes_by_place(step_plan(offload)).values()
        sizes = {name: sum(each[place] for each in components for place in places) for name, places in _PLACES.items()}
        text = f"Weights: {', '.join(f'{format_size(size)} {name}' for name, size in sizes.items() if size)}."
        if self._has_results:
            cause = bottleneck(offload, self._busy_seconds).replace("--steps", "steps")
            text += f" Limited by {cause[0].lower()}{cause[1:]}"
        return text
