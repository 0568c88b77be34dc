"""Decides which spill files are worth rewriting."""

from collections.abc import Container, Mapping, Sequence
from pathlib import Path

from offload_disk.io.platform.mappings import descriptor_limit
from offload_disk.store.extent import Extent
from offload_disk.store.layout import WEIGHT_ALIGNMENT
from offload_disk.store.source import SourceFile

MAX_SPILL_FILES = 256
"""For one component. Each holds two descriptors, so it is fewer where the process would run short of those."""

MIN_DEAD_BYTES = 16 << 20

_LEAST_FILES = 8
_MERGED_AT_ONCE = 32


def files_to_rewrite(live: Mapping[SourceFile, Sequence[Extent]], removable: Container[Path]) -> list[SourceFile]:
    """The files whose live extents should move to one new file.

    A file is rewritten when less than half of it is live, so that never costs more than was written to kill the
    rest. That waits until less than half of all the files together is live: an edit of every weight is about to
    supersede the rest too. When there are too many files, a batch of the smallest is merged, so that few bytes move
    twice.
    """
    live_bytes = {file: sum(extent.length + WEIGHT_ALIGNMENT for extent in extents) for file, extents in live.items()}
    dead_bytes = {file: file.version.size - nbytes for file, nbytes in live_bytes.items() if file.path in removable}
    chosen = set()
    if sum(dead_bytes.values()) > sum(live_bytes.values()):
        chosen = {file for file, dead in dead_bytes.items() if dead > max(live_bytes[file], MIN_DEAD_BYTES)}
    room = descriptor_limit() // 4 - (SourceFile.count() - len(live))  # half of the descriptors are for weights
    allowed = min(MAX_SPILL_FILES, max(room, _LEAST_FILES))
    if len(live) > allowed:
        kept = allowed - min(_MERGED_AT_ONCE, allowed // 2)
        chosen.update(sorted(live, key=live_bytes.__getitem__)[:-kept])
    return [file for file in live if file in chosen]
