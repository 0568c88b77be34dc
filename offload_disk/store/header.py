"""Where a safetensors file keeps each tensor. The safetensors library does not tell offsets."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from offload_disk.errors import OffloadError

LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
MAX_ENTRIES = 1_000_000

DTYPE_CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}


class Entry(NamedTuple):
    dtype: str  # safetensors' code, such as "BF16"
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    length: int


def read_header(path: Path) -> dict[str, Entry]:
    """The tensors of a safetensors file, each within the file. Raises OffloadError for anything else."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            header_bytes = int.from_bytes(file.read(LENGTH_BYTES), "little")
            if header_bytes > MAX_HEADER_BYTES:
                raise ValueError(f"its header claims {header_bytes:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
            if LENGTH_BYTES + header_bytes > size:
                raise ValueError("it ends within its header")
            header = json.loads(file.read(header_bytes).decode())
        if not isinstance(header, dict):
            raise ValueError("its header is no JSON object")
        header.pop("__metadata__", None)
        if len(header) > MAX_ENTRIES:
            raise ValueError(f"it lists {len(header):,} tensors, and the limit is {MAX_ENTRIES:,}")
        return {name: _entry(name, fields, LENGTH_BYTES + header_bytes, size) for name, fields in header.items()}
    except (OSError, ValueError, RecursionError) as error:
        raise OffloadError(f"Cannot read {path} as safetensors: {error}. Download or save it again.") from error


def _entry(name: str, fields: Any, data_start: int, size: int) -> Entry:
    match fields:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and number >= 0 for number in (*shape, begin, end)
        ):
            if not begin <= end <= size - data_start:
                raise ValueError(f"the bytes of {name!r} lie outside the file")
            return Entry(dtype, tuple(shape), data_start + begin, end - begin)
    raise ValueError(f"the entry of {name!r} is malformed")
