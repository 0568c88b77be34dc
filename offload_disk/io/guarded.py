"""A file mapped into memory, without the risk that its truncation kills the process."""

import mmap
from typing import TYPE_CHECKING, Any

import numpy as np

from offload_disk.errors import OffloadError
from offload_disk.io.buffers import as_tensor
from offload_disk.io.file import File

if TYPE_CHECKING:
    from offload_disk.io._guard import Mapping


class GuardedMapping:
    """A private copy-on-write mapping. It holds no descriptor, and lasts as long as any storage on `data`."""

    def __init__(self, mapping: "Mapping", start: int, length: int) -> None:
        self._mapping = mapping
        memory: Any = mapping
        self.data = as_tensor(np.frombuffer(memory, np.uint8, length, start))

    @property
    def faulted(self) -> bool:
        """Whether the file failed to supply a page. If so `data` holds zeros in its place, for good."""
        return self._mapping.faulted()

    def populate(self) -> None:
        """Fault all pages in, without the GIL."""
        self._mapping.populate()

    def drop(self) -> None:
        """Give the pages back, and with them whatever was written to `data`. It stays usable."""
        self._mapping.drop()


def map_guarded(file: File, offset: int, length: int) -> GuardedMapping | None:
    """Map `length` bytes of `file` from `offset` on. None if the guard was not built."""
    try:
        from offload_disk.io._guard import Mapping
    except ImportError:
        return None
    start = offset % mmap.PAGESIZE
    try:
        return GuardedMapping(Mapping(file.fileno(), offset - start, max(1, start + length)), start, length)
    except OSError as error:
        raise OffloadError(f"Cannot map {file.path}: {error.strerror}.") from error
