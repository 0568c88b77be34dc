"""Measure a drive."""

import contextlib
import itertools
import os
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from offload_disk.errors import Fallbacks, OffloadError
from offload_disk.io.backends import open_engine
from offload_disk.io.buffers import host_buffer
from offload_disk.io.engine import Engine
from offload_disk.io.file import File
from offload_disk.io.platform.drives import drive_of, nearest_existing
from offload_disk.io.profile import load_profile
from offload_disk.io.ticket import Ticket

_QUICK_BYTES = 16 << 20
_QUICK_SECONDS = 0.1

_measured: dict[str, float] = {}  # by drive


def read_speed(path: str | os.PathLike[str]) -> float:
    """Bytes per second of direct reads from the drive that holds `path`: from its profile, else measured briefly.

    A folder without a large file gets a scratch file for the moment.
    """
    quiet = _Quiet()
    if profile := load_profile(path, quiet):
        return profile.read_speed
    key = drive_of(path).key
    if key in _measured:
        return _measured[key]
    with open_engine(fallbacks=quiet) as engine, _sample(nearest_existing(path), engine, quiet) as file:
        size = file.stat().st_size
        if not size:
            raise OffloadError(f"Cannot measure a drive by {file.path}, which is empty. Name its folder.")
        buffer = host_buffer(min(size, _QUICK_BYTES), lock=False).data.zero_()
        speed = throughput(engine, file, buffer, seconds=_QUICK_SECONDS if size >= _QUICK_BYTES else 0)
    if size >= _QUICK_BYTES:  # a small file shows the latency, and says little of the drive
        _measured[key] = speed
    return speed


def throughput(engine: Engine, file: File, buffer: torch.Tensor, *, seconds: float, write: bool = False) -> float:
    """Bytes per second while `file` streams through the quarters of `buffer`, as weights do through slots.

    Reading goes round the file until `seconds` have passed. Writing stops at its end, to spare the drive.
    """
    size = file.stat().st_size
    step = max(file.granule, buffer.nbytes // 4 // file.granule * file.granule)
    step = min(step, buffer.nbytes)
    offsets = range(0, size, step)
    slots = itertools.cycle(range(0, buffer.nbytes - step + 1, step))
    move = engine.write if write else engine.read
    in_flight: deque[Ticket] = deque()
    moved, start = 0, time.perf_counter()
    try:
        for offset, at in zip(offsets if write else itertools.cycle(offsets), slots, strict=False):
            if len(in_flight) == buffer.nbytes // step:
                in_flight[0].wait()
                in_flight.popleft()
                if time.perf_counter() - start >= seconds:
                    break
            length = min(step, size - offset)
            in_flight.append(move(file, offset, buffer[at : at + length]))
            moved += length
        for ticket in in_flight:
            ticket.wait()
    finally:
        for ticket in in_flight:
            ticket.cancel()
    return moved / (time.perf_counter() - start)


@contextlib.contextmanager
def scratch_file(folder: Path, nbytes: int, engine: Engine, fallbacks: Fallbacks) -> Iterator[File]:
    """A file of noise in `folder`, which no drive can compress, and which is removed whatever happens."""
    try:
        free = shutil.disk_usage(folder).free
        if free < nbytes:
            raise OffloadError(f"Measuring needs {nbytes} bytes in {folder}, which has {free} free. Free some space.")
        descriptor, name = tempfile.mkstemp(dir=folder, prefix="offload-disk-", suffix=".scratch")
    except OSError as error:
        raise OffloadError(f"Cannot write to {folder}: {error.strerror}. Name a writable folder.") from error
    try:
        os.close(descriptor)
        with File(name, "r+", fallbacks=fallbacks) as file:
            file.allocate(nbytes)
            throughput(engine, file, noise(min(nbytes, _QUICK_BYTES)), seconds=float("inf"), write=True)
            file.sync()
            file.evict()
            yield file
    finally:
        os.unlink(name)


def noise(nbytes: int) -> torch.Tensor:
    """A pageable buffer of random bytes."""
    buffer = host_buffer(nbytes, lock=False).data
    words, generator = buffer.numpy().view(np.uint64), np.random.SFC64()
    for start in range(0, len(words), 1 << 17):
        part = words[start : start + (1 << 17)]
        part[:] = generator.random_raw(len(part))
    return buffer


def _sample(place: Path, engine: Engine, fallbacks: Fallbacks) -> contextlib.AbstractContextManager[File]:
    if place.is_file():
        return File(place, fallbacks=fallbacks)
    with contextlib.suppress(OSError, OffloadError), os.scandir(place) as entries:
        for entry in itertools.islice(entries, 1000):
            # Weights only: other large files may be sparse, or on their way out.
            if entry.name.endswith(".safetensors") and entry.stat(follow_symlinks=False).st_size >= _QUICK_BYTES:
                return File(entry.path, fallbacks=fallbacks)
    return scratch_file(place, 2 * _QUICK_BYTES, engine, fallbacks)


class _Quiet(Fallbacks):
    """Whoever goes on to use the drive meets the same slow paths, and warns of them once."""

    def note(self, cause: str, message: str) -> None:
        pass
