"""The two threads that move transfers to a device: one issues reads, the other issues copies as the reads finish.

Both take transfers strictly in order. The reader runs ahead as far as the staging ring lets it, even if a transfer has
no device slot yet. The copier waits for the slot, and also decodes a compressed group on the copy stream.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from offload_disk.alignment import align_up
from offload_disk.codec import Decoding
from offload_disk.io import Batch, Engine, HostBuffer, Ticket
from offload_disk.io.staging import StagingRing
from offload_disk.runtime.counters import Counters, Track
from offload_disk.runtime.transfer.group import Progress, Transfer
from offload_disk.runtime.transfer.streams import StreamDevice
from offload_disk.store.group_layout import Chunk
from offload_disk.threads import JobThread, Latch


@dataclass(eq=False)
class HostCopy:
    """Where a group that is resident in RAM keeps its host image. Allocated and filled on its first transfer."""

    lock: bool
    buffer: HostBuffer | None = None
    filled: bool = False
    copied: Any = None  # the event after its last copy, which may outlast a cancelled transfer


@dataclass(eq=False)
class DeviceCopy:
    """Where a packed group keeps its device image. Filled on its first transfer."""

    data: torch.Tensor
    filled: bool = False


@dataclass(eq=False)
class DeviceTransfer(Transfer):
    chunks: Sequence[tuple[Chunk, Batch | None]] = ()
    host_copy: HostCopy | None = None
    device_copy: DeviceCopy | None = None
    decoding: Decoding | None = None
    direct: bool = False  # read from the file straight into the device slot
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
    def abandoned(self) -> bool:
        return self.progress in (Progress.CANCELLED, Progress.FAILED)


@dataclass(eq=False)
class _ChunkTransfer:
    """One chunk in flight. `ticket` reads it to `source`. If that is not pinned, it is copied through `stage`."""

    transfer: DeviceTransfer
    chunk: Chunk
    source: torch.Tensor | None = None
    stage: torch.Tensor | None = None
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
        self._reader, self._copier = JobThread("reader"), JobThread("copier")

    def send(self, transfer: DeviceTransfer) -> None:
        self._reader.submit(partial(self._read, transfer))

    def stop(self) -> None:
        """End the threads. Every transfer that was sent must have a slot or be cancelled."""
        self._reader.submit(self._copier.stop)
        self._reader.stop(wait=threading.current_thread() is not self._copier)  # a finalizer can run on the copier

    def _read(self, transfer: DeviceTransfer) -> None:
        try:
            self._device.module.set_device(self._device.device)
            if transfer.direct:
                transfer.placed.wait()
                self._device.wait_free(transfer.free, on_host=True)
            host_copy = transfer.host_copy
            if host_copy is not None and host_copy.buffer is None and not transfer.abandoned:
                host_copy.buffer = self._device.host_buffer(transfer.layout.image_bytes, host_copy.lock)
                self._counters.host.track(host_copy.buffer.data)
            reads = host_copy is None or not host_copy.filled
            if reads and host_copy is not None and host_copy.copied is not None:
                self._device.wait_host_free(host_copy.copied)
            on_host = bool(transfer.chunks) and not self._engine.reads_to_device
            cached = reads and on_host and transfer.layout.cached()
            for chunk, batch in transfer.chunks:
                if transfer.abandoned:
                    break
                item = _ChunkTransfer(transfer, chunk)
                try:
                    buffer, at = self._choose_memory(item)
                    with transfer.lock:
                        if batch is not None and reads and not transfer.abandoned:
                            item.ticket = self._engine.submit(batch, buffer, at, cached=cached)
                            transfer.tickets.append(item.ticket)
                finally:
                    self._copier.submit(partial(self._copy, item))
        except BaseException as error:
            transfer.fail(error)
        finally:
            self._copier.submit(partial(self._copy, transfer))

    def _choose_memory(self, item: _ChunkTransfer) -> tuple[torch.Tensor, int]:
        """Decide where the chunk lies before its copy. Returns that buffer and offset."""
        transfer, chunk = item.transfer, item.chunk
        if transfer.direct:
            assert transfer.target is not None
            return transfer.target, (transfer.at or 0) + chunk.at
        rest = chunk.memory or (transfer.host_copy and transfer.host_copy.buffer)
        if rest:
            buffer, at = rest.data, chunk.at
            if not rest.pinned and not self._engine.reads_to_device and (staged := self._lease(item)):
                item.stage = staged[0][staged[1] : staged[1] + chunk.length]
        else:
            buffer, at = self._lease(item) or (self._device.host_buffer(chunk.length, lock=False).data, 0)
        item.source = buffer[at : at + chunk.length]
        return buffer, at

    def _lease(self, item: _ChunkTransfer) -> tuple[torch.Tensor, int] | None:
        length = align_up(item.chunk.length)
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
            self._device.module.set_device(self._device.device)
            with self._device.module.stream(self._device.copy_stream):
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
        transfer, chunk, device, counters = item.transfer, item.chunk, self._device, self._counters
        if item.ticket is not None and not transfer.abandoned:
            device.wait_read(item.ticket)
            counters.add_read(transfer.group.name, item.ticket.started, item.ticket.finished, chunk.length)
        if transfer.abandoned or item.source is None:
            return
        source = item.source if item.stage is None else item.stage.copy_(item.source)
        transfer.placed.wait()
        with transfer.lock:
            if transfer.abandoned:
                return
            image, origin = transfer.image()
            device.wait_free(transfer.free)
            transfer.free = ()
            start = device.timestamp() if counters.times_next_copy() else None
            try:
                for offset, target, length in chunk.copies:
                    at = origin + target
                    image[at : at + length].copy_(source[offset : offset + length], non_blocking=True)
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
        if item.lease is None and chunk.memory is None and transfer.host_copy is None:
            device.wait_host_free(copied)  # the chunk's own buffer is freed with the item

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
