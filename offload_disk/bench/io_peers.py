"""What `bench io` compares the engines with. Each gives bytes per second, or raises `OffloadError` if it cannot run."""

import json
import os
import subprocess
import time
from pathlib import Path

import torch

from offload_disk.errors import OffloadError

FIO_JOBS = (("libaio", "1M", 32), ("libaio", "8M", 8), ("io_uring", "2M", 32))
"""I/O engine, request size and queue depth. No one job is fio's best on every drive."""


def fio_speed(path: Path, write: bool, engine: str, request: str, depth: int) -> float:
    """One direct pass over the file."""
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


class DeepSpeedReader:
    """It belongs in a worker: DeepSpeed compiles itself on first use, which fails in many ways, and may abort."""

    def __init__(self, buffer_bytes: int, threads: int) -> None:
        from deepspeed.ops.op_builder import AsyncIOBuilder

        self._handle = AsyncIOBuilder().load(verbose=False).aio_handle(1 << 20, 32, False, True, threads)
        # It is fastest with a buffer of its own.
        self._buffer = self._handle.new_cpu_locked_tensor(buffer_bytes, torch.empty(0, dtype=torch.uint8)).zero_()

    def speed(self, path: Path) -> float:
        size, started = path.stat().st_size, time.perf_counter()
        for offset in range(0, size, self._buffer.nbytes):
            if self._handle.async_pread(self._buffer, str(path), offset):
                raise OffloadError(f"a refusal of the read at byte {offset}")
        self._handle.wait()
        return size / (time.perf_counter() - started)
