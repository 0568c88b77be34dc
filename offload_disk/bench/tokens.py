"""How much compute a step gets: a count of image tokens, or a multiple of the disk's floor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from offload_disk.errors import ArgumentError

FEWEST = 8
TOKEN_LIMIT = 1_000_000  # of a count that the user gives
_MOST = 16384


@dataclass(frozen=True)
class Loads:
    counts: list[int]
    multiples: list[float]


def parse_loads(values: Sequence[str]) -> Loads:
    loads = Loads([], [])
    for value in values:
        try:
            number = float(value[:-1]) if value.endswith("x") else int(value)
        except ValueError:
            number = 0
        if not 0 < number < math.inf:
            raise ArgumentError(f"--tokens takes a count such as 256, or a multiple of the floor such as 2x: {value!r}")
        if number > TOKEN_LIMIT:
            raise ArgumentError(f"--tokens {value} is more than the limit of {TOKEN_LIMIT:,}.")
        if isinstance(number, int):
            loads.counts.append(number)
        else:
            loads.multiples.append(number)
    return loads


def tokens_for(goal: float, seconds_at: Callable[[int], float]) -> int:
    """About as many tokens as make a step take `goal` seconds.

    Long steps are what makes the benchmark slow, so this extrapolates from steps of half that length or less.
    """
    few, many = FEWEST, 8 * FEWEST
    if seconds_at(few) >= goal:
        return few
    while many < _MOST and (seconds_at(many) < goal / 3 or seconds_at(many) < 1.5 * seconds_at(few)):
        many *= 2
    few = max(few, many // 4)
    slope = (seconds_at(many) - seconds_at(few)) / (many - few)
    if slope <= 0:
        return many
    return min(_MOST, max(FEWEST, round(many + (goal - seconds_at(many)) / slope)))
