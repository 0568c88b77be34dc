"""The host transport, which maps a large model that is wholly in the page cache instead of reading it.

That moves no bytes at all. A mapped group takes its range of the ring like any other, so that no more is mapped than
the plan has slots for.
"""

from dataclasses import dataclass
from typing import NamedTuple

from offload_disk.errors import Fallbacks, OffloadError
from offload_disk.io import Engine, Guard, address_space_left
from offload_disk.plan import Plan, Tier
from offload_disk.runtime.counters import Counters
from offload_disk.runtime.transfer.group import Progress, TransferGroup
from offload_disk.runtime.transfer.host import HostTransport
from offload_disk.runtime.transfer.host_transfer import HostTransfer
from offload_disk.runtime.transfer.ring import Views
from offload_disk.store import OwnMapping, SourceFile, map_range, mapping_of
from offload_disk.store.group_layout import GroupLayout

MAP_FROM_BYTES = 256 << 20
"""For a model that streams less than this, copying from the page cache costs too little to be worth a mapping."""


class _Mapped(NamedTuple):
    mappings: list[OwnMapping]  # one for each file run
    guards: list[Guard]  # one for each mapping
    views: Views


@dataclass(eq=False, kw_only=True)
class MappedTransfer(HostTransfer):
    mapped: _Mapped


class MappedTransport(HostTransport):
    def __init__(self, engine: Engine, counters: Counters, fallbacks: Fallbacks, pin_residents: bool = True) -> None:
        super().__init__(engine, counters, fallbacks, pin_residents)
        self._idle: dict[TransferGroup, _Mapped] = self._new_cache()  # unused mappings, whose pages are dropped
        self._in_arena: set[HostTransfer] = set()
        self._in_use: set[MappedTransfer] = set()  # their guards are armed, and their bytes count as held
        self._keeps_idle = True
        self._streamed_bytes = 0
        self._cached_in_a_row = 0
        self._decodes = False  # if so the arena is needed, and mapped pages would add to it

    def wait(self, transfer: HostTransfer) -> Views:
        if transfer.views is not None or not isinstance(transfer, MappedTransfer):
            return super().wait(transfer)
        transfer.layout.check_files()
        nbytes = transfer.layout.image_bytes
        self.counters.bytes_read += nbytes
        self.counters.bytes_mapped += nbytes
        if self._arena is not None and not self._in_arena:
            self._drop_arena()
        self.counters.host.add(nbytes)
        for guard in transfer.mapped.guards:
            guard.arm()
        self._in_use.add(transfer)
        for guard in transfer.mapped.guards:
            guard.populate()
        transfer.views, transfer.progress = transfer.mapped.views, Progress.READY
        return transfer.views

    def leave(self, transfer: HostTransfer) -> None:
        if isinstance(transfer, MappedTransfer):
            # A mapping shows the file as it is now, so it must have stayed the same all through the use.
            for mapping in transfer.mapped.mappings:
                mapping.check()

    def retire(self, transfer: HostTransfer) -> None:
        self._in_arena.discard(transfer)
        if isinstance(transfer, MappedTransfer):
            self._end_use(transfer)
            _, guards, views = transfer.mapped
            if self._keeps_idle and not views.held() and not any(guard.faulted for guard in guards):
                for guard in guards:
                    guard.drop()
                self._idle[transfer.group] = transfer.mapped
        super().retire(transfer)

    def apply_plan(self, plan: Plan, groups: set[TransferGroup]) -> None:
        super().apply_plan(plan, groups)
        self._streamed_bytes = sum(group.layout.image_bytes for group in groups if group.tier is Tier.DISK)
        self._decodes = any(group.layout.compressed for group in groups)
        self._keeps_idle = address_space_left() is None  # idle mappings count against `ulimit -v`

    def drop_slots(self) -> None:
        for transfer in list(self._in_use):
            self._end_use(transfer)
        super().drop_slots()

    def _stream(self, group: TransferGroup, at: int | None, cached: bool) -> HostTransfer:
        mappable = cached and not self._decodes and not group.layout.compressed
        worth_mapping = mappable and self._streamed_bytes >= MAP_FROM_BYTES and self._arena_can_go()
        if worth_mapping and (mapped := self._idle.pop(group, None) or _map(group.layout)):
            return MappedTransfer(group, at=at, mapped=mapped)
        self._cached_in_a_row = self._cached_in_a_row + group.layout.image_bytes if cached else 0
        transfer = super()._stream(group, at, cached)
        if at is not None:
            self._in_arena.add(transfer)
        return transfer

    def _end_use(self, transfer: MappedTransfer) -> None:
        if transfer in self._in_use:
            self._in_use.remove(transfer)
            self.counters.host.add(-transfer.layout.image_bytes)
            for guard in transfer.mapped.guards:
                guard.disarm()

    def _arena_can_go(self) -> bool:
        """Whether the arena can be freed before mapping. An outer group may stay in it from call to call."""
        if self._arena is None:
            return True
        outer = any(transfer.group.outer_at is not None for transfer in self._in_arena)
        return self._cached_in_a_row >= self._streamed_bytes and not outer

    def _drop_arena(self) -> None:
        super()._drop_arena()
        self._in_arena = set()


def _map(layout: GroupLayout) -> _Mapped | None:
    """Map the group's runs. None if that fails or cannot be guarded; the ordinary read then reports any real error."""
    places, mappings, guards = [], [], []
    for run, segment in zip(layout.file_runs, layout.segments(), strict=True):
        assert isinstance(run.source, SourceFile)
        try:
            data = map_range(run.source, segment.offset, segment.needed)
        except OffloadError:
            return None
        if (mapping := mapping_of(data)) is None or mapping.guard is None:
            return None
        places.append((data, 0))
        mappings.append(mapping)
        guards.append(mapping.guard)
    return _Mapped(mappings, guards, Views(layout.host_views(places)))
