"""Exchanges plain tensors for offloaded ones and back.

A tensor stays the same Python object and keeps its hooks and its gradient, so optimizers and other references stay
valid. References inside torch, such as a graph's or DDP's, point at the implementation instead. So a parameter that is
being trained keeps its implementation, and so does a tensor that another thread may be using. Such a plain tensor stays
plain. Such an offloaded tensor stays one, and its weight is materialized.
"""

import gc
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import unserializable_hook

from offload_disk.errors import OffloadError
from offload_disk.runtime.model.inventory import Kind, Part
from offload_disk.runtime.tensors import swapping
from offload_disk.runtime.tensors.bound import UNWATCHED, BoundBuffer, BoundParameter
from offload_disk.runtime.tensors.offloaded_tensor import OffloadedTensor, given_attributes, offloaded_class
from offload_disk.runtime.tensors.wrappers import map_inner
from offload_disk.runtime.weights import reading
from offload_disk.runtime.weights.table import Weight, WeightTable
from offload_disk.store import is_borrowed
from offload_disk.store.copies import copy_of, move
from offload_disk.torch_private import (
    GRADIENT_HOOKS,
    DisableTorchFunctionSubclass,
    is_alias_of,
    make_subclass,
    may_assign_data,
    set_data,
    tensor_use_count,
)


class Replacement(NamedTuple):
    parts: list[Part]  # which all hold the same tensor
    new: torch.Tensor
    memory: torch.Tensor | None = None  # if the old tensor is offloaded, its weight's whole value, which `new` views


Exchange = list[Replacement]
"""Preparing an exchange can fail and changes nothing. `carry_out` cannot fail."""


def to_offloaded(parts: Iterable[Part]) -> Exchange:
    def make(same: list[Part]) -> Replacement:
        part = same[0]
        assert part.weight is not None
        packed = part.cls not in (BoundParameter, BoundBuffer, torch.Tensor)
        offloaded = (offloaded_class(part.cls) if packed else OffloadedTensor).of(part.weight)
        vars(offloaded).update(_attributes(part.tensor))
        if part.cls is BoundParameter:
            offloaded._is_param = True
        return Replacement(same, offloaded.requires_grad_(part.tensor.requires_grad))

    return _prepare((part for part in parts if not isinstance(part.tensor, OffloadedTensor)), make)


def to_plain(parts: Iterable[Part], device: torch.device) -> Exchange:
    """Prepare an exchange for plain tensors on `device` that do not depend on a mapped file."""
    memory: dict[Weight | Any, torch.Tensor] = {}

    def make(same: list[Part]) -> Replacement:
        part, tensor = same[0], same[0].tensor
        if isinstance(tensor, OffloadedTensor):
            if (weight := tensor._weight) not in memory:
                own = weight.materialized
                memory[weight] = reading.copy(weight, device) if own is None else move(own, device)
            return Replacement(same, tensor.with_metadata(tensor.view_of(memory[weight]).detach()), memory[weight])
        if part.kind is Kind.OPAQUE or tensor.layout != torch.strided:
            data = tensor.to(device)
            return Replacement(same, nn.Parameter(data, tensor.requires_grad) if part.cls is BoundParameter else data)
        with DisableTorchFunctionSubclass():
            if (place := part.place()) not in memory:
                data = tensor.detach()
                memory[place] = copy_of(data) if data.device == device else move(data, device)
            cls: type[torch.Tensor] = UNWATCHED.get(part.cls, part.cls)
            plain = make_subclass(cls, memory[place], tensor.requires_grad)
        vars(plain).update(_attributes(tensor))
        return Replacement(same, plain)

    def must_change(part: Part) -> bool:
        if isinstance(part.tensor, OffloadedTensor) or part.tensor.device != device:
            return True
        with DisableTorchFunctionSubclass():
            return part.kind is not Kind.OPAQUE and is_borrowed(part.tensor) and not is_held(part.tensor)

    return _prepare(filter(must_change, parts), make)


def is_held(tensor: torch.Tensor) -> bool:
    """Whether something inside torch refers to it: a view, a graph, or the node that accumulates its gradient."""
    with DisableTorchFunctionSubclass():
        return bool(tensor_use_count(tensor) > 1)


def carry_out(exchange: Exchange, table: WeightTable, trained: Container[str] = ()) -> list[Part]:
    """Replace the tensors. Returns the parts that should have been offloaded but had to stay plain."""
    if not exchange:
        return []
    torch.clear_autocast_cache()  # the cache refers to parameters in a way that prevents swapping them
    staying = []
    with DisableTorchFunctionSubclass(), swapping.steady_counts():
        for replacement in exchange:
            _link_views(replacement, table)
        olds = [replacement.parts[0].tensor for replacement in exchange]
        holders = [holder for each in exchange for part in each.parts for holder in (part, part.holder)]
        for index, count in enumerate(swapping.idle_counts(olds, holders)):
            parts, new, memory = exchange[index]
            if _keeps_identity(parts[0], new):
                in_training = any(part.name in trained for part in parts) and is_held(olds[index])
                if count is not None and _change_in_place(olds, index, count, exchange[index], in_training):
                    _watch_views(parts[0], new, olds[index], table)  # the swap has exchanged their contents
                    continue
                if isinstance(new, OffloadedTensor):
                    staying += parts
                if memory is None or memory.device == table.device:
                    continue
            _watch_views(parts[0], olds[index], new, table)
            for part in parts:
                part.holder[part.key] = new
    return staying


def _link_views(replacement: Replacement, table: WeightTable) -> None:
    """Make the remaining views of an offloaded tensor use the memory of its plain replacement."""
    old, memory = replacement.parts[0].tensor, replacement.memory
    if isinstance(old, OffloadedTensor) and memory is not None and memory.device == table.device:
        old._table.materialize(old._weight, memory)


def _watch_views(part: Part, old: torch.Tensor, new: torch.Tensor, table: WeightTable) -> None:
    """The views of a replaced plain tensor do not share memory with `new`. Record them as stale aliases."""
    is_plain = not isinstance(old, OffloadedTensor) and part.kind is not Kind.OPAQUE and old.layout == torch.strided
    if is_plain and old.device == new.device and (isinstance(new, OffloadedTensor) or not is_alias_of(old, new)):
        successor = new._weight if isinstance(new, OffloadedTensor) else new.untyped_storage()
        table.stale_aliases.add(part.name, old, successor)


def _keeps_identity(part: Part, new: torch.Tensor) -> bool:
    """Whether the object is changed in place. A quantizer's tensor is replaced, and so is a buffer that moves."""
    moves = part.tensor.device != new.device
    return part.kind is not Kind.OPAQUE and (part.cls is BoundParameter or (part.cls is BoundBuffer and not moves))


def _change_in_place(
    olds: list[torch.Tensor], index: int, count: int, replacement: Replacement, in_training: bool
) -> bool:
    parts, new, memory = replacement
    if in_training and memory is None and may_assign_data(olds[index], new):  # it only moves to the onload device
        changed = swapping.change(olds, index, count, [partial(set_data, olds[index], new)])
        _move_gradient(olds[index], olds[index])
        return changed
    if in_training and memory is not None and memory.device == olds[index].device:
        return False
    if olds[index].is_leaf:
        _move_gradient(olds[index], new)
        for name in GRADIENT_HOOKS:
            if (hooks := getattr(olds[index], name)) is not None:
                setattr(new, name, hooks)
    if not swapping.swap(olds, index, count, new):
        return False
    if is_held(new) and new.is_leaf:  # `new` has the old implementation now
        setattr(new, GRADIENT_HOOKS[0], OrderedDict({0: partial(_refuse_gradient, parts[0].name)}))
        if new.requires_grad and torch.distributed.is_available() and torch.distributed.is_initialized():
            olds[index].register_hook(unserializable_hook(partial(_refuse_if_held, parts[0].name, weakref.ref(new))))
    return True


def _move_gradient(old: torch.Tensor, new: torch.Tensor) -> None:
    if old.grad_dtype != old.dtype:
        new.grad_dtype = old.grad_dtype
    if old.grad is not None:
        new.grad = old.grad.to(new.device)


def _refuse_gradient(name: str, gradient: torch.Tensor) -> None:
    raise OffloadError(
        f"{name} has begun or ceased to stream since this graph or view was made, so its gradient would be lost. "
        "Run the forward pass again."
    )


def _refuse_if_held(name: str, old: weakref.ref[torch.Tensor], gradient: torch.Tensor) -> None:
    """Raise if DDP still waits for the old implementation's gradient, because the ranks would drift apart."""
    if old() is not None:
        gc.collect()
    if old() is not None:
        raise OffloadError(
            f"{name} has begun or ceased to stream since its model was wrapped in DistributedDataParallel, so its "
            "gradient would not be reduced. Drop that wrapper and its outputs, and wrap the model again."
        )


def rewrap(wrappers: list[tuple[dict[str, Any], str]], device: torch.device) -> None:
    """Rebuild the wrapper tensors that are on another device. They only take their device when they are made."""
    for holder, key in reversed(wrappers):
        old = holder[key]
        if old.device != device:
            new = map_inner(old, lambda inner: inner)
            holder[key] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new


def _prepare(parts: Iterable[Part], make: Callable[[list[Part]], Replacement]) -> Exchange:
    by_tensor: dict[int, list[Part]] = {}
    for part in parts:
        by_tensor.setdefault(id(part.tensor), []).append(part)
    return list(map(make, by_tensor.values()))


def _attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {key: item for key, item in given_attributes(tensor).items() if key != "_origin"}
