"""Prompts, typed or in a file with one on each line."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from offload_disk.errors import ArgumentError
from offload_disk.generation import limits
from offload_disk.generation.request import clean_prompt
from offload_disk.recipes.paths import expanded

_LINE_ENDS = "\r\n\x85\u2028\u2029"
_FILLED_LINE = re.compile(f"[^\\s\ufeff][^{_LINE_ENDS}]*")
_CONTROL = re.compile("[\x00-\x08\x0e-\x1f]")
_END_OF_FILE = "\x1a"  # which Windows' `copy` appends


def read_prompts(paths: Sequence[Path]) -> list[str]:
    """The lines of these files that are not blank."""
    most = limits.RESULTS.most
    prompts = list(islice(chain.from_iterable(map(_prompts_in, paths)), most + 1))
    if len(prompts) > most:
        raise ArgumentError(f"--prompts has more prompts than the limit of {most:,}. Split them among several runs.")
    return prompts


def _prompts_in(path: Path) -> Iterator[str]:
    text = _read_text(path).removesuffix(_END_OF_FILE)
    if control := _CONTROL.search(text):
        number = len(text[: control.end()].splitlines())
        raise ArgumentError(f"Line {number} of {path} is not text: it has {control[0]!r}. Save it as plain UTF-8.")
    if not _FILLED_LINE.search(text):
        raise ArgumentError(f"{path} holds no prompt. Write one on each line.")
    for number, line in enumerate(_FILLED_LINE.finditer(text), 1):
        yield clean_prompt(line[0], f"Prompt {number} of {path}")


def _read_text(path: Path) -> str:
    """Only Unicode encodings are read, since a wrong guess of a code page would change a prompt unnoticed."""
    most = limits.PROMPTS_FILE_BYTES
    try:
        with expanded(path).open("rb") as file:
            data = file.read(most + 1)  # a pipe has no size to check beforehand
        if len(data) > most:
            raise ArgumentError(f"{path} is larger than the limit of {most >> 20} MiB for a file of prompts.")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ArgumentError(f"Cannot read the prompts in {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ArgumentError(f"{path} is not text in a Unicode encoding. Save it as UTF-8.") from None
