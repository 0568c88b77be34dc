"""Proves that a tensor equals bytes of a file, so that it can be read in place.

Where the kernel shows its page tables, they say which file a tensor maps and that nobody wrote to it, and no weight
is read. Elsewhere that holds for what the store itself has mapped. For other tensors the files' headers suggest where
they may lie, and the bytes are compared.
"""

import stat
import struct
import zipfile
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

import torch

from offload_disk.errors import Fallbacks, OffloadError
from offload_disk.io.platform.mappings import PAGE, PageTables, Region, descriptor_limit, mapped_files, page_tables
from offload_disk.io.platform.writes import written_parts
from offload_disk.store.extent import CPU_ALIGNMENT, Extent, alignment_offset_of, bytes_of, span
from offload_disk.store.header import read_header
from offload_disk.store.mapping import mapping_at
from offload_disk.store.reader import Reader, same_bytes
from offload_disk.store.source import SourceFile, Version, changed_error

_SAMPLE_BYTES = 64
_MAX_GUESSES = 8
_ZIP_RECORD = struct.Struct("<26xHH")  # the lengths of the name and the padding that come before the bytes

_Place = tuple[SourceFile, int]


def locate(
    tensors: Mapping[str, torch.Tensor], hints: Sequence[Path], reader: Reader, fallbacks: Fallbacks
) -> dict[str, Extent]:
    plain = {name: tensor for name, tensor in tensors.items() if _is_plain(tensor)}
    if not plain:
        return {}
    files = _Files(fallbacks)
    places: dict[str, _Place | None] = {}
    with page_tables() as tables:
        proof = _ByPageTables(tables, files, reader) if tables else _WithoutPageTables(hints, files, reader)
        for name, tensor in plain.items():
            if tensor.numel():
                places[name] = proof.place_of(name, tensor)

    # An empty tensor equals no bytes of any file, and must not be the reason for a spill.
    anywhere = next(((place[0], 0) for place in places.values() if place), None)
    located = {}
    for name, tensor in plain.items():
        if place := places.get(name, anywhere):
            source, offset = place
            layout = tensor.dtype, tuple(tensor.shape), tuple(tensor.stride())
            located[name] = Extent(
                source, offset, _length(tensor), *layout, alignment_offset_of(tensor) if tensor.numel() else 0
            )
    return located


class _Files:
    """Opens each file once, and no more files than a process can hold."""

    def __init__(self, fallbacks: Fallbacks) -> None:
        self._fallbacks = fallbacks
        self._opened: dict[Path, SourceFile | None] = {}
        self._limit = descriptor_limit() // 8  # a file takes two, and a pipeline has several components

    def open(self, path: Path) -> SourceFile | None:
        if path not in self._opened:
            self._opened[path] = self._open(path)
        return self._opened[path]

    def _open(self, path: Path) -> SourceFile | None:
        if len(self._opened) >= self._limit:
            self._fallbacks.note(
                "descriptors",
                f"The weights lie in more than {self._limit} files, and those of the other files are spilled. "
                "Raise the limit on open files with `ulimit -n`.",
            )
            return None
        try:
            return SourceFile.open(path, self._fallbacks) if stat.S_ISREG(path.stat().st_mode) else None
        except (OSError, OffloadError):
            return None

    def own_place(self, address: int, length: int) -> _Place | None:
        """Where the store itself mapped these addresses from."""
        mapping = mapping_at(address)
        if mapping is None or mapping.source is None or address + length > mapping.end:
            return None
        mapping.check()  # the tensor shows the damage too, so spilling it would be no cure
        return mapping.source, mapping.offset + address - mapping.start


class _ByPageTables:
    def __init__(self, tables: PageTables, files: _Files, reader: Reader) -> None:
        self._tables = tables
        self._files = files
        self._reader = reader
        self._sources: dict[tuple[int, int], SourceFile | None] = {}

    def place_of(self, name: str, tensor: torch.Tensor) -> _Place | None:
        address, length = tensor.data_ptr(), _length(tensor)
        place = self._files.own_place(address, length) or self._mapped_place(address, length)
        if place is None:
            return None
        source, offset = place
        if offset + length > source.version.size:
            raise changed_error(source.path)  # it was cut, and touching the tensor would end the process
        try:
            written = self._tables.written_pages(address, length)
        except OSError:
            return None
        for page in written:
            begin, end = max(page - address, 0), min(page + PAGE - address, length)
            if begin > 0 and end < length:
                return None
            # The first and the last page are shared with neighbours, and the write may have been to one of those.
            in_file = self._reader.read_bytes(source, offset + begin, end - begin)
            if not same_bytes(in_file, bytes_of(tensor)[begin:end]):
                return None
        return place

    def _mapped_place(self, address: int, length: int) -> _Place | None:
        region = _covering(self._tables.regions, address, length)
        if region is None or region.writes_through:
            return None
        if region.inode not in self._sources:
            self._sources[region.inode] = None
            with suppress(OSError):
                source = self._files.open(region.path)
                if source is not None and self._tables.shows(region, source.file.fileno()):
                    self._sources[region.inode] = source
        source = self._sources[region.inode]
        return None if source is None else (source, region.offset + address - region.start)


class _WithoutPageTables:
    def __init__(self, hints: Sequence[Path], files: _Files, reader: Reader) -> None:
        self._hints = hints
        self._files = files
        self._reader = reader

    def place_of(self, name: str, tensor: torch.Tensor) -> _Place | None:
        data = bytes_of(tensor)
        place = self._files.own_place(data.data_ptr(), len(data))
        if place is None:
            return self._comparison.place_of(name, data)
        source, offset = place
        # Pages are shared with neighbours, and the write may have been to one of those.
        written = written_parts(data.data_ptr(), len(data))
        return place if all(_equal(self._reader, source, offset + a, data[a:b]) for a, b in written) else None

    @cached_property
    def _comparison(self) -> "_ByComparison":
        return _ByComparison(self._hints, self._files, self._reader)


class _ByComparison:
    def __init__(self, hints: Sequence[Path], files: _Files, reader: Reader) -> None:
        self._files = files
        self._reader = reader
        # Paths and offsets, always by length first.
        self._by_name: dict[tuple[int, str], list[tuple[Path, int]]] = defaultdict(list)
        self._unsampled: dict[int, list[tuple[Path, int]]] = defaultdict(list)
        self._by_sample: dict[tuple[int, bytes, int | None], list[tuple[Path, int]]] = defaultdict(list)
        for path in _checkpoint_files([*mapped_files(), *hints]):
            for name, offset, length in _entries(path):
                self._by_name[length, name].append((path, offset))
                self._unsampled[length].append((path, offset))

    def place_of(self, name: str, data: torch.Tensor) -> _Place | None:
        guesses = islice(self._guesses(name, data), _MAX_GUESSES)
        return next((place for place in guesses if _equal(self._reader, *place, data)), None)

    def _guesses(self, name: str, data: torch.Tensor) -> Iterator[_Place]:
        length = len(data)
        yield from self._opened(self._by_name.get((length, name), []), length)
        # Loaders rename weights. A few bytes from the middle tell the entries of one length apart.
        middle = slice(length // 2, min(length, length // 2 + _SAMPLE_BYTES))
        for source, offset in self._opened(self._unsampled.pop(length, []), length):
            sample = self._reader.read_bytes(source, offset + middle.start, middle.stop - middle.start)
            for remainder in offset % CPU_ALIGNMENT, None:
                self._by_sample[length, sample.numpy().tobytes(), remainder].append((source.path, offset))
        # Among equal weights, one with the same alignment offset streams without a copy.
        for remainder in alignment_offset_of(data), None:
            yield from self._opened(
                self._by_sample.get((length, data[middle].numpy().tobytes(), remainder), []), length
            )

    def _opened(self, places: Sequence[tuple[Path, int]], length: int) -> Iterator[_Place]:
        for path, offset in places:
            source = self._files.open(path)
            if source is not None and offset + length <= source.version.size:
                yield source, offset


def _equal(reader: Reader, source: SourceFile, offset: int, data: torch.Tensor) -> bool:
    return reader.equals(Extent(source, offset, len(data), torch.uint8, (len(data),), (1,), 0), data)


def _entries(path: Path) -> list[tuple[str, int, int]]:
    """The name, offset and length of each tensor in a safetensors file, or of each record that `torch.save` wrote."""
    with suppress(OffloadError):
        return [(name, entry.offset, entry.length) for name, entry in read_header(path).items()]
    entries = []
    with suppress(OSError, ValueError, struct.error, zipfile.BadZipFile), open(path, "rb") as file:
        for record in zipfile.ZipFile(file).infolist():
            file.seek(record.header_offset)
            lead = _ZIP_RECORD.size + sum(_ZIP_RECORD.unpack(file.read(_ZIP_RECORD.size)))
            entries.append((record.filename, record.header_offset + lead, record.file_size))
    return entries


def _checkpoint_files(paths: Sequence[Path]) -> list[Path]:
    """Each file once. The hub's cache keeps its files under names without a suffix, so only folders are filtered."""
    files: dict[Version, Path] = {}
    for path in map(Path, paths):
        inside: list[Path] = []
        with suppress(OSError):  # a process that dropped its privileges maps files that it may no longer see
            patterns = "*.safetensors", "*/*.safetensors", "*.bin", "*/*.bin"
            inside = [file for pattern in patterns for file in sorted(path.glob(pattern))]
        for file in inside or [path]:
            with suppress(OSError):
                if stat.S_ISREG((status := file.stat()).st_mode):
                    files.setdefault(Version.of(status), file.absolute())
    return list(files.values())


def _covering(ranges: Sequence[Region], address: int, length: int) -> Region | None:
    after = bisect_right(ranges, address, key=lambda entry: entry.start)
    return ranges[after - 1] if after and address + length <= ranges[after - 1].end else None


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are its bytes, in this process's memory."""
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.device.type == "cpu"
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
    )


def _length(tensor: torch.Tensor) -> int:
    return span(tensor.shape, tensor.stride(), tensor.dtype)
