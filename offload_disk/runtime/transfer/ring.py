"""The slot ring, and the views through which a filled range is used."""

import weakref
from bisect import bisect_left, insort
from collections.abc import Sequence
from operator import call

import torch

from offload_disk.torch_private import storage_use_count


class OwnReferences:
    """While this lives, one tensor on each of these views is the runtime's own, and does not count as a holder."""

    def __init__(self, indices: Sequence[int]) -> None:
        self.indices = indices


class Views:
    """A group's weights as tensors, each on a storage object of its own, whose use count shows who still holds it."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.tensors = tensors
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        self._handles = [storage._cdata for storage in self._storages]
        self._unheld = list(map(storage_use_count, self._handles))
        self._idle: tuple[list[weakref.ref[OwnReferences]], list[int]] = [], self._unheld  # the counts including those

    def held(self) -> bool:
        return list(map(storage_use_count, self._handles)) != self._idle_counts()

    def holders(self, index: int) -> int:
        """How many other tensors view the one at `index`."""
        return storage_use_count(self._handles[index]) - self._idle_counts()[index]

    def own_references(self, indices: Sequence[int]) -> OwnReferences:
        self._count_idle([*self._idle[0], weakref.ref(own_references := OwnReferences(indices))])
        return own_references

    def _idle_counts(self) -> list[int]:
        if not all(map(call, self._idle[0])):
            self._count_idle(self._idle[0])
        return self._idle[1]

    def _count_idle(self, references: list[weakref.ref[OwnReferences]]) -> None:
        living, counts = list(filter(None, map(call, references))), list(self._unheld)
        for own_references in living:
            for index in own_references.indices:
                counts[index] += 1
        self._idle = list(map(weakref.ref, living)), counts


class Ring:
    """Hands out ranges of an arena of equal slots, in circular order.

    Small groups share a slot and none straddles two, so the next group always fits once all before the current one are
    given back. *Outer* groups, which stay bound while others run, have an area of their own after the slots.
    """

    def __init__(self, slots: int, slot_bytes: int, outer_bytes: int) -> None:
        self.shape = (slots, slot_bytes, outer_bytes)
        self.nbytes = slots * slot_bytes + outer_bytes
        self._slots = [(index * slot_bytes, (index + 1) * slot_bytes) for index in range(slots)]
        self._outer = (slots * slot_bytes, self.nbytes)
        self._current = 0
        self._head = 0
        self._taken: list[tuple[int, int]] = []
        self._parked: dict[int, Views] = {}

    def take(
        self, length: int, *, outer_at: int | None = None, restart: bool = False, anywhere: bool = False
    ) -> int | None:
        """Take a free range and return its offset, or None.

        An outer group belongs at `outer_at` of the outer area. `restart` begins a new slot. Doing so once in each pass
        gives every group the same few offsets, so its views can be reused. `anywhere` takes any gap, not only the next
        range in circular order.
        """
        start, end = self._outer
        if outer_at is not None and start + outer_at + length <= end:
            at = self._gap(start + outer_at, end, length, skip_all=False)
            if at is None and anywhere:
                at = self._gap(start, end, length, skip_all=True)
            if at is not None:
                return self._claim(at, length)
            if not anywhere:
                return None
        if not self._slots:
            return None
        end = self._slots[self._current][1]
        if not restart and self._head + length <= end:
            at = self._gap(self._head, end, length, anywhere)
            if at is not None:
                self._head = at + length
                return self._claim(at, length)
            if not anywhere and not self._parked:
                return None
        for step in range(1, len(self._slots) + 1):
            index = (self._current + step) % len(self._slots)
            if (at := self._gap(*self._slots[index], length, anywhere)) is not None:
                self._current, self._head = index, at + length
                return self._claim(at, length)
            if not anywhere and not self._parked:
                break
        return None

    def give_back(self, at: int) -> None:
        del self._taken[bisect_left(self._taken, (at, 0))]

    def park(self, at: int, views: Views) -> None:
        """Keep a range out of use until nobody holds its views."""
        self._parked[at] = views

    def collect(self) -> bool:
        """Give back the parked ranges that nobody holds any more. Returns whether there were any."""
        if not self._parked:
            return False
        freed = [at for at, views in self._parked.items() if not views.held()]
        for at in freed:
            del self._parked[at]
            self.give_back(at)
        return bool(freed)

    def _claim(self, at: int, length: int) -> int:
        insort(self._taken, (at, at + length))
        return at

    def _gap(self, at: int, end: int, length: int, skip_all: bool) -> int | None:
        for index in range(max(bisect_left(self._taken, (at, 0)) - 1, 0), len(self._taken)):
            low, high = self._taken[index]
            if low >= at + length:
                break
            if high > at:
                if not skip_all and low not in self._parked:
                    return None
                at = high
        return at if at + length <= end else None
