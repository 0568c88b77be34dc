"""Tensors that are backed by a file, so that they take no anonymous memory until they are written.

A mapping has no way to report a failed read, and shows its file as that is now. So whatever reads one does it inside
`checked`, which raises afterwards. Outside of it a failed read ends the process, as it does with any mapped file.
"""

import math
import tempfile
import weakref
from bisect import bisect_right, insort
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from offload_disk.errors import Fallbacks, OffloadError
from offload_disk.io import Guard, map_guarded
from offload_disk.io.platform.mappings import GRANULE, map_private
from offload_disk.store.extent import Extent
from offload_disk.store.reader import Reader
from offload_disk.store.source import SourceFile


@dataclass(frozen=True, eq=False)
class OwnMapping:
    """The addresses from `start` to `end` show a file from `offset` on.

    Holding the file lets `locate` find it after it lost its name, and tell whether it changed under the mapping.
    """

    start: int
    end: int
    offset: int
    source: SourceFile | None  # None for a scratch file
    name: str
    guard: Guard | None  # None where it was not built

    @property
    def faulted(self) -> bool:
        return self.guard is not None and self.guard.faulted

    def check(self) -> None:
        if self.source is not None:
            self.source.check()
        if self.faulted:
            raise OffloadError(
                f"{self.name} could not be read while it was in use. Check the drive and try again, "
                "with a new state_dict if you took one."
            )


_own: dict[float, OwnMapping] = {}
_starts: list[float] = [-1, math.inf]  # in order. Finalizers change both, so each access is one atomic operation.


def own_mappings() -> list[OwnMapping]:
    """What this module has mapped and is still alive, in order of address."""
    return [mapping for _, mapping in sorted(_own.copy().items())]


def mapping_at(address: int) -> OwnMapping | None:
    while _own:
        after = bisect_right(_starts, address)
        around = _starts[after - 1 : after + 1]
        if len(around) == 2 and around[0] <= address < around[1]:  # else the list has changed in between
            mapping = _own.get(around[0])
            return mapping if mapping is not None and address < mapping.end else None
    return None


def mapping_of(tensor: torch.Tensor) -> OwnMapping | None:
    """A subclass that overrides `data_ptr` is not asked: it may have no memory, and would fetch some."""
    if not _own or tensor.layout != torch.strided or type(tensor).data_ptr is not torch.Tensor.data_ptr:
        return None
    return mapping_at(tensor.data_ptr())


@contextmanager
def checked(mappings: Iterable[OwnMapping | None]) -> Iterator[None]:
    """Raises if the block may have read anything but the files' true bytes through these mappings."""
    distinct = [mapping for mapping in dict.fromkeys(mappings) if mapping is not None]
    with ExitStack() as armed:
        for mapping in distinct:
            mapping.check()
            if mapping.guard is not None:
                mapping.guard.arm()
                armed.callback(mapping.guard.disarm)
        try:
            yield
        finally:  # wrong bytes may also be the cause of another error
            for mapping in distinct:
                mapping.check()


def map_checkpoint(path: Path) -> torch.UntypedStorage:
    """A whole file, of any size, whose bytes `locate` finds on every system. Writing to them changes no file."""
    source = SourceFile.open(path.absolute(), Fallbacks())
    return map_range(source, 0, source.version.size).untyped_storage()


@torch.inference_mode(False)
def map_extent(extent: Extent, source: SourceFile) -> torch.Tensor:
    offset = extent.offset - extent.offset % GRANULE
    return extent.view(map_range(source, offset, extent.offset + extent.length - offset), extent.offset - offset)


def map_range(source: SourceFile, offset: int, length: int) -> torch.Tensor:
    """`offset` is a multiple of GRANULE."""
    source.check()
    try:
        return _map(source.file.fileno(), offset, length, source, str(source.path))
    except OSError as error:
        raise OffloadError(f"Cannot map {length:,} bytes of {source.path}: {error.strerror}.") from error


@torch.inference_mode(False)
def map_scratch_copy(extent: Extent, folder: Path, reader: Reader) -> torch.Tensor:
    # Written through the descriptor: through the mapping, a full disk would be a SIGBUS.
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(bytes(extent.alignment_offset))
        for piece in reader.pieces([extent]):
            file.write(piece.data.cpu().numpy().data)
        file.flush()
        data = _map(file.fileno(), 0, extent.alignment_offset + extent.nbytes, None, f"A scratch file in {folder}")
    return extent.view(data, extent.alignment_offset)


def _map(descriptor: int, offset: int, length: int, source: SourceFile | None, name: str) -> torch.Tensor:
    guarded = map_guarded(descriptor, offset, length, name)
    data, guard = guarded or (torch.from_numpy(map_private(descriptor, offset, length)), None)
    start = data.data_ptr()
    insort(_starts, start)
    weakref.finalize(data.untyped_storage(), _forget, start).atexit = False
    _own[start] = OwnMapping(start, start + length, offset, source, name, guard)
    return data


def _forget(start: int) -> None:
    _starts.remove(start)
    _own.pop(start, None)
