"""A GPU, a bus and a drive that move no bytes but take the time that they would.

The runtime, its threads and the wall clock are real, so its own delays count in full. Memory is mapped and never
touched, which lets a model of any size run. Order is not checked here; `simulated_gpu` does that.
"""

import contextlib
import threading
import time
from typing import NamedTuple
from unittest import mock

import torch

from offload_disk import io
from offload_disk.errors import Fallbacks
from offload_disk.io.aio import AioEngine
from offload_disk.runtime import session
from offload_disk.runtime.transfer import streams as seam
from tests.support.simulated_gpu import streams_from


class Link(NamedTuple):
    bytes_per_second: float
    seconds_per_request: float

    def seconds(self, nbytes):
        return self.seconds_per_request + nbytes / self.bytes_per_second


def sleep_until(moment):
    time.sleep(max(moment - time.monotonic(), 0))


class Stream:
    """Does one thing at a time, and nothing before it was asked to."""

    def __init__(self, device=None):
        self.end = 0.0

    def work(self, seconds):
        self.end = max(self.end, time.monotonic()) + seconds
        return self.end

    def wait_event(self, event):
        self.end = max(self.end, event.moment)

    def synchronize(self):
        sleep_until(self.end)


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.moment = 0.0

    def record(self, stream):
        self.moment = max(stream.end, time.monotonic())

    def synchronize(self):
        sleep_until(self.moment)

    def query(self):
        return time.monotonic() >= self.moment

    def elapsed_time(self, end):
        return (end.moment - self.moment) * 1000


class TimedGpu:
    """The `torch.cuda`-shaped module."""

    Stream, Event = Stream, Event

    def __init__(self, bus):
        self.compute = Stream()
        self._bus = bus
        self._thread = threading.local()
        self._scrap = torch.zeros(2, 8).unbind()

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self.compute)

    @contextlib.contextmanager
    def stream(self, stream):
        with mock.patch.object(self._thread, "stream", stream, create=True):
            yield

    def set_device(self, device):
        pass

    def empty_cache(self):
        pass

    def mem_get_info(self, device=None):
        """The card is large, and stays empty."""
        return 80 << 30, 80 << 30

    def memory_allocated(self, device=None):
        return 0

    memory_reserved = memory_allocated

    def memory_stats(self, device=None):
        return {}

    def copy(self, target, source, non_blocking=False):
        """On a side stream it takes the bus's time, and the host launches one small operator."""
        if (stream := self.current_stream()) is self.compute:
            return torch._C.TensorBase.copy_(target, source, non_blocking)
        torch._C.TensorBase.copy_(*self._scrap)
        stream.work(self._bus.seconds(target.nbytes))
        return target


class Read:
    error = failed = moved = 0

    def __init__(self, started, finished):
        self.started, self.finished = started, finished

    def wait(self, timeout):
        sleep_until(min(self.finished, time.monotonic() + timeout))
        return time.monotonic() >= self.finished

    def cancel(self):
        pass


class Drive:
    """An engine's queue. Requests take turns at the full rate, and their latencies overlap."""

    def __init__(self, link):
        self._link = link
        self._channel = Stream()

    def submit(self, batch, *_):
        seconds = sum(part.length for part in batch.ranges) / self._link.bytes_per_second
        end = self._channel.work(seconds)
        return Read(end - seconds, end + self._link.seconds_per_request)

    def stop(self, drop_reads):
        pass

    def join(self):
        pass


@contextlib.contextmanager
def timed_gpu(bus, disk):
    class Engine(AioEngine):
        def _open_queue(self):
            return Drive(disk)

    def host_buffer(nbytes, *, lock, **_):
        return io.host_buffer(nbytes, lock=False)._replace(pinned=lock)

    gpu = TimedGpu(bus)
    with (
        streams_from(gpu),
        mock.patch.object(torch.Tensor, "copy_", lambda *args, **kwargs: gpu.copy(*args, **kwargs)),
        mock.patch.object(seam, "host_buffer", host_buffer),
        mock.patch.object(session, "open_engine", lambda *_, **__: Engine(Engine.defaults, Fallbacks())),
    ):
        yield gpu
