"""Weights of which someone kept a view beyond their `forward`.

Such a view is a plain tensor, which nothing can redirect. So its weight stays bound to that memory until the last view
has gone: each sees what is written to the other, as in the plain model.
"""

from dataclasses import dataclass

import torch

from offload_disk.runtime.slots import Views
from offload_disk.runtime.value import Cell, plain_mode


@dataclass(slots=True)
class _Kept:
    views: Views
    index: int
    hold: torch.Tensor  # keeps the slot from being refilled before a last write is stored
    version: int  # of the last write that was stored


class KeptWeights:
    """Used only under the schedule's lock."""

    def __init__(self) -> None:
        self._kept: dict[Cell, _Kept] = {}

    def add(self, cell: Cell, views: Views, index: int) -> None:
        base = views.tensors[index]
        with plain_mode():
            self._kept[cell] = _Kept(views, index, base.detach(), base._version)
        cell.bound = base

    def look(self) -> None:
        """Store what was written, and unbind the weights that nobody views any more."""
        for cell, kept in list(self._kept.items()):
            base = kept.views.tensors[kept.index]
            if base._version != kept.version and not cell.keeper.closed:
                cell.keeper.commit_written(cell, base)
                kept.version = base._version
            if kept.views.holders(kept.index) <= 1 or cell.keeper.closed:
                cell.bound = None
                del self._kept[cell]

    def needed(self) -> bool:
        """Whether any is still viewed, or has a write that is not stored."""
        return any(
            kept.views.holders(kept.index) > 1 or kept.hold._version != kept.version for kept in self._kept.values()
        )

    def abandon(self) -> None:
        """Unbind all without touching a slot, which a forked child does not have."""
        while self._kept:
            self._kept.popitem()[0].bound = None
