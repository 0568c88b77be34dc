"""Tells whether weights have the values that they had, without reading those that are offloaded."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch

from offload_disk.runtime.model.component import Component
from offload_disk.runtime.model.inventory import Kind, Part
from offload_disk.runtime.tensors.offloaded_tensor import OffloadedTensor
from offload_disk.runtime.weights import commits
from offload_disk.runtime.weights.aliases import State
from offload_disk.store import bytes_of
from offload_disk.torch_private import DisableTorchFunctionSubclass


class Version(NamedTuple):
    """Weights are unchanged while `stored` is equal and `in_memory` has the same contents."""

    stored: tuple[Hashable, ...]  # it stays equal when the same bytes move, or are only widened
    in_memory: list[torch.Tensor]  # bytes. A write through `.data` leaves no other trace on these.


def of_model(component: Component) -> Version:
    """The version of all the model's weights. No call may be open."""
    commits.take_writes(component.table)
    return _version((part, part.holder.get(part.key)) for part in component.parts)


def of_layer(component: Component, path: str) -> Version | None:
    """The version of one layer, also in the middle of a call. None if a change may not have been recorded yet."""
    parts, tensors = component.separable_layers.get(path), []
    if parts is None or component.may_have_changed:
        return None
    layer, aliases = parts[0].owner, component.table.aliases
    held = (*layer._parameters.values(), *layer._buffers.values())
    if sum(tensor is not None for tensor in held) != len({part.name for part in parts}):
        return None
    for part in parts:
        tensor: Any = part.holder.get(part.key)
        if part.weight is not None:
            # While its group is bound, the module holds a loaded tensor with the offloaded one's attributes.
            offloaded: Any = tensor if isinstance(tensor, OffloadedTensor) else part.tensor
            if tensor is None or vars(tensor) is not vars(offloaded) or not offloaded._whole:
                return None
            alias = aliases.get(offloaded._weight)
            if alias is not None and (alias.state is not State.BOUND or alias.written):
                return None
            tensor = offloaded
        tensors.append((part, tensor))
    return _version(tensors)


def _version(tensors: Iterable[tuple[Part, Any]]) -> Version:
    stored: list[Hashable] = []
    in_memory = []
    with DisableTorchFunctionSubclass():
        for part, tensor in tensors:
            if isinstance(tensor, OffloadedTensor) and tensor._weight.materialized is not None:
                tensor = tensor._weight.materialized
            if not isinstance(tensor, torch.Tensor):
                stored.append(None)
            elif isinstance(tensor, OffloadedTensor):
                value = tensor._weight.value
                casts = value.casts and value.lossy_casts
                held = part.holder[part.key]  # a cast of a bound weight shows only here
                stored.append((value.content, casts, value.alignment_offset, held.dtype, held.requires_grad))
            elif part.kind is Kind.OPAQUE or tensor.layout != torch.strided or tensor.is_meta:
                stored.append((id(tensor), 0 if tensor.is_inference() else tensor._version))
            else:
                stored.append((tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad))
                in_memory.append(bytes_of(tensor))
    return Version(tuple(stored), in_memory)
