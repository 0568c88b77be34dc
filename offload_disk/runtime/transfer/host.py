"""The transport for the CPU and for devices without streams: the engine reads straight into a slot.

A compressed group is then decoded in its slot, on a thread of its own.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch

from offload_disk.alignment import align_up
from offload_disk.errors import Fallbacks
from offload_disk.interrupts import uninterrupted
from offload_disk.io import Batch, Engine, host_buffer
from offload_disk.plan import Footprint, Tier
from offload_disk.runtime.counters import Counters
from offload_disk.runtime.transfer.group import TransferGroup
from offload_disk.runtime.transfer.host_transfer import DecodedTransfer, HostTransfer
from offload_disk.runtime.transfer.ring import Views
from offload_disk.runtime.transfer.transport import Transport
from offload_disk.store import Extent, Memory, is_borrowed
from offload_disk.store.group_layout import GroupLayout
from offload_disk.threads import JobThread


class HostTransport(Transport[HostTransfer]):
    resident_tier = Tier.HOST

    def __init__(self, engine: Engine, counters: Counters, fallbacks: Fallbacks, pin_residents: bool = True) -> None:
        super().__init__(engine, counters, fallbacks, pin_residents)
        self._arena: torch.Tensor | None = None
        self._batches: dict[TransferGroup, list[Batch]] = self._new_cache()  # the prepared reads of each wave
        self._images: dict[TransferGroup, torch.Tensor] = self._new_cache()  # the bytes of packed groups, once read
        self._decoding_thread: JobThread | None = None
        self._was_cached: dict[TransferGroup, bool] = self._new_cache()
        self._last_was_cached = False

    def start(self, group: TransferGroup, needed: bool) -> HostTransfer | None:
        nbytes = _slot_bytes(group.layout)
        if not nbytes:
            return HostTransfer(group)
        if self.stays(group):
            return self._read(group, self._allocate(nbytes, self.pin_residents), None, group.layout.cached())
        self.ring.collect()
        at = self._take_range(group, nbytes, needed)
        if at is None and not needed:
            return None
        return self._stream(group, at, group not in self._images and self._is_cached(group))

    def wait(self, transfer: HostTransfer) -> Views:
        if transfer.views is not None:
            return transfer.views
        transfer.wait()
        group, tickets = transfer.group, transfer.tickets
        if tickets:
            self.counters.add_read(group.name, tickets[0].started, tickets[-1].finished, group.layout.image_bytes)
        if group.packed and isinstance(transfer, DecodedTransfer):
            self._images[group] = transfer.image
        transfer.tickets = ()
        return self._mark_ready(transfer)

    def retire(self, transfer: HostTransfer) -> None:
        transfer.cancel()
        self._give_back_range(transfer)

    def footprint(self, layout: GroupLayout) -> Footprint:
        nbytes = layout.image_bytes + layout.memory_bytes
        if layout.compressed:
            return Footprint(align_up(_slot_bytes(layout) + layout.memory_bytes), nbytes, packed=nbytes)
        return Footprint(align_up(nbytes), nbytes)

    def keep_in_ram(self, extents: Collection[Extent], pin: bool) -> dict[Extent, Extent]:
        """The extents are used in place, so copy those that are on a device or in a mapped file."""
        return {
            extent: replace(extent, source=Memory(extent.allocate().copy_(data)), offset=0)
            for extent in extents
            if not (data := extent.memory()).is_cpu or is_borrowed(data)
        }

    def drop_slots(self) -> None:
        if self._decoding_thread is not None:
            self._decoding_thread.stop()
            self._decoding_thread = None
        self._drop_arena()
        super().drop_slots()

    def _is_cached(self, group: TransferGroup) -> bool:
        """A wrong "no" costs only a direct read. So while the page cache is cold, the kernel is asked once a pass."""
        if self._was_cached.get(group, True) or group.restart or self._last_was_cached:
            self._was_cached[group] = self._last_was_cached = group.layout.cached()
        return self._was_cached[group]

    def _stream(self, group: TransferGroup, at: int | None, cached: bool) -> HostTransfer:
        """Bring a group to its range of the ring. `at` is None if the ring had no room."""
        if at is None:
            self._note_overflow(group)
            return self._read(group, self._allocate(_slot_bytes(group.layout), lock=False), None, cached)
        if self._arena is None:
            self._arena = self._allocate(self.ring.nbytes, lock=True)
        return self._read(group, self._arena, at, cached)

    def _read(self, group: TransferGroup, buffer: torch.Tensor, at: int | None, cached: bool) -> HostTransfer:
        layout = group.layout
        if group not in self._batches:
            cuts = [0, *layout.host_unpacking.stops] if layout.compressed else [0, layout.image_bytes]
            self._batches[group] = [self.engine.prepare(layout.segments(*wave)) for wave in pairwise(cuts)]
        if layout.compressed:
            return self._decode(group, buffer[at or 0 :][: _slot_bytes(layout)], at, cached)
        ticket = self.engine.submit(self._batches[group][0], buffer, at or 0, cached=cached)
        return HostTransfer(group, at=at, image=buffer, image_at=at or 0, tickets=[ticket])

    def _decode(self, group: TransferGroup, slot: torch.Tensor, at: int | None, cached: bool) -> DecodedTransfer:
        unpacking, tickets = group.layout.host_unpacking, []
        decoding = self._decoding(group, unpacking)
        if self._decoding_thread is None:
            with uninterrupted():  # Ctrl-C inside `Thread.start` would lose the thread
                self._decoding_thread = JobThread("decoder")
        if (image := self._images.get(group)) is None:
            nbytes = group.layout.image_bytes
            image = self._allocate(nbytes, self.pin_residents) if group.packed else slot[unpacking.landing :]
            reads = zip([0, *unpacking.stops[:-1]], self._batches[group], strict=True)
            tickets = [self.engine.submit(batch, image, start, cached=cached) for start, batch in reads]
        transfer = DecodedTransfer(group, at=at, image=image, tickets=tickets, slot=slot, decoding=decoding)
        transfer.first_read = group.packed and bool(tickets)
        self._decoding_thread.submit(partial(transfer.run, self.counters))
        return transfer

    def _make_views(self, transfer: HostTransfer) -> Views:
        places = [(transfer.image, transfer.image_at + run.at) for run in transfer.layout.file_runs]
        slot = transfer.slot if isinstance(transfer, DecodedTransfer) else None
        return Views(transfer.layout.host_views(places, slot))

    def _drop_arena(self) -> None:
        self._views.clear()
        self._arena = None

    def _allocate(self, nbytes: int, lock: bool) -> torch.Tensor:
        return self.counters.host.track(host_buffer(nbytes, lock=lock, lazily=True, fallbacks=self.fallbacks).data)


def _slot_bytes(layout: GroupLayout) -> int:
    return layout.host_unpacking.slot_bytes if layout.compressed else layout.image_bytes
