"""Sizes as people type and read them."""

import math
import re
from fractions import Fraction

from offload_disk.errors import ArgumentError

KIB, MIB = 2**10, 2**20

_SIZE = re.compile(r"(?P<number>[0-9.,_]+(?:e\+?[0-9]{1,2})?)\s*(?P<unit>[a-z%]*)")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}(,[0-9]{3})+")
_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_FORMS = 'Write a size such as "8GB", "7.5GiB", "512MiB" or "60%", or a whole number of bytes.'


def parse_size(value: int | str, total: int | None, name: str) -> int:
    """The bytes that `value` means. `%` is of `total`, and `name` is the argument's, for the error."""
    match = _SIZE.fullmatch(str(value).strip().lower())
    if match is None or match["unit"] not in (*_UNITS, "%"):
        raise ArgumentError(f"{name}={value!r} is not a size. {_FORMS}")
    digits, unit = match["number"], match["unit"]

    if _THOUSANDS.fullmatch(digits):
        if digits.count(",") == 1 and _UNITS.get(unit) != 1:
            whole, decimal = digits.replace(",", ""), digits.replace(",", ".")
            raise ArgumentError(f"{name}={value!r} can be read in two ways. Write {whole} or {decimal} for the number.")
        digits = digits.replace(",", "")
    try:
        number = Fraction(digits.replace(",", "."))
    except ValueError:
        raise ArgumentError(f"{name}={value!r} is not a size. {_FORMS}") from None

    if unit == "%":
        if total is None:
            raise ArgumentError(f'{name}={value!r} has no total to be a share of. Write a size such as "8GB".')
        if number > 100:
            raise ArgumentError(f"{name}={value!r} is more than there is. Write a share of at most 100%.")
        return int(number * total / 100)
    if not unit and (0 < number < KIB or number.denominator != 1):
        raise ArgumentError(f'{name}={value!r} has no unit, so it would mean bytes. Did you mean "{digits}GB"?')
    if number * _UNITS[unit] > 10**18:
        raise ArgumentError(f"{name}={value!r} is more than the limit of 10^18 bytes.")
    return int(number * _UNITS[unit])


def format_size(nbytes: float, *, round_up: bool = False) -> str:
    """Three figures in decimal units. With `round_up`, `parse_size` of the result is at least `nbytes`."""
    exact = Fraction(nbytes)
    step = 10 ** max(0, len(str(int(exact))) - 3)
    rounded = (math.ceil(exact / step) if round_up else round(exact / step)) * step
    power = min(4, (len(str(rounded)) - 1) // 3)
    return f"{rounded / 1000**power:g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
