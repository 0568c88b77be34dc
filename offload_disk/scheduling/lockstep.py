"""Calls that go through a model side by side: all of them run one block, one after another, and then the next.

Each call has a *worker* with a thread of its own, and only one worker runs at a time. A worker waits before a hooked
module that no other is in, and again before it leaves one, so the module's weights stay bound until all have used them.
The thread that made the lock-step is the first worker. It holds the session locks, delegated to the one that runs.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from enum import Enum, auto
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from offload_disk.interrupts import uninterrupted
from offload_disk.runtime import Call, Delegation, Proceed, lock_all
from offload_disk.scheduling.model import CacheStates, SharedModel
from offload_disk.scheduling.modes import Modes, RandomState
from offload_disk.scheduling.threads import Threads
from offload_disk.scheduling.values import Arguments

_Result = TypeVar("_Result")
_local = threading.local()

stop_signal: ContextVar[threading.Event | None] = ContextVar("stop_signal", default=None)
"""Once it is set, this context's calls raise `Stopped` at their next hooked module."""


class Stopped(KeyboardInterrupt):
    """Ends a call before its time. No `except Exception` in a pipeline catches it."""


class Wait(Enum):
    """What a worker waits for. Of the workers that could go on, one with an earlier member goes first."""

    START = auto()  # it is admitted to a model, or another worker is in the module that it wants
    LEAVE = auto()  # it has run a module
    ENTER = auto()  # no worker is in the module that it wants
    END = auto()  # it has run the model's `forward`
    RESULT = auto()  # the first worker, when another has ended
    OUTSIDE = auto()  # its next code is not the model's, so no call may be open
    OTHERS = auto()  # the first worker, until no other can go on
    ADMISSION = auto()  # until `admit`


class Work(NamedTuple):
    """A request, or one call of a model, real or speculative."""

    run: Callable[[], Any]
    arguments: Arguments
    caches: Mapping[Any, Any] = {}  # with which a new worker starts


@dataclass(eq=False)
class Worker:
    lockstep: "Lockstep"
    random: RandomState  # its own, while it does not run
    wait: Wait
    rank: int = 0  # outside a model, the lower goes first
    number: int = -1  # of its thread in `Threads`
    thread: int = 0
    model: SharedModel | None = None  # to which it is admitted
    in_step: bool = False  # it waits for others at each module
    stopped: bool = False
    entered: list[Any] = field(default_factory=list)  # the modules that it is in, outermost first
    wanted: Any = None  # the module that it waits for
    caches: CacheStates = field(default_factory=dict)  # its own step caches, while it does not run
    request: Any = None  # whatever its owner keeps for it
    result: Any = None
    error: BaseException | None = None
    gate: SimpleQueue[None] = field(default_factory=SimpleQueue)


def current_worker() -> Worker | None:
    return getattr(_local, "worker", None)


def is_admitted() -> bool:
    return (worker := current_worker()) is not None and worker.model is not None


def wait_to_leave() -> None:
    """Until the others have run this module too. A hook around it may change it, as layerwise casting does."""
    if (worker := current_worker()) is not None and worker.entered:
        worker.lockstep.wait(Wait.LEAVE)


def wait_for_other_passes() -> None:
    """Until the calls that share this one's read have come to the end of the model too."""
    if (worker := current_worker()) is not None and worker.in_step:
        worker.lockstep.wait(Wait.END)


def before_binding(call: Call, proceed: Proceed) -> Any:
    """The interceptor in which a worker waits for the others to arrive."""
    worker, signal = current_worker(), stop_signal.get()
    if signal is not None and signal.is_set():
        raise Stopped
    if worker is not None:
        worker.lockstep.require_running(worker)
    if worker is None or not (worker.in_step and call.path and call.has_group):
        return proceed(*call.args, **call.kwargs)
    worker.lockstep.wait_to_enter(worker, call.module)
    try:
        worker.entered.append(call.module)
        return proceed(*call.args, **call.kwargs)
    finally:
        worker.entered.pop()


def while_bound(call: Call, proceed: Proceed) -> Any:
    """The interceptor in which a worker keeps the weights bound until the others have used them."""
    result = proceed(*call.args, **call.kwargs)
    if (worker := current_worker()) is not None and worker.model is not None and call.has_group:
        worker.model.watch.check(call.path)
        wait_to_leave()
    return result


class Lockstep:
    def __init__(
        self, models: Sequence[SharedModel], threads: Threads, on_draw: Callable[[Worker], None] | None = None
    ) -> None:
        """`on_draw` hears of a worker that has changed the global generators, before the next one runs."""
        self._locks = {model.offloaded.lock for model in models}
        self._models = models
        self._threads = threads
        self._on_draw = on_draw
        self._device, self._streams = models[0].offloaded.device, models[0].offloaded.streams
        self.first = Worker(self, RandomState(self._device), Wait.START, thread=threading.get_ident())
        self._workers = {self.first.thread: self.first}
        self._ended: list[Worker] = []
        self._delegation = Delegation(self._workers, self.first.thread)
        self._state_owner = self.first  # whose state the global generators and the step caches have
        self._order: dict[Any, int] = {}  # the modules, as they were first entered
        self._stopping = False

    def run(self, function: Callable[[], _Result]) -> _Result:
        """Run `function` as the first worker. The workers that it leaves behind are stopped."""
        with lock_all(self._locks):
            try:
                _local.worker = self.first
                for lock in self._locks:
                    lock.delegation = self._delegation
                return function()
            finally:
                try:
                    self._close()
                except BaseException:  # Ctrl-C, before it could be held back
                    self._close()
                    raise

    def add(self, work: Work, modes: Modes, random: RandomState, wait: Wait, rank: int = 0) -> Worker:
        """The new worker runs once this one waits."""
        number = min(set(range(len(self._workers))) - {worker.number for worker in self._workers.values()})
        worker, context = Worker(self, random, wait, rank, number, caches=dict(work.caches)), copy_context()
        with uninterrupted():
            worker.thread = self._threads.run(number, lambda: context.run(self._run_worker, worker, work.run, modes))
            self._workers[worker.thread] = worker
        return worker

    def admit(self, model: SharedModel, workers: Sequence[Worker], inputs: Any) -> None:
        """Let these workers go through the model together, with these inputs between them."""
        model.offloaded.announce(inputs if len(workers) > 1 else None)
        model.watch.begin()
        for worker in workers:
            worker.wait, worker.model, worker.in_step = Wait.START, model, len(workers) > 1

    def stop(self, worker: Worker) -> None:
        """Have a worker raise `Stopped`: at once if it is in a model, where it holds slots."""
        worker.stopped, worker.wait = True, Wait.START if worker.in_step else Wait.OUTSIDE

    def wait_for_others(self) -> list[Worker]:
        """For the first worker: let the others run until some have ended, which are returned, or none can go on."""
        self.wait(Wait.OTHERS)
        ended, self._ended = self._ended, []
        return ended

    def step_out(self) -> None:
        """This worker's call has ended. Wait until the others' have."""
        worker = _local.worker
        if worker.model is not None:
            worker.model.watch.check()
        was_in_step, worker.in_step, worker.model = worker.in_step, False, None
        if was_in_step:
            self.wait(Wait.OUTSIDE)

    def wait_to_enter(self, worker: Worker, module: Any) -> None:
        if not any(module in other.entered for other in self._workers.values()):
            worker.wanted = module
            self.wait(Wait.ENTER)
            self._order.setdefault(module, len(self._order))

    def wait(self, wait: Wait) -> None:
        worker = _local.worker
        self.require_running(worker)
        if worker.model is not None and wait is not Wait.LEAVE:
            worker.model.watch.check("")
        try:
            worker.wait = wait
            self._switch(worker)
            self._await_lock(worker)
        except BaseException:  # Ctrl-C. The worker must have the lock before it can unwind.
            if worker is self.first:
                self._stop_others()
            raise
        self.require_running(worker)

    def require_running(self, worker: Worker) -> None:
        if self._stopping or worker.stopped:
            raise Stopped

    def _run_worker(self, worker: Worker, function: Callable[[], Any], modes: Modes) -> None:
        try:
            _local.worker = worker
            worker.gate.get()  # `add` has returned by then
            self._await_lock(worker)
            self.require_running(worker)
            with modes.applied(self._streams):
                worker.result = function()
        except BaseException as error:
            worker.error = error
        finally:
            del self._workers[worker.thread], _local.worker
            self._ended.append(worker)
            self._switch(worker)

    def _switch(self, worker: Worker) -> None:
        """Lend the locks to the worker that should run next."""
        workers = self._workers.values()
        entered = {module for other in workers for module in other.entered}
        chosen = min(workers, key=lambda other: (self._precedence(other, entered), other is not worker))
        if chosen is not worker:
            self._delegation.owner = chosen.thread
            chosen.gate.put(None)

    def _precedence(self, worker: Worker, entered: set[Any]) -> tuple[int, ...]:
        if self._stopping:
            return (worker is self.first,)
        if worker.wait is Wait.OTHERS and self._ended:
            return (Wait.RESULT.value,)
        if worker.wait is not Wait.ENTER:
            return worker.wait.value, worker.rank if worker.wait is Wait.OUTSIDE else 0
        if worker.wanted in entered:
            return (Wait.START.value,)
        # The deepest goes first, since the ring has room for one nest of groups. Then the one that is furthest behind.
        return Wait.ENTER.value, -len(worker.entered), self._order.get(worker.wanted, len(self._order))

    def _await_lock(self, worker: Worker) -> None:
        """Also gives the global generators and the step caches this worker's state."""
        while self._delegation.owner != worker.thread:
            worker.gate.get()
        if (owner := self._state_owner) is not worker:
            for model in self._models:
                owner.caches |= model.caches.swap(worker.caches)
            if (now := RandomState(self._device)) != owner.random:
                owner.random = now
                if self._on_draw is not None:
                    self._on_draw(owner)
            if worker.random != now:
                worker.random.restore()
            self._state_owner = worker

    def _stop_others(self) -> None:
        """Each other worker raises `Stopped` at its next hooked module."""
        with uninterrupted():
            self._stopping = True
            if self._delegation.owner == self.first.thread:
                self._switch(self.first)
            for worker in list(self._workers.values()):
                if worker.thread == self._delegation.owner:  # Ctrl-C may have come just before it was told
                    worker.gate.put(None)
            self._await_lock(self.first)

    def _close(self) -> None:
        with uninterrupted():
            self._stop_others()
            _local.worker = None
            for lock in self._locks:
                lock.delegation = None
