"""The transport of GPUDirect Storage: the engine reads into device memory, and nothing passes through RAM.

Reads are on no stream, so the thread that issues one waits where the copy stream otherwise would. A group whose file
has every weight aligned for the device is read straight into its slot, and any other through staging on the device.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch

from offload_disk.alignment import BLOCK
from offload_disk.plan import Footprint, Plan, Tier
from offload_disk.runtime.transfer.device import DeviceTransport
from offload_disk.runtime.transfer.group import TransferGroup
from offload_disk.runtime.transfer.workers import DeviceTransfer
from offload_disk.store import Extent
from offload_disk.store.group_layout import GroupLayout


class GdsTransport(DeviceTransport):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._registered: list[torch.Tensor] = []

    def footprint(self, layout: GroupLayout) -> Footprint:
        footprint = super().footprint(layout)
        return footprint._replace(slot=max(layout.image_bytes, footprint.slot)) if layout.is_device_image else footprint

    def room_for_staging(self, plan: Plan, pinned: Iterable[Extent]) -> Any:
        return nullcontext()  # the staging is on the device

    def drop_slots(self) -> None:
        super().drop_slots()
        while self._registered:
            self.engine.unregister(self._registered.pop())

    def _is_direct(self, group: TransferGroup) -> bool:
        return group.tier is Tier.DISK and group.planned and group.layout.is_device_image

    def _is_refilled_in_order(self, transfer: DeviceTransfer) -> bool:
        return False

    def _wait_for_allocator(self) -> None:
        if (allocated := self.streams.wait_allocator()) is not None:
            self._last_use[self.streams.compute_stream()] = allocated

    def _allocate_for_reads(self, nbytes: int) -> torch.Tensor:
        """Allocate aligned to whole blocks. At other addresses cuFile reads through buffers of its own."""
        memory = self._allocate(nbytes, BLOCK)
        self.engine.register(memory)
        self._registered.append(memory)
        return memory

    def _allocate_staging(self) -> torch.Tensor:
        staging = self._allocate_for_reads(self._staging_bytes)
        self.streams.wait_free(self._last_use.values(), on_host=True)
        return staging
