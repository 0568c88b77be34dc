"""Decides which spill files are worth rewriting."""

from collections.abc import Container, Mapping, Sequence
from pathlib import Path

from offload_disk.store.extent import Extent
from offload_disk.store.layout import WEIGHT_ALIGNMENT
from offload_disk.store.source import SourceFile

MAX_SPILL_FILES = 32
"""For one component. Each holds two descriptors."""

MIN_DEAD_BYTES = 16 << 20

_KEPT_FILES = MAX_SPILL_FILES // 4


def files_to_rewrite(live: Mapping[SourceFile, Sequence[Extent]], removable: Container[Path]) -> list[SourceFile]:
    """The files whose live extents should move to one new file.

    A file is rewritten when less than half of it is live, so that never costs more than was written to kill the
    rest. When there are too many files, most are merged at once and the largest left, so that is rare.
    """
    live_bytes = {file: sum(extent.length + WEIGHT_ALIGNMENT for extent in extents) for file, extents in live.items()}
    chosen = {
        file
        for file, nbytes in live_bytes.items()
        if file.path in removable and file.version.size - nbytes > max(nbytes, MIN_DEAD_BYTES)
    }
    if len(live) > MAX_SPILL_FILES:
        chosen.update(sorted(live, key=live_bytes.__getitem__)[:-_KEPT_FILES])
    return [file for file in live if file in chosen]
