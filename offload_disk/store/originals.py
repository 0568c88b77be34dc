"""Remembers what one component's compressed weights were made from."""

from collections.abc import Container, Mapping
from pathlib import Path
from weakref import WeakKeyDictionary, WeakSet

from offload_disk.errors import OffloadError
from offload_disk.store.compression import Original
from offload_disk.store.extent import Extent
from offload_disk.store.source import SourceFile


class Originals:
    """Keeps no extent alive but the originals of those that are."""

    def __init__(self) -> None:
        self._tried: WeakSet[Extent] = WeakSet()
        self._originals: WeakKeyDictionary[Extent, Original] = WeakKeyDictionary()
        self._files: WeakSet[SourceFile] = WeakSet()

    def is_worth_trying(self, original: Original) -> bool:
        return original.may_shrink and (bool(original.casts) or original.extent not in self._tried)

    def add(self, originals: Mapping[str, Original], copies: Mapping[str, Extent], passing: Container[Path]) -> None:
        """An original is remembered if it lies in a file that is not among the `passing` ones."""
        for name, original in originals.items():
            self._tried.add(copy := copies.get(name, original.extent))
            source = original.extent.source
            if name in copies and isinstance(source, SourceFile) and source.path not in passing:
                assert isinstance(copy.source, SourceFile)
                self._originals[copy] = original
                self._files.add(copy.source)

    def has_original(self, extent: Extent) -> bool:
        return extent in self._originals

    def uncompressed(self, extent: Extent) -> Extent:
        """The same tensor uncompressed, if a file still has it so. Else `extent`."""
        match self._originals.get(extent):
            case Original(Extent(source=SourceFile() as file) as original, casts=()) if _is_unchanged(file):
                return original
        return extent

    def take_damaged(self) -> dict[Extent, Original]:
        """The extents whose file has changed since it was opened, and their originals."""
        damaged = {file for file in self._files if not _is_unchanged(file)}
        if not damaged:
            return {}
        self._files -= damaged
        return {copy: original for copy, original in self._originals.items() if copy.source in damaged}


def _is_unchanged(file: SourceFile) -> bool:
    try:
        file.check()
    except OffloadError:
        return False
    return True
