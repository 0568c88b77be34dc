"""Reads extents outside the streaming path: whole, by rows, or piece by piece in bounded memory.

Whatever it returns is decoded.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch

from offload_disk.alignment import BLOCK, align_up
from offload_disk.codec import Decoder, Encoding, Target, decode_ranges
from offload_disk.errors import Fallbacks
from offload_disk.io import Engine, Segment, Ticket, host_buffer
from offload_disk.io.staging import StagingRing
from offload_disk.store.extent import Extent, Memory, is_row_major
from offload_disk.store.runs import merge, read_unit
from offload_disk.store.source import SourceFile

PIECE_BYTES = 4 << 20
_READS_AHEAD = 4
_DIRECT_FROM = 1 << 20  # below this, a copy costs less than the memory that alignment wastes


class Piece(NamedTuple):
    """The bytes of the `number`th extent from `start` on. Valid until the next piece is asked for."""

    number: int
    start: int
    data: torch.Tensor


@dataclass
class _Read:
    number: int
    start: int  # in the plain bytes
    offset: int  # in the source
    length: int
    encoding: Encoding | None = None
    data: torch.Tensor = field(init=False)
    ticket: Ticket | None = None


class Reader:
    def __init__(self, engine: Engine, fallbacks: Fallbacks) -> None:
        self.engine = engine
        self.bytes_read = 0
        self._fallbacks = fallbacks

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder("cpu", self._fallbacks.note)

    def read_bytes(self, source: SourceFile, offset: int, length: int) -> torch.Tensor:
        data = torch.empty(length, dtype=torch.uint8, device="cpu")
        self._fill(source, offset, data)
        return data

    @torch.inference_mode(False)
    def read(self, extent: Extent) -> torch.Tensor:
        source = extent.source
        if isinstance(source, Memory):
            data = extent.allocate().copy_(extent.memory())
            return extent.view(data)
        if extent.encoding is not None:
            data = extent.allocate()
            self._decode(extent.encoding, self.read(extent.as_bytes()), data)
            return extent.view(data)
        if extent.length >= _DIRECT_FROM and extent.is_aligned_in_file:
            spare = torch.empty(extent.length + BLOCK, dtype=torch.uint8, device="cpu")
            data = spare[(extent.offset - spare.data_ptr()) % BLOCK :][: extent.length]
        else:
            data = extent.allocate()
        self._fill(source, extent.offset, data)
        return extent.view(data)

    @torch.inference_mode(False)
    def read_rows(self, extent: Extent, rows: Sequence[int]) -> torch.Tensor:
        count, width = extent.shape
        wanted = sorted(set(rows))
        if wanted and not 0 <= wanted[0] <= wanted[-1] < count:
            raise IndexError(f"row {wanted[0] if wanted[0] < 0 else wanted[-1]} is out of range for {count} rows")
        if not wanted or not width:
            return torch.empty((len(rows), width), dtype=extent.dtype, device="cpu")
        source = extent.source
        if isinstance(source, Memory):
            return extent.view(source.data, extent.offset)[list(rows)].cpu()
        if not is_row_major(extent.shape, extent.strides):
            return self.read(extent)[list(rows)]
        if extent.encoding is not None:

            def read(ranges: list[tuple[int, int]]) -> list[torch.Tensor]:
                buffer, places = self._read_ranges(source, [(extent.offset + at, length) for at, length in ranges])
                return [buffer[at : at + length] for at, (_, length) in zip(places, ranges, strict=True)]

            ranges = [(row * width, (row + 1) * width) for row in rows]
            return decode_ranges(self.decoder, extent.encoding, ranges, read).view(len(rows), width)

        row_bytes = width * extent.dtype.itemsize
        buffer, places = self._read_ranges(source, [(extent.offset + row * row_bytes, row_bytes) for row in wanted])
        place_of = dict(zip(wanted, places, strict=True))
        at = torch.tensor([place_of[row] for row in rows], device="cpu")
        return buffer.unfold(0, row_bytes, 1).index_select(0, at).view(extent.dtype)

    def pieces(self, extents: Sequence[Extent]) -> Generator[Piece, None, None]:
        """The extents' bytes in order, cut at multiples of PIECE_BYTES, while the next pieces are being read."""
        on_disk = [extent for extent in extents if isinstance(extent.source, SourceFile)]
        unit = max((read_unit(extent.source) for extent in on_disk), default=BLOCK)
        longest = align_up(max((read.length for read in _cuts(on_disk)), default=0), unit) + unit
        ring: StagingRing[_Read] = StagingRing(_READS_AHEAD * longest)
        buffer = host_buffer(ring.nbytes, lock=False).data if on_disk else None
        compressed = any(extent.encoding for extent in on_disk)
        decoded = host_buffer(PIECE_BYTES, lock=False).data if compressed else None
        pending: set[Ticket] = set()

        def arrive(read: _Read) -> Piece:
            source = extents[read.number].source
            if read.ticket is not None and isinstance(source, SourceFile):
                self._wait(read.ticket, source)
                pending.remove(read.ticket)
                self.bytes_read += read.data.numel()
            if read.encoding is None or decoded is None:
                return Piece(read.number, read.start, read.data)
            self._decode(read.encoding, read.data, decoded)
            return Piece(read.number, read.start, decoded[: read.encoding.numel * read.encoding.dtype.itemsize])

        try:
            for read in _cuts(extents):
                source, offset, length = extents[read.number].source, read.offset, read.length
                if isinstance(source, Memory):
                    read.data = source.data[offset : offset + length]
                    yield from map(arrive, ring.take(0, read)[1])
                    continue
                assert buffer is not None
                segments, (landing,) = _segments(source, [(offset, length)])
                at, earlier = ring.take(segments[0].length, read)
                yield from map(arrive, earlier)
                read.data = buffer[at + landing : at + landing + length]
                read.ticket = self.engine.submit(self.engine.prepare(segments), buffer, at)
                pending.add(read.ticket)
            yield from map(arrive, ring.drain())
        finally:
            for ticket in pending:
                ticket.cancel()

    def equals(self, extent: Extent, data: torch.Tensor) -> bool:
        """Whether the extent holds exactly these bytes."""
        with closing(self.pieces([extent])) as pieces:
            return all(same_bytes(piece.data, data[piece.start :][: piece.data.numel()]) for piece in pieces)

    def _decode(self, encoding: Encoding, stored: torch.Tensor, data: torch.Tensor) -> None:
        self.decoder.prepare([Target(encoding, 0, 0)]).run(stored, data)

    def _read_ranges(self, source: SourceFile, ranges: Sequence[tuple[int, int]]) -> tuple[torch.Tensor, list[int]]:
        """A buffer with the bytes of each (offset, length), and where in it they are."""
        segments, places = _segments(source, ranges)
        buffer = host_buffer(segments[-1].at + segments[-1].length, lock=False).data
        self._wait(self.engine.submit(self.engine.prepare(segments), buffer), source)
        self.bytes_read += sum(segment.needed for segment in segments)
        return buffer, places

    def _fill(self, source: SourceFile, offset: int, data: torch.Tensor) -> None:
        if data.numel():
            self._wait(self.engine.read(source.file, offset, data), source)
            self.bytes_read += data.numel()

    @staticmethod
    def _wait(ticket: Ticket, source: SourceFile) -> None:
        try:
            ticket.wait()
        except BaseException:
            ticket.cancel()
            raise
        source.check()


def same_bytes(left: torch.Tensor, right: torch.Tensor) -> bool:
    return bool((left.numpy() == right.numpy()).all())  # several times as fast as torch.equal on bytes


def _cuts(extents: Sequence[Extent]) -> Iterator[_Read]:
    for index, extent in enumerate(extents):
        if extent.encoding is None:
            for start in range(0, extent.length, PIECE_BYTES):
                yield _Read(index, start, extent.offset + start, min(PIECE_BYTES, extent.length - start))
            continue
        itemsize = extent.dtype.itemsize
        for offset, first, encoding in extent.encoding.parts(PIECE_BYTES // itemsize):
            yield _Read(index, first * itemsize, extent.offset + offset, encoding.nbytes, encoding)


def _segments(source: SourceFile, ranges: Sequence[tuple[int, int]]) -> tuple[list[Segment], list[int]]:
    """Aligned reads that cover each (offset, length), and where those bytes land."""
    runs = merge(source, ((offset, length, number) for number, (offset, length) in enumerate(ranges)))
    places = {number: run.landing(ranges[number][0]) for run in runs for number in run.members}
    return [run.segment(run.at, run.at + run.length) for run in runs], [places[n] for n in range(len(ranges))]
