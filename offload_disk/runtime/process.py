"""Everything that the runtime changes in the whole process. The first session does it, and the last one undoes it.

The savers stay wrapped while a snapshot still maps a file. The fork handlers cannot be removed, and stay idle.
"""

import gc
import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from threading import get_ident
from typing import Protocol

from offload_disk.io.platform.pages import set_inherited
from offload_disk.runtime.counters import Counters
from offload_disk.runtime.lock import SessionLock
from offload_disk.runtime.model.component import Component
from offload_disk.runtime.model.new_parameters import watch_assignments
from offload_disk.runtime.tensors.offloaded_tensor import explain_assignments
from offload_disk.runtime.weights.aliases import State, kept_storages
from offload_disk.store import own_mappings
from offload_disk.store.savers import check_savers

_COLLECT_FROM_COMPONENTS = 16
_COLLECT_FROM_BYTES = 64 << 20


class OpenSession(Protocol):
    lock: SessionLock
    counters: Counters

    @property
    def components(self) -> list[Component]: ...

    def after_fork(self) -> None: ...


_sessions: weakref.WeakSet[OpenSession] = weakref.WeakSet()
_hooks: list[ExitStack] = []
_saver_checks: list[Callable[[], None]] = []  # the function that unwraps the savers, while they are wrapped
_inherited: list[tuple[int, int]] = []  # the address ranges that the latest fork passed on to its child


def add_session(session: OpenSession) -> None:
    _handle_forks()
    _sessions.add(session)
    if not _saver_checks:
        _saver_checks.append(check_savers(_sources))
    if not _hooks:
        _hooks.append(hooks := ExitStack())
        hooks.callback(watch_assignments())
        hooks.callback(explain_assignments())


def remove_session(session: OpenSession) -> None:
    """Must not be called from a finalizer, which could run while torch iterates over its hooks."""
    _sessions.discard(session)
    while _hooks and not _sessions:
        _hooks.pop().close()
    while _saver_checks and not _sessions and not own_mappings():
        _saver_checks.pop()()


def _components() -> list[Component]:
    return [component for session in list(_sessions) for component in session.components]


def _sources() -> list[object]:
    """The files and the memory that hold the weights of all offloaded models."""
    weights = (part.weight for component in _components() for part in component.parts)
    return [weight.extent.source for weight in weights if weight is not None]


def collect_dropped_models() -> None:
    """Run the garbage collector if offloaded models hold much, since some of them may have been dropped.

    A model and its hooks form a cycle, so a dropped model keeps its slots, files and threads until a full collection.
    """
    nbytes = sum(counters.host.now + counters.device.now for counters in [each.counters for each in _sessions])
    if nbytes >= _COLLECT_FROM_BYTES or len(_components()) >= _COLLECT_FROM_COMPONENTS:
        gc.collect()


@cache
def _handle_forks() -> None:
    """Register the fork handlers, once. They do nothing while there is no session."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork)


def _before_fork() -> None:
    """A child inherits no slots, except for weights that it may use: kept views, and those bound on this thread."""
    storages = kept_storages()
    for session in list(_sessions):
        for component in session.components if get_ident() in session.lock.calls else ():
            aliases = component.table.aliases
            bound = [alias for alias in list(aliases.values()) if alias.state is State.BOUND]
            storages += [alias.tensor.untyped_storage() for alias in bound if alias.tensor.is_cpu]
    _inherited[:] = [(storage.data_ptr(), storage.nbytes()) for storage in storages]
    set_inherited(_inherited, True)


def _after_fork_in_parent() -> None:
    set_inherited(_inherited, False)


def _after_fork() -> None:
    for session in list(_sessions):
        session.after_fork()
