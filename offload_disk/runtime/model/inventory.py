"""Finds every tensor that a model holds, and decides which of them may stream."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from offload_disk.plan import modules_by_path
from offload_disk.runtime.model.repacking import Repacker
from offload_disk.runtime.settings import Conventions
from offload_disk.runtime.tensors.bound import BoundBuffer, BoundParameter
from offload_disk.runtime.tensors.offloaded_tensor import OffloadedTensor
from offload_disk.runtime.tensors.snapshot import Snapshot
from offload_disk.runtime.weights.table import Weight, WeightTable
from offload_disk.store import Extent, is_borrowed, span
from offload_disk.torch_private import DisableTorchFunctionSubclass

_PLAIN = (torch.Tensor, nn.Parameter, BoundParameter, BoundBuffer, Snapshot)
_LEAST_SCALES = 4096
"""A quantizer's smaller tensors stay in memory. They are code books and offsets, which all layers may share."""
_LEAST_BUFFER = 64 << 10


class Kind(Enum):
    STREAMABLE = auto()  # the plan decides where it is kept
    FIXED = auto()  # a plain tensor on the onload device
    PARKED = auto()  # an inactive adapter: an offloaded tensor whose value is in RAM
    OPAQUE = auto()  # like FIXED, but of a tensor subclass that we cannot take apart


@dataclass(eq=False)
class Part:
    """One tensor, `holder[key]`. An unquantized weight is one part; a quantized one has several under one name."""

    name: str
    owner: nn.Module
    holder: dict[str, Any]
    key: str
    tensor: torch.Tensor
    kind: Kind
    cls: type[torch.Tensor]  # the class that it has while it is bound
    weight: Weight | None = None

    @property
    def nbytes(self) -> int:
        if self.weight is not None:
            return self.weight.extent.length
        return self.tensor.numel() * self.tensor.element_size()

    @property
    def takes_ram(self) -> bool:
        """Whether it is in anonymous memory now, which offloading would free."""
        ordinary = self.weight is None and self.kind is Kind.STREAMABLE
        return ordinary and self.tensor.device.type == "cpu" and not is_borrowed(self.tensor)

    def place(self) -> Any:
        return place_of(self.tensor)


def place_of(tensor: torch.Tensor) -> Any:
    """A key that is equal for tensors that are the same elements of the same memory."""
    address = _address(tensor) if tensor.data_ptr() else id(tensor)
    return address, tensor.dtype, tensor.shape, tensor.stride()


@dataclass
class Inventory:
    parts: list[Part] = field(default_factory=list)
    wrappers: list[tuple[dict[str, Any], str]] = field(default_factory=list)  # where wrapper tensors are
    outermost: list[tuple[dict[str, Any], str]] = field(default_factory=list)  # those of them that a module holds
    unloaded: list[str] = field(default_factory=list)  # on the meta device, as an adapter is until it is loaded
    adapters: list[Part] = field(default_factory=list)  # those of the parts that belong to an adapter

    @cached_property
    def by_name(self) -> dict[str, list[Part]]:
        by_name: dict[str, list[Part]] = {}
        for part in self.parts:
            by_name.setdefault(part.name, []).append(part)
        return by_name

    def unique_name(self, part: Part) -> str:
        index = self.by_name[part.name].index(part)
        return f"{part.name}.{part.key}.{index}" if index else part.name

    def structure(self) -> list[Any]:
        """A key that is equal for two inventories that would get the same plan."""
        firsts: dict[Extent | None, int] = {}
        ties = [firsts.setdefault(extent, index) for index, extent in enumerate(self.extents())]
        return [ties, *((part.name, part.kind, id(part.holder), part.key, *_stored(part)) for part in self.parts)]

    def extents(self) -> list[Extent | None]:
        return [None if part.weight is None else part.weight.extent for part in self.parts]


def _stored(part: Part) -> tuple[Any, ...]:
    """The size and form that matter to the plan. Widening casts are ignored, as a new plan could cause writes."""
    if (weight := part.weight) is not None:
        return part.nbytes, weight.value.lossy_casts
    return part.tensor.numel() if part.kind is Kind.STREAMABLE else part.nbytes, part.tensor.device


def take_inventory(
    root: nn.Module,
    table: WeightTable,
    conventions: Conventions,
    repacker: Repacker,
    stays: Callable[[str], bool],
    streamed_adapters: Container[int],
) -> Inventory:
    """List the model's tensors. `stays` tells by its name whether a weight must remain a plain tensor.

    An adapter's weight does, unless its `id` is among `streamed_adapters`.
    """
    found, adapters = Inventory(), conventions.adapters(root)

    def add(name: str, owner: nn.Module, holder: dict[str, Any], key: str, kind: Kind, cls: type[torch.Tensor]) -> None:
        tensor = holder[key]
        if isinstance(tensor, OffloadedTensor):
            if tensor._weight.table is table:  # another model's offloaded tensor is in that model's inventory
                cls = cls if tensor._original is nn.Parameter else tensor._original
                kind = kind if tensor._weight.materialized is None else Kind.FIXED
                found.parts.append(Part(name, owner, holder, key, tensor, kind, cls, tensor._weight))
            return
        if tensor.is_meta:
            found.unloaded.append(name)
            return
        if type(tensor) not in _PLAIN:
            inner = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else None
            known = conventions.knows(type(tensor))
            if known and inner is not None and all(attribute in vars(tensor) for attribute in inner):
                found.wrappers.append((holder, key))
                if holder is owner._parameters or holder is owner._buffers:
                    found.outermost.append((holder, key))
                    tensor = repacker.packed_for(tensor, table.device)
                for attribute in tensor.__tensor_flatten__()[0]:
                    add(name, owner, vars(tensor), attribute, kind, torch.Tensor)
                return
            if known and inner is None:
                cls = type(tensor)
            else:
                kind = Kind.OPAQUE
                table.fallbacks.note(
                    f"class {type(tensor).__name__}",
                    f"{name} is a {type(tensor).__name__}, which cannot be streamed. Such weights stay on the device.",
                )
        if kind is not Kind.OPAQUE and not _is_ordinary(tensor):
            kind = Kind.FIXED
        found.parts.append(Part(name, owner, holder, key, tensor, kind, cls))

    with DisableTorchFunctionSubclass():
        for path, module in modules_by_path(root).items():
            for holder, cls in ((module._parameters, BoundParameter), (module._buffers, BoundBuffer)):
                for key, tensor in holder.items():
                    if tensor is None:
                        continue
                    name, kind = f"{path}.{key}" if path else key, Kind.STREAMABLE
                    if id(tensor) in streamed_adapters and not stays(name):
                        kind = Kind.STREAMABLE if adapters.get(id(tensor)) else Kind.PARKED
                    elif id(tensor) in adapters:
                        kind = Kind.FIXED if adapters[id(tensor)] or table.device.type == "cpu" else Kind.PARKED
                    elif stays(name) or _never_streams(module, key):
                        kind = Kind.FIXED
                    is_packed = type(tensor) not in (*_PLAIN, OffloadedTensor)
                    extras = list(conventions.quantizer_tensors(module, tensor)) if is_packed else []
                    add(name, module, holder, key, kind, cls)
                    for place, attribute in extras:
                        large = place[attribute].nbytes >= _LEAST_SCALES or place[attribute].shape == tensor.shape
                        add(name, module, place, attribute, kind if large else Kind.FIXED, torch.Tensor)
        _fix_shared_memory(found.parts)
    found.adapters = [part for part in found.parts if id(part.tensor) in adapters]
    return found


def _never_streams(module: nn.Module, key: str) -> bool:
    if (buffer := module._buffers.get(key)) is not None:
        return key in module._non_persistent_buffers_set or is_fixed_buffer(buffer)
    return isinstance(module, nn.RNNBase)  # an RNN keeps its own list of weights, and repacks them in place


def is_fixed_buffer(buffer: torch.Tensor) -> bool:
    """Whether it may be running statistics, which kernels update without raising a version. Those must not stream."""
    return buffer.numel() * buffer.element_size() < _LEAST_BUFFER or (buffer.dim() == 1 and buffer.is_floating_point())


class _Address(NamedTuple):
    device: str
    buffer: int  # 0 where a device's memory is one range of addresses
    offset: int


def _address(tensor: torch.Tensor) -> _Address:
    """A comparable address. On MPS, `data_ptr()` is a buffer's handle plus an offset, not an address in one range."""
    if tensor.device.type in ("cpu", "cuda", "xpu"):
        return _Address(str(tensor.device), 0, tensor.data_ptr())
    offset = int(tensor.storage_offset()) * tensor.element_size()
    return _Address(str(tensor.device), tensor.data_ptr() - offset, offset)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    special = tensor.is_quantized or tensor.is_conj() or tensor.is_neg() or tensor.is_nested
    return tensor.layout == torch.strided and not special and tensor.numel() > 0


def _fix_shared_memory(parts: list[Part]) -> None:
    """Keep tensors from streaming that overlap in part, or with a fixed one. Exactly tied weights stream as one."""
    plain = [
        part for part in parts if part.weight is None and part.kind is not Kind.OPAQUE and _is_ordinary(part.tensor)
    ]
    clusters: list[list[Part]] = []
    end = _Address("", 0, 0)
    for part in sorted(plain, key=lambda part: _address(part.tensor)):
        tensor = part.tensor
        start = _address(tensor)
        if start >= end or not tensor.data_ptr():
            clusters.append([])
        clusters[-1].append(part)
        end = max(end, start._replace(offset=start.offset + span(tensor.shape, tensor.stride(), tensor.dtype)))
    for cluster in clusters:
        if len(cluster) > 1 and len({(part.place(), part.kind) for part in cluster}) > 1:
            for part in cluster:
                part.kind = Kind.FIXED
