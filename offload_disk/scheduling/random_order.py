"""Gives requests that run side by side the global random numbers that they would get one after another.

A request starts from the state that the earlier ones have left so far. That is right if those draw no more, as with a
pipeline that only draws its first noise. If one does draw again, the later ones that have drawn must start again.
"""

from offload_disk.scheduling.modes import RandomState


class RandomOrder:
    def __init__(self, start: RandomState) -> None:
        self._first = self._start = start
        self._after: dict[int, RandomState] = {}  # by the index of each unsettled request that has drawn

    def has_drawn(self, index: int) -> bool:
        return index in self._after

    def before(self, index: float) -> RandomState:
        earlier = [other for other in self._after if other < index]
        return self._after[max(earlier)] if earlier else self._start

    def note(self, index: int, state: RandomState) -> list[int]:
        """Record the request's global state. Return the later requests that started from a stale one."""
        wrong = [other for other in self._after if other > index]
        self._after = {other: after for other, after in self._after.items() if other < index} | {index: state}
        return wrong

    def undo(self, index: int) -> None:
        self._after.pop(index, None)

    def settle(self, oldest: float) -> None:
        """The requests before this one have ended."""
        self._start = self.before(oldest)
        self._after = {index: after for index, after in self._after.items() if index >= oldest}

    def finish(self) -> None:
        """Leave the global generators as the loop would."""
        if self._start is not self._first:
            self._start.restore()
