"""`bench io`: each engine and each kind of buffer, beside fio and DeepSpeed."""

import contextlib
import importlib.util
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

from offload_disk.bench.floor import fio_speed
from offload_disk.bench.report import Report, Samples, progress, ratio, rounds
from offload_disk.bench.worker import Worker
from offload_disk.errors import ArgumentError, Fallbacks, OffloadError
from offload_disk.io import Engine, File, host_buffer, open_engine
from offload_disk.io.speed import scratch_file
from offload_disk.plan import parse_size

_LEAST_BYTES, _BUFFER_BYTES = 8 << 20, 128 << 20
_HUGE, _BUSY = "huge pages", "huge pages, busy interpreter"
FIO_JOBS = (("libaio", "1M", 32), ("libaio", "8M", 8), ("io_uring", "2M", 32))  # none is the best on every drive
_TARGETS = (  # engine, variant, peer, the least share of that peer's best
    ("aio", _HUGE, "fio", 0.95),
    ("aio", _BUSY, "fio", 0.95),
    ("threads", _HUGE, "fio", 0.80),
    ("aio", _HUGE, "deepspeed", 1.0),
)


class _Case(NamedTuple):
    direction: str
    tool: str
    variant: str
    run: Callable[[], float]


def compare_engines(folder: Path, report: Report, size: str, repeats: int, gds: bool) -> None:
    nbytes = parse_size(size, None, "--size") // _LEAST_BYTES * _LEAST_BYTES
    if not nbytes:
        raise ArgumentError(f"--size must be at least 8MiB, not {size}.")
    if gds and not torch.cuda.is_available():
        raise ArgumentError("--gds needs a CUDA device, and this machine has none.")
    buffer_bytes, fallbacks = min(nbytes, _BUFFER_BYTES), Fallbacks()
    nbytes -= nbytes % buffer_bytes

    with contextlib.ExitStack() as stack:
        engines = []
        for name in ("aio", "threads"):
            try:
                engines.append(stack.enter_context(open_engine(name, path=folder, fallbacks=fallbacks)))
            except OffloadError as error:
                report.note(str(error))
        file = stack.enter_context(scratch_file(folder, nbytes, engines[0], fallbacks, named=True))
        cases = list(_engine_cases(engines, file, buffer_bytes, fallbacks))
        if gds:
            engine = stack.enter_context(open_engine("gds", fallbacks=fallbacks))
            buffer = torch.empty(buffer_bytes, dtype=torch.uint8, device="cuda")
            engine.register(buffer)
            cases.append(_Case("read", "gds", "GPU memory", partial(_one_pass, engine, file, buffer, False)))
        cases += _peer_cases(file.path, buffer_bytes, stack, report)
        speeds = _run_rounds(cases, file, repeats, report)

    report.model.update(bytes=nbytes, direct=file.direct)
    report.tables["engines"] = [
        {"direction": case.direction, "tool": case.tool, "variant": case.variant, "speed": Samples(samples)}
        for case, samples in speeds.items()
    ]
    reads = {(case.tool, case.variant): median(samples) for case, samples in speeds.items() if case.direction == "read"}
    for name, variant, peer, least in _TARGETS:
        best = max((speed for (tool, _), speed in reads.items() if tool == peer), default=None)
        report.at_least(f"{name} ({variant}) / the best of {peer}", ratio(reads.get((name, variant)), best), least)
    report.notes += fallbacks.messages


def _engine_cases(engines: list[Engine], file: File, nbytes: int, fallbacks: Fallbacks) -> Iterator[_Case]:
    locked = host_buffer(nbytes, huge=False, fallbacks=fallbacks)
    buffers = {
        "pageable": host_buffer(nbytes, lock=False, huge=False).data,
        **({"locked": locked.data} if locked.locked else {}),
        _HUGE: host_buffer(nbytes, fallbacks=fallbacks).data,
    }
    for buffer in buffers.values():
        engines[0].read(file, 0, buffer).wait()  # faults it in, and gives the writes noise to write
    for engine in engines:
        for variant, buffer in buffers.items():
            yield _Case("read", engine.name, variant, partial(_one_pass, engine, file, buffer, False))
        yield _Case("read", engine.name, _BUSY, partial(_one_busy_pass, engine, file, buffers[_HUGE]))
        yield _Case("write", engine.name, _HUGE, partial(_one_pass, engine, file, buffers[_HUGE], True))


def _peer_cases(path: Path, buffer_bytes: int, stack: contextlib.ExitStack, report: Report) -> Iterator[_Case]:
    if shutil.which("fio"):
        for direction, jobs in (("read", FIO_JOBS), ("write", FIO_JOBS[:1])):
            for job in jobs:
                run = partial(fio_speed, path, direction == "write", *job)
                yield _Case(direction, "fio", "{}, {} x {}".format(*job), run)
    else:
        report.note("fio is not installed.")
    if importlib.util.find_spec("deepspeed"):
        progress("DeepSpeed compiles its operator on first use, which takes minutes.")
        try:
            for threads in (1, 4):
                worker = stack.enter_context(Worker("DeepSpeed", _DeepSpeedReader, buffer_bytes, threads))
                run = partial(worker.call, _DeepSpeedReader.speed, path)
                yield _Case("read", "deepspeed", f"1M x 32, {threads} threads", run)
        except OffloadError as error:
            report.note(str(error))
    else:
        report.note("DeepSpeed is not installed.")


class _DeepSpeedReader:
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


def _one_pass(engine: Engine, file: File, buffer: torch.Tensor, write: bool) -> float:
    """From before the first request until the last byte. Like fio, it reuses its buffer and ignores what is in it."""
    size, move = file.stat().st_size, engine.write if write else engine.read
    started = time.monotonic()
    tickets = [move(file, offset, buffer) for offset in range(0, size, buffer.nbytes)]
    for ticket in tickets:
        ticket.wait()
    resolution = time.get_clock_info("monotonic").resolution
    return size / max(resolution, max(ticket.finished for ticket in tickets) - started)


def _one_busy_pass(engine: Engine, file: File, buffer: torch.Tensor) -> float:
    done = threading.Event()

    def spin() -> None:
        while not done.is_set():
            pass

    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(spin)
            return _one_pass(engine, file, buffer, False)
        finally:
            done.set()


def _run_rounds(cases: list[_Case], file: File, repeats: int, report: Report) -> dict[_Case, list[float]]:
    """Reads come first, because a drive stays busy for a while after it has been written to."""
    speeds: dict[_Case, list[float]] = {}
    for direction in ("read", "write"):
        progress(f"measuring {direction}s")
        for case in rounds([case for case in cases if case.direction == direction], repeats):
            file.sync()
            file.evict()
            try:
                speeds[case] = [*speeds.get(case, ()), case.run()]
            except OffloadError as error:
                if case.tool not in ("fio", "deepspeed"):
                    raise
                report.note(f"{case.tool} ({case.direction}, {case.variant}) cannot run here: {error}")
    return speeds
