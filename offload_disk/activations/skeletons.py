"""Weightless copies of a model and of its arguments, which a prediction may use without changing the originals."""

import copy
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from offload_disk.activations.fakes import ACCELERATOR, FakeTensor, fake

_M = TypeVar("_M", bound=nn.Module)
_SHARED_PACKAGES = "offload_disk", "logging", "threading", "enum", "functools", "torch"
"""Their objects hold no state of a model."""
_DEEPEST_OBJECT = 3


class _QuantizedLinear(nn.Linear):
    """Stands for a layer with a packed weight, which it unpacks at each call."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, input.new_empty(self.out_features, self.in_features))


def _is_quantized(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    is_packed = weight is not None and (not weight.is_floating_point() or hasattr(weight, "__tensor_flatten__"))
    return isinstance(module, nn.Linear) and is_packed


class Faker:
    """Copies what belongs to one call of `model`, with a fake tensor for each tensor. It reads no weight."""

    def __init__(self, model: nn.Module, device: torch.device = ACCELERATOR) -> None:
        self._device = device
        self._copies: dict[int, Any] = {}
        wide = (each.dtype for each in model.parameters() if each.is_floating_point() and each.dtype.itemsize > 1)
        self._compute_dtype = min(wide, key=lambda dtype: dtype.itemsize, default=torch.bfloat16)

    def copy(self, value: Any, depth: int = 0) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, nn.Module):
            return self._copy_module(value)
        if isinstance(value, Tensor):
            return self._copies.setdefault(id(value), self._copy_tensor(value))
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self.copy(value.__self__, depth))
        if type(value) in (list, tuple, set):
            return type(value)(self.copy(item, depth) for item in value)
        if type(value) is dict:
            return {key: self.copy(item, depth) for key, item in value.items()}
        is_object = hasattr(value, "__dict__") and not isinstance(value, type | FunctionType | ModuleType | dict)
        is_shared = any(cls.__module__.partition(".")[0] in _SHARED_PACKAGES for cls in type(value).__mro__)
        if not is_object or is_shared or depth >= _DEEPEST_OBJECT:
            return value
        new = self._copies[id(value)] = copy.copy(value)  # such as a processor, or a cache of keys and values
        vars(new).update(self.copy(vars(value), depth + 1))
        return new

    def _copy_tensor(self, tensor: Tensor) -> FakeTensor:
        if tensor.is_floating_point() and tensor.dtype.itemsize == 1:  # stored in 8 bits, and widened by a hook
            return FakeTensor(torch.empty(tensor.shape, dtype=self._compute_dtype, device="meta"), self._device)
        return fake(tensor, self._device)

    def _copy_module(self, module: nn.Module) -> nn.Module:
        """Without its hooks, and without the wrappers that have been put in the place of its methods."""
        new = self._copies[id(module)] = object.__new__(_QuantizedLinear if _is_quantized(module) else type(module))
        vars(new).update(vars(nn.Module()))
        for name, value in vars(module).items():
            is_wrapper = callable(value) and isinstance(getattr(type(module), name, None), FunctionType)
            if "hook" not in name and not is_wrapper:
                vars(new)[name] = self.copy(value)
        # This also passes by the hooks that are registered for all modules.
        new._compiled_call_impl = lambda *args, **kwargs: new.forward(*args, **kwargs)
        return new


def skeleton_of(module: _M, device: torch.device = ACCELERATOR) -> _M:
    """A copy of the module with fake weights and no hooks. The module may be offloaded or on the meta device."""
    return Faker(module, device).copy(module)
