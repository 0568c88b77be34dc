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
from offload_disk.runtime.transfer.group import Progress, Transfer, TransferGroup
from offload_disk.runtime.transfer.ring import Ring, Views
from offload_disk.runtime.transfer.streams import StreamDevice
from offload_disk.store import Extent
from offload_disk.store.group_layout import GroupLayout
from offload_disk.store.unpacking import Unpacking
from offload_disk.torch_private import DisableTorchFunction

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
        self.groups: set[TransferGroup] = set()
        self._caches: list[dict[TransferGroup, Any]] = []
        self.residents: dict[TransferGroup, _Transfer] = self._new_cache()
        self._views: dict[TransferGroup, dict[int, Views]] = self._new_cache()
        self._decodings: dict[TransferGroup, Decoding] = self._new_cache()

    def stays(self, group: TransferGroup) -> bool:
        """Whether the group is used in place, where it is resident, and takes no slot."""
        return group.tier is self.resident_tier and not group.packed

    # One transfer

    @abstractmethod
    def start(self, group: TransferGroup, needed: bool) -> _Transfer | None:
        """Start a transfer. Returns None if there is no room yet, unless the group is `needed` now."""

    def fill(self, group: TransferGroup) -> _Transfer | None:
        """Start bringing a resident to where it rests, before its first use. None for any other group."""
        return self.start(group, needed=True) if self.stays(group) and group not in self.residents else None

    def prepare(self, groups: Iterable[TransferGroup]) -> None:
        """These groups will be used, in this order. Get the memory in which they rest ready, in the background."""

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
        return time.monotonic() if self.streams is None else self.streams.timestamp()

    @property
    def backed_up(self) -> bool:
        """Whether started transfers are waiting for a slot."""
        return False

    @property
    def fill_bytes(self) -> int:
        """How much to fill at a time. The reads of the running model queue behind that."""
        return self.ring.shape[1]

    # A plan

    @abstractmethod
    def footprint(self, layout: GroupLayout) -> Footprint: ...

    @abstractmethod
    def keep_in_ram(self, extents: Collection[Extent], pin: bool) -> dict[Extent, Extent]:
        """Give extents that stay in RAM memory that suits this transport. Returns those that moved."""

    def room_for_staging(self, plan: Plan, pinned: Iterable[Extent]) -> AbstractContextManager[object]:
        """Hold this while `keep_in_ram` pins these extents, so that the staging can still be pinned afterwards."""
        return nullcontext()

    def apply_plan(self, plan: Plan, groups: set[TransferGroup]) -> None:
        """Adopt a new plan, with no transfer under way. Residents that are still planned stay."""
        self.forget(self.groups - groups)
        self.groups = groups
        if (plan.slots, plan.slot_bytes, plan.outer_bytes) != self.ring.shape:
            self.drop_slots()
            self.ring = Ring(plan.slots, plan.slot_bytes, plan.outer_bytes)

    def allocate_planned(self) -> None:
        """Allocate the plan's memory now, if that is better than doing it in the middle of a call."""

    def forget(self, groups: set[TransferGroup]) -> None:
        """Free all that is kept for these groups."""
        for group in groups:
            for cache in self._caches:
                cache.pop(group, None)

    def drop_slots(self) -> None:
        """Free the arena, in whatever state. A range that someone still holds keeps it alive for that long."""
        self.ring = Ring(*self.ring.shape)
        self._views.clear()

    def release(self) -> None:
        """Free the arena and the residents, with no transfer under way."""
        self.drop_slots()
        self.forget(self.groups)

    # For the subclasses

    def _new_cache(self) -> dict[TransferGroup, Any]:
        """A dictionary from which `forget` removes the groups."""
        self._caches.append({})
        return self._caches[-1]

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self.streams.device if self.streams else "cpu", self.fallbacks.note)

    def _decoding(self, group: TransferGroup, unpacking: Unpacking) -> Decoding:
        if group not in self._decodings:
            self._decodings[group] = self._decoder.prepare(unpacking.targets)
        return self._decodings[group]

    def _take_range(self, group: TransferGroup, length: int, needed: bool) -> int | None:
        return self.ring.take(length, outer_at=group.outer_at, restart=group.restart, anywhere=needed)

    def _give_back_range(self, transfer: Transfer) -> None:
        if transfer.at is None:
            return
        if transfer.views is not None and transfer.views.held():
            self._views.get(transfer.group, {}).pop(transfer.at, None)
            self.ring.park(transfer.at, transfer.views)
        else:
            self.ring.give_back(transfer.at)
        transfer.at = transfer.views = None

    @abstractmethod
    def _make_views(self, transfer: _Transfer) -> Views: ...

    def _mark_ready(self, transfer: _Transfer) -> Views:
        """Mark a transfer as ready. A group that lands where it did before gets the same views."""
        group, at = transfer.group, transfer.at
        known = {} if at is None else self._views.setdefault(group, {})
        if (views := known.get(at or 0)) is None:
            if len(known) >= _VIEW_CACHE:
                del known[next(iter(known))]
            with DisableTorchFunction():
                views = known[at or 0] = self._make_views(transfer)
        transfer.views, transfer.progress = views, Progress.READY
        if self.stays(group):
            self.residents[group] = transfer
        return views

    def _note_overflow(self, group: TransferGroup) -> None:
        if group.planned:
            self.fallbacks.note(
                "slots",
                f"No slot was free for {group.name}, so memory was taken outside the plan. Something keeps a "
                "reference to streamed weights after their forward has returned, or calls one block from another.",
            )
