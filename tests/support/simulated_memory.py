"""Buffers that remember who touched them, and find conflicting accesses that nothing orders.

Work runs on *timelines*: a stream, or one disk request. An access is a numbered step of its timeline. It comes before
later work if the host has waited for that step (the host issues all work), or if the later work's vector clock has
reached it through events. The verdict depends on the waits alone, never on how the threads happened to interleave.
"""

import bisect
import ctypes
from dataclasses import dataclass, field
from enum import Enum

POISON = 0xFF
"""A NaN in every floating-point type, and -1 in the signed integers."""


class Timeline:
    def __init__(self, name):
        self.name = name
        self.issued = 0  # the last step
        self.settled = 0  # the last step that the host knows to be over

    def __repr__(self):
        return self.name


@dataclass(frozen=True, eq=False)
class Step:
    """One piece of work. `clock` holds, for each timeline, the last step that is over when this one starts."""

    kind: str  # "kernel", "copy", "allocate", "free", the disk's "read" and "write", or the "host" itself
    name: str
    timeline: Timeline
    number: int
    clock: dict
    nbytes: int = 0

    @property
    def settled(self):
        return self.number <= self.timeline.settled

    def follows(self, other):
        """Whether the order of a stream, or a chain of events, puts this step after `other`."""
        return other.number <= self.clock.get(other.timeline, 0)

    def __str__(self):
        return f"{self.name} on {self.timeline}"


class Kind(Enum):
    DEVICE = "device"
    PINNED = "pinned"
    PAGEABLE = "pageable"


@dataclass(eq=False)
class Buffer:
    kind: Kind
    start: int
    nbytes: int
    backing: object  # keeps the bytes mapped for deferred work, also after their owner has let go
    owner: Timeline | None = None  # the stream that the allocator gives freed device memory back to
    reads: dict = field(default_factory=dict)  # (first, last, timeline) -> Step
    writes: dict = field(default_factory=dict)

    def access(self, step, address, nbytes, write):
        """Note an access, and describe each earlier one that it races with."""
        first, last = address - self.start, address - self.start + nbytes
        races = []
        for history in (self.writes, self.reads) if write else (self.writes,):
            for key, earlier in list(history.items()):
                if earlier.settled:
                    del history[key]
                elif key[0] < last and first < key[1]:
                    if not (earlier is step or step.follows(earlier)):
                        races.append(
                            f"{step} {'writes' if write else 'reads'} {self.kind.value} bytes "
                            f"{max(first, key[0])}..{min(last, key[1])}, and nothing orders it after {earlier}"
                        )
                    elif write and first <= key[0] and key[1] <= last:
                        del history[key]
        (self.writes if write else self.reads)[first, last, step.timeline] = step
        return races

    def forget_disk_requests(self):
        """An engine keeps a buffer alive for as long as it uses it, so they are over by the time that it is freed."""
        for history in (self.writes, self.reads):
            for key in [key for key, step in history.items() if step.kind in ("read", "write")]:
                del history[key]

    def poison(self):
        ctypes.memset(self.start, POISON, self.nbytes)


class AddressSpace:
    """Finds a buffer by address, since a weight is a slice of one with a storage object of its own."""

    def __init__(self):
        self._starts = []
        self._buffers = []

    def bytes_of(self, kind):
        return sum(buffer.nbytes for buffer in self._buffers if buffer.kind is kind)

    def add(self, buffer):
        index = bisect.bisect(self._starts, buffer.start)
        self._starts.insert(index, buffer.start)
        self._buffers.insert(index, buffer)

    def remove(self, buffer):
        index = self._buffers.index(buffer)
        del self._starts[index], self._buffers[index]

    def find(self, address):
        index = bisect.bisect(self._starts, address) - 1
        if index >= 0 and address < self._starts[index] + self._buffers[index].nbytes:
            return self._buffers[index]
        return None
