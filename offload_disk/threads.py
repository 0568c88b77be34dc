"""The package's own threads, and how they wait for each other."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue


class Latch:
    """Like `threading.Event`, but safe under Ctrl-C, which can leave the condition inside an `Event` locked."""

    def __init__(self) -> None:
        self.is_set = False
        self._closed = threading.Lock()
        self._closed.acquire()

    def set(self) -> None:
        self.is_set = True
        with suppress(RuntimeError):  # set before
            self._closed.release()

    def wait(self) -> None:
        while not self.is_set:
            if self._closed.acquire(timeout=0.05):
                self.set()  # lets the next waiter through


class BackgroundThread(threading.Thread):
    """A thread that only moves bytes or waits. The runtime may swap a model's tensors while such a thread runs."""

    uses_weights = False  # a thread that also runs model code sets this for as long as it does


class JobThread(BackgroundThread):
    """Runs jobs one after another, in the order in which they were submitted. A job must not raise."""

    def __init__(self, name: str) -> None:
        super().__init__(name=f"offload-disk-{name}", daemon=True)
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self.start()

    def submit(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)

    def stop(self, wait: bool = True) -> None:
        """End the thread after the jobs that were submitted so far."""
        self._jobs.put(None)
        if wait and threading.current_thread() is not self:  # the garbage collector can run a finalizer on any thread
            self.join()

    def run(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job  # it may keep buffers or a model alive


def may_wait_for_jobs() -> bool:
    """False for a finalizer that the garbage collector runs in the middle of a job, which other jobs may wait for."""
    return not isinstance(threading.current_thread(), JobThread)
