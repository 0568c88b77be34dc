"""The names of output files: numbered within a batch, and free ones that no other run can take."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path


def batch_files(file: Path, size: int) -> list[Path]:
    """`file` for one result, else `NAME-1`, `NAME-2` and so on."""
    if size == 1:
        return [file]
    return [file.with_stem(f"{file.stem}-{number:0{len(str(size))}}") for number in range(1, size + 1)]


@contextmanager
def free_files(file: Path, size: int) -> Iterator[list[Path]]:
    """The files for a batch under the first of `NAME`, `NAME_2`, `NAME_3`... that replaces nothing.

    Until the block ends, a hidden marker keeps other processes from the name. Creating it exclusively works on every
    file system, also where hard links and locks do not. A marker that a killed process leaves only skips one name.
    """
    for number in count(1):
        candidate = file if number == 1 else file.with_stem(f"{file.stem}_{number}")
        files, marker = batch_files(candidate, size), candidate.with_name(f".{candidate.name}.reserved")
        if any(map(os.path.lexists, files)):
            continue
        try:
            marker.touch(exist_ok=False)
        except FileExistsError:
            continue
        try:
            if not any(map(os.path.lexists, files)):  # another process may have finished them since the first look
                yield files
                return
        finally:
            marker.unlink(missing_ok=True)
