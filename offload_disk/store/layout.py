"""The spill format, version 1 (docs/spill-format.md): where each weight goes, the header, and the file's name.

A header is a pure function of the weights' names and layouts and of two digests. So a file found in the folder is
never parsed: it is compared with the header that it must have.
"""

import json
from collections.abc import Mapping
from dataclasses import replace

import xxhash

from offload_disk.alignment import BLOCK
from offload_disk.errors import OffloadError
from offload_disk.store.extent import Extent, is_row_major
from offload_disk.store.header import DTYPE_CODES, LENGTH_BYTES, MAX_HEADER_BYTES
from offload_disk.store.names import SUFFIX
from offload_disk.store.source import SourceFile

VERSION = 1
WEIGHT_ALIGNMENT = 512
MAX_WEIGHTS = 200_000

_DIGEST_LENGTH = 32
_NO_SOURCE = "0" * _DIGEST_LENGTH
_OPENING = f'{{"__metadata__":{{"format":"pt","offload_disk":"{VERSION}","checksum":"'.encode()
_COMPACT = (",", ":")


class SpillLayout:
    """The places of some weights in one spill file. Only the extents' lengths, layouts and alignment offsets matter."""

    def __init__(self, extents: Mapping[str, Extent]) -> None:
        if len(extents) > MAX_WEIGHTS:
            raise OffloadError(
                f"Cannot spill {len(extents):,} weights at once: the limit is {MAX_WEIGHTS:,}. "
                "Offload the model's parts separately."
            )
        self.extents = extents
        self.starts: list[int] = []  # of each weight, from the start of the data
        entries: dict[str, object] = {}
        views: dict[str, object] = {}
        end = 0

        def add(key: str, code: str, shape: tuple[int, ...], length: int) -> None:
            nonlocal end
            entries[key] = {"dtype": code, "shape": shape, "data_offsets": (end, end + length)}
            end += length

        def pad(length: int) -> None:
            if length:
                add(f"__padding__.{len(self.starts)}", "U8", (length,), length)

        for name, extent in extents.items():
            key = f"__weight__.{name}" if name.startswith("__") else name
            pad((extent.alignment_offset - end) % WEIGHT_ALIGNMENT)
            self.starts.append(end)
            if extent.dtype in DTYPE_CODES and is_row_major(extent.shape, extent.strides):
                add(key, DTYPE_CODES[extent.dtype], extent.shape, extent.length)
            else:
                add(key, "U8", (extent.length,), extent.length)
                dtype = str(extent.dtype).removeprefix("torch.")
                views[key] = {"dtype": dtype, "shape": extent.shape, "strides": extent.strides}
        pad(-end % BLOCK)

        metadata = json.dumps(json.dumps(views, separators=_COMPACT))
        self._closing = f'","views":{metadata}}},{json.dumps(entries, separators=_COMPACT)[1:]}'.encode()
        self.key = xxhash.xxh3_64_hexdigest(self._closing)
        self.data_start = len(self.header(_NO_SOURCE, None))
        self.data_bytes = end
        self.file_bytes = self.data_start + end
        if self.data_start > MAX_HEADER_BYTES:
            raise OffloadError(
                f"Cannot spill these {len(extents):,} weights at once: their header would take {self.data_start:,} "
                f"bytes, and the limit is {MAX_HEADER_BYTES:,}. Offload the model's parts separately."
            )

    def header(self, checksum: str, source: str | None) -> bytes:
        """All that precedes the data. `source` is the digest of what a conversion or a staged copy was made from."""
        text = _OPENING + f'{checksum}","source":"{source or _NO_SOURCE}'.encode() + self._closing
        text += b" " * (-(LENGTH_BYTES + len(text)) % BLOCK)
        return len(text).to_bytes(LENGTH_BYTES, "little") + text

    def file_name(self, digest: str) -> str:
        """`digest` is the source's if there is one, else the data's checksum."""
        return f"{self.key}-{digest}{SUFFIX}"

    def checksum_in(self, header: bytes, digest: str) -> str | None:
        """The checksum that `header` states, or None unless it is the header of this layout's file for `digest`."""
        start = LENGTH_BYTES + len(_OPENING)
        checksum = header[start : start + _DIGEST_LENGTH].decode("ascii", "replace")
        return checksum if header == self.header(checksum, None if checksum == digest else digest) else None

    def extents_in(self, file: SourceFile) -> dict[str, Extent]:
        return {
            name: replace(extent, source=file, offset=self.data_start + start)
            for (name, extent), start in zip(self.extents.items(), self.starts, strict=True)
        }
