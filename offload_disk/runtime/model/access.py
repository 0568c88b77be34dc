"""Reading and replacing weights by name."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, starmap
from typing import Any

import torch

from offload_disk.errors import ArgumentError
from offload_disk.runtime.model.transaction import all_or_nothing
from offload_disk.runtime.tensors.offloaded_tensor import OffloadedTensor
from offload_disk.runtime.tensors.wrappers import is_wrapper, map_inner
from offload_disk.runtime.weights import commits, reading, spilling
from offload_disk.runtime.weights.table import Weight, WeightTable
from offload_disk.runtime.weights.value import Value
from offload_disk.store import Extent
from offload_disk.store.copies import CPU, is_dense, normal_mode


def read(weight: torch.Tensor) -> torch.Tensor:
    """A copy on the CPU."""
    with normal_mode():
        if isinstance(weight, OffloadedTensor):
            return weight.fetch(CPU)
        return map_inner(weight, read) if is_wrapper(weight) else weight.detach().to(CPU, copy=True)


def write(changes: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """For each pair, copy the second tensor's values into the first, all or nothing. The caller holds the locks."""
    with normal_mode():
        pairs = list(chain.from_iterable(starmap(_inner_pairs, changes)))
        values: dict[WeightTable, dict[Weight, Value]] = {}
        in_place: list[tuple[torch.Tensor, torch.Tensor]] = []
        for tensor, new in pairs:
            if isinstance(tensor, OffloadedTensor) and tensor._weight.loaded is None:
                pending = values.setdefault(tensor._weight.table, {})
                pending[tensor._weight] = _new_value(tensor, new.detach(), pending)
            else:  # copied first, because `new` may be another of the weights that are written
                in_place.append((tensor, new.detach().to(tensor.device, copy=True)))
        with all_or_nothing((tensor, True) for tensor, _ in pairs):
            for table, pending in values.items():
                commits.commit_together(table, pending)
            for tensor, new in in_place:
                tensor.copy_(new)
        for table in values:
            spilling.reclaim(table)


def _inner_pairs(weight: Any, new: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    if type(new) is not type(weight) and (is_wrapper(weight) or is_wrapper(new)):
        raise ArgumentError(f"A {type(new).__name__} cannot replace a {type(weight).__name__}. Quantize both alike.")
    if not is_wrapper(weight):
        if (new.shape, new.dtype) != (weight.shape, weight.dtype):
            raise ArgumentError("The new value is quantized with other settings than the weight. Quantize both alike.")
        yield weight, new
        return
    for name in weight.__tensor_flatten__()[0]:
        yield from _inner_pairs(getattr(weight, name), getattr(new, name))


def _new_value(offloaded: OffloadedTensor, new: torch.Tensor, pending: Mapping[Weight, Value]) -> Value:
    weight, old = offloaded._weight, offloaded._weight.value
    if isinstance(new, OffloadedTensor):
        new = new.mapped()
    if offloaded._whole and weight.table.spills and new.stride() == offloaded.stride() and is_dense(new):
        source = new.as_subclass(torch.Tensor).resolve_conj().resolve_neg()  # spilled without a copy
        return Value(replace(Extent.of(source.cpu()), alignment_offset=old.alignment_offset), old.alignment_offset)
    if offloaded._whole:
        base = old.blank(CPU)
    else:
        base = weight.table.read(pending[weight], CPU) if weight in pending else reading.copy(weight, CPU)
    offloaded.view_of(base).copy_(new)
    return Value.of(base)
