"""The lock that says which thread may use and change a session.

Invariant: only its owner touches the prefetcher, the bindings or a weight's state. A call or a write waits for the
lock. A read never does: without the lock it reads the weight's immutable value from the store.

The runtime's own bookkeeping runs inside `change`. A signal handler or a finalizer that interrupts it does not count as
the owner. An exception that leaves it marks the state dirty, and the next `change` rebuilds that.

The owner may delegate the lock to a set of worker threads. One of those at a time then counts as the owner.
"""

import itertools
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

from offload_disk.errors import OffloadError

_Result = TypeVar("_Result")
_numbers = itertools.count()
_FIRST_TIMEOUT = 0.1  # seconds
_DELEGATED = nullcontext()
_INTERRUPTED = (
    "An offloaded model was called or changed by a signal handler or a finalizer that interrupted it. "
    "Such code may read weights. Leave the rest to the main program."
)


@dataclass(eq=False)
class Delegation:
    workers: Container[int]  # the threads' identifiers
    owner: int


class SessionLock:
    def __init__(self) -> None:
        self.number = next(_numbers)  # several locks are taken in this order
        self.calls: dict[int, Any] = {}  # by thread, the calls into a model that have not returned
        self.delegation: Delegation | None = None  # set while the lock is delegated
        self.waiting: set[int] = set()  # the threads that wait in `lock_all`, for which a long holder should make way
        self.rebuild: Callable[[], None] = lambda: None  # recovers from an exception inside `change`
        self._lock: Any = threading.RLock()
        self._changing = False
        self._dirty = False

    @property
    def is_held(self) -> bool:
        """Whether this thread holds it, and has not merely been delegated to."""
        return bool(self._lock._is_owned())

    @property
    def is_interrupted(self) -> bool:
        """Whether this code runs in the middle of this thread's bookkeeping."""
        return self._changing and self._lock._is_owned()

    def take(self) -> AbstractContextManager[Any]:
        """The lock to hold in a `with` block. It is implemented in C, so Ctrl-C cannot leave it held."""
        if (delegation := self.delegation) is not None and threading.get_ident() in delegation.workers:
            if self._changing or delegation.owner != threading.get_ident():
                raise OffloadError(_INTERRUPTED)
            return _DELEGATED
        if self.is_interrupted:
            raise OffloadError(_INTERRUPTED)
        return self._lock

    def take_within(self, seconds: float, taken: ExitStack) -> bool:
        """Like `take`, but with a time limit, and held until `taken` closes. Returns whether it was taken."""
        if (lock := self.take()) is _DELEGATED or self._lock._is_owned():
            taken.enter_context(lock)
            return True
        taken.callback(lambda: self._lock._is_owned() and self._lock.release())  # first, as Ctrl-C may come between
        return bool(self._lock.acquire(timeout=seconds))

    @contextmanager
    def if_free(self) -> Iterator[bool]:
        """Take the lock if that needs no waiting. Yields whether this thread owns it."""
        if (delegation := self.delegation) is not None and threading.get_ident() in delegation.workers:
            yield delegation.owner == threading.get_ident() and not self._changing
            return
        if self._lock._is_owned():
            yield not self._changing
            return
        taken = None
        try:
            taken = self._lock.acquire(blocking=False)
            yield taken
        finally:
            if taken is not False:
                try:  # noqa: SIM105 - `suppress` is a call, at which Ctrl-C could strike
                    self._lock.release()
                except RuntimeError:
                    pass

    def change(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Run a piece of bookkeeping. The caller holds the lock."""
        if self._changing:
            return function(*args)
        try:
            self._changing = True
            if self._dirty:
                self.rebuild()
                self._dirty = False
            return function(*args)
        except BaseException:
            self._dirty = True
            raise
        finally:
            self._changing = False

    def after_fork(self) -> None:
        """Free the lock, unless this thread owns it. Other threads do not exist in the child."""
        self.delegation, self.waiting = None, set()
        if not self._lock._is_owned():
            self._lock, self._changing = threading.RLock(), False


def lock_all(locks: Iterable[SessionLock]) -> ExitStack:
    """Take several locks. Models that call each other take them in any order, so on a timeout this starts again."""
    order, timeout = sorted(set(locks), key=lambda lock: lock.number), _FIRST_TIMEOUT
    while True:
        with ExitStack() as taken, ExitStack() as waiting:
            for lock in order:
                waiting.callback(lock.waiting.discard, threading.get_ident())
                lock.waiting.add(threading.get_ident())
            for lock in order[:1]:
                taken.enter_context(lock.take())
            busy = next((lock for lock in order[1:] if not lock.take_within(timeout, taken)), None)
            waiting.close()
            if busy is None:
                return taken.pop_all()
        order, timeout = [busy, *(lock for lock in order if lock is not busy)], 2 * timeout
