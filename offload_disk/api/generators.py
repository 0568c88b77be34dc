"""Gives submitted calls generators of their own, since the caller may seed one again before the call has used it."""

from dataclasses import dataclass
from typing import Any

import torch

from offload_disk.scheduling.values import flatten


@dataclass(frozen=True)
class _Copy:
    own: torch.Generator
    mark: bytes  # the state in which the original was left


class GeneratorCopies:
    """Calls that are given one generator draw from one copy of it, in order, until the caller seeds the original.

    The original is advanced when it is copied, so that seeding it with the same seed again is noticed too.
    """

    def __init__(self) -> None:
        self._latest: dict[torch.Generator, _Copy] = {}
        self._originals: dict[int, torch.Generator] = {}  # by the `id` of their latest copy

    def put_into(self, call: dict[str, Any]) -> Any:
        """The call with a copy in place of each generator."""
        leaves, structure = flatten(call)
        return structure.unflatten([self._copy(leaf) if isinstance(leaf, torch.Generator) else leaf for leaf in leaves])

    def give_back(self, key: int) -> None:
        """The copy with this `id` has served its last call. The original goes on from it, unless it was seeded."""
        if (original := self._originals.pop(key, None)) is not None:
            copy = self._latest.pop(original)
            if _state(original) == copy.mark:
                original.set_state(copy.own.get_state())

    def _copy(self, original: torch.Generator) -> torch.Generator:
        if (copy := self._latest.get(original)) is not None:
            if _state(original) == copy.mark:
                return copy.own
            del self._originals[id(copy.own)]
        own = torch.Generator(original.device)
        own.set_state(original.get_state())
        torch.rand((), generator=original, device=original.device)
        self._latest[original], self._originals[id(own)] = _Copy(own, _state(original)), original
        return own


def _state(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()
