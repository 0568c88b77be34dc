"""A device with streams, driven through its `torch.cuda`-shaped module.

The `wait_*` methods are all the ordering there is between disk, copy stream and compute stream.
"""

from collections.abc import Iterable
from typing import Any

import torch

from offload_disk.errors import Fallbacks
from offload_disk.interrupts import uninterrupted
from offload_disk.io import HostBuffer, Ticket, host_buffer
from offload_disk.io.device_memory import DeviceMemory


def stream_module(device: torch.device) -> Any:
    """The module that drives the device's streams, or None if it has none."""
    return getattr(torch, device.type) if device.type in ("cuda", "xpu") else None


class StreamDevice:
    def __init__(self, device: torch.device, module: Any, fallbacks: Fallbacks | None = None) -> None:
        self.device = device
        self.module = module
        self.memory = DeviceMemory(device, module)
        self.copy_stream = module.Stream(device)
        self._fallbacks = fallbacks

    def allocate(self, nbytes: int) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def host_buffer(self, nbytes: int, lock: bool, staging: bool = False) -> HostBuffer:
        # Ctrl-C just after pinning would unmap memory that is still registered.
        with uninterrupted(), torch.inference_mode(False):
            return host_buffer(nbytes, lock=lock, device=self.device, fallbacks=self._fallbacks, staging=staging)

    def compute_stream(self) -> Any:
        return self.module.current_stream(self.device)

    def record(self, stream: Any, for_host: bool = False) -> Any:
        """Record a new event. With a reused one, a wait could see the wrong record.

        Pass `for_host` if a thread will wait for it. Otherwise CUDA keeps that thread spinning instead of asleep.
        """
        event = self.module.Event(blocking=True) if for_host and self.device.type != "xpu" else self.module.Event()
        event.record(stream)
        return event

    def timestamp(self) -> Any:
        event = self.module.Event(enable_timing=True)
        event.record(self.compute_stream())
        return event

    def wait_read(self, ticket: Ticket) -> None:
        """Before a host range is copied to the device."""
        ticket.wait()

    def wait_copied(self, ready: Any) -> None:
        """Before computing with a device slot. The compute stream waits, the host does not."""
        self.compute_stream().wait_event(ready)

    def wait_free(self, events: Iterable[Any], on_host: bool = False) -> None:
        """Before refilling a device slot. A direct read from disk is on no stream, so there its thread waits."""
        for event in events:
            if on_host:
                event.synchronize()
            else:
                self.copy_stream.wait_event(event)

    def wait_host_free(self, copied: Any) -> None:
        """Before refilling a staging range."""
        copied.synchronize()

    def wait_allocator(self) -> Any:
        """Before first writing new device memory, which kernels already queued may still use. Returns the event."""
        event = self.record(self.compute_stream())
        self.copy_stream.wait_event(event)
        return event

    def wait_idle(self) -> None:
        """Before freeing memory that a copy may touch."""
        self.copy_stream.synchronize()

    def is_capturing(self) -> bool:
        """Whether the current stream records a graph instead of running its work."""
        capturing = getattr(self.module, "is_current_stream_capturing", None)  # older XPU versions lack it
        return bool(capturing and capturing())
