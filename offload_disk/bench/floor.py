"""The limits of the disk and the bus, measured without the package's engines. Speeds are in bytes per second."""

import json
import os
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from offload_disk.bench import machine
from offload_disk.bench.report import progress
from offload_disk.errors import OffloadError
from offload_disk.io import File, host_buffer

_REQUEST = 16 * 2**20
_READERS = 8


class SideBySide(NamedTuple):
    """A plain reader and a resident model that run at once, and slow each other where they share cores or memory."""

    disk_speed: float
    step_seconds: float

    def least_step(self, nbytes: float, alone: "SideBySide") -> float:
        """The time of one step and one read of `nbytes`. When either is done, the other goes on as fast as `alone`."""
        both = min(self.step_seconds, nbytes / self.disk_speed)
        reading, computing = nbytes - both * self.disk_speed, 1 - both / self.step_seconds
        return both + reading / alone.disk_speed + computing * alone.step_seconds


def direct_read_speed(paths: Sequence[Path]) -> float:
    """One pass over the files, in large direct reads into huge pages, from several threads."""
    machine.evict(paths)  # where the file system has no O_DIRECT, these reads are buffered
    return _read(iter(_requests(paths)), _buffers())


def side_by_side(paths: Sequence[Path], time_step: Callable[[], float]) -> SideBySide:
    """Read the files over and over while `time_step` runs."""
    done = threading.Event()
    requests = takewhile(lambda request: not done.is_set(), cycle(_requests(paths)))
    with ThreadPoolExecutor(1) as pool:
        speed = pool.submit(_read, requests, _buffers())
        try:
            seconds = time_step()
        finally:
            done.set()
        return SideBySide(speed.result(), seconds)


def _requests(paths: Sequence[Path]) -> list[tuple[Any, int]]:
    sizes = {}
    for path in paths:
        with File(path) as file:
            held = file.descriptors()
            sizes[held.direct or held.buffered] = file.stat().st_size
    return [(source, offset) for source, size in sizes.items() for offset in range(0, size, _REQUEST)]


def _buffers() -> torch.Tensor:
    return host_buffer(_READERS * _REQUEST, lock=False).data.zero_().view(_READERS, _REQUEST)


def _read(requests: Iterator[tuple[Any, int]], buffers: torch.Tensor) -> float:
    def read(reader: int) -> int:
        return sum(source.move(False, buffers[reader].data_ptr(), _REQUEST, offset) for source, offset in requests)

    with ThreadPoolExecutor(_READERS) as pool:
        started = time.perf_counter()
        return sum(pool.map(read, range(_READERS))) / (time.perf_counter() - started)


def fio_speed(path: Path, write: bool, engine: str = "libaio", request: str = "2M", depth: int = 32) -> float:
    """One direct pass over the file. Raises `OffloadError` if this job cannot run here."""
    direction = "write" if write else "read"
    job = {"rw": direction, "direct": 1, "ioengine": engine, "bs": request, "iodepth": depth, "filename": path.name}
    command = ["fio", "--output-format=json", "--name=bench", *(f"--{key}={value}" for key, value in job.items())]
    # Its buffers get huge pages as ours do, without which it would be an easy target.
    env = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    # In the file's folder, since fio splits a path at colons.
    done = subprocess.run(command, cwd=path.parent, env=env, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise OffloadError((done.stderr or done.stdout).strip().partition("\n")[0])
    return json.loads(done.stdout[done.stdout.index("{") :])["jobs"][0][direction]["bw_bytes"]


def fio_pass(paths: Sequence[Path], write: bool = False) -> float | None:
    """None if fio is not installed, or cannot run here."""
    if not shutil.which("fio"):
        return None
    sizes = {path: path.stat().st_size for path in paths}
    try:
        return sum(sizes.values()) / sum(size / fio_speed(path, write) for path, size in sizes.items())
    except OffloadError as error:
        progress(f"fio cannot run here: {error}")
        return None


def bus_speed(device: torch.device, nbytes: int = 256 << 20, copies: int = 8) -> float:
    """From pinned RAM to the device."""
    source = torch.zeros(nbytes, dtype=torch.uint8, pin_memory=device.type != "cpu")
    target = source.to(device, copy=True)
    started = time.perf_counter()
    for _ in range(copies):
        target.copy_(source, non_blocking=True)
    target[0].item()  # waits for the copies
    return copies * nbytes / (time.perf_counter() - started)
