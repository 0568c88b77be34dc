"""The package's own threads."""

import threading
from collections.abc import Callable
from queue import SimpleQueue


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

    def stop(self) -> None:
        """End the thread after the jobs that were submitted so far, and wait for that."""
        self._jobs.put(None)
        if threading.current_thread() is not self:  # the garbage collector can run a finalizer on any thread
            self.join()

    def run(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job  # it may keep buffers or a model alive
