"""The byte layout of a group: extents merge into runs, runs lie side by side in a slot, and copies realign them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from offload_disk.alignment import BLOCK, align_up
from offload_disk.io import Segment
from offload_disk.store import CPU_ALIGNMENT, Extent, Memory, SourceFile
from offload_disk.store.runs import Run, merge
from offload_disk.store.unpacking import Unpacking, wave_bytes

DEVICE_ALIGNMENT = 512
"""The alignment that the device allocator gives a weight of the plain model."""

_GAP = 2 * BLOCK
"""Reading through a gap this small is cheaper than another request."""


class Copy(NamedTuple):
    source: int
    target: int
    length: int


@dataclass(frozen=True)
class Chunk:
    """A piece that is read, then copied to the device, while the next one is read."""

    length: int
    copies: tuple[Copy, ...]  # from the chunk's start to the device slot
    segments: tuple[Segment, ...] = ()  # if it comes from a file: the reads; `at` is in the host image
    memory: Memory | None = None  # otherwise its memory, and `at` is an offset in that
    at: int = 0


class GroupLayout:
    """The *host image* is the file runs side by side, as they are read. The *device image* aligns each weight to 512.

    Both hold the stored bytes, and in both the compressed weights come first.
    """

    def __init__(self, extents: Sequence[Extent]) -> None:
        self.extents = tuple(extents)
        self.index = {extent: index for index, extent in enumerate(self.extents)}
        self.compressed = any(extent.encoding for extent in self.extents)
        by_source: dict[tuple[SourceFile | Memory, bool], list[tuple[int, int, int]]] = {}
        for index, extent in sorted(enumerate(self.extents), key=lambda item: item[1].encoding is None):
            key = extent.source, extent.encoding is None
            by_source.setdefault(key, []).append((extent.offset, extent.length, index))
        self.files = tuple(dict.fromkeys(source for source, _ in by_source if isinstance(source, SourceFile)))
        self.runs: list[Run] = []
        self.image_bytes = 0
        for (source, _), ranges in by_source.items():
            self.runs += merge(source, ranges, _GAP, self.image_bytes)
            if isinstance(source, SourceFile):
                self.image_bytes = self.runs[-1].at + self.runs[-1].length
        self.file_runs = [run for run in self.runs if isinstance(run.source, SourceFile)]
        self.memory_bytes = sum(
            align_up(e.length, DEVICE_ALIGNMENT) for e in self.extents if isinstance(e.source, Memory)
        )
        self.device_offsets, self.device_bytes = self._place_on_device()

    @property
    def is_device_image(self) -> bool:
        """Whether the host image already has every weight aligned for the device."""
        aligned = all(extent.offset % DEVICE_ALIGNMENT == 0 for extent in self.extents)
        return aligned and not self.memory_bytes and not self.compressed

    @cached_property
    def host_unpacking(self) -> Unpacking:
        """How the host image is decoded. Each wave is one read."""
        stops = self._cuts(wave_bytes(self.image_bytes))[1:]
        return Unpacking(self.extents, dict(self.image_offsets()), stops, CPU_ALIGNMENT, exact=True)

    @cached_property
    def device_unpacking(self) -> Unpacking:
        step = wave_bytes(self.device_bytes)
        stops = [*range(step, self.device_bytes, step), self.device_bytes]
        return Unpacking(self.extents, dict(enumerate(self.device_offsets)), stops, DEVICE_ALIGNMENT, exact=False)

    def check_files(self) -> None:
        for source in self.files:
            source.check()

    def cached(self) -> bool:
        """Whether the page cache has every file run."""
        files = ((run.source.file, run) for run in self.file_runs if isinstance(run.source, SourceFile))
        return all(file.cached(run.start, run.end - run.start) for file, run in files)

    def image_offsets(self) -> Iterator[tuple[int, int]]:
        """Each file extent's index and its place in the host image."""
        for run in self.file_runs:
            for index in run.members:
                yield index, run.landing(self.extents[index].offset)

    def segments(self, start: int = 0, end: int | None = None) -> list[Segment]:
        """The reads that bring `[start, end)` of the host image to the front of a buffer."""
        end = self.image_bytes if end is None else end
        spans = ((max(start, run.at), min(end, run.at + run.length), run) for run in self.file_runs)
        return [run.segment(low, high, start) for low, high, run in spans if low < high]

    def host_views(self, places: Sequence[tuple[Any, int]], slot: Any = None) -> list[torch.Tensor]:
        """Each extent as a tensor, given the buffer and the offset at which each file run starts.

        The compressed ones are where they are decoded to, in `slot`.
        """
        tensors: dict[int, torch.Tensor] = {}
        file_places = iter(places)
        with torch.inference_mode(False):
            for run in self.runs:
                buffer, at = (run.source.data, run.start) if isinstance(run.source, Memory) else next(file_places)
                for index in run.members:
                    extent = self.extents[index]
                    if extent.encoding is None:
                        tensors[index] = extent.view(buffer, at + extent.offset - run.start)
                    else:
                        tensors[index] = extent.view(slot, self.host_unpacking.offsets[index])
        return [tensors[index] for index in range(len(tensors))]

    def chunks(self, chunk_bytes: int) -> list[Chunk]:
        chunks = []
        copies = [copy for run in self.file_runs for copy in self._copies(run, run.at - run.start)]
        for at, end in pairwise(self._cuts(chunk_bytes)):
            chunks.append(Chunk(end - at, _clip(copies, at, end), tuple(self.segments(at, end)), at=at))
        for run in self.runs:
            if isinstance(run.source, Memory):
                copies = self._copies(run, 0)
                for at in range(run.start, run.end, chunk_bytes):
                    end = min(at + chunk_bytes, run.end)
                    chunks.append(Chunk(end - at, _clip(copies, at, end), memory=run.source, at=at))
        return chunks

    def _cuts(self, chunk_bytes: int) -> list[int]:
        """Where the chunks of the host image meet. A file is cut only at its alignment, even if that is larger."""
        cuts = [0]
        for run in self.file_runs:
            while run.at + run.length - cuts[-1] > chunk_bytes:
                fitting = max(cuts[-1] + chunk_bytes - run.at, 0) // run.alignment * run.alignment
                cuts.append(run.at + fitting if run.at + fitting > cuts[-1] else cuts[-1] + run.alignment)
        return cuts if cuts[-1] == self.image_bytes else [*cuts, self.image_bytes]

    def _place_on_device(self) -> tuple[list[int], int]:
        """Keep neighbours at their distance wherever that leaves them aligned, so that one copy moves them all."""
        offsets, end = [0] * len(self.extents), 0
        for run in self.runs:
            shift: int | None = None
            for index in run.members:
                extent = self.extents[index]
                if shift is None or (extent.offset + shift) % DEVICE_ALIGNMENT or extent.offset + shift < end:
                    shift = align_up(end, DEVICE_ALIGNMENT) - extent.offset
                offsets[index] = extent.offset + shift
                end = offsets[index] + extent.length
        return offsets, align_up(end, BLOCK)

    def _copies(self, run: Run, shift: int) -> list[Copy]:
        copies: list[Copy] = []
        for index in run.members:
            extent = self.extents[index]
            source, target = extent.offset + shift, self.device_offsets[index]
            if copies and target - source == copies[-1].target - copies[-1].source:
                copies[-1] = copies[-1]._replace(length=source + extent.length - copies[-1].source)
            else:
                copies.append(Copy(source, target, extent.length))
        return copies


def _clip(copies: Sequence[Copy], start: int, end: int) -> tuple[Copy, ...]:
    spans = ((max(start, copy.source), min(end, copy.source + copy.length), copy) for copy in copies)
    return tuple(
        Copy(low - start, copy.target + low - copy.source, high - low) for low, high, copy in spans if low < high
    )
