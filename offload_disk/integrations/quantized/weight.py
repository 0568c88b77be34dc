"""A weight that holds packed parts, and has the shape and dtype of its values.

Models, peft and the LoRA loaders read a weight's dtype and shape to decide their own, so those must be the unpacked
ones. Every operator gets the unpacked values, and so no layer is replaced. The parts are attributes, which the runtime
streams like any other tensor.

A write, such as fusing a LoRA, cannot be packed again without loss. It puts the new values in the place of `codes`,
where each alias of the weight finds them: codes of more than a byte are plain values, whatever the format says.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from offload_disk.errors import OffloadError
from offload_disk.integrations.quantized.formats import Format, Parts
from offload_disk.torch_private import (
    DisableTorchFunctionSubclass,
    make_wrapper_subclass,
    set_data,
    tree_leaves,
    tree_map_only,
)

aten = torch.ops.aten
_PART_NAMES = (
    *("codes", "scale", "global_scale", "column_scale"),
    *("row_scale", "zeros", "codebook", "down", "up", "smoothing", "bias"),
)


@dataclass(frozen=True)
class _View(Format):
    """Part of an unpacked copy, so a write to it would never reach the weight."""


class QuantizedWeight(Tensor):
    format: Format
    codes: Tensor

    def __new__(cls, format: Format, parts: Parts, shape: Sequence[int], dtype: torch.dtype) -> "QuantizedWeight":
        codes = parts["codes"]
        strides = codes.stride() if isinstance(format, _View) else None
        self = make_wrapper_subclass(cls, shape, strides=strides, dtype=dtype, device=codes.device)
        vars(self).update(parts, format=format)
        return self

    @classmethod
    def of(cls, format: Format, parts: Parts) -> "QuantizedWeight":
        return cls(format, parts, format.shape(parts["codes"]), torch.float32)

    @property
    def parts(self) -> dict[str, Tensor]:
        return {name: vars(self)[name] for name in _PART_NAMES if name in vars(self)}

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """As stored."""
        return sum(part.nbytes for part in self.parts.values())

    def dequantize(self) -> Tensor:
        """The values, as a plain tensor of their own."""
        with DisableTorchFunctionSubclass():
            shape, dtype = self.shape, self.dtype
        if self.codes.is_meta:
            return torch.empty(shape, dtype=dtype, device="meta")
        values = self._unpack(self.parts, dtype)
        return values if values.shape == shape else values[: shape[0], : shape[1]].contiguous()

    def _unpack(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        if parts["codes"].dtype.itemsize > 1:
            return parts["codes"].to(dtype, copy=True)
        values = self.format.unpack(parts, dtype if dtype.itemsize > 1 else torch.float32)
        if (columns := parts.get("column_scale")) is not None:
            values[:, : len(columns)].mul_(columns)
        return values.to(dtype)

    def _look_up(self, indices: Tensor) -> Tensor:
        """Unpacks only the rows that are asked for, and lets the runtime read only those."""
        parts = self.parts
        if (by_row := self.format.row_axes(parts)) is None or any(by_row.values()):
            return functional.embedding(indices, self.dequantize())
        rows = {name: _look_up_rows(indices.reshape(-1), parts[name]) for name in by_row}
        return self._unpack(parts | rows, self.dtype).reshape(*indices.shape, self.shape[1])

    def _with(self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> "QuantizedWeight":
        parts = {name: change(part) for name, part in self.parts.items()}
        return QuantizedWeight(self.format, parts, self.shape, dtype or self.dtype)

    def _write(self, values: Tensor) -> None:
        if isinstance(self.format, _View):
            raise OffloadError("A quantized weight cannot be changed through a view. Change the whole weight instead.")
        self.codes.data = values if values.dtype.itemsize > 1 else values.float()

    def _assign(self, new: Tensor) -> None:
        """`self.data = new`"""
        if not isinstance(new, QuantizedWeight):
            self._write(new.detach())
            new = QuantizedWeight(self.format, self.parts, new.shape, new.dtype)
        parts = new.parts
        for name in self.parts.keys() - parts.keys():
            delattr(self, name)
        vars(self).update(parts, format=new.format)
        with DisableTorchFunctionSubclass():
            set_data(self, new)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.format}, shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self.parts), (self.format, tuple(self.shape), self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: Parts, context: Any, outer_size: Any, outer_stride: Any) -> "QuantizedWeight":
        format, shape, dtype = context
        return QuantizedWeight(format, parts, shape, dtype)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.embedding and isinstance(args[1], cls) and kwargs.get("max_norm") is None:
            return args[1]._look_up(args[0])
        # `save_pretrained` asks for `contiguous()`, and then for the address of the bytes.
        if func is functional.linear or func is Tensor.contiguous:
            args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
            return func(*args, **kwargs)
        if func == set_data and isinstance(args[0], cls):
            return args[0]._assign(args[1])
        if func is Tensor.__setitem__ and isinstance(args[0], cls):
            values = args[0].dequantize()
            func(values, *args[1:])
            return args[0]._write(values)
        if func == set_data:  # a plain tensor cannot take on the parts
            return setattr(args[0], "data", args[1].dequantize())
        with DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if func.is_view and func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            return func._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)  # under inference mode
        if func is aten.detach.default or func is aten.alias.default:
            with torch.inference_mode(first.is_inference()):  # or autograd cannot make it a view
                return first._with(lambda part: part)
        if func in (aten.clone.default, aten._to_copy.default) and _stays_packed(first, kwargs):
            # A write never changes the bytes of a part, so a copy on the same device may share them.
            device = kwargs.get("device") or first.device
            return first._with(lambda part: part.detach().to(device), kwargs.get("dtype"))

        values = {id(leaf): leaf.dequantize() for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)}
        plain_args, plain_kwargs = tree_map_only(cls, lambda weight: values[id(weight)], (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if func.is_view:
            with torch.inference_mode(first.is_inference()):
                return tree_map_only(Tensor, lambda view: cls(_View(), {"codes": view}, view.shape, view.dtype), result)
        written = {id(values[id(leaf)]): leaf for leaf in _written(func, args, kwargs) if isinstance(leaf, cls)}
        for weight in written.values():
            weight._write(values[id(weight)])
        return tree_map_only(Tensor, lambda tensor: written.get(id(tensor), tensor), result)


def _look_up_rows(indices: Tensor, part: Tensor) -> Tensor:
    return functional.embedding(indices, part) if part.dim() == 2 else part[indices]


def _stays_packed(weight: QuantizedWeight, options: dict[str, Any]) -> bool:
    return (options.get("dtype") or weight.dtype).is_floating_point and not isinstance(weight.format, _View)


def _written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    declared = func._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    return tree_leaves([given.get(arg.name) for arg in declared if arg.alias_info and arg.alias_info.is_write])
