"""The sizes of the two rings: the slots on the onload device, and the staging that feeds an accelerator."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from offload_disk.alignment import BLOCK, align_down, align_up
from offload_disk.plan.grouping import Piece, refine
from offload_disk.plan.sizes import MIB

DEEP_SLOT = 32 * MIB
"""Small groups share a slot. One of this size keeps the disk's queue full..."""
DEEP_SHARE = 16
"""...but it is never made larger than all the weights over this."""
LARGEST_CHUNK = 256 * MIB
"""Each chunk wakes two Python threads, which take the GIL from the one that launches the kernels."""
SMALLEST_CHUNK = MIB
"""Below this the calls cost more than the copies. Only a model with smaller groups gets smaller chunks."""
FEW_CHUNKS = 4
SMALL_CHUNK = 8 * MIB


class RingSize(NamedTuple):
    """The arena on the onload device."""

    slots: int = 0
    slot_bytes: int = 0
    outer_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return self.slots * self.slot_bytes + self.outer_bytes


class Staging(NamedTuple):
    """The chunks that reads pass through on their way to an accelerator."""

    chunks: int = 0
    chunk_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return self.chunks * self.chunk_bytes

    @classmethod
    def ideal(cls, slot_bytes: int) -> "Staging":
        """Room for two slots' worth, so that the disk stays a whole group ahead of the bus."""
        slot_bytes = max(slot_bytes, BLOCK)
        chunk = min(LARGEST_CHUNK, max(align_up(slot_bytes // FEW_CHUNKS), min(slot_bytes, SMALLEST_CHUNK)))
        return cls(-(-2 * slot_bytes // chunk), chunk)

    def few(self) -> "Staging":
        """Enough for what is read once, or straight to the device."""
        return Staging(min(self.chunks, FEW_CHUNKS), min(self.chunk_bytes, SMALL_CHUNK))

    def least(self) -> "Staging":
        return Staging(min(self.chunks, 2), min(self.chunk_bytes, SMALLEST_CHUNK))

    def within(self, room: int) -> "Staging":
        """As much of this as fits in `room`, which must hold `least()`."""
        if self.nbytes <= room:
            return self
        chunk = min(self.chunk_bytes, max(self.least().chunk_bytes, align_down(room // FEW_CHUNKS)))
        return Staging(room // chunk, chunk)


def deep_slot(total: int) -> int:
    return align_down(min(DEEP_SLOT, total // DEEP_SHARE))


def ring_for(streamed: Sequence[Piece], slots: int, at_least: int = 0) -> RingSize:
    """The ring that `streamed` can pass through, with slots of `at_least` bytes."""
    if not streamed:
        return RingSize()
    largest = max((piece.footprint.slot for piece in streamed if not piece.outer), default=0)
    return RingSize(slots, max(align_up(largest), at_least, BLOCK), _deepest_nest(streamed))


def least_ring(pieces: list[Piece]) -> tuple[RingSize, list[Piece]]:
    """The smallest ring that any splitting allows, and the pieces that allow it."""
    return min(((ring_for(finer, 1), finer) for finer in _ever_finer(pieces)), key=lambda pair: pair[0].nbytes)


def squeeze(pieces: list[Piece], slots: int, deep: int, room: int) -> tuple[RingSize, list[Piece]] | None:
    """Split `pieces` no further than a ring in `room` needs; failing that, give up a slot. `None` if nothing fits."""
    for finer in _ever_finer(pieces):
        ring = ring_for(finer, slots)
        if ring.nbytes <= room:
            return _widened(ring, deep, room), finer
    ring, finest = least_ring(pieces)
    if ring.nbytes > room:
        return None
    # The one slot takes what there is: smaller groups share it, and so still overlap.
    return _widened(ring, slots * ring.slot_bytes, room), finest


def _widened(ring: RingSize, wanted: int, room: int) -> RingSize:
    most = align_down((room - ring.outer_bytes) // ring.slots)
    return ring._replace(slot_bytes=max(ring.slot_bytes, min(wanted, most)))


def _ever_finer(pieces: list[Piece]) -> Iterator[list[Piece]]:
    """`pieces`, then ever finer cuts of the largest, until the largest is a single layer.

    Each step takes an eighth off the largest, which bounds the steps however many sizes there are.
    """
    while True:
        yield pieces
        inner = [piece for piece in pieces if not piece.outer]
        largest = max((piece.footprint.slot for piece in inner if piece.splittable), default=0)
        layer = max((piece.footprint.slot for piece in inner if not piece.splittable), default=0)
        if largest <= layer:
            return
        pieces = split_over(pieces, max(layer, largest * 7 // 8))


def split_over(pieces: Sequence[Piece], nbytes: int) -> list[Piece]:
    return refine(pieces, lambda piece: piece.footprint.slot > nbytes)


def _deepest_nest(pieces: Sequence[Piece]) -> int:
    """The most bytes of outer groups that are bound at once. In module order a parent precedes its children."""
    deepest = 0
    nest: list[tuple[Piece, str, int]] = []  # each with its descendants' prefix, and the bytes down to it
    for piece in pieces:
        if not piece.outer:
            continue
        path = piece.nodes[0].path
        while nest and not (nest[-1][0].tree is piece.tree and path.startswith(nest[-1][1])):
            nest.pop()
        held = (nest[-1][2] if nest else 0) + max(BLOCK, align_up(piece.footprint.slot))
        nest.append((piece, path + "." if path else "", held))
        deepest = max(deepest, held)
    return deepest
