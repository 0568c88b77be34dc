"""The route for the CPU and for devices without streams: the engine reads into a slot, and that is all.

A large model that is wholly in the page cache is mapped instead, group by group, which moves no bytes at all.
A mapped group takes its range of the ring like any other, so that no more is mapped than the plan has slots for.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from offload_disk.errors import Fallbacks, OffloadError
from offload_disk.io import BLOCK, Batch, Engine, GuardedMapping, Ticket, host_buffer, map_guarded
from offload_disk.plan import Footprint, Plan, Tier
from offload_disk.runtime.layout import Layout, round_up
from offload_disk.runtime.route import Fill, Load, Route
from offload_disk.runtime.slots import Views
from offload_disk.runtime.stats import Counters
from offload_disk.runtime.timeline import Lane
from offload_disk.store import Memory

MAP_FROM_BYTES = 256 << 20
"""Below this much streamed, copying out of the page cache costs too little to be worth a mapping."""


class _Mapped(NamedTuple):
    mappings: list[GuardedMapping]  # one for each file run
    views: Views


@dataclass(eq=False)
class HostFill(Fill):
    buffer: torch.Tensor | None = None
    ticket: Ticket | None = None
    mapped: _Mapped | None = None

    def cancel(self) -> None:
        if self.ticket is not None:
            self.ticket.cancel()


class HostRoute(Route[HostFill]):
    resident_tier = Tier.HOST

    def __init__(self, engine: Engine, counters: Counters, fallbacks: Fallbacks) -> None:
        super().__init__(engine, counters, fallbacks)
        self._arena: torch.Tensor | None = None
        self._batches: dict[Load, Batch] = {}
        self._in_arena: set[HostFill] = set()
        self._idle_mappings: dict[Load, _Mapped] = {}  # with no page mapped, and held by nobody
        self._streamed_bytes = 0
        self._cached_in_a_row = 0

    def footprint(self, layout: Layout) -> Footprint:
        nbytes = layout.image_bytes + layout.memory_bytes
        return Footprint(round_up(nbytes, BLOCK), nbytes)

    def follow(self, plan: Plan, loads: set[Load]) -> None:
        super().follow(plan, loads)
        self._streamed_bytes = sum(load.layout.image_bytes for load in loads if load.tier is Tier.DISK)

    def forget(self, loads: set[Load]) -> None:
        super().forget(loads)
        for load in loads:
            self._batches.pop(load, None)
            self._idle_mappings.pop(load, None)

    def drop_slots(self) -> None:
        self._drop_arena()
        super().drop_slots()

    def start(self, load: Load, needed: bool) -> HostFill | None:
        fill, layout = HostFill(load), load.layout
        if not layout.image_bytes:
            return fill
        if load.tier is Tier.HOST:
            return self._read(fill, self._allocate(layout.image_bytes, self.lock_residents))
        self.ring.collect()
        fill.at = self.take(load, layout.image_bytes, needed)
        if fill.at is None and not needed:
            return None
        if self._streamed_bytes >= MAP_FROM_BYTES and self._arena_can_go() and layout.cached():
            fill.mapped = self._idle_mappings.pop(load, None) or _map(layout)
            if fill.mapped is not None:
                return fill
        if fill.at is None:
            self.note_overflow(load)
            return self._read(fill, self._allocate(layout.image_bytes, lock=False))
        if self._arena is None:
            self._arena = self._allocate(self.ring.nbytes, lock=True)
        self._in_arena.add(fill)
        return self._read(fill, self._arena)

    def wait(self, fill: HostFill) -> Views:
        load = fill.load
        if fill.views is not None:
            return fill.views
        if fill.ticket is not None:
            fill.ticket.wait()
            if self.timeline:
                self.timeline.add(Lane.DISK, load.name, fill.ticket.started, fill.ticket.finished)
        for source in load.layout.files:
            source.check()
        self.counters.bytes_read += load.layout.image_bytes
        if fill.mapped is not None:
            if self._arena is not None and not self._in_arena:
                self._drop_arena()
            for mapping in fill.mapped.mappings:
                mapping.populate()
            fill.views = fill.mapped.views
        elif fill.at in load.views_at:
            fill.views = load.views_at[fill.at]
        else:
            places = [(fill.buffer, (fill.at or 0) + run.at) for run in load.layout.file_runs]
            fill.views = self.remember(fill, _views(load.layout, places))  # type: ignore[arg-type]
        fill.ticket = None
        if load.tier is Tier.HOST:
            self.residents[load] = fill
        return fill.views

    def leave(self, fill: HostFill) -> None:
        if fill.mapped is None:
            return
        # A mapping shows the file as it is now, so it must have stayed the same all through the use.
        for mapping, run in zip(fill.mapped.mappings, fill.load.layout.file_runs, strict=True):
            assert not isinstance(run.source, Memory)
            run.source.check()
            if mapping.faulted:
                raise OffloadError(f"{run.source.path} could not be read while it was in use. Check the drive.")

    def retire(self, fill: HostFill) -> None:
        fill.cancel()
        self._in_arena.discard(fill)
        if fill.mapped is not None and not fill.mapped.views.held():
            for mapping in fill.mapped.mappings:
                mapping.drop()
            self._idle_mappings[fill.load] = fill.mapped
        self.give_back(fill)

    def _arena_can_go(self) -> bool:
        """Mapped pages would come on top of it. An outer group may stay in it from one call to the next."""
        if self._arena is None:
            return True
        return self._cached_in_a_row >= self._streamed_bytes and not any(fill.load.outer for fill in self._in_arena)

    def _drop_arena(self) -> None:
        self.forget_views()
        self._arena, self._in_arena = None, set()

    def _allocate(self, nbytes: int, lock: bool) -> torch.Tensor:
        return self.counters.host.track(host_buffer(nbytes, lock=lock, lazily=True, fallbacks=self.fallbacks).data)

    def _read(self, fill: HostFill, buffer: torch.Tensor) -> HostFill:
        load = fill.load
        if load not in self._batches:
            self._batches[load] = self.engine.prepare(load.layout.segments())
        cached = load.layout.cached()
        if load.tier is Tier.DISK:
            self._cached_in_a_row = self._cached_in_a_row + load.layout.image_bytes if cached else 0
        fill.buffer = buffer
        fill.ticket = self.engine.submit(self._batches[load], buffer, fill.at or 0, cached=cached)
        return fill


def _map(layout: Layout) -> _Mapped | None:
    """None where a mapping cannot be guarded against the file's truncation."""
    mappings = []
    for segment in layout.segments():
        if (mapping := map_guarded(segment.file, segment.offset, segment.needed)) is None:
            return None
        mappings.append(mapping)
    return _Mapped(mappings, _views(layout, [(mapping.data, 0) for mapping in mappings]))


def _views(layout: Layout, places: list[tuple[torch.Tensor, int]]) -> Views:
    """`places` gives the buffer and offset at which each file run starts."""
    tensors: dict[int, torch.Tensor] = {}
    file_places = iter(places)
    with torch.inference_mode(False):
        for run in layout.runs:
            buffer, at = (run.source.data, run.start) if isinstance(run.source, Memory) else next(file_places)
            for index in run.members:
                extent = layout.extents[index]
                tensors[index] = extent.view(buffer, at + extent.offset - run.start)
    return Views([tensors[index] for index in range(len(tensors))])
