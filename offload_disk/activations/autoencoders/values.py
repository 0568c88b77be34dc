"""Knows which deferred values the model still holds, and decides when they are computed and which are stored."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from offload_disk.activations.autoencoders.graph import Node, Shares, Store, with_ancestors
from offload_disk.activations.autoencoders.rules import Window
from offload_disk.activations.autoencoders.sweep import sweep
from offload_disk.torch_private import is_alias_of


@dataclass(eq=False)
class Variable:
    """The state of one tensor that the model holds: a node, or a plain tensor once it was needed whole."""

    value: Node | Tensor
    layout: Tensor
    """A meta tensor with the strides that the plain model's tensor has."""
    base: "Variable | None" = None
    """What it is a view of."""


class Values:
    """The deferred values of one call."""

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._store = Store(shares.held)
        self._variables: weakref.WeakSet[Variable] = weakref.WeakSet()
        self._borrowed: weakref.WeakSet[Node] = weakref.WeakSet()

    def add(self, node: Node, layout: Tensor, viewed: Variable | None = None) -> Variable:
        self._variables.add(variable := Variable(node, layout, viewed and (viewed.base or viewed)))
        return variable

    def borrow(self, tensor: Tensor, axis: int) -> Node:
        """A node for a plain tensor. A small one may be a bound weight, so it is copied."""
        if tensor.nbytes <= self._shares.small:
            return Node.of(tensor.clone(), axis)
        self._borrowed.add(node := Node.of(tensor, axis))
        return node

    def before_write(self, tensor: Tensor) -> None:
        """Pending operators must see a borrowed tensor as it was when the model called them."""
        for strip in (strip for node in self._borrowed for strip in node.strips):
            if is_alias_of(strip.tensor, tensor):
                strip.tensor = strip.tensor.clone()

    def has_aliases(self, variable: Variable) -> bool:
        return variable.base is not None or any(other.base is variable for other in self._variables)

    def whole(self, variable: Variable) -> Tensor:
        """Turn the variable, and all that share its memory, into plain tensors."""
        base = variable.base or variable
        if isinstance(node := base.value, Node):
            self._reserve(node.nbytes)
            tensor = torch.empty_strided(node.shape, base.layout.stride(), dtype=node.dtype, device=node.device)
            self.scan(
                node, lambda rows, start: tensor.narrow(node.axis, start, rows.shape[node.axis]).copy_(rows), base
            )
            base.value = tensor
            for view in self._variables:
                if view.base is base:
                    view.value = tensor.as_strided(
                        view.layout.shape, view.layout.stride(), view.layout.storage_offset()
                    )
        assert isinstance(variable.value, Tensor)
        return variable.value

    def scan(self, node: Node, visit: Callable[[Tensor, int], object], dropped: Variable | None = None) -> None:
        """Compute all that is pending, and show `visit` each strip of `node` with the number of its first row.

        The variable `dropped` and its views need not be stored.
        """

        def compute(inputs: list[Tensor], start: int, stop: int) -> None:
            visit(inputs[0], start)

        self._compute([Node(node.shape, node.dtype, node.device, Window(node.axis), [node], compute)], dropped)

    def compute_if_due(self) -> None:
        """Compute all that is pending if its overhead is too large, or larger than what the results would add."""
        held = self._held()
        nodes = with_ancestors(held)
        overhead = sum(node.overhead for node in nodes)
        if overhead > self._shares.strip:
            self._store.reserve(overhead)
            added = sum(node.nbytes for node in _worth_storing(held))
            freed = sum(node.nbytes for node in nodes if not node.compute and node not in held)
            if overhead > min(self._shares.pending, added - freed):
                self._compute([])

    def _reserve(self, nbytes: int) -> None:
        self._store.reserve(nbytes + sum(node.overhead for node in with_ancestors(self._held())))

    def _held(self, dropped: Variable | None = None) -> set[Node]:
        values = (variable.value for variable in self._variables if (variable.base or variable) is not dropped)
        return {value for value in values if isinstance(value, Node)}

    def _compute(self, readers: list[Node], dropped: Variable | None = None) -> None:
        held = self._held(dropped)
        new = _worth_storing(held)
        self._reserve(dropped.layout.nbytes if dropped else 0)
        sweep(new + readers, {*new, *(node for node in held if not node.compute)}, self._store, self._shares.strip)


def _worth_storing(held: set[Node]) -> list[Node]:
    """The pending nodes among `held`, except those that follow cheaply from others among them.

    The model often holds a tensor, its norm and a padded copy at once. Storing one of them is enough.
    """
    at_hand: set[Node] = set()
    chosen = []
    for node in with_ancestors(held):
        is_cheap = node.compute and not node.is_costly and at_hand.issuperset(node.inputs)
        if is_cheap or node in held:
            at_hand.add(node)
            if node.compute and not is_cheap:
                chosen.append(node)
    return chosen
