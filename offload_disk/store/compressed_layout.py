"""The spill format, version 2 (docs/spill-format.md): compressed weights, and after them the index of their places.

How long a compressed weight is shows only as it is written. So the header has a fixed size and the index comes last,
under the checksum.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import xxhash

from offload_disk.alignment import BLOCK
from offload_disk.codec import DamagedEncoding, Encoding
from offload_disk.store.extent import Extent
from offload_disk.store.header import LENGTH_BYTES
from offload_disk.store.names import SUFFIX
from offload_disk.store.source import SourceFile

VERSION = 2
DATA_START = BLOCK


class Place(NamedTuple):
    offset: int  # from the start of the data
    encoding: Encoding | None  # None: the weight is stored as it is


class Header(NamedTuple):
    checksum: str
    source: str
    index_start: int  # like `end`, from the start of the data
    end: int

    def to_bytes(self) -> bytes:
        metadata = {"format": "pt", "offload_disk": str(VERSION), "checksum": self.checksum, "source": self.source}
        sections = {"weights": (0, self.index_start), "index": (self.index_start, self.end)}
        entries = {key: {"dtype": "U8", "shape": [b - a], "data_offsets": [a, b]} for key, (a, b) in sections.items()}
        text = _json({"__metadata__": metadata, **entries}).ljust(DATA_START - LENGTH_BYTES)
        return len(text).to_bytes(LENGTH_BYTES, "little") + text

    @classmethod
    def parse(cls, data: bytes, source: str, file_bytes: int) -> "Header | None":
        """None unless it is, byte for byte, a header of a file of this size that was made from `source`."""
        try:
            fields = json.loads(data[LENGTH_BYTES:])
            index_start = int(fields["index"]["data_offsets"][0])
            header = cls(str(fields["__metadata__"]["checksum"]), source, index_start, file_bytes - DATA_START)
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            return None
        return header if 0 <= index_start < header.end and header.to_bytes() == data else None


class CompressedLayout:
    """The weights that were offered for compression. Only the extents' layouts and alignment offsets matter."""

    def __init__(self, extents: Mapping[str, Extent]) -> None:
        self.extents = extents
        layouts = [(name, _describe(extent), extent.alignment_offset) for name, extent in extents.items()]
        self.key = xxhash.xxh3_64_hexdigest(_json([VERSION, layouts]))

    def file_name(self, source: str) -> str:
        return f"{self.key}-{source}{SUFFIX}"

    def index(self, places: Mapping[str, Place]) -> bytes:
        return _json(
            {
                name: _describe(self.extents[name]) | {"offset": offset, "encoding": encoding and encoding.to_json()}
                for name, (offset, encoding) in places.items()
            }
        )

    def extents_in(self, file: SourceFile, index: bytes) -> dict[str, Extent]:
        """Those of the weights that the file holds."""
        try:
            return {name: self._extent(file, name, entry) for name, entry in json.loads(index).items()}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise DamagedEncoding(f"The index of {file.path} cannot be read ({error!r}).") from error

    def _extent(self, file: SourceFile, name: str, entry: dict[str, Any]) -> Extent:
        extent = replace(self.extents[name], source=file, offset=DATA_START + entry["offset"])
        if entry["encoding"] is not None:
            encoding = Encoding.from_json(entry["encoding"])
            if (encoding.dtype, encoding.numel * encoding.dtype.itemsize) != (extent.dtype, extent.length):
                raise ValueError(f"{name} has another size")
            extent = replace(extent, length=encoding.nbytes, encoding=encoding)
        if not DATA_START <= extent.offset <= file.version.size - extent.length:
            raise ValueError(f"{name} lies outside the file")
        return extent


def _describe(extent: Extent) -> dict[str, Any]:
    return {"dtype": str(extent.dtype).removeprefix("torch."), "shape": extent.shape, "strides": extent.strides}


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
