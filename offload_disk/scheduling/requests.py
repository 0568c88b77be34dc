"""Requests, and the order in which they start."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from offload_disk.scheduling.modes import Modes


@dataclass(eq=False)
class Request:
    """One generation, or any other sequence of calls into the models."""

    run: Callable[[bool], Any]  # is told whether it runs beside others. It may be started more than once.
    finish: Callable[[Any], None]  # gets its result or its exception, once
    modes: Modes
    why_alone: str | None = None  # it must not run beside others. The empty text gives no warning.
    seeded: bool = False  # it begins by seeding torch's global generators
    setting: Hashable = None  # what it needs of the models, such as adapters. Only equal ones run together.
    apply_setting: Callable[[], AbstractContextManager[Any]] = nullcontext
    stop: threading.Event = field(default_factory=threading.Event)


class RequestQueue:
    """Any thread may `put`, and one thread serves. A request is passed only by those that are waiting already when an
    earlier one with their setting starts, so none starves."""

    def __init__(self, is_open: bool) -> None:
        self.is_open = is_open  # more requests may come
        self._waiting: deque[Request] = deque()

    def __len__(self) -> int:
        return len(self._waiting)

    def put(self, request: Request) -> None:
        self._waiting.append(request)

    def peek(self) -> Request | None:
        return self._waiting[0] if self._waiting else None

    def take(self) -> Request:
        return self._waiting.popleft()

    def bring_forward(self, setting: Hashable) -> None:
        """Those with this setting go first, but never before one that runs alone: that may change the models."""
        leading = []
        for _ in range(len(self)):
            if self._waiting[0].why_alone is not None:
                break
            leading.append(self.take())
        leading.sort(key=lambda request: request.setting != setting)
        self._waiting.extendleft(reversed(leading))
