"""Tells cheaply whether any of thousands of lists, sets and dicts has changed."""

from collections.abc import Collection, Iterable
from itertools import chain
from operator import is_
from types import MappingProxyType
from typing import Any


class ContainerSnapshot:
    """It keeps their keys and items alive, and does not look inside those."""

    def __init__(self, containers: Iterable[Collection[Any]]) -> None:
        self._containers = list(containers)
        self._lengths = list(map(len, self._containers))
        filled = list(filter(None, self._containers))  # the length is enough for an empty one
        self._views = [*filled, *(each.values() for each in filled if isinstance(each, dict | MappingProxyType))]
        self._held = list(chain.from_iterable(self._views))

    def is_current(self) -> bool:
        """Whether each container still has the very same keys and items, in the same order."""
        if list(map(len, self._containers)) != self._lengths:
            return False
        return all(map(is_, list(chain.from_iterable(self._views)), self._held))
