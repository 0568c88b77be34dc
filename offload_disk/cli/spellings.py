"""The values of flags, from how they are typed."""

import json
import math
import re
import secrets
import warnings
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any, Literal

from offload_disk.errors import ArgumentError, OffloadWarning
from offload_disk.generation import limits
from offload_disk.recipes.choices import Named
from offload_disk.recipes.paths import expanded

_DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), "bfloat16"),
    **dict.fromkeys(("fp16", "f16", "float16", "half"), "float16"),
    **dict.fromkeys(("fp32", "f32", "float32", "float"), "float32"),
}
_TOO_DEEP = f"--args is nested more deeply than the limit of {limits.NESTING_LEVELS} levels."


def parse_dtypes(values: Sequence[str] | None) -> dict[str, str]:
    """Each `--dtype` by its component. As in diffusers, "default" stands for all others."""
    dtypes = {}
    for value in (part for text in values or () for part in text.split(",")):
        component, _, name = value.rpartition("=")
        dtype = _DTYPES.get(name.strip().lower().removeprefix("torch."))
        if dtype is None:
            raise ArgumentError(f"--dtype {value}: use bf16, fp16 or fp32.")
        dtypes[component.strip() or "default"] = dtype
    return dtypes


def parse_named(text: str, name: str = r"[A-Za-z_]\w*") -> Named:
    """`[NAME=]SOURCE`. A file may have `=` in its name, as training runs like to give them."""
    match = re.fullmatch(rf"({name})=(.+)", text)
    return Named(match[1], match[2]) if match and not expanded(text).exists() else Named(None, text)


def parse_component(text: str) -> Named:
    if (named := parse_named(text)).name is None:
        raise ArgumentError(f"--component {text}: write NAME=SOURCE, such as vae=ae.safetensors.")
    return named


def parse_scaled(text: str, flag: str) -> tuple[str, list[float]]:
    """`SOURCE[:SCALES]`."""
    source, colon, numbers = text.rpartition(":")
    if not colon or expanded(text).exists() or re.search(r"[/\\]", numbers):  # the colon of a drive or an address
        return text, [1.0]
    if match := re.fullmatch(r"(-?\d+),(\d+)", numbers):  # a decimal comma, which is older than lists of scales
        numbers = f"{match[1]}.{match[2]}"
        message = f"{flag} {text} has the one scale {numbers}. For two, write {match[1]}.0,{match[2]}."
        warnings.warn(message, OffloadWarning, stacklevel=1)
    return source, _numbers(numbers, f"{flag} {text}: the scale must be a number, as in style.safetensors:0.8.")


def parse_guidance(text: str) -> list[float]:
    return _numbers(text, f"--guidance {text}: give a number, such as 3.5, or several, such as 3,5.")


def parse_steps(text: str) -> list[int]:
    if not re.fullmatch(r"\s*[0-9]+\s*(,\s*[0-9]+\s*)*", text):
        raise ArgumentError(f"--steps {text}: give a whole number from 1 up, or several, such as 4,8.")
    return list(dict.fromkeys(_whole_number(part, "--steps") for part in text.split(",")))


def parse_seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in text.split(","):
        if part.strip().lower() == "random":
            seeds.append(secrets.randbits(32))  # which every other program takes too
            continue
        match = re.fullmatch(r"\s*([-+]?[0-9]+)\s*(?:(?:-|\.\.)\s*([0-9]+)\s*)?", part.replace("_", ""))
        first, last = (_whole_number(end, "--seed") for end in (match[1], match[2] or match[1])) if match else (1, 0)
        if first > last:
            raise ArgumentError(f"--seed {text}: give a whole number, random, or several, such as 1,2,3 or 1-8.")
        limits.RESULTS.check(len(seeds) + last - first + 1, "This run")
        seeds += range(first, last + 1)
    return list(dict.fromkeys(seeds))


def parse_together(text: str) -> int | Literal["auto"]:
    if text.strip().lower() == "auto":
        return "auto"
    if not re.fullmatch(r"\s*[1-9][0-9]*\s*", text):
        raise ArgumentError(f"--together {text}: give auto, or a number of generations from 1 up.")
    limits.TOGETHER.check(together := _whole_number(text, "--together"), "--together")
    return together


def parse_pixels(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*([1-9]\d*)\s*(?:[xX\u00d7*]\s*([1-9]\d*)\s*)?", text)
    if match is None:
        raise ArgumentError(
            f"--size {text}: write WIDTHxHEIGHT in pixels, such as 832x480, or one number for a square."
        )
    width, height = (_whole_number(side, "--size") for side in (match[1], match[2] or match[1]))
    limits.SIDE.check(max(width, height), "--size")
    return width, height


def parse_others(texts: Sequence[str] | None) -> dict[str, Any]:
    example = """Write a JSON object in single quotes, such as '{"eta": 0.5}'."""
    others: dict[str, Any] = {}
    for text in texts or ():
        try:
            more = json.loads(text or "{}", parse_int=partial(_whole_number, flag="--args"), parse_constant=_infinity)
        except RecursionError:
            raise ArgumentError(_TOO_DEEP) from None
        except json.JSONDecodeError as error:
            raise ArgumentError(f"--args is not JSON: {error}. {example}") from None
        if not isinstance(more, dict):
            raise ArgumentError(f"--args must name each argument. {example}")
        others |= more
    for name, value in others.items():
        _check_argument(name, value)
    return others


def _check_argument(name: str, value: Any) -> None:
    """An argument in `--args` has the limit of the flag that it stands for, also for each number in a list."""
    amounts = [limit for pattern, limit in limits.BY_ARGUMENT_NAME.items() if re.fullmatch(pattern, name)]
    depth, level = 0, [value]
    while level:
        depth += 1
        if depth > limits.NESTING_LEVELS:
            raise ArgumentError(_TOO_DEEP)
        for limit in amounts:
            limit.check(max((each for each in level if isinstance(each, int | float)), default=0), f"--args: {name!r}")
        containers = (each.values() if isinstance(each, dict) else each for each in level if type(each) in (dict, list))
        level = list(chain.from_iterable(containers))


def _infinity(text: str) -> float:
    """Python's JSON also has NaN, which would pass every limit."""
    if text == "NaN":
        raise ArgumentError("--args has NaN, which is not a number.")
    return float(text)


def _whole_number(text: str, flag: str) -> int:
    limits.DIGITS.check(len(text.strip()), flag)
    return int(text)


def _numbers(text: str, problem: str) -> list[float]:
    try:
        numbers = [float(part) for part in text.split(",")]
    except ValueError:
        raise ArgumentError(problem) from None
    if not all(map(math.isfinite, numbers)):
        raise ArgumentError(problem)
    return list(dict.fromkeys(numbers))
