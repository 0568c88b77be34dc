"""The two threads that move transfers to a device: one issues reads, the other issues copies as the reads finish.

Both take transfers strictly in order. The reader runs ahead as far as the staging ring lets it, even if a transfer has
no device slot yet. The copier waits for the slot, and also decodes a compressed group on the copy stream.
"""

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from offload_disk.alignment import align_up
from offload_disk.codec import Decoding
from offload_disk.io import Batch, Engine, Ticket
from offload_disk.io.staging import StagingRing
from offload_disk.runtime.counters import Counters, Track
from offload_disk.runtime.transfer.group import Progress, Transfer
from offload_disk.runtime.transfer.host_copies import HostCopy
from offload_disk.runtime.transfer.streams import StreamDevice
from offload_disk.store.group_layout import Chunk
from offload_disk.threads import JobThread, Latch, may_wait_for_jobs

_Place = tuple[torch.Tensor, int]
"""A buffer and an offset in it."""

_REMEMBERED_PLACES = 8


@dataclass(eq=False)
class PreparedChunk:
    """A chunk with its read, and with the views of its copies for the places between which it has been copied.

    Making and dropping a view releases the GIL, and each such handover stalls the thread that launches the kernels.
    """

    chunk: Chunk
    batch: Batch | None = None
    _views: dict[tuple[int, int], list[tuple[torch.Tensor, torch.Tensor]]] = field(default_factory=dict)

    def copies(self, target: _Place, source: _Place, recurs: bool) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each copy's target and source. If it `recurs` they are kept, which keeps both buffers alive."""
        (image, origin), (buffer, start) = target, source
        key = image.data_ptr() + origin, buffer.data_ptr() + start
        if (views := self._views.get(key)) is None:
            views = [
                (image[origin + to : origin + to + length], buffer[start + at : start + at + length])
                for at, to, length in self.chunk.copies
            ]
            if recurs and len(self._views) < _REMEMBERED_PLACES:
                self._views[key] = views
        return views


@dataclass(eq=False)
class DeviceCopy:
    """Where a packed group keeps its device image. Filled on its first transfer."""

    data: torch.Tensor
    filled: bool = False


@dataclass(eq=False)
class DeviceTransfer(Transfer):
    chunks: Sequence[PreparedChunk] = ()
    host_copy: HostCopy | None = None
    device_copy: DeviceCopy | None = None
    decoding: Decoding | None = None
    direct: bool = False  # read from the file straight into the device slot
    ends_in_ram: bool = False  # it only fills its `host_copy`, and takes no slot
    target: torch.Tensor | None = None
    free: Sequence[Any] = ()  # events after which `target` may be written
    ready: Any = None  # the event after which `target` may be read
    error: BaseException | None = None
    tickets: list[Ticket] = field(default_factory=list)
    lock: Any = field(default_factory=threading.RLock)  # held to cancel it, and to start a read or a copy
    placed: Latch = field(default_factory=Latch)  # `target` and `free` are set
    issued: Latch = field(default_factory=Latch)  # `ready` is recorded, or never will be

    def cancel(self) -> None:
        with self.lock:
            if self.progress is Progress.UNDER_WAY:
                self.progress = Progress.CANCELLED
        self.placed.set()
        for ticket in self.tickets:
            ticket.cancel()

    def fail(self, error: BaseException) -> None:
        """Record the error, unless it was cancelled. That error's traceback would hold the slots in a cycle."""
        with self.lock:
            if not self.abandoned:
                self.progress, self.error = Progress.FAILED, error

    def image(self) -> tuple[torch.Tensor, int]:
        """The buffer and the offset of its stored bytes on the device, once it is placed."""
        if self.device_copy is not None:
            return self.device_copy.data, 0
        assert self.target is not None
        layout = self.group.layout
        return self.target, (self.at or 0) + (layout.device_unpacking.landing if layout.compressed else 0)

    @property
    def has_arrived(self) -> bool:
        return self.issued.is_set

    @property
    def abandoned(self) -> bool:
        return self.progress in (Progress.CANCELLED, Progress.FAILED)


@dataclass(eq=False)
class _ChunkTransfer:
    """One chunk in flight. `ticket` reads it to `source`. If that is not pinned, it is copied through `stage`."""

    transfer: DeviceTransfer
    prepared: PreparedChunk
    source: _Place | None = None
    stage: _Place | None = None
    ticket: Ticket | None = None
    lease: "_Lease | None" = None


@dataclass(eq=False)
class _Lease:
    """A range of the staging ring, and the event after which it may be refilled."""

    copied: Any = None
    handled: Latch = field(default_factory=Latch)


class Workers:
    def __init__(self, device: StreamDevice, engine: Engine, counters: Counters, staging: torch.Tensor | None) -> None:
        self._device = device
        self._engine = engine
        self._counters = counters
        self._staging = staging
        self._leases: StagingRing[_Lease] = StagingRing(0 if staging is None else len(staging))
        self._copier_context, self._is_on_copy_stream = ExitStack(), False  # entered once, for the thread's life
        self._reader, self._copier = JobThread("reader"), JobThread("copier")

    def send(self, transfer: DeviceTransfer) -> None:
        self._reader.submit(partial(self._read, transfer))

    def stop(self) -> None:
        """End the threads. Every transfer that was sent must have a slot or be cancelled."""
        self._reader.submit(partial(self._copier.submit, self._copier_context.close))
        self._reader.submit(self._copier.stop)
        self._reader.stop(wait=may_wait_for_jobs())

    def _read(self, transfer: DeviceTransfer) -> None:
        try:
            self._device.module.set_device(self._device.device)
            if transfer.direct:
                transfer.placed.wait()
                self._device.wait_free(transfer.free, on_host=True)
            reads = transfer.host_copy is None or self._claim_fill(transfer, transfer.host_copy)
            on_host = bool(transfer.chunks) and not self._engine.reads_to_device
            cached = reads and on_host and transfer.layout.cached()
            for prepared in transfer.chunks:
                if transfer.abandoned:
                    break
                item = _ChunkTransfer(transfer, prepared)
                try:
                    buffer, at = self._choose_memory(item)
                    with transfer.lock:
                        if prepared.batch is not None and reads and not transfer.abandoned:
                            item.ticket = self._engine.submit(prepared.batch, buffer, at, cached=cached)
                            transfer.tickets.append(item.ticket)
                finally:
                    self._copier.submit(partial(self._copy, item))
        except BaseException as error:
            transfer.fail(error)
        finally:
            self._copier.submit(partial(self._copy, transfer))

    def _claim_fill(self, transfer: DeviceTransfer, host_copy: HostCopy) -> bool:
        """Returns whether this transfer is the one that reads the group into its RAM."""
        if host_copy.filling is not None and not transfer.abandoned:
            host_copy.filling.wait()
        if host_copy.filled or transfer.abandoned:
            return False
        host_copy.allocate(self._device, self._counters.host)
        if transfer.ends_in_ram:
            host_copy.filling = transfer.issued
        if host_copy.copied is not None:
            self._device.wait_host_free(host_copy.copied)
        return True

    def _choose_memory(self, item: _ChunkTransfer) -> _Place:
        """Decide where the chunk lies before its copy. Returns that buffer and offset."""
        transfer, chunk = item.transfer, item.prepared.chunk
        if transfer.direct:
            assert transfer.target is not None
            return transfer.target, (transfer.at or 0) + chunk.at
        rest = chunk.memory or (transfer.host_copy and transfer.host_copy.buffer)
        if rest and transfer.ends_in_ram:
            return rest.data, chunk.at
        if rest:
            item.source = rest.data, chunk.at
            item.stage = None if rest.pinned or self._engine.reads_to_device else self._lease(item)
        else:
            item.source = self._lease(item) or (self._device.host_buffer(chunk.length, lock=False).data, 0)
        return item.source

    def _lease(self, item: _ChunkTransfer) -> _Place | None:
        length = align_up(item.prepared.chunk.length)
        if self._staging is None or length > len(self._staging):
            return None
        item.lease = _Lease()
        start, earlier = self._leases.take(length, item.lease)
        for lease in earlier:
            lease.handled.wait()
            if lease.copied is not None:
                self._device.wait_host_free(lease.copied)
        return self._staging, start

    def _copy(self, item: _ChunkTransfer | DeviceTransfer) -> None:
        transfer = item.transfer if isinstance(item, _ChunkTransfer) else item
        try:
            if not self._is_on_copy_stream:
                self._device.module.set_device(self._device.device)
                self._copier_context.enter_context(self._device.module.stream(self._device.copy_stream))
                self._is_on_copy_stream = True
            if isinstance(item, _ChunkTransfer):
                self._copy_chunk(item)
            else:
                self._finish(transfer)
        except BaseException as error:
            transfer.fail(error)
        finally:
            if isinstance(item, _ChunkTransfer):
                if item.ticket is not None and transfer.abandoned:
                    item.ticket.cancel()
                if (lease := item.lease) is not None:
                    lease.handled.set()
            else:
                transfer.issued.set()

    def _copy_chunk(self, item: _ChunkTransfer) -> None:
        transfer, chunk, device, counters = item.transfer, item.prepared.chunk, self._device, self._counters
        if item.ticket is not None and not transfer.abandoned:
            device.wait_read(item.ticket)
            counters.add_read(transfer.group.name, item.ticket.started, item.ticket.finished, chunk.length)
        if transfer.abandoned or item.source is None:
            return
        source, first = item.stage or item.source
        if item.stage is not None:
            unpinned, at = item.source
            source[first : first + chunk.length].copy_(unpinned[at : at + chunk.length])
        has_own_buffer = item.lease is None and chunk.memory is None and transfer.host_copy is None
        transfer.placed.wait()
        with transfer.lock:
            if transfer.abandoned:
                return
            recurs = transfer.at is not None and not has_own_buffer
            copies = item.prepared.copies(transfer.image(), (source, first), recurs)
            device.wait_free(transfer.free)
            transfer.free = ()
            start = device.timestamp() if counters.times_next_copy() else None
            try:
                for target, piece in copies:
                    target.copy_(piece, non_blocking=True)
            finally:
                copied = device.record(device.copy_stream, for_host=True)
                if item.lease is not None:
                    item.lease.copied = copied
                if transfer.host_copy is not None:
                    transfer.host_copy.copied = copied
            counters.bytes_copied += chunk.length
            if start is not None:
                counters.bus.add(start, end := device.timestamp(), chunk.length)
                counters.add_span(Track.COPY, transfer.group.name, start, end)
        if has_own_buffer:
            device.wait_host_free(copied)  # it is freed with the item

    def _finish(self, transfer: DeviceTransfer) -> None:
        """The last step, on the copy stream, after every chunk was copied."""
        if transfer.abandoned:
            return
        if transfer.tickets:
            transfer.layout.check_files()
        if transfer.host_copy is not None:
            transfer.host_copy.filled = True
        if transfer.decoding is not None:
            self._decode(transfer, transfer.decoding)
        transfer.ready = self._device.record(self._device.copy_stream)

    def _decode(self, transfer: DeviceTransfer, decoding: Decoding) -> None:
        layout, device = transfer.layout, self._device
        transfer.placed.wait()
        with transfer.lock:
            if transfer.abandoned:
                return
            assert transfer.target is not None
            device.wait_free(transfer.free)
            buffer, at = transfer.image()
            image = buffer[at : at + layout.device_bytes]
            slot = transfer.target[transfer.at or 0 :][: decoding.destination_bytes]
            start = None if self._counters.timeline is None else device.timestamp()
            stops = layout.device_unpacking.stops if transfer.device_copy is None else [layout.device_bytes]
            for wave in pairwise([0, *stops]):
                decoding.run(image, slot, *wave)
            if transfer.device_copy is not None:
                transfer.device_copy.filled = True
            if start is not None:
                self._counters.add_span(Track.COPY, f"decode {transfer.group.name}", start, device.timestamp())
