"""The pinned RAM in which groups rest behind a device, and the thread that pins it before they are first read."""

import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from offload_disk.errors import OffloadError
from offload_disk.io import HostBuffer
from offload_disk.runtime.counters import Gauge
from offload_disk.runtime.transfer.streams import StreamDevice
from offload_disk.threads import JobThread, Latch


@dataclass(eq=False)
class HostCopy:
    """Where a group that is resident in RAM keeps its host image. Its first transfer fills it."""

    nbytes: int
    pin: bool
    buffer: HostBuffer | None = None
    filled: bool = False
    filling: Latch | None = None  # set when the last transfer that reads into it has ended
    copied: Any = None  # the event after its last copy, which may outlast a cancelled transfer
    _allocating: Any = field(default_factory=threading.Lock)

    def allocate(self, device: StreamDevice, gauge: Gauge) -> HostBuffer:
        """The first thread to ask does it."""
        with self._allocating:
            if self.buffer is None:
                buffer = device.host_buffer(self.nbytes, self.pin)
                gauge.track(buffer.data)
                self.buffer = buffer
            return self.buffer


class Pinner(JobThread):
    """Pinning is about as slow as a fast drive. On the reader's thread, the two would take turns."""

    def __init__(self, device: StreamDevice, gauge: Gauge) -> None:
        self._device, self._gauge = device, gauge
        self._waiting: deque[HostCopy] = deque()
        self._pinning = threading.RLock()
        super().__init__("pinner")

    def add(self, copies: Iterable[HostCopy]) -> None:
        for copy in copies:
            self._waiting.append(copy)
            self.submit(self._pin_next)

    def cancel(self) -> None:
        """Returns once nothing is being pinned."""
        self._waiting.clear()
        with self._pinning:
            pass

    def _pin_next(self) -> None:
        with self._pinning, suppress(IndexError, OffloadError, RuntimeError):  # the reader tries again, and reports
            self._device.module.set_device(self._device.device)
            self._waiting.popleft().allocate(self._device, self._gauge)
