"""Tells local files apart by their whole content: the same under any spelling, and on any machine.

Reading a checkpoint takes about as long as one denoising step from disk, so the digest of a large file is cached until
the file's size, times or inode change.
"""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import xxhash
from tqdm import tqdm

from offload_disk.atomic import atomic_write
from offload_disk.io.home import home_folder

_CACHED_FROM_BYTES = 64 << 20
_CHUNK_BYTES = 4 << 20
_COARSEST_TICK_SECONDS = 2  # of a file's times, on FAT


def fingerprint(files: Iterable[Path]) -> str:
    return xxhash.xxh3_128_hexdigest(" ".join(map(_cached_digest, files)).encode())


def _cached_digest(file: Path) -> str:
    status = file.stat()
    if status.st_size < _CACHED_FROM_BYTES:
        return _digest(file, status.st_size)
    entry = home_folder() / "digests" / xxhash.xxh3_128_hexdigest(os.fsencode(file.resolve()))
    version = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    with suppress(OSError, ValueError):
        cached_version, digest = entry.read_text("ascii").splitlines()
        if cached_version == version:
            return digest
    # A file that was written within the current tick could be written again without a change of its times.
    is_settled = all(abs(time.time() - each) > _COARSEST_TICK_SECONDS for each in (status.st_mtime, status.st_ctime))
    digest = _digest(file, status.st_size)
    if is_settled:
        with suppress(OSError):  # without the cache, the next run only reads the file again
            home_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            entry.parent.mkdir(exist_ok=True)
            with atomic_write(entry) as temporary:
                temporary.write_text(f"{version}\n{digest}\n", "ascii")
    return digest


def _digest(file: Path, size: int) -> str:
    digest = xxhash.xxh3_128()
    bar = tqdm(desc=f"Fingerprinting {file.name}", total=size, unit="B", unit_scale=True, delay=2, leave=False)
    with bar, file.open("rb", buffering=0) as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            digest.update(chunk)
            bar.update(len(chunk))
    return digest.hexdigest()
