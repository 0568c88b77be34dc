"""What the runtime measures: bytes moved, memory held, and where the time goes."""

import os
import weakref
from collections import deque
from collections.abc import Callable
from enum import IntEnum
from typing import Any, TypeVar

import torch

from offload_disk.locks import fork_safe_lock
from offload_disk.torch_private import is_profiling, profiler_label

Moment = Any
"""A `time.monotonic()`, or a timing event on a stream. The host runs ahead of a device, so events are read later."""

_Result = TypeVar("_Result")
_MOST_PENDING = 256
_BUS_SAMPLE = 16  # one copy in this many is timed


class Track(IntEnum):
    """The rows of a timeline."""

    DISK = 1
    COPY = 2
    COMPUTE = 3
    STALL = 4


class Stopwatch:
    """Adds up intervals. It never waits for a device: an interval counts once its stream has got past it."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._nbytes = 0
        self._pending: deque[tuple[Moment, Moment, int]] = deque()
        self._lock = fork_safe_lock()
        self._pid = os.getpid()

    def add(self, start: Moment, end: Moment, nbytes: int = 0) -> None:
        """Record an interval in which `nbytes` were moved. Only one thread at a time may call this."""
        if isinstance(start, float):
            self._seconds += end - start
            self._nbytes += nbytes
            return
        self._pending.append((start, end, nbytes))
        if len(self._pending) > _MOST_PENDING:
            self._collect()

    @property
    def seconds(self) -> float:
        self._collect()
        return self._seconds

    def seconds_for(self, nbytes: int) -> float:
        """How long `nbytes` take at the rate seen so far."""
        seconds = self.seconds
        return nbytes * seconds / self._nbytes if self._nbytes else 0.0

    def _collect(self) -> None:
        if self._pid != os.getpid():  # a forked child cannot query the device
            return
        with self._lock:
            while self._pending and self._pending[0][1].query():
                start, end, nbytes = self._pending.popleft()
                self._seconds += start.elapsed_time(end) / 1000
                self._nbytes += nbytes


class Gauge:
    """The bytes held in one tier: a fixed amount, and the tracked buffers for as long as they live."""

    def __init__(self) -> None:
        self.peak = 0
        self._fixed = 0
        self._buffers = 0
        self._lock = fork_safe_lock()

    @property
    def now(self) -> int:
        return self._fixed + self._buffers

    def fix(self, nbytes: int) -> None:
        self._fixed = nbytes
        self.add(0)

    def track(self, buffer: torch.Tensor) -> torch.Tensor:
        self.add(buffer.nbytes)
        weakref.finalize(buffer.untyped_storage(), self.add, -buffer.nbytes).atexit = False
        return buffer

    def add(self, nbytes: int) -> None:
        with self._lock:
            self._buffers += nbytes
            self.peak = max(self.peak, self.now)


class Counters:
    """One session's totals."""

    def __init__(self) -> None:
        self.bytes_read = 0
        self.bytes_mapped = 0
        self.chunked_calls = 0
        self.bytes_written = 0
        self.bytes_copied = 0
        self.binds = 0
        self.prefetch_hits = 0
        self.prefetch_misses = 0
        self.stand_in_reads = 0
        self.results_reused = 0
        self.passes_shared = 0
        self.passes_discarded = 0
        self.device = Gauge()
        self.host = Gauge()
        self.wait_seconds = 0.0  # of the calling thread, which on a GPU waits while the device computes
        self.hook_seconds = 0.0
        self.idle_first_load = Stopwatch()  # the onload device waited for a resident's first read
        self.idle_streaming = Stopwatch()  # it waited for streamed weights
        self.disk = Stopwatch()
        self.bus = Stopwatch()
        self.timeline: list[tuple[Track, str, Moment, Moment]] | None = None  # while one is being recorded
        self._last_read_end = 0.0
        self._copies = 0

    def add_span(self, track: Track, name: str, start: Moment, end: Moment) -> None:
        if (timeline := self.timeline) is not None:
            timeline.append((track, name, start, end))

    def add_read(self, name: str, started: float, finished: float, nbytes: int) -> None:
        """Reads overlap in the drive's queue. The time that they share is counted once."""
        start = max(started, self._last_read_end)
        self._last_read_end = end = max(start, finished)
        self.bytes_read += nbytes
        self.disk.add(start, end, nbytes)
        self.add_span(Track.DISK, name, start, end)

    def times_next_copy(self) -> bool:
        """Call it once for each copy to the device. Only a sample is timed, because that costs two more events."""
        self._copies += 1
        return self.timeline is not None or self._copies % _BUS_SAMPLE == 1


def profiled(name: str, function: Callable[..., _Result], *args: Any) -> _Result:
    """Call `function`. If `torch.profiler` is running, label the call "offload_disk::<name>"."""
    if not is_profiling():
        return function(*args)
    with profiler_label(f"offload_disk::{name}"):
        return function(*args)
