"""One component's weights on disk: finds them in their checkpoint, spills the rest, and tidies up after itself."""

import os
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from offload_disk.codec import Encoder
from offload_disk.errors import Fallbacks, OffloadError
from offload_disk.io import Engine
from offload_disk.locks import fork_safe_lock
from offload_disk.store.compaction import files_to_rewrite
from offload_disk.store.compressed_layout import DATA_START, CompressedLayout, Header
from offload_disk.store.compression import Compression, Original
from offload_disk.store.conversion import converted_layout, converted_pieces
from offload_disk.store.extent import Extent, Memory
from offload_disk.store.folder import SpillFolder, check_folder, default_folder
from offload_disk.store.layout import SpillLayout
from offload_disk.store.locate import locate
from offload_disk.store.mapping import OwnMapping, checked, map_extent, map_scratch_copy, mapping_of
from offload_disk.store.names import Provenance
from offload_disk.store.originals import Originals
from offload_disk.store.provenance import provenance_of
from offload_disk.store.reader import Piece, Reader, same_bytes
from offload_disk.store.source import SourceFile
from offload_disk.store.staging import on_slower_drives
from offload_disk.store.writer import Writer, checksum_of, padded, write_error

_CPU = torch.device("cpu")
_ALWAYS_HASH_FIRST = 16 << 20  # bytes; quicker than listing a large folder
_SAMPLE_BYTES = 8192

_Pieces = Callable[[], Generator[Piece, None, None]]
_Compressed = tuple[SourceFile, dict[str, Extent]]

# Stores of one process share their descriptors, so a file's lock does not tell them apart.
_stores: "weakref.WeakValueDictionary[int, Store]" = weakref.WeakValueDictionary()


class Store:
    """Holds no buffer and no descriptor between calls (extents hold their files), and writes only when it must.

    `folder` is the spill folder, None for the default. `model` labels its files for `offload-disk clean`.
    """

    def __init__(self, folder: Path | None, model: str, engine: Engine, fallbacks: Fallbacks) -> None:
        self.folder = folder
        self.model = model
        self.fallbacks = fallbacks
        self.staging_bytes = 64 << 20
        self.bytes_written = 0
        self.files_written = 0
        self.syncs = 0
        self.originals = Originals()
        self._reader = Reader(engine, fallbacks)
        self._ready: Path | None = None  # the folder that was checked and swept
        self._used: set[Path] = set()  # spill files that the component may have extents in
        self._removable: set[Path] = set()  # those that are no use to a later run once superseded
        self._lock = fork_safe_lock()
        _stores[id(self)] = self

    @property
    def folder(self) -> Path:
        return self._folder

    @folder.setter
    def folder(self, folder: Path | None) -> None:
        self._folder = Path(os.path.expanduser(default_folder() if folder is None else folder)).absolute()

    @property
    def engine(self) -> Engine:
        return self._reader.engine

    @engine.setter
    def engine(self, engine: Engine) -> None:
        self._reader.engine = engine

    @property
    def bytes_read(self) -> int:
        return self._reader.bytes_read

    def locate(self, tensors: Mapping[str, torch.Tensor], hints: Sequence[Path] = ()) -> dict[str, Extent]:
        """The extents of those tensors that provably equal bytes of a file.

        `hints` are safetensors files, or folders of them, to compare with where the kernel cannot be asked.
        That also finds copies, as loaders make on Windows, and their extents need not be `is_aligned_in_file`.
        """
        located = locate(tensors, hints, self._reader, self.fallbacks)
        with self._lock:
            self._used.update(file.path for file in _by_spill_file(located.values()))
        return located

    def spill(self, extents: Mapping[str, Extent]) -> dict[str, Extent]:
        """The same bytes in one spill file, all or nothing. Writes nothing if the folder has them already."""
        first_names: dict[Extent, str] = {}
        for name, extent in extents.items():
            first_names.setdefault(extent, name)
        distinct = {name: extent for extent, name in first_names.items()}
        pieces = partial(self._reader.pieces, list(first_names))
        spilled = self._save(distinct, pieces, None, _accelerator_of(first_names))
        return {name: spilled[first_names[extent]] for name, extent in extents.items()}

    def convert(
        self, extents: Mapping[str, Extent], dtypes: Sequence[torch.dtype], device: torch.device = _CPU
    ) -> dict[str, Extent]:
        """Spill each weight as it is after `.to(dtype)` for each of `dtypes` on `device`. A repeat reads nothing."""
        # How a cast treats overflow and NaN depends on the device and on torch's version.
        source = provenance_of(extents.values(), f"{list(dtypes)} {device.type} {torch.__version__}")
        layouts = {name: converted_layout(extent, dtypes) for name, extent in extents.items()}
        pieces = partial(converted_pieces, list(extents.values()), dtypes, device, self._reader)
        return self._save(layouts, pieces, source, None if device.type == "cpu" else device)

    def compress(self, originals: Mapping[str, Original], device: torch.device = _CPU) -> dict[str, Extent]:
        """One file with these weights, cast on `device` and compressed. Returns those that it holds.

        One that does not shrink and needs no cast may be left where it is. A repeat reads no weight from a file.
        """
        content = Compression(originals, device, self._reader)
        with self._lock, checked(_mappings_of(original.extent for original in originals.values())):
            provenance = content.provenance
            try:
                file, copies = self._find_or_write_compressed(content, provenance)
            except OSError as error:
                raise write_error(self.folder, content.expected_bytes(), error) from error
            sources = {original.extent.source for original in originals.values()}
            self._used.add(file.path)
            if any(isinstance(old, Memory) or old.path in self._removable for old in sources):
                self._removable.add(file.path)
            self.originals.add(originals, copies, self._removable)
        return copies

    def stage(self, extents: Mapping[str, Extent], force: bool) -> dict[str, Extent]:
        """Copy weights out of their checkpoint: all of them, or those on a much slower drive. Returns the copies."""
        sources = {extent.source for extent in extents.values()}
        checkpoints = {source for source in sources if isinstance(source, SourceFile) and not source.spilled}
        if checkpoints and not force:
            checkpoints = on_slower_drives(checkpoints, self.folder)
        chosen = {name: extent for name, extent in extents.items() if extent.source in checkpoints}
        pieces = partial(self._reader.pieces, list(chosen.values()))
        try:
            return self._save(chosen, pieces, provenance_of(chosen.values(), "copy"), None)
        except OffloadError as error:
            if force:
                raise
            self.fallbacks.note("staging", f"The checkpoint is read from a slow drive, as copying it failed. {error}")
            return {}

    def reclaim(self, live: Iterable[Extent]) -> dict[Extent, Extent]:
        """Give back the disk space and the descriptors of all but `live`. Returns the extents that had to move.

        An extent that was left out, or that moved, stays readable for as long as someone holds it.
        """
        with self._lock:
            if not self._used and not self._removable:
                return {}
            by_file = _by_spill_file(live)
            rewritten = files_to_rewrite(by_file, self._removable)
            moved = self._compact([extent for file in rewritten for extent in by_file[file]])
            if moved:
                by_file = _by_spill_file(moved.get(extent, extent) for old in by_file.values() for extent in old)
            self._used = {file.path for file in by_file}
            for path in self._removable - self._used:
                if not _used_by_a_store(path) and SpillFolder(path.parent).discard(path):
                    self._removable.remove(path)
            return moved

    def read(self, extent: Extent) -> torch.Tensor:
        """A fresh, writable CPU tensor with the extent's strides and alignment offset."""
        with checked(_mappings_of([extent])):
            return self._reader.read(extent)

    def read_rows(self, extent: Extent, rows: Sequence[int]) -> torch.Tensor:
        """`table[rows]` on the CPU, reading only those rows."""
        return self._reader.read_rows(extent, rows)

    def equals(self, extent: Extent, data: torch.Tensor) -> bool:
        """Whether the extent holds exactly these bytes, which are on the CPU."""
        with checked([mapping_of(data)]):
            if isinstance(extent.source, SourceFile) and extent.length == len(data) > _SAMPLE_BYTES:
                # Most differences show in a sample, which saves reading ahead.
                middle = len(data) // 2
                sample = self._reader.read_bytes(extent.source, extent.offset + middle, _SAMPLE_BYTES // 2)
                if not same_bytes(sample, data[middle:][: len(sample)]):
                    return False
            return self._reader.equals(extent, data)

    def map(self, extent: Extent) -> torch.Tensor:
        """A CPU tensor that is backed by a file. Writing to it changes no file and no other tensor."""
        if extent.length and isinstance(extent.source, SourceFile) and extent.is_aligned_in_file:
            return map_extent(extent, extent.source)
        return self._map_copy(extent)

    def map_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """A CPU copy that is backed by a nameless file in the spill folder instead of anonymous memory."""
        return self._map_copy(Extent.of(tensor))

    def check_space(self, nbytes: int) -> None:
        """Make room for `nbytes` by removing idle files, or raise."""
        self._writable_folder().make_room(nbytes)

    def close(self) -> None:
        """Leave the files to later runs."""
        with self._lock:
            for path in self._used:
                SpillFolder(path.parent).note_use(path)
            self._used, self._removable, self.originals = set(), set(), Originals()

    def _map_copy(self, extent: Extent) -> torch.Tensor:
        if not extent.length:
            return self.read(extent)
        self.check_space(extent.nbytes)
        try:
            with checked(_mappings_of([extent])):
                return map_scratch_copy(extent, self.folder, self._reader)
        except OSError as error:
            raise write_error(self.folder, extent.nbytes, error) from error

    def _compact(self, extents: Sequence[Extent]) -> dict[Extent, Extent]:
        stored = [extent.as_bytes() if extent.encoding else extent for extent in extents]
        try:
            copies = self.spill({str(number): extent for number, extent in enumerate(stored)})
        except OffloadError as error:
            self.fallbacks.note("compaction", f"Superseded spill data stays on the disk for now. {error}")
            return {}
        moves = zip(extents, copies.values(), strict=True)
        return {old: replace(old, source=new.source, offset=new.offset) for old, new in moves}

    def _save(
        self, extents: Mapping[str, Extent], pieces: _Pieces, source: Provenance | None, device: torch.device | None
    ) -> dict[str, Extent]:
        """The file with this layout and content, found or written. `source` stands for the content if given."""
        if not extents:
            return {}
        layout = SpillLayout(extents)
        with self._lock:
            try:
                with checked(_mappings_of(extents.values())):
                    file = self._find_or_write(layout, pieces, source, device)
            except OSError as error:
                raise write_error(self.folder, layout.file_bytes, error) from error
            self._used.add(file.path)
            # The next run will look for a conversion of its checkpoint, but not for one of a superseded spill.
            if source is None or any(old.path in self._removable for old in _by_spill_file(extents.values())):
                self._removable.add(file.path)
        return layout.extents_in(file)

    def _find_or_write(
        self, layout: SpillLayout, pieces: _Pieces, source: Provenance | None, device: torch.device | None
    ) -> SourceFile:
        folder = self._writable_folder()

        def checksum() -> str:
            with closing(pieces()) as content:
                return checksum_of(padded(layout, content))

        def find(digest: str | None) -> tuple[SourceFile | None, str | None]:
            # Content that no file's layout matches is new, and its hash can wait to overlap with the writing.
            if digest is None and (layout.data_bytes <= _ALWAYS_HASH_FIRST or folder.has_layout(layout.key)):
                digest = checksum()
            return self._open_intact(folder, layout, digest) if digest else None, digest

        if source is not None:
            open_copy = partial(self._open_intact, folder, layout)
            write = partial(self._write, folder, layout, pieces, source.digest, device)
            return folder.find_or_write(layout.key, source, open_copy, checksum, write)
        file, digest = find(None)
        if file is not None:
            return file
        with folder.writing(layout.key):
            file, _ = find(digest)  # another rank may have written it while this one waited
            return file or self._write(folder, layout, pieces, None, device)

    def _find_or_write_compressed(self, content: Compression, provenance: Provenance) -> _Compressed:
        def checksum() -> str:
            title = f"Checking the compressed copy of {self.model}"
            with closing(content.parts(Encoder(self.fallbacks.note), title)) as parts:
                return checksum_of(parts)

        folder = self._writable_folder()
        open_copy = partial(self._open_compressed, folder, content.layout)
        write = partial(self._write_compressed, folder, content)
        return folder.find_or_write(content.layout.key, provenance, open_copy, checksum, write)

    def _open_intact(self, folder: SpillFolder, layout: SpillLayout, digest: str) -> SourceFile | None:
        with suppress(OSError, OffloadError):  # what cannot be read is as good as missing
            file = SourceFile.open(folder.path / layout.file_name(digest), self.fallbacks)
            file.check()
            if file.path.name != layout.file_name(digest) or file.version.size != layout.file_bytes:
                return None
            if folder.is_verified(file):
                folder.note_use(file.path)
                return file
            header = self._reader.read_bytes(file, 0, layout.data_start).numpy().tobytes()
            checksum = layout.checksum_in(header, digest)
            if checksum and self._verify(folder, file, layout.data_start, checksum):
                return file
        return None

    def _open_compressed(self, folder: SpillFolder, layout: CompressedLayout, source: str) -> _Compressed | None:
        with suppress(OSError, OffloadError):
            file = SourceFile.open(folder.path / layout.file_name(source), self.fallbacks)
            file.check()
            header = Header.parse(
                self._reader.read_bytes(file, 0, DATA_START).numpy().tobytes(), source, file.version.size
            )
            if header and (folder.is_verified(file) or self._verify(folder, file, DATA_START, header.checksum)):
                folder.note_use(file.path)
                index = self._reader.read_bytes(file, DATA_START + header.index_start, header.end - header.index_start)
                return file, layout.extents_in(file, index.numpy().tobytes())
        return None

    def _verify(self, folder: SpillFolder, file: SourceFile, data_start: int, checksum: str) -> bool:
        length = file.version.size - data_start
        data = Extent(file, data_start, length, torch.uint8, (length,), (1,), 0)
        if intact := checksum == checksum_of(piece.data for piece in self._reader.pieces([data])):
            folder.note_verified(file, self.model)
        return intact

    def _write_compressed(self, folder: SpillFolder, content: Compression) -> _Compressed:
        layout, expected = content.layout, content.expected_bytes()

        def write(path: Path) -> str:
            with closing(content.parts(Encoder(self.fallbacks.note), f"Compressing {self.model}")) as parts:
                writer = Writer(path, DATA_START, expected, self.engine, self.fallbacks, self.staging_bytes)
                writer.write(parts, content.header, None)
            return layout.file_name(content.provenance.digest)

        file = self._publish(folder, layout.key, expected, write)
        return file, layout.extents_in(file, content.index())

    def _write(
        self, folder: SpillFolder, layout: SpillLayout, pieces: _Pieces, source: str | None, device: torch.device | None
    ) -> SourceFile:
        def write(path: Path) -> str:
            with closing(pieces()) as content:
                writer = Writer(
                    path, layout.data_start, layout.file_bytes, self.engine, self.fallbacks, self.staging_bytes
                )
                checksum = writer.write(padded(layout, content), partial(layout.header, source=source), device)
            return layout.file_name(source or checksum)

        return self._publish(folder, layout.key, layout.file_bytes, write)

    def _publish(self, folder: SpillFolder, key: str, nbytes: int, write: Callable[[Path], str]) -> SourceFile:
        """`write` fills a partial file of about `nbytes`, and returns the name that it is to have."""
        folder.make_room(nbytes)
        partial_path = folder.partial_path(key)
        try:
            path = partial_path.replace(folder.path / write(partial_path))
        finally:
            partial_path.unlink(missing_ok=True)
        file = SourceFile.open(path, self.fallbacks)
        self.bytes_written += file.version.size
        self.files_written += 1
        self.syncs += 1
        folder.note_verified(file, self.model)
        return file

    def _writable_folder(self) -> SpillFolder:
        folder = SpillFolder(self.folder)
        if self._ready != self.folder or not self.folder.is_dir():
            check_folder(self.folder)
            folder.sweep()
            self._ready = self.folder
        return folder


def _used_by_a_store(path: Path) -> bool:
    stores = (reference() for reference in _stores.valuerefs())  # a snapshot, as other threads make stores
    return any(store is not None and path in store._used for store in stores)


def _by_spill_file(extents: Iterable[Extent]) -> dict[SourceFile, list[Extent]]:
    by_file: dict[SourceFile, list[Extent]] = {}
    for extent in dict.fromkeys(extents):
        if isinstance(extent.source, SourceFile) and extent.source.spilled:
            by_file.setdefault(extent.source, []).append(extent)
    return by_file


def _mappings_of(extents: Iterable[Extent]) -> list[OwnMapping | None]:
    """Bytes that are in no file of their own may yet lie in a mapping, such as a snapshot of another model."""
    return [mapping_of(extent.source.data) for extent in extents if isinstance(extent.source, Memory)]


def _accelerator_of(extents: Iterable[Extent]) -> torch.device | None:
    devices = (extent.source.data.device for extent in extents if isinstance(extent.source, Memory))
    return next((device for device in devices if device.type != "cpu"), None)
