"""Owns a session's transport, and fetches single weights that are read outside their module's `forward`."""

import weakref
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from offload_disk.errors import Fallbacks
from offload_disk.interrupts import uninterrupted
from offload_disk.io import Engine
from offload_disk.plan import Plan, Tier
from offload_disk.runtime.counters import Counters
from offload_disk.runtime.lock import SessionLock
from offload_disk.runtime.transfer import streams
from offload_disk.runtime.transfer.device import DeviceTransport
from offload_disk.runtime.transfer.gds import GdsTransport
from offload_disk.runtime.transfer.group import TransferGroup
from offload_disk.runtime.transfer.mapped import MappedTransport
from offload_disk.runtime.transfer.prefetcher import Prefetcher
from offload_disk.runtime.transfer.transport import Transport
from offload_disk.store import Extent, Memory
from offload_disk.store.group_layout import GroupLayout
from offload_disk.torch_private import in_backward


class Fetcher:
    """Callers hold the session lock. The engine and the threads stop when no weight refers to this any more."""

    def __init__(self, device: torch.device, engine: Engine, fallbacks: Fallbacks, pin_residents: bool) -> None:
        self.device = device
        self.fallbacks = fallbacks
        self.counters = Counters()
        self.lock = SessionLock()
        self._start_transport(engine, pin_residents)
        self.prefetcher = Prefetcher(self.transport, self.lock)
        self._finalizer = weakref.finalize(self, _shut_down, self.prefetcher, True)
        self._residents: dict[Extent, TransferGroup] = {}
        self._tolerated_bytes = 0  # on the device: the plan's, and one more slot
        self._has_run = False  # since the memory was last freed

    # For the weights

    def peek(self, extent: Extent) -> torch.Tensor | None:
        """The stored tensor, if it is available without waiting."""
        if (group := self._residents.get(extent)) and (transfer := self.transport.residents.get(group)):
            return self.transport.wait(transfer).tensors[group.layout.index[extent]]
        if isinstance(extent.source, Memory) and self.streams is None:
            with torch.inference_mode(False):
                return extent.view(extent.source.data, extent.offset)
        return None

    def evict(self, extent: Extent) -> None:
        """The extent's resident copy was written, so `peek` must no longer return that."""
        self._residents.pop(extent, None)

    def is_worth_learning(self, small: bool) -> bool:
        """Whether a read outside a `forward` is likely to recur. A sweep over an idle model, such as a save, is not."""
        return bool(self.lock.calls) or in_backward() or (self._has_run and small)

    def count_outside_plan(self, copy: torch.Tensor) -> bool:
        """Count a copy on the device while it lives. Returns whether the plan is now exceeded by more than a slot."""
        gauge = self.counters.device
        gauge.track(copy)
        return gauge.now > self._tolerated_bytes

    def carries(self, key: Hashable, extent: Extent) -> bool:
        """Whether the group of the use named `key` contains the extent."""
        return (group := self.prefetcher.groups.get(key)) is not None and extent in group.layout.index

    @contextmanager
    def borrow(self, key: Hashable, extent: Extent) -> Iterator[torch.Tensor]:
        """Yields the stored tensor. The read counts as the use named `key`, so it is prefetched if it recurs."""
        if not self.carries(key, extent):
            self.transport.groups.add(group := TransferGroup(str(key), GroupLayout([extent]), Tier.DISK, planned=False))
            self.prefetcher.groups[key] = group
        group = self.prefetcher.groups[key]
        transfer, views = self.lock.change(self.prefetcher.acquire, key, group)
        try:
            yield views.tensors[group.layout.index[extent]]
        finally:
            self.lock.change(self.prefetcher.release, transfer)

    # For the session

    def begin_call(self) -> None:
        self.prefetcher.recover()
        self._has_run = True

    def apply_plan(self, plan: Plan, groups: Mapping[Hashable, TransferGroup], seed: Mapping[Hashable, Any]) -> None:
        """Adopt a new plan. The groups that `borrow` made stay, as long as their weight has not moved."""
        live = {extent for group in groups.values() for extent in group.layout.extents}
        reads = {key: group for key, group in self.prefetcher.groups.items() if not group.planned}
        groups = {**groups, **{key: group for key, group in reads.items() if group.layout.extents[0] in live}}
        self.prefetcher.apply_plan(groups, seed)
        self.transport.apply_plan(plan, set(groups.values()))
        resting = (group for group in groups.values() if group.tier is not Tier.DISK)
        self._residents = {extent: group for group in resting for extent in group.layout.extents}
        self._tolerated_bytes = plan.device_bytes + plan.slot_bytes

    def release(self) -> None:
        """Free the slots and the residents."""
        self.prefetcher.reset()
        self.transport.release()
        self._has_run = False
        if self.streams is not None:
            self.streams.memory.empty_cache()

    def restart(self, engine: Engine, pin_residents: bool) -> None:
        """Go on with a new transport, which needs a plan. The old engine is closed unless it is this one."""
        with uninterrupted():
            _shut_down(self.prefetcher, close_engine=engine is not self.engine)
            self.counters.bytes_read += 0 if engine is self.engine else self.engine.bytes_dropped
            self.prefetcher.start(self._start_transport(engine, pin_residents))

    def close(self) -> None:
        self._finalizer()
        self._residents = {}

    def after_fork(self, usable: bool) -> None:
        """The child has none of the parent's threads, requests or page-locked buffers."""
        if usable:
            self.prefetcher.start(self._start_transport(self.engine, self.transport.pin_residents))
        else:
            self._finalizer.detach()

    def _start_transport(self, engine: Engine, pin_residents: bool) -> Transport[Any]:
        shared = engine, self.counters, self.fallbacks, pin_residents
        if (module := streams.stream_module(self.device)) is None:
            self.transport: Transport[Any] = MappedTransport(*shared)
        else:
            kind = GdsTransport if engine.reads_to_device else DeviceTransport
            self.transport = kind(streams.StreamDevice(self.device, module, self.fallbacks), *shared)
        self.engine, self.streams = engine, self.transport.streams
        return self.transport


def _shut_down(prefetcher: Prefetcher, close_engine: bool) -> None:
    prefetcher.reset()
    transport = prefetcher.transport
    transport.release()
    transport.groups, prefetcher.groups = set(), {}  # these hold files and RAM
    if close_engine:
        transport.engine.close()
