"""The ways in which code outside a `forward` writes a weight. Each waits for the session lock."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from offload_disk.errors import OffloadError
from offload_disk.runtime.weights import commits, reading
from offload_disk.runtime.weights.table import Weight
from offload_disk.runtime.weights.value import Value
from offload_disk.store import is_borrowed
from offload_disk.store.copies import CPU, copy_of, normal_mode
from offload_disk.torch_private import DisableTorchFunctionSubclass


@contextmanager
def edit(weight: Weight, blank: bool) -> Iterator[torch.Tensor]:
    """Yields a tensor whose content after the block becomes the weight's value. On failure the old value stays."""
    table = weight.table
    with table.locked():
        if weight.materialized is not None:
            yield weight.materialized
            torch.autograd.graph.increment_version(weight.materialized)
            table.note_write(weight)
            return
        table.require_open(weight.name)
        commits.take_writes(table, [weight])
        if (loaded := weight.loaded) is not None:
            yield loaded
            torch.autograd.graph.increment_version(loaded)
            return
        with normal_mode():
            base = weight.value.blank(table.device) if blank else reading.copy(weight)
        yield base
        commits.commit(weight, Value.of(base))
        if blank:
            table.stale_aliases.supersede([weight.name])


def assign(old: Weight, tensor: torch.Tensor) -> Weight:
    """The weight that an offloaded tensor has after `.data = tensor`."""
    table = old.table
    with table.locked(), DisableTorchFunctionSubclass():
        if old.materialized is None:
            table.require_open(old.name)
        if tensor.is_meta or tensor.layout != torch.strided or hasattr(tensor, "__tensor_flatten__"):
            raise OffloadError(
                f"The offloaded weight {old.name} cannot take the data of a meta, sparse or wrapper tensor. "
                'Replace the parameter instead. To free the model, call its to("meta").'
            )
        if (loaded := old.loaded) is not None and is_same(tensor, loaded):
            return old
        tensor = tensor.detach().resolve_conj().resolve_neg()
        with normal_mode():  # a view of a slot or of a mapped file would not stay valid
            value = Value.of(copy_of(tensor) if is_borrowed(tensor) else tensor)
        weight = table.add(old.name, value)
        if old.materialized is not None and tensor.device == table.device:
            table.materialize(weight, tensor.as_subclass(torch.Tensor))
            return weight
        table.require_open(old.name)
        table.stale_aliases.add(old.name, tensor, weight)
        commits.commit(weight, value)
        return weight


def expose(weight: Weight) -> torch.Tensor:
    """The value for code that takes its address. The address stays valid until the model's next call."""
    table = weight.table
    with table.locked():
        if weight.materialized is not None:
            return weight.materialized
        table.require_open(weight.name)
        if weight not in table.aliases:
            table.aliases.expose(weight, reading.mapped(weight) if table.device == CPU else _copy_on_device(weight))
        return table.aliases[weight].tensor


def _copy_on_device(weight: Weight) -> torch.Tensor:
    """Copy the weight to the device, and warn if such copies add up, as when code takes the address of every weight."""
    table, copy = weight.table, reading.copy(weight)
    if table.fetcher.count_outside_plan(copy):
        table.fallbacks.note(
            "addresses",
            f"Something takes the addresses of offloaded weights, such as {weight.name}, so copies of them stay on "
            f"{table.device} until the model's next call, outside the plan. Use state_dict() to read weights.",
        )
    return copy


def is_same(left: torch.Tensor, right: torch.Tensor) -> bool:
    return (left.dtype, left.device) == (right.dtype, right.device) and left.is_set_to(right)
