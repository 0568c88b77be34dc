"""`(words:1.3)` is the only syntax in a prompt. Everything else, also other parentheses and backslashes, is text."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from offload_disk.generation import limits

_PARENTHESIS = re.compile(r"\(|(?::\s{0,9}(?P<weight>[-+]?(?:[0-9]{1,9}\.?[0-9]{0,20}|\.[0-9]{1,20}))\s{0,9})?\)")
# The syntax of other programs, and what to do instead.
_FOREIGN = {
    r"<(?:lora|lyco|hypernet):[^<>]{1,200}>": "Load an adapter with --lora FILE:SCALE, and take this out.",
    r"\bembedding:[\w.-]{1,200}": "Load it with --textual-inversion, and write its token alone.",
    r"\bBREAK\b": "A long prompt is divided by itself.",
    r"\(\([^():]{1,200}\)\)": "Only the form (words:1.2) gives a weight.",
    r"\[[^\[\]]{1,200}:\s?[0-9.]{1,9}\]|\[[^\[\]|]{1,200}\|[^\[\]]{1,200}\]": "A prompt cannot change between steps.",
    r"\{[^{}|]{1,200}\|[^{}]{1,200}\}": "Give each choice as a prompt of its own.",
}


class Fragment(NamedTuple):
    text: str
    weight: float


class _Group(NamedTuple):
    start: int  # of its opening parenthesis
    text_end: int
    end: int
    weight: float


def fragments_of(prompt: str) -> list[Fragment]:
    """Without the syntax. The weights of nested groups multiply."""
    marks: list[tuple[int, int, float | None]] = []  # the span of a piece of syntax, and the weight that it opens
    for group in _groups(prompt):
        if abs(group.weight) <= limits.PROMPT_WEIGHT:
            marks += (group.start, group.start + 1, group.weight), (group.text_end, group.end, None)
    fragments, weights, position = [], [1.0], 0
    for start, end, weight in sorted(marks):
        fragments.append(Fragment(prompt[position:start], weights[-1]))
        position = end
        if weight is None:
            weights.pop()
        else:
            weights.append(max(-limits.PROMPT_WEIGHT, min(weights[-1] * weight, limits.PROMPT_WEIGHT)))
    return [each for each in (*fragments, Fragment(prompt[position:], 1.0)) if each.text]


def without_syntax(prompt: str) -> str:
    return "".join(fragment.text for fragment in fragments_of(prompt))


def syntax_warnings(prompts: Iterable[str], follows_weights: bool) -> list[str]:
    """One for each kind of syntax that is read as text."""
    found: dict[str, str] = {}
    for prompt in prompts:
        for pattern, advice in _FOREIGN.items():
            if match := re.search(pattern, prompt):
                found.setdefault(advice, match[0])
        for group in _groups(prompt):
            if not follows_weights or abs(group.weight) > limits.PROMPT_WEIGHT:
                advice = "Weights work only where CLIP encoders steer word by word, as in SD 1.5, SDXL and SD 3."
                advice = f"A weight is at most {limits.PROMPT_WEIGHT}." if follows_weights else advice
                found.setdefault(advice, prompt[max(group.start, group.end - 200) : group.end])
    return [f"The prompt's {text!r} is read as plain text. {advice}" for advice, text in found.items()]


def _groups(prompt: str) -> Iterator[_Group]:
    opened: list[int] = []
    for match in _PARENTHESIS.finditer(prompt):
        if match[0] == "(":
            opened.append(match.start())
        elif opened:
            start, number = opened.pop(), match["weight"]
            is_ratio = number and number.isdigit() and prompt[match.start() - 1].isdigit()  # as in (16:9) or (at 10:30)
            if number and not is_ratio and match.start() > start + 1:
                yield _Group(start, match.start(), match.end(), float(number))
