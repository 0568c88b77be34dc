"""Tells `share_passes="auto"` whether guidance passes stall, waiting for weights, when they run one by one."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from offload_disk.runtime.counters import Counters

_Result = TypeVar("_Result")

_WAITING = 0.05  # of a call's time, from which it counts as waiting
_CALLS_KEPT = 4


class _Reading(NamedTuple):
    """Of the counters."""

    idle_seconds: float
    disk_seconds: float
    bytes_copied: int


class _Call(NamedTuple):
    before: _Reading
    seconds: float
    passes: int


class Stalls:
    """A shared call may not wait just because it is shared. So it counts as waiting unless the weights moved in less
    than one pass's time. If the next call, alone, then waits after all, that estimate is not used again."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._waited = deque([True], maxlen=_CALLS_KEPT)
        self._unjudged: _Call | None = None
        self._last_was_shared = False
        self._estimates = True

    @property
    def lately(self) -> bool:
        return self.last or any(self._waited)

    @property
    def last(self) -> bool:
        if (call := self._unjudged) is not None:  # not before the next call, since a device tells its times late
            self._unjudged, waited = None, self._has_waited(call)
            if waited and call.passes == 1 and self._last_was_shared and not self._waited[-1]:
                self._estimates = False
            self._waited.append(waited)
            self._last_was_shared = call.passes > 1
        return self._waited[-1]

    def time(self, function: Callable[[], _Result], passes: int = 1) -> _Result:
        before, start = self._read(), time.monotonic()
        result = function()
        self._unjudged = _Call(before, time.monotonic() - start, passes)
        return result

    def _has_waited(self, call: _Call) -> bool:
        now, before = self._read(), call.before
        if now.idle_seconds - before.idle_seconds >= _WAITING * call.seconds:
            return True
        if call.passes == 1:
            return False
        bus_seconds = self._counters.bus.seconds_for(now.bytes_copied - before.bytes_copied)
        moving = max(now.disk_seconds - before.disk_seconds, bus_seconds)
        return not self._estimates or moving >= call.seconds / call.passes

    def _read(self) -> _Reading:
        counters = self._counters
        return _Reading(counters.idle_streaming.seconds, counters.disk.seconds, counters.bytes_copied)
