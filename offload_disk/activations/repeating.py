"""Whether a call that ran out of memory can be made again as if for the first time."""

from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from offload_disk.activations.fakes import unobserved
from offload_disk.activations.skeletons import CONTAINERS, containers_of_class, is_shared
from offload_disk.torch_private import call_undispatched

_CONSTANTS = bool, int, float, str, Enum, torch.dtype, torch.device, type(None)
_DATA = *_CONSTANTS, *CONTAINERS, tuple, Tensor
_TORCHS_ATTRIBUTES = frozenset(vars(nn.Module()))
_WITHOUT_STATE = dict, type, FunctionType, MethodType, ModuleType
_DEEPEST = 3
_containers_of_class = lru_cache(maxsize=1024)(containers_of_class)


def is_out_of_memory(error: BaseException) -> bool:
    # torch has a class for it on CUDA and XPU only.
    marks = ("can't allocate memory", "not enough memory", "out of memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(mark in str(error) for mark in marks)


class CallState:
    """What a call may change: its arguments, the attributes of the model's parts and the random generators."""

    def __init__(self, model: nn.Module, device: torch.device, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._model, self._attributes = model, dict(vars(model))
        self._contents: list[tuple[Any, Any]] = []
        self._parts: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._versions: list[tuple[Tensor, int]] = []
        self._sums: list[tuple[Tensor, Tensor]] = []
        generators = getattr(getattr(torch, device.type), "default_generators", ())
        self._generators = [torch.default_generator, *generators[device.index or 0 :][:1]]
        self._is_complete = self._note_argument((args, kwargs))
        modules = [module for module in model.modules() if not type(module).__module__.startswith("torch.")]
        for module in modules:
            self._note_attributes(module, 0)
        for cls in set(map(type, modules)):
            for container in _containers_of_class(cls).values():
                self._note_state(container, 0)
        self._states = [call_undispatched(generator.get_state) for generator in self._generators]

    def _note_argument(self, value: Any) -> bool:
        if isinstance(value, Tensor) and value.is_inference():  # which has no version
            if type(value) is not Tensor or value.layout != torch.strided or value.is_meta:
                return False
            self._sums.append((value, _sum_of(value)))
        elif isinstance(value, Tensor):
            self._versions.append((value, value._version))
        elif isinstance(value, torch.Generator):
            self._generators.append(value)
        elif isinstance(value, list | tuple | dict):
            self._contents += [] if isinstance(value, tuple) else [(value, _contents_of(value))]
            items = value.values() if isinstance(value, dict) else value
            return all([self._note_argument(item) for item in items])  # noqa: C419
        else:
            return isinstance(value, _CONSTANTS)
        return True

    def _note_attributes(self, owner: Any, depth: int) -> None:
        attributes = vars(owner)
        self._parts.append((attributes, attributes.copy()))
        for name in attributes.keys() - _TORCHS_ATTRIBUTES:
            if not isinstance(value := attributes[name], _CONSTANTS) and "hook" not in name:
                self._note_state(value, depth)

    def _note_state(self, value: Any, depth: int) -> None:
        """Such as a LoRA's scales, which a model multiplies for the time of a call, or a processor's cache."""
        if depth >= _DEEPEST:
            return
        if type(value) in CONTAINERS:
            self._contents.append((value, _contents_of(value)))
            for item in value.values() if isinstance(value, dict) else value:
                if not isinstance(item, _CONSTANTS):
                    self._note_state(item, depth + 1)
        elif type(value) is Tensor:
            self._versions += [] if value.is_inference() else [(value, value._version)]
        elif isinstance(value, torch.Generator):
            self._generators.append(value)
        elif not isinstance(value, _WITHOUT_STATE) and not is_shared(type(value)) and hasattr(value, "__dict__"):
            self._note_attributes(value, depth + 1)

    def restore(self) -> bool:
        """Returns False if the call may have changed something that cannot be put back."""
        # A cache that is patched into `forward` counts the steps in the model's attributes.
        rebound = (name for name, value in vars(self._model).items() if self._attributes.get(name) is not value)
        written = [tensor._version != version for tensor, version in self._versions]
        written += [not torch.equal(_sum_of(tensor), total) for tensor, total in self._sums]
        if not self._is_complete or any(written) or any(not name.startswith("_") for name in rebound):
            return False
        for container, contents in self._contents:
            if _identities(container) != _identities(contents):
                container.clear()
                container.update(contents) if isinstance(container, dict | set) else container.extend(contents)
        for attributes, earlier in self._parts:
            for name, value in list(attributes.items()):
                if not isinstance(value, _DATA) or "hook" in name:
                    continue  # The runtime may have hooked the module meanwhile.
                if name in earlier:
                    attributes[name] = earlier[name]
                else:
                    del attributes[name]
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)
        return True


def _contents_of(container: Any) -> dict[Any, Any] | list[Any]:
    return dict(container.items()) if isinstance(container, dict) else list(container)


def _identities(container: Any) -> list[int]:
    return list(map(id, (*container, *container.values()) if isinstance(container, dict) else container))


def _sum_of(tensor: Tensor) -> Tensor:
    """It is read only after a failure, so the host does not wait for the device."""
    with unobserved():
        return tensor.sum(dtype=torch.complex64 if tensor.is_complex() else torch.float32)
