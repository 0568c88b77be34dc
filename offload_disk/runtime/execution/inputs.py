"""Moves a call's inputs to the onload device."""

import copy
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

from offload_disk.torch_private import tree_leaves, tree_map


def tensors_in(item: Any) -> Iterator[torch.Tensor]:
    """pytree does not open subclasses of containers, such as a tokenizer's output, so those are opened here."""
    for leaf in tree_leaves(item):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif isinstance(leaf, MutableMapping | list | tuple):
            yield from tensors_in(dict(leaf) if isinstance(leaf, MutableMapping) else list(leaf))


def moved(item: Any, device: torch.device) -> Any:
    """`item` with its tensors on `device`. A container with nothing to move is not copied: the callee may fill it."""

    def is_on_device(node: Any) -> bool:
        return all(tensor.device == device for tensor in tensors_in(node))

    def move(leaf: Any) -> Any:
        if is_on_device(leaf):
            return leaf
        if isinstance(leaf, MutableMapping):
            (leaf := copy.copy(leaf)).update(moved(dict(leaf), device))
            return leaf
        return leaf.to(device) if isinstance(leaf, torch.Tensor) else type(leaf)(moved(list(leaf), device))

    return item if is_on_device(item) else tree_map(move, item, is_leaf=is_on_device)
