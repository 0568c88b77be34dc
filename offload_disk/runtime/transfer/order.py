"""Predicts which groups are used next.

The prediction is what came after the present use last time. When that fails, it continues from the earlier moment whose
history is most like the present. That one rule learns denoising loops, guidance passes, skipped blocks, experts,
backward passes and the changes between components. For a use that was never seen, `seed` says what follows.

A wrong guess wastes all that was read ahead. So if guesses keep failing, as with experts that are chosen anew, it looks
less far ahead, or not at all. It keeps scoring its guesses, and so notices when the order repeats again.
"""

import math
from collections import deque
from collections.abc import Hashable, Mapping

_MEMORY = 1 << 17
_REPLAYED = 1 << 13
_CANDIDATES = 8
_LONGEST_MATCH = 1 << 14
_MISSES = 8  # how many wrong guesses are remembered


class Order:
    def __init__(self) -> None:
        self.seed: Mapping[Hashable, Hashable] = {}
        self._history: list[Hashable] = []
        self._after: dict[Hashable, deque[int]] = {}  # a key or a pair of keys -> the positions that followed it
        self._cursor: int | None = None  # where the history shows what comes next
        self._anchor: Hashable = None  # the last key that the seed knows
        self._uses = 0
        self._misses: deque[int] = deque(maxlen=_MISSES)  # the uses that were guessed wrongly
        self._reach = math.inf  # how many uses ahead a guess is worth a read

    def with_seed(self, seed: Mapping[Hashable, Hashable]) -> "Order":
        """The order for a new plan. A use that the plan adds joins the history where the seed has it."""
        new = seed.keys() - self.seed.keys() - self._after.keys()
        if not (new and self._history):
            self.seed = seed
            return self
        order = Order()
        order.seed = seed
        for key in self._history[-_REPLAYED:]:
            run = {key: None}
            while (key := seed.get(key)) in new and key not in run:
                run[key] = None
            for each in run:
                order.see(each)
        return order

    def see(self, key: Hashable) -> bool:
        """Record a use. Returns whether the predictions made before it are still valid."""
        if len(self._history) >= _MEMORY:
            self._forget()
        history = self._history
        pair = (history[-1] if history else None, key)
        guess = self._guess(0, None)
        expected = guess == key
        self._score(missed=guess is not None and not expected)
        history.append(key)
        if expected and self._cursor is not None:
            self._cursor += 1
        else:
            earlier = self._after.get(pair) or self._after.get(key)
            self._cursor = max(reversed(earlier), key=self._match_length) if earlier else None
            expected = expected and self._cursor is None
        self._index(pair, len(history))
        if key in self.seed:
            self._anchor = key
        return expected

    def predict(self, distance: int, previous: Hashable) -> Hashable:
        """The key after `distance` further uses, the last of which is `previous`. None if there is no guess."""
        return self._guess(distance, previous) if distance < self._reach else None

    def _score(self, missed: bool) -> None:
        """Keep the look-ahead below the usual run of right guesses, so that less is wasted than is used."""
        self._uses += 1
        if missed:
            self._misses.append(self._uses)
        if len(self._misses) == _MISSES:
            usual_run, this_run = (self._uses - self._misses[0]) // _MISSES, self._uses - self._misses[-1]
            self._reach = max(usual_run, this_run) * 2 // 3

    def _guess(self, distance: int, previous: Hashable) -> Hashable:
        if self._cursor is None:
            return self.seed.get(previous if distance else self._anchor)
        return self._history[self._cursor + distance % (len(self._history) - self._cursor)]

    def _index(self, pair: tuple[Hashable, Hashable], position: int) -> None:
        for context in (pair, pair[1]):
            if context not in self._after:
                self._after[context] = deque(maxlen=_CANDIDATES)
            self._after[context].append(position)

    def _match_length(self, position: int) -> int:
        """How far back from `position` the history equals its own end."""
        history, low, high = self._history, 0, min(position, _LONGEST_MATCH)
        while low < high:
            middle = min(2 * low + 1, (low + high + 1) // 2)
            same = history[position - middle : position - low] == history[len(history) - middle : len(history) - low]
            low, high = (middle, high) if same else (low, middle - 1)
        return low

    def _forget(self) -> None:
        cut = _MEMORY // 2
        kept = ((context, [at - cut for at in found if at > cut]) for context, found in self._after.items())
        after = {context: deque(found, _CANDIDATES) for context, found in kept if found}
        cursor = self._cursor - cut if self._cursor is not None and self._cursor >= cut else None
        self._history, self._after, self._cursor = self._history[cut:], after, cursor
