"""Runs the production accelerator path on the CPU, and checks the order of all that it does.

    with simulated_gpu(memory=2**30) as gpu:
        offload = enable_group_offload(model, "cpu", ...)
        model(...)

Build models outside the block: inside, each tensor that an operator makes counts as device memory. A GPU aligns every
weight, so compare with a plain model whose weights are aligned too (built in memory or cloned, not mapped from a file).
"""

import contextlib
import sys
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from offload_disk import io, torch_private
from offload_disk.codec import Decoding
from offload_disk.runtime.transfer import streams as seam
from tests.support.simulated_cuda import Operators, SimulatedGpu, pushed
from tests.support.simulated_driver import SimulatedDriver


@contextlib.contextmanager
def simulated_gpu(memory=1 << 30, pinnable=None):
    """Yields a `SimulatedGpu` of `memory` bytes whose driver pins at most `pinnable`. Raises `RaceError` on exit."""
    with attached(SimulatedGpu(memory), pinnable) as gpu:
        yield gpu


@contextlib.contextmanager
def attached(gpu, pinnable=None):
    gpu.driver = SimulatedDriver(pinnable)
    allocate, enqueue = seam.StreamDevice.allocate, io.Engine._enqueue

    def allocate_on_gpu(device, nbytes):
        with pushed(Allocator(gpu)):
            return allocate(device, nbytes)

    def host_buffer_for_gpu(nbytes, *, device, **options):
        buffer = io.host_buffer(nbytes, device=torch.device("cuda", 0), **options)
        return buffer._replace(data=gpu.watch_host(buffer.data, buffer.pinned))

    def enqueue_watched(engine, batch, tensor, address, write, cached):
        ranges = [(address + part.at, part.length) for part in batch.ranges]
        step = gpu.begin_transfer("a write" if write else "a read", ranges, write=not write)
        return WatchedTicket(enqueue(engine, batch, tensor, address, write, cached), step)

    def decode_as_kernel(decoding, source, destination, *wave, run=Decoding.run, **keywords):
        gpu.launch("decoding", [(source, False), (destination, True)])
        run(decoding, source, destination, *wave, **keywords)

    def others_modes(modes=torch_private._dispatch_modes):
        return [mode for mode in modes() if not isinstance(mode, Operators)]

    with (
        streams_from(gpu),
        mock.patch.object(torch_private, "_dispatch_modes", others_modes),
        mock.patch.object(seam, "host_buffer", host_buffer_for_gpu),
        mock.patch.object(seam.StreamDevice, "allocate", allocate_on_gpu),
        mock.patch.object(io.Engine, "_enqueue", enqueue_watched),
        mock.patch.object(Decoding, "run", decode_as_kernel),
        mock.patch.object(io.cuda, "_driver", lambda: gpu.driver),
        mock.patch.object(io.cuda, "_primary_context", io.cuda._primary_context.__wrapped__),
        gpu.stream(gpu.default_stream),
    ):
        try:
            yield gpu
        except Exception:
            gpu.check()  # a race explains more than the wrong result that it led to
            raise
    gpu.check()


@contextlib.contextmanager
def streams_from(module, device_type="cpu"):
    """Makes `module` drive this type of device, also for the code that imported `stream_module` by name."""

    def stream_module(device):
        return module if device.type == device_type else None

    original = seam.stream_module
    package = [loaded for name, loaded in list(sys.modules.items()) if name.startswith("offload_disk.")]
    with contextlib.ExitStack() as patches:
        for loaded in package:
            if vars(loaded).get("stream_module") is original:
                patches.enter_context(mock.patch.object(loaded, "stream_module", stream_module))
        yield


class Allocator(TorchDispatchMode):
    """Answers the runtime's own `torch.empty` with the simulator's memory."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.empty.memory_format:
            return self.gpu.allocate(*args[0])
        return operator(*args, **kwargs or {})


class WatchedTicket:
    """To the race check a request is pending until the runtime has learned of its end, however fast the disk is."""

    def __init__(self, ticket, step):
        self._ticket = ticket
        self._step = step

    def __getattr__(self, name):
        return getattr(self._ticket, name)

    def done(self):
        if done := self._ticket.done():
            self._step.timeline.settled = self._step.number
        return done

    def wait(self):
        try:
            self._ticket.wait()
        finally:
            self.done()

    def cancel(self):
        self._ticket.cancel()
        self.done()
