"""A change to the whole process that several threads need for overlapping times."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from offload_disk.locks import fork_safe_lock


class SharedContext:
    """The first to enter makes the change, and the last to leave undoes it."""

    def __init__(self, make: Callable[[], AbstractContextManager[Any]]) -> None:
        self._make = make
        self._lock, self._entered, self._users = fork_safe_lock(), ExitStack(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._entered.enter_context(self._make())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._entered.close()


uncompiled = SharedContext(lambda: torch.compiler.set_stance("force_eager"))
"""Compiled code cannot take deferred tensors, so it runs as it is written while a call is computed in chunks."""
