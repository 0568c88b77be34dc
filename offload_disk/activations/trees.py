"""The tensors in nested arguments and results. torch's pytrees do the same, several times slower."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor


def tensors_in(tree: Any) -> list[Tensor]:
    """In the order in which `map_tensors` visits them."""
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, dict):
        tree = tree.values()
    elif not isinstance(tree, list | tuple):
        return []
    return [tensor for item in tree for tensor in tensors_in(item)]


def map_leaves(function: Callable[[Any], Any], tree: Any, kind: Any) -> Any:
    """A copy of the lists, tuples and dicts, in which `function` has replaced each instance of `kind`."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, list | tuple):
        items = [map_leaves(function, item, kind) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        for key, item in tree.items():
            if (new := map_leaves(function, item, kind)) is not item:
                mapped[key] = new
        return mapped
    return tree


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return map_leaves(function, tree, Tensor)
