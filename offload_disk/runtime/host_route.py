"""The route for the CPU and for devices without streams: the engine reads into a slot, and that is all.

A large model that is wholly in the page cache is mapped instead, group by group, which moves no bytes at all.
"""

from dataclasses import dataclass, field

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


@dataclass(eq=False)
class HostFill(Fill):
    buffer: torch.Tensor | None = None
    ticket: Ticket | None = None
    mappings: list[GuardedMapping] = field(default_factory=list)


class HostRoute(Route[HostFill]):
    def __init__(self, engine: Engine, counters: Counters, fallbacks: Fallbacks) -> None:
        super().__init__(engine, counters, fallbacks)
        self._arena: torch.Tensor | None = None
        self._batches: dict[Load, Batch] = {}
        self._mapped: dict[Load, tuple[list[GuardedMapping], Views]] = {}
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
            self._mapped.pop(load, None)

    def drop_slots(self) -> None:
        super().drop_slots()
        self._arena = None

    def start(self, load: Load, needed: bool) -> HostFill | None:
        fill, layout = HostFill(load), load.layout
        if not layout.image_bytes:
            return fill
        if load.tier is Tier.HOST:
            return self._read(fill, self._allocate(layout.image_bytes, self.lock_residents))
        # Mapped pages come on top of the arena, so they are used only when the arena can go.
        mappable = self._arena is None or self._cached_in_a_row >= self._streamed_bytes
        if mappable and self._streamed_bytes >= MAP_FROM_BYTES and layout.cached() and self._map(fill):
            return fill
        self.ring.collect()
        fill.at = self.ring.take(layout.image_bytes, outer=load.outer, restart=load.first, anywhere=needed)
        if fill.at is not None:
            if self._arena is None:
                self._arena = self._allocate(self.ring.nbytes, lock=True)
            return self._read(fill, self._arena)
        if not needed:
            return None
        self.note_overflow(load)
        return self._read(fill, self._allocate(layout.image_bytes, lock=False))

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
        if fill.mappings:
            for mapping in fill.mappings:
                mapping.populate()
            fill.views = self._mapped[load][1]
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
        # A mapping shows the file as it is now, so it must have stayed the same all through the use.
        for mapping, run in zip(fill.mappings, fill.load.layout.file_runs, strict=False):
            assert not isinstance(run.source, Memory)
            run.source.check()
            if mapping.faulted:
                self._mapped.pop(fill.load, None)
                raise OffloadError(f"{run.source.path} could not be read while it was in use. Check the drive.")

    def retire(self, fill: HostFill) -> None:
        if fill.ticket is not None:
            fill.ticket.cancel()
        self.give_back(fill)
        if fill.mappings and fill.views is not None:
            if fill.views.held():
                self._mapped.pop(fill.load, None)
            else:
                for mapping in fill.mappings:
                    mapping.drop()
            if self._arena is not None and self.ring.empty:
                self.drop_slots()

    def _allocate(self, nbytes: int, lock: bool) -> torch.Tensor:
        with torch.inference_mode(False):
            return self.counters.host.track(host_buffer(nbytes, lock=lock, fallbacks=self.fallbacks).data)

    def _read(self, fill: HostFill, buffer: torch.Tensor) -> HostFill:
        load = fill.load
        if load not in self._batches:
            self._batches[load] = self.engine.prepare(load.layout.segments())
        cached = load.layout.cached()
        self._cached_in_a_row = self._cached_in_a_row + load.layout.image_bytes if cached else 0
        fill.buffer = buffer
        fill.ticket = self.engine.submit(self._batches[load], buffer, fill.at or 0, cached=cached)
        return fill

    def _map(self, fill: HostFill) -> bool:
        load = fill.load
        if load not in self._mapped:
            segments = load.layout.segments()
            with torch.inference_mode(False):
                mappings = [m for s in segments if (m := map_guarded(s.file, s.offset, s.needed)) is not None]
            if len(mappings) < len(segments):
                return False
            self._mapped[load] = mappings, _views(load.layout, [(mapping.data, 0) for mapping in mappings])
        fill.mappings = self._mapped[load][0]
        return True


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
