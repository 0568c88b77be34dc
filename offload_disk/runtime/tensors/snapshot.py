"""The tensors of a `state_dict`: real CPU tensors backed by the store's files, so that saving needs no RAM.

A plain `state_dict` shares memory with its model, and people write weights through it. Such a write is passed on.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch

from offload_disk.errors import OffloadError
from offload_disk.operators import may_write
from offload_disk.runtime.tensors.offloaded_tensor import OffloadedTensor
from offload_disk.runtime.tensors.wrappers import is_wrapper
from offload_disk.runtime.weights import commits, reading
from offload_disk.runtime.weights.table import Weight
from offload_disk.store import checked, mapping_of, savers
from offload_disk.store.copies import CPU, copy_of, normal_mode, reading_of
from offload_disk.torch_private import (
    DisableTorchFunctionSubclass,
    is_alias_of,
    set_data,
    tree_leaves,
    tree_map_only,
)


@dataclass(eq=False)
class _Origin:
    weight: Weight
    base: torch.Tensor
    generation: int  # the weight's generation when it equalled `base`
    version: int  # the version of `base` at that time
    borrowed: bool  # `base` is the RAM of a value, which must never change
    snapshots: WeakValueDictionary[int, torch.Tensor] = field(default_factory=WeakValueDictionary)

    def own_memory(self) -> None:
        if self.borrowed:
            with normal_mode(), DisableTorchFunctionSubclass():
                storage = copy_of(self.base).untyped_storage()
                for old in (*(s for s in self.snapshots.values() if is_alias_of(s, self.base)), self.base):
                    set_data(old, old.new_empty(0).set_(storage, old.storage_offset(), old.shape, old.stride()))
            self.borrowed = False

    def pass_on_write(self) -> None:
        if self.base._version == self.version or (self.weight.table.closed and self.weight.materialized is None):
            return
        self.version = self.base._version
        weight, table = self.weight, self.weight.table
        with table.locked():
            commits.take_writes(table, [weight])
            if weight.generation != self.generation:
                raise OffloadError(f"{weight.name} has changed since this state_dict was taken. Take a new one.")
            OffloadedTensor.of(weight).copy_(self.base)
            commits.take_writes(table, [weight])
            self.generation = weight.generation


class Snapshot(torch.Tensor):
    _origin: _Origin
    _precedes_offloaded = True

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        origins = _origins(args, kwargs)

        def keep_origin(result: torch.Tensor) -> torch.Tensor:
            for origin in origins:
                if type(result) is torch.Tensor and is_alias_of(result, origin.base):
                    return _snapshot(result, origin)
            return result

        for origin in _origins(args[:1], kwargs) if may_write(func, kwargs) else ():
            origin.own_memory()
        if offloaded_tensors := [other for other in types if issubclass(other, OffloadedTensor)]:
            # An offloaded weight would store its input before the mapping is checked, so it gets checked copies.
            if may_write(func, kwargs):
                args = (*args[:1], *tree_map_only(Snapshot, Snapshot._checked_copy, tuple(args[1:])))
            with checked(mapping_of(origin.base) for origin in origins):
                result = offloaded_tensors[0].__torch_function__(func, offloaded_tensors, args, kwargs)
        else:
            with checked(mapping_of(origin.base) for origin in origins), DisableTorchFunctionSubclass():
                result = func(*args, **kwargs)
                if isinstance(result, torch.Tensor | list) or type(result) is tuple:
                    result = tree_map_only(torch.Tensor, keep_origin, result)
        for origin in origins:
            origin.pass_on_write()
        return result

    @property
    def data(self) -> torch.Tensor:
        return self.detach()  # torch's own `.data` would hide a write

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        set_data(self, new)

    def _plain(self) -> torch.Tensor:
        with DisableTorchFunctionSubclass():
            plain = self.detach()
        return torch.nn.Parameter(plain, self.requires_grad) if isinstance(self, torch.nn.Parameter) else plain

    def _checked_copy(self) -> torch.Tensor:
        return copy_of(self._plain())

    def numpy(self, *, force: bool = False) -> Any:
        array = self._checked_copy().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False  # the model would not see a write
        return array

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        with reading_of(self._origin.base):
            return copy.deepcopy(self._plain(), memo)  # `memo` goes by `id`, and so keeps the temporary alive

    def __reduce_ex__(self, protocol: Any) -> Any:
        return savers.reduce(self._plain(), protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        with reading_of(self._origin.base):
            return repr(self._plain())


def _origins(*trees: Any) -> set[_Origin]:
    return {leaf._origin for leaf in tree_leaves(trees) if isinstance(leaf, Snapshot)}


def _snapshot(tensor: torch.Tensor, origin: _Origin) -> Snapshot:
    snapshot: Snapshot = tensor.as_subclass(Snapshot)
    snapshot._origin = origin
    origin.snapshots[id(snapshot)] = snapshot
    return snapshot


def _read_only(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode():
        return tensor.new_empty(0).set_(
            tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )


def take_snapshots(state: dict[str, Any]) -> None:
    """Replace the offloaded tensors in a `state_dict` with snapshots. Tied weights share memory, as savers expect."""
    origins: dict[Weight, _Origin] = {}
    plain_only = any(map(is_wrapper, state.values()))  # the savers of wrapper tensors refuse other subclasses
    with normal_mode():
        for name, item in state.items():
            if not isinstance(item, OffloadedTensor):
                continue
            weight = item._weight
            if weight not in origins:
                base, value = reading.mapped(weight), weight.value
                origins[weight] = _Origin(weight, base, weight.generation, base._version, value.in_memory)
                weight.table.share(weight, origins[weight])
            tensor = item.view_of(origins[weight].base)
            if item._original is not torch.nn.Parameter:
                state[name] = item.with_metadata(tensor)
            else:
                state[name] = _read_only(tensor) if plain_only else _snapshot(tensor, origins[weight])


def take_read_only(state: dict[str, Any]) -> dict[str, Any]:
    """Like `take_snapshots`, for a signal handler that may change none of the runtime's state."""
    mapped = cache(reading.mapped)
    with normal_mode():
        for name, item in state.items():
            if isinstance(item, OffloadedTensor):
                state[name] = _read_only(item.view_of(mapped(item._weight)))
            elif isinstance(item, torch.Tensor) and item.layout == torch.strided:
                state[name] = _read_only(item.to(CPU, copy=True))
    return state
