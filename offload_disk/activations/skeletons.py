"""Weightless copies of a model and of its arguments, which a prediction may use without changing the originals."""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import cache, partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from offload_disk.activations.fakes import ACCELERATOR, FakeTensor, fake

_M = TypeVar("_M", bound=nn.Module)
_SHARED_PACKAGES = "offload_disk", "logging", "threading", "enum", "functools", "torch"
"""Their objects hold no state of a model."""
_DEEPEST_OBJECT = 3
CONTAINERS = list, set, deque, dict, OrderedDict, defaultdict


def is_shared(cls: type) -> bool:
    return any(base.__module__.partition(".")[0] in _SHARED_PACKAGES for base in cls.__mro__)


def containers_of_class(cls: type) -> dict[str, Any]:
    """Step caches such as MagCache keep their state in these."""
    attributes = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    return {name: value for name, value in attributes.items() if type(value) in CONTAINERS and name[:2] != "__"}


class _QuantizedLinear(nn.Linear):
    """Stands for a layer with a packed weight, which it unpacks at each call."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, input.new_empty(self.out_features, self.in_features))


def _is_quantized(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    is_packed = weight is not None and (
        not weight.is_floating_point() or weight.itemsize == 1 or hasattr(weight, "__tensor_flatten__")
    )
    return isinstance(module, nn.Linear) and is_packed


class Faker:
    """Copies what belongs to one call of `model`, with a fake tensor for each tensor. It reads no weight."""

    def __init__(self, model: nn.Module, device: torch.device = ACCELERATOR) -> None:
        self._device = device
        self._copies: dict[int, Any] = {}
        self._containers_of_class: Callable[[type], dict[str, Any]] = cache(containers_of_class)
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
        if type(value) is deque:
            return deque((self.copy(item, depth) for item in value), value.maxlen)
        if type(value) in (dict, OrderedDict, defaultdict):
            items = self._copies[id(value)] = value.copy()
            items.update({key: self.copy(item, depth) for key, item in value.items()})
            return items
        if type(value) is partial:
            return partial(self.copy(value.func, depth), *self.copy(value.args, depth), **self.copy(value.keywords))
        if isinstance(value, FunctionType) and value.__closure__ and depth < _DEEPEST_OBJECT:
            return self._copy_closure(value, depth + 1)
        is_object = hasattr(value, "__dict__") and not isinstance(value, type | FunctionType | ModuleType | dict)
        if not is_object or is_shared(type(value)) or depth >= _DEEPEST_OBJECT:
            return value
        new = self._copies[id(value)] = copy.copy(value)  # such as a processor, or a cache of keys and values
        vars(new).update({name: self.copy(item, depth + 1) for name, item in self._attributes(value).items()})
        return new

    def _attributes(self, owner: Any) -> dict[str, Any]:
        return self._containers_of_class(type(owner)) | vars(owner)

    def _copy_closure(self, function: FunctionType, depth: int) -> FunctionType:
        """A lambda that refers to `self` would otherwise call the real model."""
        cells = tuple(CellType(self.copy(cell.cell_contents, depth)) for cell in function.__closure__ or ())
        new = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
        new.__kwdefaults__ = function.__kwdefaults__
        vars(new).update(vars(function))
        return new

    def _copy_tensor(self, tensor: Tensor) -> FakeTensor:
        if tensor.is_floating_point() and tensor.dtype.itemsize == 1:  # stored in 8 bits, and widened by a hook
            return FakeTensor(torch.empty(tensor.shape, dtype=self._compute_dtype, device="meta"), self._device)
        return fake(tensor, self._device)

    def _copy_module(self, module: nn.Module) -> nn.Module:
        """Without its hooks, and without the wrappers that have been put in the place of its methods."""
        new = self._copies[id(module)] = object.__new__(_QuantizedLinear if _is_quantized(module) else type(module))
        vars(new).update(vars(nn.Module()))
        for name, value in self._attributes(module).items():
            is_wrapper = callable(value) and isinstance(getattr(type(module), name, None), FunctionType)
            if "hook" not in name and not is_wrapper:
                vars(new)[name] = self.copy(value)
        new._compiled_call_impl = partial(_call_without_global_hooks, new)
        return new


def _call_without_global_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A model may hook its own modules while it runs, as transformers does to collect hidden states."""
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    return (module._call_impl if has_hooks else module.forward)(*args, **kwargs)


def skeleton_of(module: _M, device: torch.device = ACCELERATOR) -> _M:
    """A copy of the module with fake weights and no hooks. The module may be offloaded or on the meta device."""
    return Faker(module, device).copy(module)
