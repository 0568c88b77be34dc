"""Repacks the quantized weights whose packing depends on the type of device, by calling their own `to`.

Most need no repacking: their inner tensors mean the same everywhere, so they can stream from the checkpoint as they
are. To find out, one weight of each kind is moved and its bytes are compared.
"""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from offload_disk.runtime.tensors.wrappers import inner_places, is_wrapper, map_inner
from offload_disk.store import bytes_of
from offload_disk.store.copies import CPU


class Repacker:
    """Keeps what it has repacked until `replace`, which alone changes the model."""

    def __init__(self) -> None:
        self._portable: set[Hashable] = set()  # the kinds that need no packing
        self._packed: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by the original's id: it and its result

    def packed_for(self, wrapper: torch.Tensor, device: torch.device) -> torch.Tensor:
        """`wrapper` if its bytes suit `device`, or else the result of `to(device)` with its inner tensors in RAM."""
        if wrapper.device.type == device.type:
            return wrapper
        if id(wrapper) in self._packed:
            return self._packed[id(wrapper)][1]
        if (kind := (wrapper.device.type, device.type, _structure(wrapper))) in self._portable:
            return wrapper
        moved = _on_own_device(wrapper).to(device)
        if not is_wrapper(moved):
            return wrapper
        if isinstance(wrapper, nn.Parameter):
            moved = nn.Parameter(moved, wrapper.requires_grad)
        for holder, key in inner_places(moved):
            setattr(holder, key, getattr(holder, key).to(CPU))
        if _structure(moved) == _structure(wrapper) and all(map(torch.equal, _bytes(moved), _bytes(wrapper))):
            largest = max(_bytes(wrapper), key=len)
            if len(largest) and largest.min() != largest.max():  # constant bytes would hide a reordering
                self._portable.add(kind)
            return wrapper
        self._packed[id(wrapper)] = wrapper, moved
        return moved

    def replace(self, places: Iterable[tuple[dict[str, Any], str]], device: torch.device) -> None:
        for holder, key in places:
            holder[key] = self.packed_for(holder[key], device)
        self._packed.clear()


def _bytes(wrapper: torch.Tensor) -> Iterator[torch.Tensor]:
    return (bytes_of(getattr(holder, key).detach().to(CPU)) for holder, key in inner_places(wrapper))


def _structure(tensor: Any) -> tuple[Any, ...]:
    if not is_wrapper(tensor):
        return tensor.dtype, tensor.shape
    inner = tuple(_structure(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return type(tensor), tensor.dtype, tensor.shape, inner


def _on_own_device(wrapper: torch.Tensor) -> torch.Tensor:
    """The wrapper with its inner tensors on its own device. While a model is restored, they are in RAM instead."""
    device = wrapper.device
    if all(getattr(holder, key).device == device for holder, key in inner_places(wrapper)):
        return wrapper.detach()
    return map_inner(wrapper, lambda inner: _on_own_device(inner) if is_wrapper(inner) else inner.to(device))
