"""Keeps what layers and encoders have returned, each under all that decided it."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class _Entry:
    result: Any
    nbytes: int
    generation: int  # the last in which it was wanted


class ResultCache:
    """The least recently used results go first, but never for another result of their own `generation`."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.generation = 0
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()

    def get(self, key: Hashable) -> Any:
        """The kept object itself, which must not be written or handed on. None if there is none."""
        if (entry := self._entries.get(key)) is None:
            return None
        entry.generation = self.generation
        self._entries.move_to_end(key)
        return entry.result

    def add(self, key: Hashable, result: Any, nbytes: int) -> None:
        if self.get(key) is None:
            self._entries[key] = _Entry(result, nbytes, self.generation)
            self.nbytes += nbytes

    def shrink_to(self, nbytes: int, count: float = float("inf")) -> bool:
        """Returns whether that was possible."""
        while self.nbytes > nbytes or len(self._entries) > count:
            if not self._entries or next(iter(self._entries.values())).generation == self.generation:
                return False
            self.nbytes -= self._entries.popitem(last=False)[1].nbytes
        return True

    def keep_only(self, stays: Callable[[Any], bool] = lambda key: False) -> None:
        self._entries = OrderedDict((key, entry) for key, entry in self._entries.items() if stays(key))
        self.nbytes = sum(entry.nbytes for entry in self._entries.values())
