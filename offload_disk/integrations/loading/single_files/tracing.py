"""Follow a file's tensors through a library's key conversion, without reading them.

A converter renames, splits, joins and reorders tensors, and knows nothing of scales. It is given `Traced` tensors,
which have the unpacked shapes and only record what is done to them. The record tells which tensors of the file a
weight is made from. If it only moves whole rows of one quantized tensor, the same rows are taken from the packed
parts; anything else is replayed on the values.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offload_disk.errors import OffloadError
from offload_disk.integrations.loading.state_dicts import StateDict
from offload_disk.integrations.quantized.weight import QuantizedWeight
from offload_disk.store import CPU_ALIGNMENT
from offload_disk.torch_private import make_wrapper_subclass, no_torch_function, tree_leaves, tree_map_only

SAFETENSORS_SUFFIXES = (".safetensors", ".sft")

aten = torch.ops.aten
_CPU = torch.device("cpu")
_RESHAPES = (aten.view, aten._unsafe_view)
_ROW_MOVES = (
    *_RESHAPES,
    *(aten.alias, aten.cat, aten.clone, aten.detach, aten.permute, aten.select, aten.slice, aten.split),
    *(aten.split_with_sizes, aten.transpose, aten.unbind),
)


@dataclass(eq=False)
class SingleFile:
    path: Path | None  # None: a state dict that the caller read
    tensors: Mapping[str, Tensor] = field(repr=False)  # a quantized weight is one, with its scales inside
    stored: StateDict = field(repr=False)  # as diffusers reads them

    def __str__(self) -> str:
        return str(self.path or "The state dict")

    @property
    def is_gguf(self) -> bool:
        return self.path is not None and self.path.suffix == ".gguf"

    def traced(self) -> dict[str, Tensor]:
        return {name: Traced(_on_meta(tensor), Source(self, name)) for name, tensor in self.tensors.items()}


class Source(NamedTuple):
    file: SingleFile
    name: str

    @property
    def tensor(self) -> Tensor:
        return self.file.tensors[self.name]


class _Step(NamedTuple):
    operator: Any
    args: Any
    kwargs: dict[str, Any]
    output: int  # which of its results

    def run(self, value_of: Callable[["Traced"], Tensor]) -> Tensor:
        args, kwargs = tree_map_only(Traced, value_of, (self.args, self.kwargs))
        return tree_leaves(self.operator(*args, **kwargs))[self.output]


class Traced(Tensor):
    origin: Source | _Step
    __torch_function__ = no_torch_function

    def __new__(cls, like: Tensor, origin: Source | _Step) -> "Traced":
        self = make_wrapper_subclass(cls, like.shape, strides=like.stride(), dtype=like.dtype, device=_CPU)
        self.origin = origin
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            return func._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)  # under inference mode
        if func._schema.is_mutable:
            raise OffloadError(f"Cannot follow a key conversion that changes a tensor in place, with {func}.")
        meta_args, meta_kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
        outputs = itertools.count()
        return tree_map_only(
            Tensor, lambda like: cls(like, _Step(func, args, kwargs, next(outputs))), func(*meta_args, **meta_kwargs)
        )


def sources_of(tensors: Any) -> Iterator[Source]:
    """What the traced tensors in a tree are made from."""
    for tensor in tree_leaves(tensors):
        if isinstance(tensor, Traced):
            origin = tensor.origin
            yield from [origin] if isinstance(origin, Source) else sources_of((origin.args, origin.kwargs))


def value_of(tensor: Tensor) -> Tensor:
    """The real tensor: a view of the file where it can be, and a `QuantizedWeight` where it can stay packed."""
    if not isinstance(tensor, Traced):
        return tensor
    if isinstance(tensor.origin, Source):
        return tensor.origin.tensor
    source, *others = set(sources_of(tensor))
    if isinstance(packed := source.tensor, QuantizedWeight) and not others and packed.dim() == tensor.dim() == 2:
        rows = _rows_in(tensor)
        if rows is not None and len(rows) % packed.format.padded_to == 0:
            parts = packed.format.take_rows(packed.parts, rows.flatten().tolist())
            if parts is not None:
                return QuantizedWeight(packed.format, parts, tensor.shape, packed.dtype)
    return _replay(tensor)


def _replay(tensor: Traced) -> Tensor:
    if isinstance(origin := tensor.origin, Source):
        return origin.tensor.dequantize() if isinstance(origin.tensor, QuantizedWeight) else origin.tensor
    if origin.operator in (aten.cat.default, aten.clone.default) and len(inputs := tree_leaves(origin.args[0])) == 1:
        # `copies_on_disk` lets the file's own bytes serve for such a copy. A dry run must do the same.
        value = _replay(inputs[0])
        aligned = value.is_contiguous() and value.storage_offset() * value.dtype.itemsize % CPU_ALIGNMENT == 0
        return value if value.is_meta and aligned else origin.run(lambda _: value)
    return origin.run(_replay)


def _rows_in(tensor: Any) -> Tensor | None:
    """The same steps on a column of row numbers. None if one of them does more than move whole rows."""
    if not isinstance(tensor, Traced):
        return None
    if isinstance(step := tensor.origin, Source):
        return torch.arange(len(tensor)).unsqueeze(1)
    inputs = {id(given): given for given in tree_leaves(step.args) if isinstance(given, Tensor)}
    same_width = all(given.shape[-1:] == tensor.shape[-1:] for given in inputs.values())
    if not (same_width and step.operator.overloadpacket in _ROW_MOVES):
        return None
    rows = {key: numbers for key, given in inputs.items() if (numbers := _rows_in(given)) is not None}
    if len(rows) < len(inputs):
        return None
    shape = (*tensor.shape[:-1], 1)
    if step.operator.overloadpacket in _RESHAPES:
        return rows[id(step.args[0])].reshape(shape)
    moved = step.run(lambda given: rows[id(given)])
    return moved if moved.shape == shape else None


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
