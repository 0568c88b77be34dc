"""Chooses the largest chunks with which a call fits. The sizes are few and fixed, so that a run can be repeated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from offload_disk.activations.peaks import Peak

_RUNGS_WITHOUT_A_PREDICTION = 3
_FAR_TOO_LARGE = 2
"""If the smallest chunks take so many times the room, larger ones are not tried. Otherwise they may take less."""


class Room(NamedTuple):
    """The bytes that activations may take on the onload device and, if that is another, in RAM."""

    device: int
    host: int


class Method(NamedTuple):
    """A way to compute one kind of call in chunks."""

    predict: Callable[[Sequence[Any], dict[str, Any], Any], Peak]
    """From the arguments and a rung of the ladder, or None for the plain call. It may raise anything."""
    ladder: Sequence[Any]
    """From the fastest to the smallest."""
    aims: bool = False
    """Each rung is the number of bytes that it aims to stay under."""

    def rungs_within(self, room: Room) -> Sequence[Any]:
        """If the rungs aim: the first that should fit, and the next. Smaller ones save little, and are slow."""
        return [rung for rung in self.ladder if rung <= room.device][:2] or self.ladder[-1:]

    def guess(self, room: Room) -> Any:
        """The rung for a call that cannot be predicted."""
        return self.rungs_within(room)[-1] if self.aims else self.ladder[:_RUNGS_WITHOUT_A_PREDICTION][-1]


@dataclass(frozen=True)
class Choice:
    chunks: Any = None
    """A rung of the ladder. None: the call is left as it is."""
    peak: Peak | None = None
    """None if it is not known."""
    plain: Peak | None = None
    why_unknown: str = ""

    def exceeds(self, room: Room) -> bool:
        return self.peak is not None and self.peak.device > room.device


def choose(method: Method, args: Sequence[Any], kwargs: dict[str, Any], room: Room) -> Choice:
    """If nothing fits, what takes least among the chunks for which there is RAM."""
    plain = None
    try:
        plain = method.predict(args, kwargs, None)
        if plain.device <= room.device:
            return Choice(None, plain, plain)
        if method.aims:
            for chunks in method.rungs_within(room):
                if not (choice := Choice(chunks, method.predict(args, kwargs, chunks), plain)).exceeds(room):
                    break
            return choice
        choices = (Choice(chunks, method.predict(args, kwargs, chunks), plain) for chunks in reversed(method.ladder))
        smallest = next(
            (each for each in choices if each.peak and each.peak.host <= room.host), Choice(None, plain, plain)
        )
        if smallest.peak and smallest.peak.device > _FAR_TOO_LARGE * room.device:
            return smallest
        tried = {plain.device: Choice(None, plain, plain)}
        for chunks in method.ladder:
            peak = method.predict(args, kwargs, chunks)
            if peak.host <= room.host:
                tried.setdefault(peak.device, Choice(chunks, peak, plain))
            if min(tried) <= room.device:
                break
        return tried[min(tried)]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # The model's code needs values or addresses, which fake tensors lack.
        reason = str(error).strip().partition("\n")[0].partition(". ")[0]
        return Choice(plain=plain, why_unknown=reason or type(error).__name__)
