"""One accepted request, from its place in the queue to its files."""

import asyncio
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from offload_disk.generation.model import Generation
from offload_disk.recipes.interfaces import Medium
from offload_disk.server.errors import ApiError

_SMOOTHING = 0.3  # the weight of the last step in the time of a step, which changes as other jobs come and go


class Progress(NamedTuple):
    step: int = 0
    steps: int = 0
    time: float = 0.0  # of the step's end, on the monotonic clock
    step_seconds: float | None = None
    grid: np.ndarray | None = None  # of latents, for a preview

    def after(self, step: int, steps: int, grid: np.ndarray | None) -> "Progress":
        now, seconds = time.monotonic(), None
        if step == self.step + 1 > 1:  # the count may start again
            last = now - self.time
            seconds = _SMOOTHING * last + (1 - _SMOOTHING) * (self.step_seconds or last)
        return Progress(step, max(step, steps), now, seconds, grid)

    @property
    def seconds_left(self) -> float | None:
        """Until the last step has ended."""
        if self.step_seconds is None:
            return None
        return (self.steps - self.step) * self.step_seconds - min(time.monotonic() - self.time, self.step_seconds)


class Saved(NamedTuple):
    file: Path
    identity: tuple[int, int, int]
    metadata: Mapping[str, str]

    def checked_file(self) -> Path:
        """Once the user has removed a result, another file may take its name."""
        if not self.file.is_file() or identity_of(self.file) != self.identity:
            raise ApiError(404, f"{self.file.name} has been removed or changed.", "not_found")
        return self.file


@dataclass(eq=False)
class Job:
    """The generation's thread writes `progress` and adds to `warnings`. `Jobs` writes the rest, on the event loop."""

    medium: Medium
    fields: dict[str, Any]  # with which the request can be made again
    size: tuple[int, int] | None  # of the result, as far as it is known beforehand
    input_names: list[str]
    input_pixels: int
    warnings: list[str]
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    created_at: float = field(default_factory=time.time)
    ended_at: float | None = None
    progress: Progress = field(default_factory=Progress)
    generation: Generation | None = None  # until it has ended
    saved: list[Saved] = field(default_factory=list)
    error: ApiError | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def status(self) -> Literal["queued", "in_progress", "completed", "failed"]:
        if self.ended_at is None:
            return "in_progress" if self.progress.step else "queued"
        return "failed" if self.error else "completed"

    def stop(self) -> None:
        if self.generation is not None:
            self.generation.stop()


def identity_of(file: Path) -> tuple[int, int, int]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
