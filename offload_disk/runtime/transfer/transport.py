"""The interface of all ways to move bytes into a slot, and the bookkeeping that they share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from offload_disk.codec import Decoder, Decoding
from offload_disk.errors import Fallbacks
from offload_disk.io import Engine
from offload_disk.plan import Footprint, Plan, Tier
from offload_disk.runtime.counters import Counters, Moment
from offload_disk.runtime.transfer.layout import GroupLayout
from offload_disk.runtime.transfer.load import Load, Progress, Transfer
from offload_disk.runtime.transfer.ring import Ring, Views
from offload_disk.runtime.transfer.streams import StreamDevice
from offload_disk.runtime.transfer.unpacking import Unpacking
from offload_disk.store import Extent

_VIEW_CACHE = 4
"""The number of ring offsets for which a group's views are cached."""

_Transfer = TypeVar("_Transfer", bound=Transfer)


class Transport(ABC, Generic[_Transfer]):
    """Used only under the session lock. Transfers are served in the order in which they were started."""

    resident_tier: ClassVar[Tier]  # the tier in the same memory as the slots
    streams: StreamDevice | None = None  # None where the slots are in RAM

    def __init__(self, engine: Engine, counters: Counters, fallbacks: Fallbacks, pin_residents: bool = True) -> None:
        self.engine = engine
        self.counters = counters
        self.fallbacks = fallbacks
        self.pin_residents = pin_residents
        self.ring = Ring(0, 0, 0)
        self.loads: set[Load] = set()
        self._caches: list[dict[Load, Any]] = []
        self.residents: dict[Load, _Transfer] = self._new_cache()
        self._views: dict[Load, dict[int, Views]] = self._new_cache()
        self._decodings: dict[Load, Decoding] = self._new_cache()

    def stays(self, load: Load) -> bool:
        """Whether the group is used in place, where it is resident, and takes no slot."""
        return load.tier is self.resident_tier and not load.packed

    # One transfer

    @abstractmethod
    def start(self, load: Load, needed: bool) -> _Transfer | None:
        """Start a transfer. Returns None if there is no room yet, unless the group is `needed` now."""

    @abstractmethod
    def wait(self, transfer: _Transfer) -> Views:
        """Return once the calling thread may compute with the group."""

    def leave(self, transfer: _Transfer) -> None:
        """One use has ended. Raises if that use may have seen wrong bytes."""

    @abstractmethod
    def retire(self, transfer: _Transfer) -> None:
        """Nobody needs the transfer any more, whether or not it has arrived."""

    def now(self) -> Moment:
        """The moment at which the onload device has done all the work that was queued so far."""
        return time.monotonic()

    @property
    def backed_up(self) -> bool:
        """Whether started transfers are waiting for a slot."""
        return False

    # A plan

    @abstractmethod
    def footprint(self, layout: GroupLayout) -> Footprint: ...

    @abstractmethod
    def keep_in_ram(self, extents: Collection[Extent], pin: bool) -> dict[Extent, Extent]:
        """Give extents that stay in RAM memory that suits this transport. Returns those that moved."""

    def room_for_staging(self, plan: Plan, pinned: Iterable[Extent]) -> AbstractContextManager[object]:
        """Hold this while `keep_in_ram` pins these extents, so that the staging can still be pinned afterwards."""
        return nullcontext()

    def follow(self, plan: Plan, loads: set[Load]) -> None:
        """Adopt a new plan, with no transfer under way. Residents that are still planned stay."""
        self.forget(self.loads - loads)
        self.loads = loads
        if (plan.slots, plan.slot_bytes, plan.outer_bytes) != self.ring.shape:
            self.drop_slots()
            self.ring = Ring(plan.slots, plan.slot_bytes, plan.outer_bytes)

    def allocate_planned(self) -> None:
        """Allocate the plan's memory now, if that is better than doing it in the middle of a call."""

    def forget(self, loads: set[Load]) -> None:
        """Free all that is kept for these groups."""
        for load in loads:
            for cache in self._caches:
                cache.pop(load, None)

    def drop_slots(self) -> None:
        """Free the arena, in whatever state. A range that someone still holds keeps it alive for that long."""
        self.ring = Ring(*self.ring.shape)
        self._views.clear()

    def release(self) -> None:
        """Free the arena and the residents, with no transfer under way."""
        self.drop_slots()
        self.forget(self.loads)

    # For the subclasses

    def _new_cache(self) -> dict[Load, Any]:
        """A dictionary from which `forget` removes the groups."""
        self._caches.append({})
        return self._caches[-1]

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self.streams.device if self.streams else "cpu", self.fallbacks.note)

    def _decoding(self, load: Load, unpacking: Unpacking) -> Decoding:
        if load not in self._decodings:
            self._decodings[load] = self._decoder.prepare(unpacking.targets)
        return self._decodings[load]

    def _take_range(self, load: Load, length: int, needed: bool) -> int | None:
        return self.ring.take(length, outer_at=load.outer_at, restart=load.restart, anywhere=needed)

    def _give_back_range(self, transfer: Transfer) -> None:
        if transfer.at is None:
            return
        if transfer.views is not None and transfer.views.held():
            self._views.get(transfer.load, {}).pop(transfer.at, None)
            self.ring.park(transfer.at, transfer.views)
        else:
            self.ring.give_back(transfer.at)
        transfer.at = transfer.views = None

    @abstractmethod
    def _make_views(self, transfer: _Transfer) -> Views: ...

    def _arrive(self, transfer: _Transfer) -> Views:
        """Mark a transfer as ready. A group that lands where it did before gets the same views."""
        load, at = transfer.load, transfer.at
        if at is None:
            views = self._make_views(transfer)
        else:
            known = self._views.setdefault(load, {})
            if at not in known:
                if len(known) >= _VIEW_CACHE:
                    del known[next(iter(known))]
                known[at] = self._make_views(transfer)
            views = known[at]
        transfer.views, transfer.progress = views, Progress.READY
        if self.stays(load):
            self.residents[load] = transfer
        return views

    def _note_overflow(self, load: Load) -> None:
        if load.planned:
            self.fallbacks.note(
                "slots",
                f"No slot was free for {load.name}, so memory was taken outside the plan. Something keeps a "
                "reference to streamed weights after their forward has returned, or calls one block from another.",
            )
