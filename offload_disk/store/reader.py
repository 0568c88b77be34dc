"""Reads extents outside the streaming path: whole, by rows, or piece by piece in bounded memory."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import torch

from offload_disk.io import BLOCK, Engine, Segment, Ticket, host_buffer
from offload_disk.store.extent import Extent, Memory, is_row_major
from offload_disk.store.source import SourceFile

PIECE_BYTES = 4 << 20
_READS_AHEAD = 4
_DIRECT_FROM = 1 << 20  # below this, a copy costs less than the memory that alignment wastes


class Piece(NamedTuple):
    """The bytes of the `number`th extent from `start` on. Valid until the next piece is asked for."""

    number: int
    start: int
    data: torch.Tensor


class Reader:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.bytes_read = 0

    def read_bytes(self, source: SourceFile, offset: int, length: int) -> torch.Tensor:
        data = torch.empty(length, dtype=torch.uint8, device="cpu")
        self._fill(source, offset, data)
        return data

    @torch.inference_mode(False)
    def read(self, extent: Extent) -> torch.Tensor:
        source = extent.source
        if isinstance(source, Memory):
            data = extent.allocate().copy_(source.data[extent.offset : extent.offset + extent.length])
            return extent.view(data)
        if extent.length >= _DIRECT_FROM and extent.in_phase:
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

        row_bytes = width * extent.dtype.itemsize
        segments, places = _segments(source, [extent.offset + row * row_bytes for row in wanted], row_bytes)
        buffer = host_buffer(segments[-1].at + segments[-1].length, lock=False).data
        self._wait(self.engine.submit(self.engine.prepare(segments), buffer), source)
        self.bytes_read += sum(segment.needed for segment in segments)
        place_of = dict(zip(wanted, places, strict=True))
        at = torch.tensor([place_of[row] for row in rows], device="cpu")
        return buffer.unfold(0, row_bytes, 1).index_select(0, at).view(extent.dtype)

    def pieces(self, extents: Sequence[Extent]) -> Generator[Piece, None, None]:
        """The extents' bytes in order, cut at multiples of PIECE_BYTES, while the next pieces are being read."""
        on_disk = [extent.length for extent in extents if isinstance(extent.source, SourceFile)]
        blocks = [_block(extent.source) for extent in extents if isinstance(extent.source, SourceFile)]
        block = max(blocks, default=BLOCK)
        slot_bytes = _round_up(min(PIECE_BYTES, max(on_disk, default=0)), block) + block
        ring = host_buffer(_READS_AHEAD * slot_bytes, lock=False).data if on_disk else None
        ahead: deque[tuple[Piece, Ticket | None]] = deque()

        def arrive() -> Piece:
            piece, ticket = ahead.popleft()
            source = extents[piece.number].source
            if ticket is not None and isinstance(source, SourceFile):
                self._wait(ticket, source)
                self.bytes_read += piece.data.numel()
            return piece

        try:
            for turn, (index, start, length) in enumerate(_cuts(extents)):
                if len(ahead) == _READS_AHEAD:
                    yield arrive()
                source, offset = extents[index].source, extents[index].offset + start
                if isinstance(source, Memory):
                    ahead.append((Piece(index, start, source.data[offset : offset + length]), None))
                    continue
                assert ring is not None
                slot = turn % _READS_AHEAD * slot_bytes
                segments, (at,) = _segments(source, [offset], length)
                ticket = self.engine.submit(self.engine.prepare(segments), ring, slot)
                ahead.append((Piece(index, start, ring[slot + at : slot + at + length]), ticket))
            while ahead:
                yield arrive()
        finally:
            for _, unwanted in ahead:
                if unwanted is not None:
                    unwanted.cancel()

    def equals(self, extent: Extent, data: torch.Tensor) -> bool:
        """Whether the extent holds exactly these bytes."""
        with closing(self.pieces([extent])) as pieces:
            return all(same_bytes(piece.data, data[piece.start :][: piece.data.numel()]) for piece in pieces)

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


def _cuts(extents: Sequence[Extent]) -> Iterator[tuple[int, int, int]]:
    for index, extent in enumerate(extents):
        for start in range(0, extent.length, PIECE_BYTES):
            yield index, start, min(PIECE_BYTES, extent.length - start)


def _segments(source: SourceFile, offsets: Iterable[int], length: int) -> tuple[list[Segment], list[int]]:
    """Aligned reads that cover `length` bytes at each of the rising `offsets`, and where those bytes land."""
    block = _block(source)
    segments: list[Segment] = []
    places = []
    for offset in offsets:
        begin, at = offset - offset % block, 0
        if segments:
            last = segments[-1]
            if begin <= last.offset + last.length:
                begin, at = last.offset, segments.pop().at
            else:
                at = last.at + last.length
        needed = offset + length - begin
        segments.append(Segment(source.file, begin, at, _round_up(needed, block), needed))
        places.append(at + offset - begin)
    return segments, places


def _block(source: SourceFile) -> int:
    return max(BLOCK, source.file.alignment)


def _round_up(nbytes: int, multiple: int) -> int:
    return nbytes + -nbytes % multiple
