"""The transport to a device with streams: disk, pinned staging, copy stream, device slot.

This side runs on the calling thread and owns the device memory. The workers move the bytes.
"""

import sys
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from offload_disk.alignment import align_up
from offload_disk.errors import Fallbacks
from offload_disk.interrupts import uninterrupted
from offload_disk.io import Engine
from offload_disk.plan import Footprint, Plan, Tier
from offload_disk.runtime.counters import Counters
from offload_disk.runtime.transfer.group import TransferGroup
from offload_disk.runtime.transfer.host_copies import HostCopy, Pinner
from offload_disk.runtime.transfer.ring import Views
from offload_disk.runtime.transfer.streams import StreamDevice
from offload_disk.runtime.transfer.transport import Transport
from offload_disk.runtime.transfer.workers import DeviceCopy, DeviceTransfer, PreparedChunk, Workers
from offload_disk.store import Extent, Memory
from offload_disk.store.group_layout import DEVICE_ALIGNMENT, GroupLayout
from offload_disk.threads import may_wait_for_jobs

_DEFAULT_CHUNK = 32 << 20

_laid_out: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
"""The RAM that was laid out for a device, and whether it was meant to be pinned."""


class DeviceTransport(Transport[DeviceTransfer]):
    resident_tier = Tier.DEVICE
    streams: StreamDevice

    def __init__(
        self, streams: StreamDevice, engine: Engine, counters: Counters, fallbacks: Fallbacks, pin_residents: bool
    ) -> None:
        super().__init__(engine, counters, fallbacks, pin_residents)
        self.streams = streams
        self._staging_bytes = 0
        self._chunk_bytes = _DEFAULT_CHUNK
        self._workers: Workers | None = None
        self._pinner: Pinner | None = None
        self._arena: torch.Tensor | None = None
        self._chunks: dict[TransferGroup, list[PreparedChunk]] = self._new_cache()
        self._whole: dict[TransferGroup, list[PreparedChunk]] = self._new_cache()  # once in pinned RAM
        self._host_copies: dict[TransferGroup, HostCopy] = self._new_cache()
        self._device_copies: dict[TransferGroup, DeviceCopy] = self._new_cache()
        self._resident_memory: dict[TransferGroup, torch.Tensor] = self._new_cache()
        self._unplaced: deque[DeviceTransfer] = deque()
        self._refused: DeviceTransfer | None = None  # the ring had no room for it, and has got none back since
        self._under_way: set[DeviceTransfer] = set()
        self._last_use: dict[Any, Any] = {}  # compute stream -> the event after its last kernel on a slot

    def footprint(self, layout: GroupLayout) -> Footprint:
        host = layout.image_bytes + align_up(layout.memory_bytes)
        if layout.compressed:
            return Footprint(layout.device_unpacking.slot_bytes, host, packed=layout.device_bytes)
        return Footprint(layout.device_bytes, host)

    def keep_in_ram(self, extents: Collection[Extent], pin: bool) -> dict[Extent, Extent]:
        """Lay the extents out as they will lie on the device, so that one copy moves them all."""
        if all(_laid_out.get(extent.source) == pin for extent in extents):
            return {}
        lengths = [align_up(extent.length, DEVICE_ALIGNMENT) for extent in extents]
        buffer = self.streams.host_buffer(sum(lengths), pin)
        memory, at, moves = Memory(buffer.data, buffer.pinned), 0, {}
        _laid_out[memory] = pin
        for extent, length in zip(extents, lengths, strict=True):
            memory.data[at : at + extent.length].copy_(extent.memory())
            moves[extent] = replace(extent, source=memory, offset=at)
            at += length
        return moves

    @property
    def backed_up(self) -> bool:
        return bool(self._unplaced)

    @property
    def fill_bytes(self) -> int:
        """Fills queue behind the reads for the ring and the staging. With as many bytes, they get half the time."""
        return self.ring.nbytes + self._staging_bytes

    def apply_plan(self, plan: Plan, groups: set[TransferGroup]) -> None:
        staging = (plan.staging_bytes, plan.chunk_bytes or _DEFAULT_CHUNK)
        if staging != (self._staging_bytes, self._chunk_bytes):
            self.drop_slots()
            self._staging_bytes, self._chunk_bytes = staging
        super().apply_plan(plan, groups)

    def forget(self, groups: set[TransferGroup]) -> None:
        if groups:
            self._quiesce()
        super().forget(groups)

    def drop_slots(self) -> None:
        self._quiesce()
        if self._pinner is not None:
            self._pinner.stop(wait=may_wait_for_jobs())
        if self._workers is not None:
            self._workers.stop()
        super().drop_slots()
        with uninterrupted():  # the staging is unpinned by a finalizer
            self._chunks.clear()
            self._whole.clear()
            self._workers = self._pinner = self._arena = None

    def allocate_planned(self) -> None:
        """Allocate the plan's device memory now. During a call that would split segments that activations need."""
        self._allocate_arena()
        for group in self.groups:
            if group.packed:
                self._device_copy(group)
            elif self.stays(group):
                self._memory_of_resident(group)

    @contextmanager
    def room_for_staging(self, plan: Plan, pinned: Iterable[Extent]) -> Iterator[None]:
        """Reserve pinned memory for the staging, because the driver pins only a limited amount."""
        missing = plan.staging_bytes - (self._staging_bytes if self._workers else 0)
        room = []
        if missing > 0 and not all(_laid_out.get(extent.source) for extent in pinned):
            room.append(self.streams.host_buffer(missing, lock=True, staging=True))
        try:
            yield
        finally:
            with uninterrupted():  # it is unpinned by a finalizer
                room.clear()

    def prepare(self, groups: Iterable[TransferGroup]) -> None:
        if not self.pin_residents:
            return
        copies = map(self._host_copy, filter(_is_read_into_ram, groups))
        if new := [copy for copy in copies if copy.buffer is None]:
            self._start_workers()  # their staging is pinned first
            if self._pinner is None:
                with uninterrupted():
                    self._pinner = Pinner(self.streams, self.counters.host)
            self._pinner.add(new)

    def fill(self, group: TransferGroup) -> DeviceTransfer | None:
        if not _is_read_into_ram(group):
            return super().fill(group)
        if (host_copy := self._host_copy(group)).filled:
            return None
        reads = [each for each in self._chunks_of(group) if each.batch is not None]
        return self._send(DeviceTransfer(group, chunks=reads, host_copy=host_copy, ends_in_ram=True))

    def start(self, group: TransferGroup, needed: bool) -> DeviceTransfer | None:
        self._place_waiting()
        # Reads may run ahead of the device slots as far as the staging has room. A group in RAM needs no staging.
        waiting = sum([each.layout.device_bytes for each in self._unplaced if each.group.tier is not Tier.HOST])
        if not needed and self._unplaced and waiting >= self._staging_bytes:
            return None
        transfer = DeviceTransfer(group, chunks=self._chunks_of(group), direct=self._is_direct(group))
        if _is_read_into_ram(group):
            host_copy = transfer.host_copy = self._host_copy(group)
            transfer.first_read = not host_copy.filled
        if group.layout.compressed:
            transfer.decoding = self._decoding(group, group.layout.device_unpacking)
        if group.packed:
            transfer.device_copy = self._device_copy(group)
            transfer.first_read = not transfer.device_copy.filled
            transfer.chunks = transfer.chunks if transfer.first_read else ()
        self._unplaced.append(self._send(transfer))
        self._place_waiting()
        return transfer

    def wait(self, transfer: DeviceTransfer) -> Views:
        if (views := transfer.views) is None:
            while not transfer.placed.is_set:
                self._place(self._unplaced[0], needed=True)
                self._unplaced.popleft()
            self._place_waiting()
            transfer.issued.wait()
            if transfer.error is not None:
                raise transfer.error
            transfer.tickets.clear()
            views = self._mark_ready(transfer)
        self.streams.wait_copied(transfer.ready)
        return views

    def leave(self, transfer: DeviceTransfer) -> None:
        if transfer.at is None or transfer.users > 1:  # otherwise `retire` follows at once, and marks the use
            self._mark_use()

    def retire(self, transfer: DeviceTransfer) -> None:
        if transfer.at is not None:
            self._refused = None
        if transfer.views is None:
            transfer.cancel()
            if transfer in self._unplaced:
                self._unplaced.remove(transfer)
            elif not (transfer.ends_in_ram or self._is_refilled_in_order(transfer)):
                self.streams.wait_idle()
        elif transfer.at is not None:
            self._mark_use()  # whoever kept a view may have queued kernels on it since `leave`
        self._give_back_range(transfer)
        self._place_waiting(speculative=True)

    def _chunks_of(self, group: TransferGroup) -> list[PreparedChunk]:
        """A group that lies in pinned RAM waits for no read and needs no staging, so it is not cut."""
        if group in self._whole:
            return self._whole[group]
        layout, host_copy = group.layout, self._host_copies.get(group)
        is_pinned = host_copy is not None and host_copy.filled and host_copy.buffer and host_copy.buffer.pinned
        in_memory = (run.source for run in layout.runs if isinstance(run.source, Memory))
        if (is_pinned or not layout.image_bytes) and all(memory.pinned for memory in in_memory):
            return self._whole.setdefault(group, list(map(PreparedChunk, layout.chunks(sys.maxsize))))
        if group not in self._chunks:
            chunks = layout.chunks(self._chunk_bytes)
            self._chunks[group] = [
                PreparedChunk(c, self.engine.prepare(c.segments) if c.segments else None) for c in chunks
            ]
        return self._chunks[group]

    def _start_workers(self) -> Workers:
        if self._workers is None:
            staging = self._allocate_staging() if self._staging_bytes else None
            with uninterrupted():  # Ctrl-C inside `Thread.start` would lose the thread
                self._workers = Workers(self.streams, self.engine, self.counters, staging)
        return self._workers

    def _send(self, transfer: DeviceTransfer) -> DeviceTransfer:
        workers = self._start_workers()
        self._under_way = {other for other in self._under_way if not other.issued.is_set} | {transfer}
        workers.send(transfer)
        return transfer

    def _host_copy(self, group: TransferGroup) -> HostCopy:
        if group not in self._host_copies:
            self._host_copies[group] = HostCopy(group.layout.image_bytes, self.pin_residents)
        return self._host_copies[group]

    def _memory_of_resident(self, group: TransferGroup) -> torch.Tensor:
        if group not in self._resident_memory:
            self._resident_memory[group] = self._allocate(self.footprint(group.layout).slot)
        return self._resident_memory[group]

    def _device_copy(self, group: TransferGroup) -> DeviceCopy:
        if group not in self._device_copies:
            self._device_copies[group] = DeviceCopy(self._allocate(group.layout.device_bytes))
        return self._device_copies[group]

    def _is_direct(self, group: TransferGroup) -> bool:
        """Whether the group is read from its file straight into its slot."""
        return False

    def _is_refilled_in_order(self, transfer: DeviceTransfer) -> bool:
        """Whether the copy stream orders the next use of the transfer's memory after this transfer's copies."""
        return transfer.at is not None

    def _mark_use(self) -> None:
        stream = self.streams.compute_stream()
        self._last_use[stream] = self.streams.record(stream, for_host=self.engine.reads_to_device)

    def _place_waiting(self, speculative: bool = False) -> None:
        # During cleanup it is `speculative`, and allocates nothing, since that could fail.
        while self._unplaced and (transfer := self._unplaced[0]) is not self._refused:
            if speculative and (self.stays(transfer.group) or self._arena is None):
                return
            if not self._place(transfer, needed=False):
                self._refused = transfer
                return
            self._unplaced.popleft()

    def _place(self, transfer: DeviceTransfer, needed: bool) -> bool:
        group, layout = transfer.group, transfer.layout
        length = self.footprint(layout).slot if transfer.direct or transfer.decoding else layout.device_bytes
        if self.stays(group):
            transfer.target = self._memory_of_resident(group)
        else:
            if self.ring.collect():
                self._mark_use()  # whoever held the range may have queued kernels on it
            self._allocate_arena()
            transfer.at = self._take_range(group, length, needed)
            if transfer.at is None and not needed:
                return False
            if transfer.at is None:
                self._note_overflow(group)
            transfer.target = self._allocate(length) if transfer.at is None else self._arena
        transfer.free = tuple(self._last_use.values())
        transfer.placed.set()
        return True

    def _allocate_arena(self) -> None:
        if self._arena is None and self.ring.nbytes:
            self._arena = self._allocate_for_reads(self.ring.nbytes)

    def _allocate(self, nbytes: int, alignment: int = DEVICE_ALIGNMENT) -> torch.Tensor:
        memory = self.streams.allocate(nbytes + alignment - DEVICE_ALIGNMENT)
        if alignment > DEVICE_ALIGNMENT:
            memory = memory[-memory.data_ptr() % alignment :][:nbytes]
        self.counters.device.track(memory)
        self._wait_for_allocator()
        return memory

    def _wait_for_allocator(self) -> None:
        self.streams.wait_allocator()

    def _allocate_for_reads(self, nbytes: int) -> torch.Tensor:
        return self._allocate(nbytes)

    def _allocate_staging(self) -> torch.Tensor:
        return self.counters.host.track(self.streams.host_buffer(self._staging_bytes, lock=True, staging=True).data)

    def _make_views(self, transfer: DeviceTransfer) -> Views:
        layout = transfer.layout
        offsets = dict(layout.image_offsets()) if transfer.direct else dict(enumerate(layout.device_offsets))
        image, origin = transfer.image()
        places = {index: (image, origin + offset) for index, offset in offsets.items()}
        if layout.compressed:
            assert transfer.target is not None
            decoded = layout.device_unpacking.offsets
            places |= {index: (transfer.target, (transfer.at or 0) + offset) for index, offset in decoded.items()}
        with torch.inference_mode(False):
            return Views([extent.view(*places[index]) for index, extent in enumerate(layout.extents)])

    def _quiesce(self) -> None:
        """Make it safe to free any memory: nothing is being read or copied, and no other stream computes on it."""
        if self._workers is None:
            return
        if self._pinner is not None:
            self._pinner.cancel()
        for transfer in self._under_way:
            if not transfer.issued.is_set:
                transfer.cancel()
        self.streams.wait_idle()
        for event in self._last_use.values():
            event.synchronize()
        self._last_use.clear()
        self._unplaced.clear()
        self._refused, self._under_way = None, set()


def _is_read_into_ram(group: TransferGroup) -> bool:
    return group.tier is Tier.HOST and group.layout.image_bytes > 0
