"""Casts and compresses weights on their way into a spill file, in one pass and in a few megabytes of memory."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby
from typing import NamedTuple

import torch
from tqdm import tqdm

from offload_disk.alignment import BLOCK, align_up
from offload_disk.codec import DTYPES, Encoder, Encoding, NotEncodable, typical_nbytes
from offload_disk.codec.format import SEGMENT_VALUES
from offload_disk.store.compressed_layout import DATA_START, CompressedLayout, Header, Place
from offload_disk.store.conversion import converted_layout, converted_pieces
from offload_disk.store.extent import Extent, Memory
from offload_disk.store.layout import WEIGHT_ALIGNMENT
from offload_disk.store.names import Provenance
from offload_disk.store.provenance import provenance_of
from offload_disk.store.reader import Reader
from offload_disk.store.source import SourceFile
from offload_disk.store.writer import checksum_of

PROGRESS_DELAY = 1.0  # seconds before the bar appears
_COPIED_UNDER = 16 << 10
"""A weight this small that does not shrink is copied along, so that its group is read from one file."""
_INDEX_BYTES = 256  # about, for one weight


class Original(NamedTuple):
    """A weight before compression: the tensor in `extent`, taken through `casts`."""

    extent: Extent
    casts: tuple[torch.dtype, ...] = ()

    @property
    def may_shrink(self) -> bool:
        return (self.extent.dtype, *self.casts)[-1] in DTYPES and (self.extent.encoding is None or bool(self.casts))


class Compression:
    """The content of one compressed file. `device` carries out the casts."""

    def __init__(self, originals: Mapping[str, Original], device: torch.device, reader: Reader) -> None:
        self._originals, self._device, self._reader = originals, device, reader
        self.layout = CompressedLayout(
            {name: converted_layout(extent, casts) if casts else extent for name, (extent, casts) in originals.items()}
        )
        self._places: dict[str, Place] = {}
        self._end = self._index_start = 0

    @cached_property
    def provenance(self) -> Provenance:
        """Names what the file is made from. Only weights that are in no file are read for it."""
        extents = [original.extent for original in self._originals.values()]
        in_memory = [extent for extent in extents if isinstance(extent.source, Memory)]
        steps = [(original.casts, isinstance(original.extent.source, Memory)) for original in self._originals.values()]
        recipe = f"compress {steps} {checksum_of(piece.data for piece in self._reader.pieces(in_memory))}"
        if any(original.casts for original in self._originals.values()):
            recipe += f" {self._device.type} {torch.__version__}"
        provenance = provenance_of((extent for extent in extents if isinstance(extent.source, SourceFile)), recipe)
        assert provenance is not None
        return provenance

    def expected_bytes(self) -> int:
        """Of the file, if the weights are like trained ones."""
        extents = self.layout.extents
        sizes = {name: extents[name].length for name in extents if self._is_copied(name)}
        for name in self._promising:
            sizes[name] = typical_nbytes(extents[name].length // extents[name].dtype.itemsize)
        return DATA_START + align_up(sum(size + WEIGHT_ALIGNMENT + _INDEX_BYTES for size in sizes.values()))

    def parts(self, encoder: Encoder, title: str) -> Generator[torch.Tensor, None, None]:
        """All that follows the header. Each part is valid until the next is asked for."""
        self._places, self._end = {}, 0
        total = sum(self.layout.extents[name].length for name in self._promising)
        with tqdm(desc=title, total=total, unit="B", unit_scale=True, delay=PROGRESS_DELAY) as bar:
            for part in self._parts(encoder, bar):
                self._end += len(part)
                yield part

    def header(self, checksum: str) -> bytes:
        """Once all the parts are taken."""
        return Header(checksum, self.provenance.digest, self._index_start, self._end).to_bytes()

    def index(self) -> bytes:
        """Likewise."""
        return self.layout.index(self._places)

    def _parts(self, encoder: Encoder, bar: tqdm) -> Iterator[torch.Tensor]:
        for name, pieces in self._read(self._promising):
            with suppress(NotEncodable):  # what was written of it is dead
                yield from self._encoded(name, _counted(pieces, bar), encoder)
        for name, pieces in self._read([n for n in self._originals if n not in self._places and self._is_copied(n)]):
            yield _filler((self.layout.extents[name].alignment_offset - self._end) % WEIGHT_ALIGNMENT)
            self._places[name] = Place(self._end, None)
            yield from pieces
        yield _filler(-self._end % BLOCK)
        self._index_start, index = self._end, self.index()
        yield torch.frombuffer(bytearray(index.ljust(align_up(len(index)))), dtype=torch.uint8)

    def _encoded(self, name: str, pieces: Iterable[torch.Tensor], encoder: Encoder) -> Iterator[torch.Tensor]:
        """Nothing if its first segment does not shrink."""
        dtype = self.layout.extents[name].dtype
        numel = self.layout.extents[name].length // dtype.itemsize
        segments = encoder.segments(pieces, dtype)
        first = next(segments)
        if not Encoding(dtype, min(numel, SEGMENT_VALUES), (len(first),)).shrinks:
            return
        yield _filler(-self._end % WEIGHT_ALIGNMENT)
        start, lengths = self._end, []
        for segment in chain([first], segments):
            lengths.append(len(segment))
            yield segment
        if (encoding := Encoding(dtype, numel, tuple(lengths))).shrinks:
            self._places[name] = Place(start, encoding)

    def _read(self, names: Iterable[str]) -> Iterator[tuple[str, Iterator[torch.Tensor]]]:
        """Each weight's bytes after its casts, in pieces."""
        for casts, run in groupby(names, key=lambda name: self._originals[name].casts):
            alike = list(run)
            extents = [self._originals[name].extent for name in alike]
            read = (
                converted_pieces(extents, casts, self._device, self._reader) if casts else self._reader.pieces(extents)
            )
            with closing(read) as pieces:
                for number, own in groupby(pieces, key=lambda piece: piece.number):
                    yield alike[number], (piece.data for piece in own)

    def _is_copied(self, name: str) -> bool:
        """Whether it goes into the file even if it does not shrink."""
        extent, casts = self._originals[name]
        return bool(casts) or isinstance(extent.source, Memory) or extent.length < _COPIED_UNDER

    @cached_property
    def _promising(self) -> list[str]:
        """All but the fp32 weights whose first values are no bf16 values, so that an fp32 model is not read."""

        def is_promising(extent: Extent, casts: tuple[torch.dtype, ...]) -> bool:
            if casts or extent.dtype is not torch.float32:
                return True
            start = self._reader.read(replace(extent, length=min(BLOCK, extent.length)).as_bytes())
            return not start.view(-1, 4)[:, :2].any()

        return [name for name, original in self._originals.items() if is_promising(*original)]


def _counted(pieces: Iterable[torch.Tensor], bar: tqdm) -> Iterator[torch.Tensor]:
    for piece in pieces:
        bar.update(len(piece))
        yield piece


def _filler(length: int) -> torch.Tensor:
    return torch.zeros(length, dtype=torch.uint8, device="cpu")
