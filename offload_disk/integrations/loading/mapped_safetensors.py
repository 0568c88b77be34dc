"""`safetensors.safe_open` that only maps the file.

The library touches each tensor's first byte, which is a seek and the kernel's read-ahead for each. On Windows its
mapping also counts in full against the page file.
"""

import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open

from offload_disk.errors import OffloadError
from offload_disk.integrations.loading.storages import tensor_on
from offload_disk.store import DTYPE_CODES, Entry, read_header
from offload_disk.store.header import LENGTH_BYTES
from offload_disk.torch_private import DisableTorchDispatch, DisableTorchFunction

_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}


def open_mapped(path: Path, map_file: Callable[[Path], torch.UntypedStorage]) -> Any:
    """Leaves a file to the library if it is damaged or has a rare dtype, so that the error or the result is its own."""
    try:
        entries = dict(sorted(read_header(path).items(), key=lambda item: (item[1].offset, item[1].length)))
    except OffloadError:
        entries = {}
    if not entries or not _fill_the_file(list(entries.values()), os.path.getsize(path)):
        return safe_open(path, "pt")
    return _MappedFile(path, entries, map_file(path))


def _fill_the_file(entries: list[Entry], size: int) -> bool:
    ends = [*(entry.offset for entry in entries[1:]), size]
    return all(
        entry.dtype in _DTYPES
        and entry.length == math.prod(entry.shape) * _DTYPES[entry.dtype].itemsize == end - entry.offset
        for entry, end in zip(entries, ends, strict=True)
    )


class _Slice:
    def __init__(self, entry: Entry, file: torch.UntypedStorage) -> None:
        self._entry = entry
        self._file = file

    def __getitem__(self, index: Any) -> torch.Tensor:
        dtype, shape, offset, length = self._entry
        with DisableTorchFunction(), DisableTorchDispatch():  # the loader's modes have nothing to learn from a view
            tensor = tensor_on(self._file[offset : offset + length], _DTYPES[dtype], shape)
        return tensor if index is ... else tensor[index]

    def get_dtype(self) -> str:
        return self._entry.dtype

    def get_shape(self) -> list[int]:
        return list(self._entry.shape)


class _MappedFile:
    def __init__(self, path: Path, entries: dict[str, Entry], file: torch.UntypedStorage) -> None:
        self._path = path
        self._slices = {name: _Slice(entry, file) for name, entry in entries.items()}

    def keys(self) -> list[str]:
        return sorted(self._slices)

    def metadata(self) -> dict[str, str] | None:
        """Not through the library, which would map the whole file for it."""
        with self._path.open("rb") as file:
            return json.loads(file.read(int.from_bytes(file.read(LENGTH_BYTES), "little"))).get("__metadata__")

    def get_slice(self, name: str) -> _Slice:
        return self._slices[name]

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._slices[name][...]

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self._slices}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._slices = {}

    def __getattr__(self, name: str) -> Any:
        """What loaders seldom ask for, such as `offset_keys`."""
        return getattr(safe_open(self._path, "pt"), name)
