"""The disk's limit, measured without the package's engines. Speeds are in bytes per second."""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from offload_disk.cli.bench import machine
from offload_disk.io import File, host_buffer

_REQUEST = 16 * 2**20
_READERS = 8


def direct_read_speed(paths: Sequence[Path]) -> float:
    """One pass over the files, in large direct reads into huge pages, from several threads."""
    machine.evict(paths)  # where the file system has no O_DIRECT, these reads are buffered
    buffers = host_buffer(_READERS * _REQUEST, lock=False).data.zero_().view(_READERS, _REQUEST).numpy()
    with ExitStack() as stack:
        files = [stack.enter_context(File(path)) for path in paths]
        requests = iter([(file, offset) for file in files for offset in range(0, file.stat().st_size, _REQUEST)])

        def read(reader: int) -> int:
            return sum(os.preadv(file.fileno(), [buffers[reader]], offset) for file, offset in requests)

        with ThreadPoolExecutor(_READERS) as pool:
            started = time.perf_counter()
            return sum(pool.map(read, range(_READERS))) / (time.perf_counter() - started)


def fio_read_speed(paths: Sequence[Path]) -> float | None:
    names = ":".join(_escaped(path) for path in paths)
    return _fio("read", "--readonly", f"--filename={names}", "--file_service_type=sequential")


def fio_write_speed(path: Path, nbytes: int) -> float | None:
    try:
        return _fio("write", f"--filename={_escaped(path)}", f"--size={nbytes}", "--end_fsync=1")
    finally:
        path.unlink(missing_ok=True)


def _escaped(path: Path) -> str:
    return str(path).replace(":", r"\:")


def _fio(direction: str, *options: str) -> float | None:
    """None if fio is not installed, or cannot run here."""
    if not shutil.which("fio"):
        return None
    job = [f"--rw={direction}", "--direct=1", "--ioengine=libaio", "--bs=2M", "--iodepth=32", *options]
    done = subprocess.run(["fio", "--output-format=json", "--name=floor", *job], capture_output=True, text=True)
    if done.returncode:
        return None
    # Its remarks precede the JSON.
    return json.loads(done.stdout[done.stdout.index("{") :])["jobs"][0][direction]["bw_bytes"] or None
