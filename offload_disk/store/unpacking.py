"""Where a group's compressed weights are decoded to.

The stored image lands at the end of the slot, and is decoded in waves towards the slot's start. Each wave writes only
below the first byte that it reads, so a slot exceeds the decoded weights by no more than about one wave. The group's
uncompressed weights come last in the image, where no wave reaches.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence

from offload_disk.alignment import align_up
from offload_disk.codec import Target, typical_nbytes
from offload_disk.codec.format import SEGMENT_VALUES
from offload_disk.store import Extent

_WAVES = 16
_LEAST_WAVE = 256 << 10


def wave_bytes(image_bytes: int) -> int:
    return max(align_up(image_bytes // _WAVES), _LEAST_WAVE)


def typical_slot_bytes(decoded_bytes: int, image_bytes: int) -> int:
    """Estimate a slot for weights not yet compressed. A wave can begin with most of a segment of the one before."""
    return align_up(decoded_bytes + min(image_bytes, wave_bytes(image_bytes) + typical_nbytes(SEGMENT_VALUES)))


class Unpacking:
    """How one image of a group is decoded. `sources` gives the offset in the image for each extent's index.

    `stops` are where the waves end in the image; the last is its length. A decoded weight starts at a multiple of
    `alignment`, plus its alignment offset if that is `exact`.
    """

    def __init__(
        self, extents: Sequence[Extent], sources: Mapping[int, int], stops: Sequence[int], alignment: int, exact: bool
    ) -> None:
        self.stops = stops
        self.offsets: dict[int, int] = {}  # in the slot, of each compressed extent's values
        self.targets: list[Target] = []
        end = lead = 0
        wave_starts: dict[int, int] = {}
        for index in sorted(sources, key=sources.__getitem__):
            extent, source = extents[index], sources[index]
            if (encoding := extent.encoding) is None:
                continue
            end = self.offsets[index] = align_up(end, alignment) + (extent.alignment_offset if exact else 0)
            self.targets.append(Target(encoding, source, end))
            for nbytes, numel in zip(encoding.segments, encoding.segment_numels(), strict=True):
                wave_start = wave_starts.setdefault(bisect_left(stops, source + nbytes), source)
                source, end = source + nbytes, end + numel * extent.dtype.itemsize
                lead = max(lead, end - wave_start)
        self.landing = align_up(lead)  # where in the slot the image starts
        self.slot_bytes = align_up(self.landing + stops[-1])
