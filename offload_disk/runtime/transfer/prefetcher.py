"""Keeps the predicted next groups in flight, as far ahead as the transport has room.

An exception can strike between any two steps of this bookkeeping, and nothing here undoes half a change. Instead the
session lock calls `reset` before the next change.
"""

import time
from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from offload_disk.runtime.counters import Track, profiled
from offload_disk.runtime.lock import SessionLock
from offload_disk.runtime.transfer.group import Progress, Transfer, TransferGroup
from offload_disk.runtime.transfer.order import Order
from offload_disk.runtime.transfer.ring import Views
from offload_disk.runtime.transfer.transport import Transport
from offload_disk.torch_private import after_backward, backward_task

_WINDOW = 128
"""The most uses to look ahead. The slots run out sooner, unless the groups are small or resident."""


class Backward(NamedTuple):
    """The key of a use during backward, where groups run in another order."""

    key: Hashable


class Need(Enum):
    """Whether the coming uses of a group will need its weights."""

    ALWAYS = auto()
    NEVER = auto()  # they will be skipped
    UNKNOWN = auto()  # nothing from there on is read ahead
    ONCE = auto()  # the next will, and then it is unknown


class _Expected(NamedTuple):
    key: Hashable
    transfer: Transfer | None


class Prefetcher:
    """A transfer lives while it is bound or expected, so a group that is needed again soon is read once."""

    def __init__(self, transport: Transport[Any], lock: SessionLock) -> None:
        self._order = Order()
        self._lock, lock.rebuild = lock, self.reset
        self._backward_task = -1
        self.start(transport)

    def start(self, transport: Transport[Any]) -> None:
        """Use this transport from now on, and forget the old one without touching it. A plan must follow."""
        self.transport, self._counters = transport, transport.counters
        self.groups: dict[Hashable, TransferGroup] = {}  # by the key of each use
        self._needs: dict[TransferGroup, Need] = {}
        self._unfilled: list[TransferGroup] = []  # residents to read early, from the last on
        self._filling: list[Transfer] = []
        self._transfers: dict[TransferGroup, Transfer] = {}
        self._window: deque[_Expected] = deque()
        self._in_backward: Transfer | None = None  # backward does not say when it is done with a group
        self._uses = 0  # acquired, and not yet released

    def apply_plan(self, groups: dict[Hashable, TransferGroup], seed: Mapping[Hashable, Hashable]) -> None:
        """Adopt a new plan: each use's group, and the use to expect after each until the real order has been seen."""
        self.groups, self._order = groups, self._order.with_seed(seed)

    def acquire(self, key: Hashable, group: TransferGroup) -> tuple[Transfer, Views]:
        """Wait for a group, as the use named `key`. The caller must `release` the transfer."""
        backward = (task := backward_task()) != -1
        if backward and task != self._backward_task:
            self._backward_task = task
            after_backward(self._after_backward)
        if self._in_backward is not None and not (backward and self._in_backward.group is group):
            self._end_backward_use()
        if (transfer := self._in_backward) is not None:
            self._hold(transfer)
        else:
            transfer, as_predicted = self._claim(Backward(key) if backward else key, group)
            # A use that was predicted frees no room, so the window is topped up only when it ends.
            if not as_predicted or not self._window or self.transport.backed_up:
                profiled("prefetch", self._top_up)
            if backward:
                self._hold(transfer)
                self._in_backward = transfer
                self._uses += 1
        views = self._wait(transfer)
        self._uses += 1
        return transfer, views

    def release(self, transfer: Transfer) -> None:
        self.transport.leave(transfer)
        if self._transfers.get(transfer.group) is transfer:  # otherwise a reset has already dropped it
            self._uses -= 1
            self._let_go(transfer)
            profiled("prefetch", self._top_up)
            if self._unfilled or self._filling:
                self._fill_next()

    def skip(self, key: Hashable) -> None:
        """Record a use that did not need its group."""
        as_predicted = self._order.see(key)
        if self._window and self._window[0].key == key:
            self._let_go(self._window.popleft().transfer)
        if not as_predicted:
            self._drop_wrong_guesses()
        if not as_predicted or not self._window:
            self._top_up()

    def expect(self, keys: Iterable[Hashable], need: Need) -> None:
        groups = dict.fromkeys(filter(None, map(self.groups.get, keys)), need)
        if need is not Need.NEVER and (skipped := {each for each in groups if self._needs.get(each) is Need.NEVER}):
            while any(self.groups.get(expected.key) in skipped for expected in self._window):
                self._let_go(self._window.pop().transfer)
        self._needs.update(groups)
        if need in (Need.ALWAYS, Need.ONCE):
            self.transport.prepare(groups)

    def fill(self, keys: Iterable[Hashable]) -> None:
        """Read the residents among these groups early, while other groups are in use."""
        self._unfilled = list(dict.fromkeys(filter(None, map(self.groups.get, keys))))[::-1]

    def _fill_next(self) -> None:
        """Start the next residents once the last have arrived. The running model never waits for a fill."""
        transport = self.transport
        if not all(transfer.has_arrived for transfer in self._filling):
            return
        for transfer in self._filling:
            if transport.stays(transfer.group):
                self._wait(transfer)
        self._end_filling()
        room = transport.fill_bytes
        while self._unfilled and room >= 0:
            if (group := self._unfilled.pop()) not in self._transfers and (started := transport.fill(group)):
                self._filling.append(started)
                room -= group.layout.image_bytes
                if transport.stays(group):  # its first use takes over this very transfer
                    self._hold(started)

    def _end_filling(self) -> None:
        while self._filling:
            if self.transport.stays((transfer := self._filling.pop()).group):
                self._let_go(transfer)
            else:
                self.transport.retire(transfer)

    def _after_backward(self) -> None:
        with self._lock.if_free() as locked:
            if locked:  # otherwise the next use ends it
                self._lock.change(self._end_backward_use)

    def _end_backward_use(self) -> None:
        transfer, self._in_backward = self._in_backward, None
        if transfer is not None:
            self.release(transfer)

    def recover(self) -> None:
        """End the uses that an exception kept from being released. Call it when nothing is bound."""
        if self._uses:
            self.reset()

    def stop(self) -> None:
        """End every transfer, and keep the slots."""
        self.recover()
        self._clear_window()
        self._end_filling()
        self._needs, self._unfilled = {}, []

    def reset(self) -> None:
        """Start again with new slots. Bound weights stay valid, since they keep the old slots alive."""
        for transfer in self._transfers.values():
            transfer.cancel()
        self.transport.drop_slots()
        self._window, self._transfers, self._in_backward, self._uses = deque(), {}, None, 0
        self._unfilled, self._filling = [], []

    def _clear_window(self) -> None:
        while self._window:
            self._let_go(self._window.pop().transfer)

    def _claim(self, key: Hashable, group: TransferGroup) -> tuple[Transfer, bool]:
        """The transfer for this use, and whether the use was the next that was expected."""
        as_predicted = self._order.see(key)
        window, counters = self._window, self._counters
        if self._needs.pop(group, None) is Need.ONCE:
            self._needs[group] = Need.UNKNOWN
        transfer: Transfer | None = self._transfers.get(group) or self.transport.residents.get(group)
        if group not in self.transport.residents:
            counters.prefetch_hits += transfer is not None
            counters.prefetch_misses += transfer is None
            counters.stand_in_reads += transfer is None and not group.planned
        if transfer is None:
            self._clear_window()
            transfer = self.transport.start(group, needed=True)
        elif transfer in self._filling and self.transport.backed_up and all(e.transfer is not transfer for e in window):
            self._clear_window()  # the fill may be queued behind reads that have no slot yet
        assert transfer is not None
        self._hold(transfer)
        if not (window and window[0].transfer is transfer):
            as_predicted = False
        if not as_predicted and all(expected.transfer is not transfer for expected in window):
            self._drop_wrong_guesses()
            return transfer, False
        while window[0].transfer is not transfer:
            self._let_go(window.popleft().transfer)
        self._let_go(window.popleft().transfer)
        if not as_predicted:
            self._drop_wrong_guesses()
        return transfer, as_predicted

    def _drop_wrong_guesses(self) -> None:
        keys, previous, right = [expected.key for expected in self._window], None, 0
        for _ in range(keys.index(first) if (first := self._order.predict(0, None)) in keys else 0):
            self._let_go(self._window.popleft().transfer)
        for expected in self._window:
            if self._order.predict(right, previous) != expected.key:
                break
            previous, right = expected.key, right + 1
        while len(self._window) > right:
            self._let_go(self._window.pop().transfer)

    def _top_up(self) -> None:
        window, transport = self._window, self.transport
        while len(window) < _WINDOW:
            key = self._order.predict(len(window), window[-1].key if window else None)
            if key is None:
                return
            group = self.groups.get(key.key if isinstance(key, Backward) else key)
            transfer, need = None, group and self._needs.get(group)
            if need is Need.UNKNOWN and group not in self._transfers:
                return
            if group and need is not Need.NEVER and (transfer := transport.residents.get(group)) is None:
                transfer = self._transfers.get(group)
                # Keeping a transfer for later must not starve one that is needed before it.
                if transfer is not None and transport.backed_up and not (window and window[-1].transfer is transfer):
                    return
                if transfer is None and (transfer := transport.start(group, needed=False)) is None:
                    return
            if transfer is not None:
                self._hold(transfer)
            window.append(_Expected(key, transfer))

    def _wait(self, transfer: Transfer) -> Views:
        if transfer.progress is Progress.READY:
            return self.transport.wait(transfer)
        transport, counters = self.transport, self._counters
        # The device passes `start` when its earlier kernels end, and `end` when the weights are there.
        called, start = time.monotonic(), transport.now()
        views = profiled("wait", transport.wait, transfer)
        end = transport.now()
        counters.wait_seconds += time.monotonic() - called
        first_load = transport.stays(transfer.group) or transfer.first_read
        (counters.idle_first_load if first_load else counters.idle_streaming).add(start, end)
        counters.add_span(Track.STALL, transfer.group.name, start, end)
        return views

    def _hold(self, transfer: Transfer) -> None:
        if self._transfers.get(transfer.group) is not transfer:  # a resident may still count users from before a reset
            self._transfers[transfer.group], transfer.users = transfer, 0
        transfer.users += 1

    def _let_go(self, transfer: Transfer | None) -> None:
        if transfer is not None:
            transfer.users -= 1
            if not transfer.users:
                self.transport.retire(transfer)
                del self._transfers[transfer.group]
