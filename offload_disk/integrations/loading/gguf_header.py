"""The header of a GGUF file, read within limits. The gguf package believes every count that a file claims."""

import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from offload_disk.errors import OffloadError
from offload_disk.store.header import MAX_HEADER_BYTES

MAX_DIMENSIONS = 8
MAX_ITEMS = 5_000_000
"""Of tensors, keys and array elements together. The largest vocabularies take about one million."""

_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_ITEMS_PER_ENTRY = 8  # a key or a tensor costs about as much time and memory as so many elements


class GgufTensor(NamedTuple):
    kind: int  # a `gguf.GGMLQuantizationType`
    shape: tuple[int, ...]  # of its values, in torch's order
    offset: int  # from the start of the file


class GgufHeader(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


def read_gguf_header(path: Path) -> GgufHeader:
    try:
        with path.open("rb") as file:
            return _Reader(file).header()
    except (OSError, ValueError, RecursionError) as error:
        raise OffloadError(f"Cannot read {path} as GGUF: {error}. Download or save it again.") from error


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._bytes = 0
        self._items = 0

    def header(self) -> GgufHeader:
        if self._read(4) != b"GGUF" or self._numbers("I") not in ((2,), (3,)):
            raise ValueError("it is no little-endian GGUF file of version 2 or 3")
        tensor_count, key_count = self._numbers("Q", 2)
        self._claim((tensor_count + key_count) * _ITEMS_PER_ENTRY)
        metadata = {self._string(): self._value(*self._numbers("I")) for _ in range(key_count)}
        tensors = {self._string(): self._tensor() for _ in range(tensor_count)}
        if len(tensors) < tensor_count:
            raise ValueError("two of its tensors have the same name")
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError("its alignment is no positive number")
        start = self._bytes + -self._bytes % alignment
        return GgufHeader(metadata, {name: each._replace(offset=start + each.offset) for name, each in tensors.items()})

    def _tensor(self) -> GgufTensor:
        (dimensions,) = self._numbers("I")
        if dimensions > MAX_DIMENSIONS:
            raise ValueError(f"a tensor claims {dimensions:,} dimensions")
        shape = self._numbers("Q", dimensions)[::-1]
        return GgufTensor(self._numbers("I")[0], shape, self._numbers("Q")[0])

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind in _NUMBERS:
            return self._numbers(_NUMBERS[kind])[0]
        if kind != _ARRAY:
            raise ValueError(f"its metadata has a value of the unknown type {kind}")
        (kind,), (count,) = self._numbers("I"), self._numbers("Q")
        self._claim(count)
        if kind in _NUMBERS:
            return list(self._numbers(_NUMBERS[kind], count))
        return [self._value(kind) for _ in range(count)]

    def _string(self) -> str:
        return self._read(int.from_bytes(self._read(8), "little")).decode(errors="replace")

    def _numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self._read(struct.calcsize(layout)))

    def _claim(self, count: int) -> None:
        self._items += count
        if self._items > MAX_ITEMS:
            raise ValueError(f"its header claims more than the limit of {MAX_ITEMS:,} items")

    def _read(self, length: int) -> bytes:
        self._bytes += length
        if self._bytes > MAX_HEADER_BYTES:
            raise ValueError(f"its header claims more than the limit of {MAX_HEADER_BYTES:,} bytes")
        if len(data := self._file.read(length)) < length:
            raise ValueError("it ends within its header")
        return data
