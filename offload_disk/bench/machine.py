"""What the system knows of files and processes: the page cache, and the counters that check the benchmark's claims."""

import os
import platform
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from offload_disk.io import drive_of, total_memory
from offload_disk.io.platform import page_cache

_CHUNK = 8 * 2**20
_LIBRARIES = ("offload-disk", "torch", "diffusers", "transformers", "accelerate", "peft")


def seconds_of(work: Callable[..., object], *arguments: Any) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in files_in(folder))


def sync(paths: Iterable[Path]) -> None:
    for path in paths:
        with open(path, "r+b") as file:  # Windows syncs no file that is open for reading only
            os.fsync(file.fileno())


def evict(paths: Iterable[Path]) -> None:
    """Drop these files from the page cache. Needs no root, but leaves pages that are unsynced or still mapped."""
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            page_cache.evict(file.fileno())


def preload(paths: Iterable[Path]) -> None:
    """Bring these files into the page cache."""
    chunk = bytearray(_CHUNK)
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(chunk):
                pass


def disk_bytes() -> int:
    """What the kernel has fetched from block devices for this process, cached or not. 0 if it keeps no count."""
    process = psutil.Process()
    return process.io_counters().read_bytes if hasattr(process, "io_counters") else 0


def describe(device: torch.device | str, folder: Path) -> dict[str, Any]:
    drive, processor = drive_of(folder), None
    with suppress(OSError):
        processor = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    about = {
        "device": torch.device(device).type,
        "processor": processor[1] if processor else platform.machine(),
        "threads": torch.get_num_threads(),
        "memory_bytes": total_memory(),
        "drive": f"{drive.filesystem} on {drive.kind}",
        "system": platform.platform(),
        "python": platform.python_version(),
        "versions": {each.name: each.version for name in _LIBRARIES for each in metadata.distributions(name=name)},
    }
    if about["device"] == "cuda":
        card = torch.cuda.get_device_properties(device)
        about.update(device=card.name, device_bytes=card.total_memory, cuda=torch.version.cuda)
    return about
