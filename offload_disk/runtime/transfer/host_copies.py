"""The pinned RAM in which groups rest behind a device, and the thread that pins it before they are first read."""

import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from offload_disk.io import HostBuffer
from offload_disk.runtime.counters import Gauge
from offload_disk.runtime.transfer.streams import StreamDevice
from offload_disk.threads import JobThread, Latch, may_wait_for_jobs


@dataclass(eq=False)
class HostCopy:
    """Where a group that is resident in RAM keeps its host image. Its first transfer fills it."""

    nbytes: int
    pin: bool
    buffer: HostBuffer | None = None
    filled: bool = False
    filling: Latch | None = None  # set when the last early fill of it has ended
    copied: Any = None  # the event after its last copy, which may outlast a cancelled transfer
    _allocating: Any = field(default_factory=threading.Lock)

    def allocate(self, device: StreamDevice, gauge: Gauge) -> HostBuffer:
        """Return the buffer. The pinner or the reader allocates it, whichever asks first."""
        with self._allocating:
            if self.buffer is None:
                buffer = device.host_buffer(self.nbytes, self.pin)
                gauge.track(buffer.data)
                self.buffer = buffer
            return self.buffer


class Pinner(JobThread):
    """Allocates host copies ahead of their reads. Pinning is as slow as a fast drive, so it must overlap them."""

    def __init__(self, device: StreamDevice, gauge: Gauge) -> None:
        self._device, self._gauge = device, gauge
        self._waiting: deque[HostCopy] = deque()
        self._pinning = threading.Lock()
        super().__init__("pinner")

    def add(self, copies: Iterable[HostCopy]) -> None:
        for copy in copies:
            self._waiting.append(copy)
            self.submit(self._pin_next)

    def cancel(self) -> None:
        """Drop the waiting copies, and wait for the one that is being pinned."""
        self._waiting.clear()
        if may_wait_for_jobs():
            with self._pinning:
                pass

    def _pin_next(self) -> None:
        # After `cancel` none is waiting. After any other error the reader tries again, and reports it.
        with self._pinning, suppress(Exception):
            self._device.module.set_device(self._device.device)
            self._waiting.popleft().allocate(self._device, self._gauge)
