"""`Offload.submit`: requests that arrive at any time, from any thread."""

import logging
import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, nullcontext
from functools import partial
from numbers import Real
from typing import Any

import torch

from offload_disk.adapters import saved_scales, set_scales
from offload_disk.api import requests
from offload_disk.api.generators import GeneratorCopies
from offload_disk.errors import ArgumentError, OffloadError
from offload_disk.integrations.pipelines import observing_steps
from offload_disk.locks import fork_safe_lock
from offload_disk.scheduling import Request, RequestQueue, Together, serve_next
from offload_disk.scheduling.lockstep import Stopped, current_worker
from offload_disk.scheduling.modes import Modes
from offload_disk.scheduling.values import copied

OnStep = Callable[[int, torch.Tensor], Any]


class Submitted(Future[Any]):
    """The `Future` of a submitted call."""

    def __init__(self) -> None:
        super().__init__()
        self._task: requests.Task | None = None  # dropped with its inputs as soon as it is not needed
        self._stop = threading.Event()
        self._is_claimed: bool | None = None

    def stop(self) -> None:
        """End the call, whether it waits or runs. Unless it was finished already, `result` raises `CancelledError`."""
        self.cancel()
        self._stop.set()

    def cancel(self) -> bool:
        if is_cancelled := super().cancel():
            self._task = None
            self._stop.set()
        return is_cancelled

    def _claim(self) -> bool:
        """Mark it as running, once. False if it was cancelled before that."""
        if self._is_claimed is None:
            self._is_claimed = self.set_running_or_notify_cancel()
        return self._is_claimed


class Submissions:
    """One pipeline's queue, and the thread that serves it for as long as it has requests."""

    def __init__(self, target: Any) -> None:
        self.together: Together = "auto"
        self._target = target
        self._lock = fork_safe_lock()
        self._begin_empty()

    def _begin_empty(self) -> None:
        self._pid = os.getpid()
        self._queue = RequestQueue(is_open=True)
        self._generators = GeneratorCopies()
        self._thread: threading.Thread | None = None
        self._unfinished: set[Submitted] = set()
        self._uses: Counter[int] = Counter()  # of each generator and cache, by unfinished calls

    def submit(self, task: requests.Task | Mapping[str, Any], adapters: Any, on_step: OnStep | None) -> Submitted:
        """A task that is not a dict of keywords must begin by seeding torch's global generators."""
        if not (models := requests.offloaded_models(self._target)):
            raise OffloadError("This offload has been closed.")
        call = copied(dict(task)) if isinstance(task, Mapping) else {}
        future, scales = Submitted(), _scales(adapters)
        # A direct call from another thread uses the pipeline's own scheduler, but a callback may mean the original.
        may_copy = not (requests.has_callbacks(call) or requests.why_not_copied(self._target))
        modes = Modes.now(models[0].device, models[0].streams)
        with self._lock:
            if self._pid != os.getpid():  # the parent's calls are the parent's to run
                self._begin_empty()
            call = self._generators.put_into(call)
            run = requests.task_of(call) if isinstance(task, Mapping) else task
            future._task = partial(_observed, run, on_step)
            self._uses.update(keys := requests.stateful_arguments(call))
            self._unfinished.add(future)
            request = Request(
                partial(self._start, future, modes, may_copy),
                partial(self._finish, future, keys),
                modes,
                requests.why_alone(call, self.together, self._uses.__getitem__) or requests.why_all_alone(self._target),
                seeded=not isinstance(task, Mapping),
                setting=scales,
                apply_setting=nullcontext if scales is None else partial(_scaled, self._target, dict(scales)),
                stop=future._stop,
            )
            self._queue.put(request)
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._serve, name="offload-requests", daemon=False)
                self._thread.start()
        return future

    def stop_all(self) -> None:
        """Returns once none is running, unless this thread holds the models, without which they cannot end."""
        with self._lock:
            futures, thread = list(self._unfinished), self._thread
        for future in futures:
            future.stop()
        holds = current_worker() or any(model.lock.is_held for model in requests.offloaded_models(self._target))
        if thread is not None and thread is not threading.current_thread() and not holds:
            thread.join()

    def _serve(self) -> None:
        while True:
            with self._lock:
                if (first := self._queue.peek()) is None:
                    self._thread = None
                    return
            try:
                serve_next(self._queue, requests.offloaded_models(self._target), self.together)
            except Exception as error:  # the requests that had started have heard of it
                if self._queue.peek() is first:
                    self._queue.take().finish(error)

    def _start(self, future: Submitted, modes: Modes, may_copy: bool, beside_others: bool) -> Any:
        if not future._claim() or future._stop.is_set() or (task := future._task) is None:
            raise CancelledError
        streams = next((model.streams for model in requests.offloaded_models(self._target)), None)
        try:
            with nullcontext() if beside_others else modes.applied(streams):
                return requests.start(self._target, task, beside_others or may_copy)
        except (Exception, Stopped):
            raise
        except BaseException as error:  # such as `sys.exit()` in a callback, which would end the serving thread
            raise OffloadError(f"The call was ended by {type(error).__name__}.") from error

    def _finish(self, future: Submitted, keys: set[int], outcome: Any) -> None:
        with self._lock:
            self._uses.subtract(keys)
            for key in [key for key in keys if not self._uses[key]]:
                del self._uses[key]
                self._generators.give_back(key)
            self._unfinished.discard(future)
        future._task = None
        if isinstance(outcome, OffloadError) and future._stop.is_set():  # `close` has taken the models away
            outcome = CancelledError()
        try:
            if future._claim():
                future.set_exception(outcome) if isinstance(outcome, BaseException) else future.set_result(outcome)
        except BaseException:  # a `Future` logs its callbacks' exceptions, but lets `SystemExit` through
            logging.getLogger(__name__).exception("A callback of %r failed.", future)


def _observed(task: requests.Task, on_step: OnStep | None, pipeline: Any) -> Any:
    with nullcontext() if on_step is None else observing_steps(pipeline, on_step):
        return task(pipeline)


def _scales(adapters: Any) -> tuple[tuple[str, float], ...] | None:
    if adapters is None:
        return None
    is_mapping = isinstance(adapters, Mapping) and all(isinstance(name, str) for name in adapters)
    if not is_mapping or not all(isinstance(scale, Real) and math.isfinite(scale) for scale in adapters.values()):
        raise ArgumentError(f'adapters must map names to scales, such as {{"style": 0.8}}, not {adapters!r}.')
    return tuple((name, float(scale)) for name, scale in adapters.items())


@contextmanager
def _scaled(target: Any, scales: Mapping[str, float]) -> Iterator[None]:
    restore = saved_scales(target)
    set_scales(target, scales)
    try:
        yield
    finally:
        restore()
