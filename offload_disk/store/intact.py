"""Checks an open spill file against the checksum in its header, and that against the file's name."""

import ctypes
import re
from pathlib import Path

import xxhash

from offload_disk.errors import OffloadError
from offload_disk.io import File

_OPENING = re.compile(rb'(.{8})\{"__metadata__":[^}]*?"checksum":"(\w{32})","source":"(\w{32})"', re.DOTALL)
_OPENING_BYTES = 256
_STEP = 4 << 20


def stated_checksum(path: Path) -> str | None:
    """The checksum in a spill file's header, which this does not verify."""
    try:
        with open(path, "rb") as file:
            opening = _OPENING.match(file.read(_OPENING_BYTES))
    except OSError:
        return None
    return opening[2].decode() if opening else None


def is_intact(file: File) -> bool:
    """Reads the whole file, on the calling thread, which may be any."""
    buffer = ctypes.create_string_buffer(_STEP)

    def read(offset: int, length: int) -> memoryview:
        try:
            moved = file.descriptors().buffered.move(False, ctypes.addressof(buffer), length, offset)
        except OSError as error:
            raise OffloadError(f"Cannot read {file.path}: {error.strerror}.") from error
        return memoryview(buffer)[:moved]

    opening = _OPENING.match(bytes(read(0, _OPENING_BYTES)))
    if opening is None or not any(digest.decode() in file.path.name for digest in opening.group(2, 3)):
        return False
    offset, checksum = len(opening[1]) + int.from_bytes(opening[1], "little"), xxhash.xxh3_128()
    size = file.stat().st_size
    while offset < size and (data := read(offset, _STEP)):
        checksum.update(data)
        offset += len(data)
    return checksum.hexdigest() == opening[2].decode()
