"""Runs a model on tensors that have a shape and no memory.

A model reads some values to decide shapes: masks, indices, lengths. So whatever is small and does not depend on a
weight is computed for real, on the CPU, and all else on the meta device. torch's `FakeTensorMode` knows no such values,
and cannot pretend to have a GPU in a build without one.
"""

import copy
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from offload_disk.activations.trees import map_tensors, tensors_in

HOST = torch.device("cpu")
ACCELERATOR = torch.device("cpu", 1)
"""The device of fake tensors that stand for a GPU's. It differs from `HOST`, so a move between the two is a copy."""

_MOST_KNOWN_FLOATS, _MOST_KNOWN_INTEGERS = 1 << 19, 1 << 24
_INDEXING = torch.ops.aten.index, torch.ops.aten.index_put, torch.ops.aten.index_put_
_M = TypeVar("_M", bound=nn.Module)


class FakeTensor(Tensor):
    """Reports `device`, and holds either a meta tensor or, if its values are known, a CPU tensor."""

    inner: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, inner: Tensor, device: torch.device) -> "FakeTensor":
        self = Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=device
        )
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError("A fake tensor was used outside the prediction that made it.")

    def tolist(self) -> Any:
        with torch._C._DisableTorchDispatch():
            return self.inner.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        with torch._C._DisableTorchDispatch():
            return self.inner.numpy()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FakeTensor({tuple(self.shape)}, {self.dtype}, {self.device})"


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    """The storage that a tensor shares with its views, whether it is fake or not."""
    return (tensor.inner if isinstance(tensor, FakeTensor) else tensor).untyped_storage()


def fake(tensor: Tensor, device: torch.device = ACCELERATOR, *, values: bool = True) -> FakeTensor:
    """A fake of the tensor. With `values`, it has a copy of them if they are few and in memory."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        known = values and type(tensor) is Tensor and not tensor.is_meta and _is_small(tensor)
        return FakeTensor(tensor.detach().to(HOST, copy=True) if known else _meta(tensor), device)


def _is_small(tensor: Tensor) -> bool:
    continuous = tensor.is_floating_point() or tensor.is_complex()
    return tensor.numel() <= (_MOST_KNOWN_FLOATS if continuous else _MOST_KNOWN_INTEGERS)


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _inner(tensor: Tensor) -> Tensor:
    return tensor.inner if isinstance(tensor, FakeTensor) else tensor


class FakeMode(TorchDispatchMode):
    """Makes every operator return fake tensors. One that needs a value that is not known raises."""

    def __init__(self) -> None:
        super().__init__()
        self._overwritten: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._layouts: dict[str, Tensor] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = tensors_in((args, kwargs))
        device = kwargs.get("device") or next((x.device for x in given if x.device != HOST), HOST)
        if torch.Tag.inplace_view in op.tags:
            op(*map_tensors(_inner, args), **kwargs)
            return return_and_correct_aliasing(op, args, kwargs, FakeTensor(_inner(args[0]), device))
        if op.is_view:
            result = op(*map_tensors(_inner, args), **kwargs)
        else:
            result = self._compute(op, args, kwargs, given)
            if op._schema.is_mutable and isinstance(result, Tensor):
                written = kwargs.get("out", args[0] if args else None)
                if result.is_meta:
                    self._overwritten.add(storage_of(written))
                return written
        return map_tensors(lambda inner: FakeTensor(inner, device), result)

    def _is_known(self, tensor: Tensor) -> bool:
        inner = _inner(tensor)
        return inner.device == HOST and inner.untyped_storage() not in self._overwritten

    def _compute(self, op: Any, args: Any, kwargs: dict[str, Any], given: list[Tensor]) -> Any:
        def run(device: str, convert: Callable[[Tensor], Tensor]) -> Any:
            replaced = dict(device=torch.device(device), pin_memory=False, generator=None)
            keywords = {name: replaced.get(name, value) for name, value in kwargs.items()}
            return op(*map_tensors(convert, args), **map_tensors(convert, keywords))

        if all(map(self._is_known, given)) and torch.Tag.nondeterministic_seeded not in op.tags:
            reads_values = torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags
            may_grow = not given or sum(x.numel() for x in given) > 1024
            if reads_values or not may_grow or all(map(_is_small, tensors_in(run("meta", _meta)))):
                # What is written to may be the model's own tensor, which must stay as it is.
                return run("cpu", lambda x: x.inner if isinstance(x, FakeTensor) else x.clone())
        if op.overloadpacket in _INDEXING:
            return run("meta", lambda x: _inner(x) if x.dtype == torch.bool and self._is_known(x) else _meta(x))
        # Most meta kernels are written in Python, and a model repeats the same few calls.
        key = repr((op, map_tensors(lambda x: (x.shape, x.stride(), x.dtype), (args, kwargs))))
        if key not in self._layouts:
            self._layouts[key] = run("meta", _meta)
        return map_tensors(_meta, self._layouts[key])


class _QuantizedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return input.new_empty(*input.shape[:-1], self.out_features)


def skeleton_of(module: _M, device: torch.device = ACCELERATOR) -> _M:
    """A copy of the module with fake weights and no hooks, which can be called without changing the original.

    It reads no weight, so the module may be offloaded or on the meta device.
    """
    copies: dict[int, Any] = {}
    blank = vars(nn.Module())
    wide = (p.dtype for p in module.parameters() if p.is_floating_point() and p.dtype.itemsize > 1)
    compute_dtype = min(wide, key=lambda dtype: dtype.itemsize, default=torch.bfloat16)

    def copy_module(original: nn.Module) -> nn.Module:
        weight = original._parameters.get("weight")
        quantized = isinstance(original, nn.Linear) and (
            type(original).forward is not nn.Linear.forward and weight is not None and not weight.is_floating_point()
        )
        new = copies[id(original)] = object.__new__(_QuantizedLinear if quantized else type(original))
        for name, value in vars(original).items():
            if "hook" in name or name == "_compiled_call_impl":
                if name in blank:
                    vars(new)[name] = copy.copy(blank[name])
            elif not (callable(value) and isinstance(getattr(type(original), name, None), FunctionType)):
                vars(new)[name] = copy_value(value)
        return new

    def copy_value(value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, nn.Module):
            return copy_module(value)
        if isinstance(value, Tensor):
            if value.is_floating_point() and value.dtype.itemsize == 1:  # stored in 8 bits, and widened by a hook
                return FakeTensor(torch.empty(value.shape, dtype=compute_dtype, device="meta"), device)
            return copies.setdefault(id(value), fake(value, device))
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            return MethodType(value.__func__, copy_value(value.__self__))
        if type(value) in (list, tuple, set):
            return type(value)(map(copy_value, value))
        if type(value) is dict:
            return {key: copy_value(item) for key, item in value.items()}
        is_processor = isinstance(getattr(type(value), "__call__", None), FunctionType)  # noqa: B004
        return copy.copy(value) if is_processor else value

    return copy_value(module)
