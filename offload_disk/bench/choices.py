"""What a user can choose from. The command checks these first, so this module imports nothing heavy."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from offload_disk.errors import ArgumentError

FLOOR, RESIDENT, COMPRESSED = "floor", "resident", "offload-disk-compressed"
PEERS = ("accelerate", "diffsynth", "diffusers", "diffusers-leaf", "cache-dit")
MODES = (FLOOR, RESIDENT, "offload-disk", "offload-disk-leaf", COMPRESSED, *PEERS)
CACHES = ("cold", "warm")
BUDGET_PERCENTS = (5, 25, 50, 60, 75, 110)
FEWEST_TOKENS = 8
TOKEN_LIMIT = 1_000_000


class StepChoices(NamedTuple):
    modes: set[str]
    caches: set[str]
    token_counts: list[int]
    multiples: list[float]  # of the floor's time, for which token counts are to be found


def parse_step_choices(model: str, modes: str, cache: str, tokens: Sequence[str] | None) -> StepChoices:
    choices = StepChoices(_choose("--modes", modes, MODES), _choose("--cache", cache, CACHES), [], [])
    has_limits = {FLOOR, RESIDENT} <= choices.modes
    for value in tokens or [str(FEWEST_TOKENS), *["1x", "2.5x"] * has_limits]:
        if isinstance(number := _parse_tokens(value), int):
            choices.token_counts.append(number)
        else:
            choices.multiples.append(number)
    if choices.multiples and not has_limits:
        raise ArgumentError(f"--tokens as a multiple of the floor needs {FLOOR} and {RESIDENT} among the --modes.")
    if COMPRESSED in choices.modes and model != "flux-bf16":
        if choices.modes != set(MODES):
            raise ArgumentError(f"{COMPRESSED} needs bf16 weights. Add --model flux-bf16.")
        choices.modes.remove(COMPRESSED)
    return choices


def _choose(option: str, value: str, known: Sequence[str]) -> set[str]:
    chosen = {name.strip() for name in value.split(",")}
    if unknown := chosen - set(known):
        raise ArgumentError(f"{option} takes any of {','.join(known)}, not {min(unknown)!r}.")
    return chosen


def _parse_tokens(value: str) -> int | float:
    try:
        number = float(value[:-1]) if value.endswith("x") else int(value)
    except ValueError:
        number = 0
    if not 0 < number < math.inf:
        raise ArgumentError(f"--tokens takes a count such as 256, or a multiple of the floor such as 2x: {value!r}")
    if number > TOKEN_LIMIT:
        raise ArgumentError(f"--tokens {value} is more than the limit of {TOKEN_LIMIT:,}.")
    return number
