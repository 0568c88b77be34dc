"""The `threads` engine: blocking calls on a few Python threads. It runs everywhere.

A worker needs the GIL between two calls, and a busy interpreter keeps it waiting for milliseconds. So calls are large.
"""

import threading
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import NamedTuple

import torch

from offload_disk.io.batch import CANCELLED, ENDED_EARLY, Batch, Held
from offload_disk.io.engine import Engine
from offload_disk.io.platform.descriptors import Descriptor
from offload_disk.io.settings import EngineSettings
from offload_disk.threads import BackgroundThread


class SystemCall(NamedTuple):
    """One blocking read or write."""

    descriptor: Descriptor
    write: bool
    storage: torch.UntypedStorage
    address: int
    length: int
    offset: int


Move = Callable[[SystemCall], int]
"""Makes the call, and returns the bytes that it moved."""


class ThreadsEngine(Engine):
    name = "threads"
    defaults = EngineSettings(request_bytes=16 << 20, queue_depth=4, workers=4)

    def _open_queue(self) -> "ThreadQueue":
        return ThreadQueue(self.settings, move_on_host)


def move_on_host(call: SystemCall) -> int:
    return call.descriptor.move(call.write, call.address, call.length, call.offset)


class ThreadRequest:
    """Hands out its pieces, one by one, to the workers that come for them."""

    def __init__(self, batch: Batch, address: int, write: bool, cached: bool, held: Held, piece_bytes: int) -> None:
        self.write = write
        self.error: int | str = 0
        self.failed = self.moved = 0
        self.started = self.finished = 0.0
        self._batch = batch
        self._address = address
        self._cached = cached
        self._held = held
        self._piece_bytes = piece_bytes
        self._pieces = _pieces_of(batch, piece_bytes)
        self._next = next(self._pieces, None)
        self._running = 0
        self._lock = threading.RLock()  # the collector may stop the queue on a worker that holds it
        self._done = False
        # A bare lock, since Ctrl-C can leave the condition inside an Event locked.
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        self._finish_if_idle()

    def wait(self, timeout: float) -> bool:
        if not self._done and timeout and self._unfinished.acquire(timeout=timeout):
            self._unfinished.release()
        return self._done

    def cancel(self) -> None:
        self.drop()
        while not self.wait(0.05):
            pass

    def drop(self) -> None:
        with self._lock:
            if self._next:
                self._fail(self._next[0], CANCELLED)
                self._finish_if_idle()

    def work(self, move: Move) -> None:
        while piece := self._take():
            error: int | str
            try:
                error = self._move_piece(move, *piece)
            except OSError as failure:
                error = failure.errno or str(failure)
            except Exception as failure:  # whoever waits must hear of it
                error = str(failure) or repr(failure)
            with self._lock:
                if error:
                    self._fail(piece[0], error)
                else:
                    self.moved += min(self._piece_bytes, self._batch.ranges[piece[0]].length - piece[1])
                self._running -= 1
                self._finish_if_idle()

    def _take(self) -> tuple[int, int] | None:
        with self._lock:
            piece = self._next
            if piece:
                self._running += 1
                self._next = next(self._pieces, None)
                self.started = self.started or time.monotonic()
            return piece

    def _move_piece(self, move: Move, index: int, start: int) -> int:
        file, offset, at, length, needed, direct = self._batch.ranges[index]
        end = min(length, start + self._piece_bytes)
        buffered, unbuffered = self._held.descriptors[file]
        descriptor = unbuffered if unbuffered and direct and not self._cached else buffered
        storage = self._held.storage
        while start < min(end, needed):
            moved = move(
                SystemCall(descriptor, self.write, storage, self._address + at + start, end - start, offset + start)
            )
            if not moved:
                return ENDED_EARLY
            start += moved
            if start % file.alignment:
                descriptor = buffered
        return 0

    def _fail(self, index: int, error: int | str) -> None:
        if not self.error:
            self.error, self.failed = error, index
        self._next = None

    def _finish_if_idle(self) -> None:
        if not (self._running or self._next or self._done):
            self.finished = time.monotonic()
            self.started = self.started or self.finished
            del self._held
            self._done = True
            self._unfinished.release()


def _pieces_of(batch: Batch, piece_bytes: int) -> Iterator[tuple[int, int]]:
    for index, part in enumerate(batch.ranges):
        for start in range(0, part.length, piece_bytes):
            yield index, start


class ThreadQueue:
    def __init__(self, settings: EngineSettings, move: Move) -> None:
        self._piece_bytes = settings.request_bytes
        self._move = move
        self._stopping = self._drop_reads = False
        self._lock = threading.RLock()
        self._line: SimpleQueue[ThreadRequest | None] = SimpleQueue()
        self._current: list[ThreadRequest | None] = [None] * settings.workers
        self._workers = [
            BackgroundThread(target=self._work, args=(index,), name="offload-io", daemon=True)
            for index in range(settings.workers)
        ]
        for worker in self._workers:
            worker.start()

    def submit(self, batch: Batch, address: int, write: bool, cached: bool, held: Held) -> ThreadRequest:
        request = ThreadRequest(batch, address, write, cached, held, self._piece_bytes)
        with self._lock:
            if self._stopping:
                request.drop()
            # Once for each worker that may find a piece of it.
            for _ in range(min(len(self._workers), len(batch.ranges) + batch.end // self._piece_bytes)):
                self._line.put(request)
        return request

    def stop(self, drop_reads: bool) -> None:
        with self._lock:
            self._stopping = True
            self._drop_reads |= drop_reads
            for _ in self._workers:
                self._line.put(None)
        for request in self._current:
            self._drop_if_unwanted(request)

    def join(self) -> None:
        for worker in self._workers:
            if worker is not threading.current_thread():
                worker.join()

    def _drop_if_unwanted(self, request: ThreadRequest | None) -> None:
        if request and self._drop_reads and not request.write:
            request.drop()

    def _work(self, index: int) -> None:
        while request := self._line.get():
            self._current[index] = request
            self._drop_if_unwanted(request)
            request.work(self._move)
            self._current[index] = request = None  # it would hold its files while this worker sleeps
