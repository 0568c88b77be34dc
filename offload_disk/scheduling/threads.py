"""The threads on which the lock-step's workers run."""

import os
import weakref
from collections.abc import Callable

from offload_disk.threads import JobThread


class Threads:
    """They are kept between steps, since cuDNN and OpenMP set themselves up anew on each new thread."""

    def __init__(self) -> None:
        self._started: list[JobThread] = []
        self._pid = os.getpid()
        weakref.finalize(self, _stop, self._started).atexit = False

    def run(self, number: int, job: Callable[[], None]) -> int:
        """Queue a job that raises nothing on the thread of this number. Returns that thread's identifier."""
        if self._pid != os.getpid():
            self._started.clear()
            self._pid = os.getpid()
        while len(self._started) <= number:
            self._started.append(JobThread("worker"))
        thread = self._started[number]

        def run_job() -> None:
            thread.uses_weights = True
            job()
            thread.uses_weights = False

        thread.submit(run_job)
        return thread.ident or 0

    def close(self) -> None:
        _stop(self._started)


def _stop(started: list[JobThread]) -> None:
    while started:
        started.pop().stop()
