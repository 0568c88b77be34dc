"""The `state_dict` of an offloaded model. It is a snapshot, also of the weights that do not stream."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import starmap
from typing import Any

import torch

from offload_disk.runtime.model.component import Component
from offload_disk.runtime.model.inventory import Inventory, Kind, place_of
from offload_disk.runtime.tensors.bound import UNWATCHED
from offload_disk.runtime.tensors.offloaded_tensor import OffloadedTensor
from offload_disk.runtime.tensors.snapshot import Snapshot, take_read_only, take_snapshots
from offload_disk.runtime.tensors.wrappers import inner_places, is_wrapper
from offload_disk.runtime.weights.table import Weight, WeightTable
from offload_disk.runtime.weights.value import Value
from offload_disk.store import bytes_of
from offload_disk.store.copies import CPU, copy_of, move, normal_mode


def state_dict(component: Component, session: object, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    table, keeps_vars = component.table, kwargs.get("keep_vars", len(args) > 2 and args[2])
    if table.lock.is_interrupted and not component.inventory.wrappers:
        state = method(*args, **kwargs)
        return state if keeps_vars else take_read_only(state)
    with table.locked():
        component.require_open()
        component.check_weights()
        with _inner_tensors_mapped(inventory := component.take_inventory()):
            state = method(*args, **kwargs)
        if keeps_vars:
            return state
        weights = {name: item._weight for name, item in state.items() if isinstance(item, OffloadedTensor)}
        copies = _copy_plain_weights(state, inventory, table)
        take_snapshots(state)
        for weight, tensor in copies:  # from here on, a write to the snapshot reaches the model's tensor
            weight.materialized = tensor
        for name, item in state.items():  # a quantizer's class cannot pass a write on
            if name in weights and not isinstance(item, Snapshot):
                table.stale_aliases.add(name, item, weights[name])
            if is_wrapper(item) and component.conventions.knows(type(item)):
                for tensor in (item, *starmap(getattr, inner_places(item))):
                    table.stale_aliases.add(name, tensor, component)
        return state


@contextmanager
def _inner_tensors_mapped(inventory: Inventory) -> Iterator[None]:
    """A wrapper tensor may take itself apart for a `state_dict`, which works only if its inner tensors have memory."""
    holders = {id(vars(holder[key])) for holder, key in inventory.wrappers}
    inner = [part for part in inventory.parts if id(part.holder) in holders]
    try:
        for part in inner:
            if isinstance(part.tensor, OffloadedTensor):
                part.holder[part.key] = part.tensor.mapped()
        yield
    finally:
        for part in inner:
            part.holder[part.key] = part.tensor


class _Copied(Weight):
    """A weight whose value is a copy of a plain tensor. Writes to that may raise no version, so bytes are compared."""

    __slots__ = ()

    @property
    def generation(self) -> int:
        tensor = self.materialized
        return int(tensor is not None and not torch.equal(bytes_of(tensor).cpu(), self.extent.memory()))

    @generation.setter
    def generation(self, _: int) -> None:
        if self.materialized is not None:
            self.value = _copy(self.materialized)


def _copy_plain_weights(state: dict[str, Any], inventory: Inventory, table: WeightTable) -> list[tuple[Weight, Any]]:
    """Replace the plain tensors in `state` with offloaded copies. Returns each copy's weight with the original."""
    parts = (part for part in inventory.parts if part.weight is None and part.cls in UNWATCHED)
    places = {part.place() for part in parts if part.kind is not Kind.OPAQUE and _has_bytes(part.tensor)}
    copies: dict[Any, tuple[Weight, torch.Tensor]] = {}
    with normal_mode():
        for name, item in state.items():
            if type(item) is torch.Tensor and _has_bytes(item) and (place := place_of(item)) in places:
                if place not in copies:
                    copies[place] = _Copied(table, name, _copy(item)), item
                state[name] = OffloadedTensor.of(copies[place][0])
    return list(copies.values())


def _has_bytes(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested) and tensor.numel() > 0


def _copy(tensor: torch.Tensor) -> Value:
    return Value.of(copy_of(tensor) if tensor.device == CPU else move(tensor, CPU))
