"""Reading and replacing weights by name."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, starmap
from typing import Any

import torch

from offload_disk.errors import ArgumentError
from offload_disk.runtime.keeper import Keeper
from offload_disk.runtime.stand_in import StandIn
from offload_disk.runtime.value import CPU, Cell, Value, is_dense, is_wrapper, map_inner, plain_mode
from offload_disk.store import Extent


def read(weight: torch.Tensor) -> torch.Tensor:
    """A copy on the CPU."""
    with plain_mode():
        if isinstance(weight, StandIn):
            return weight.fetch(CPU)
        return map_inner(weight, read) if is_wrapper(weight) else weight.detach().to(CPU, copy=True)


def write(changes: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Give each weight the values of the tensor beside it, which has its shape and dtype. All or nothing."""
    with plain_mode():
        values: dict[Keeper, dict[Cell, Value]] = {}
        plain: list[tuple[torch.Tensor, torch.Tensor]] = []
        for weight, new in chain.from_iterable(starmap(_inner_pairs, changes)):
            if isinstance(weight, StandIn) and weight._cell.bound is None:
                cell = weight._cell
                pending = values.setdefault(cell.keeper, {})
                pending[cell] = _new_value(weight, new.detach(), pending)
            else:  # the copy, because `new` may be another of the weights
                plain.append((weight, new.detach().to(weight.device, copy=True)))
        stored = [(cell, value) for keeper in values for cell, value in _store(keeper, values[keeper]).items()]
        for cell, value in stored:
            cell.value, cell.edits, cell.keeper.touched = value, cell.edits + 1, True
        for weight, new in plain:
            weight.copy_(new)
        for keeper in values:
            keeper.reclaim()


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


def _new_value(weight: StandIn, new: torch.Tensor, pending: Mapping[Cell, Value]) -> Value:
    cell = weight._cell
    if isinstance(new, StandIn):
        new = new.mapped()
    if weight._whole and cell.keeper.spills and new.stride() == weight.stride() and is_dense(new):
        source = new.as_subclass(torch.Tensor).resolve_conj().resolve_neg()  # written from where it lies
        return Value(replace(Extent.of(source.cpu()), phase=cell.value.phase), cell.value.phase)
    if weight._whole:
        base = cell.value.blank(CPU)
    else:
        base = cell.keeper.copy(Cell(cell.keeper, cell.name, pending.get(cell, cell.value)), CPU)
    weight.view_of(base).copy_(new)
    return Value.of(base)


def _store(keeper: Keeper, values: Mapping[Cell, Value]) -> dict[Cell, Value]:
    drafts = {cell: Cell(keeper, cell.name, value) for cell, value in values.items()}
    if keeper.spills:
        keeper.spill(drafts.values())
    return {cell: draft.value for cell, draft in drafts.items()}
