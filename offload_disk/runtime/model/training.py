"""Finds which of a model's own parameters are being trained. Those stay on the onload device."""

from collections.abc import Callable, Sequence

from offload_disk.runtime.model.inventory import Kind, Part
from offload_disk.runtime.tensors.bound import BoundParameter
from offload_disk.torch_private import DisableTorchFunctionSubclass


class Training:
    """A parameter still counts as trained after it is frozen again. Otherwise alternating would plan anew each time."""

    def __init__(self) -> None:
        self.names: frozenset[str] = frozenset()
        self._planned: frozenset[str] = frozenset()
        self._refused: frozenset[str] = frozenset()

    def look(self, parts: Sequence[Part], chosen: Callable[[Part], bool] = lambda part: True) -> bool:
        """Add the `chosen` ones among the unfrozen parameters to `names`. Returns whether any is new."""
        found = frozenset(part.name for part in self._unfrozen(parts) if chosen(part)) - self.names
        if not found or found == self._refused:
            return False
        self.names |= found
        return True

    def mark_planned(self) -> None:
        self._planned = self.names

    def refuse(self) -> bool:
        """Drop the names that no plan has placed yet, so that those keep streaming. Returns whether there were any."""
        if refused := self.names - self._planned:
            self._refused, self.names = refused, self._planned
        return bool(refused)

    def allow_again(self) -> None:
        self._refused = frozenset()

    def _unfrozen(self, parts: Sequence[Part]) -> list[Part]:
        """The unfrozen parameters, if they are a minority. If most require grad, the model was merely never frozen."""
        with DisableTorchFunctionSubclass():
            own = [p for p in parts if p.cls is BoundParameter and (p.kind is Kind.STREAMABLE or p.name in self.names)]
            own = [part for part in own if part.tensor.is_floating_point()]
            unfrozen = [part for part in own if part.tensor.requires_grad]
            if not 0 < len(unfrozen) < len(own):
                return []
            sizes, all_sizes = ({id(part.tensor): part.nbytes for part in each} for each in (unfrozen, parts))
        is_lesser = 2 * sum(sizes.values()) <= sum(all_sizes.values()) or 10 * len(sizes) <= len(all_sizes)
        return unfrozen if is_lesser else []
