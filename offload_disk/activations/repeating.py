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
from offload_disk.containers import ContainerSnapshot
from offload_disk.plan import all_modules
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


class ModelState:
    """A copy of the attributes of a model's parts. Checking that it is current is faster than making a new one."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.state = _State()
        self._modules = all_modules(model)
        modules = [module for module in self._modules if not type(module).__module__.startswith("torch.")]
        self.classes = set(map(type, modules))
        for module in modules:
            self.state.note_attributes(module, 0)
        self._contents = ContainerSnapshot(container for container, _ in (*self.state.contents, *self.state.parts))

    def is_current(self) -> bool:
        """Whether the model has the same modules, and all that was copied has the very same keys and items."""
        return self._contents.is_current() and _identities(all_modules(self.model)) == _identities(self._modules)


class CallState:
    """What a call may change: its arguments, the attributes of the model's parts and the random generators."""

    def __init__(self, model: ModelState, device: torch.device, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._model, self._attributes = model.model, dict(vars(model.model))
        self._own = _State()
        self._states = self._own, model.state
        self._sums: list[tuple[Tensor, Tensor]] = []
        self._is_complete = self._note_argument((args, kwargs))
        for cls in model.classes:
            for container in _containers_of_class(cls).values():
                self._own.note(container, 0)
        on_device = getattr(getattr(torch, device.type), "default_generators", ())[device.index or 0 :][:1]
        generators = torch.default_generator, *on_device, *self._own.generators, *model.state.generators
        self._generators = [(each, call_undispatched(each.get_state)) for each in generators]
        self._versions = [(tensor, tensor._version) for state in self._states for tensor in state.tensors]

    def _note_argument(self, value: Any) -> bool:
        if isinstance(value, Tensor) and value.is_inference():  # which has no version
            if type(value) is not Tensor or value.layout != torch.strided or value.is_meta:
                return False
            self._sums.append((value, _sum_of(value)))
        elif isinstance(value, Tensor):
            self._own.tensors.append(value)
        elif isinstance(value, torch.Generator):
            self._own.generators.append(value)
        elif isinstance(value, list | tuple | dict):
            self._own.contents += [] if isinstance(value, tuple) else [(value, _contents_of(value))]
            items = value.values() if isinstance(value, dict) else value
            return all([self._note_argument(item) for item in items])  # noqa: C419
        else:
            return isinstance(value, _CONSTANTS)
        return True

    def restore(self) -> bool:
        """Returns False if the call may have changed something that cannot be put back."""
        # A cache that is patched into `forward` counts the steps in the model's attributes.
        rebound = (name for name, value in vars(self._model).items() if self._attributes.get(name) is not value)
        written = [tensor._version != version for tensor, version in self._versions]
        written += [not torch.equal(_sum_of(tensor), total) for tensor, total in self._sums]
        if not self._is_complete or any(written) or any(not name.startswith("_") for name in rebound):
            return False
        for state in self._states:
            state.restore()
        for generator, earlier in self._generators:
            generator.set_state(earlier)
        return True


class _State:
    """Copies of containers and of objects' attributes, and the tensors and generators that were found in them."""

    def __init__(self) -> None:
        self.contents: list[tuple[Any, Any]] = []
        self.tensors: list[Tensor] = []
        self.generators: list[torch.Generator] = []
        self.parts: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def note_attributes(self, owner: Any, depth: int) -> None:
        attributes = vars(owner)
        self.parts.append((attributes, attributes.copy()))
        for name in attributes.keys() - _TORCHS_ATTRIBUTES:
            if not isinstance(value := attributes[name], _CONSTANTS) and "hook" not in name:
                self.note(value, depth)

    def note(self, value: Any, depth: int) -> None:
        """Such as a LoRA's scales, which a model multiplies for the time of a call, or a processor's cache."""
        if depth >= _DEEPEST:
            return
        if type(value) in CONTAINERS:
            self.contents.append((value, _contents_of(value)))
            for item in value.values() if isinstance(value, dict) else value:
                if not isinstance(item, _CONSTANTS):
                    self.note(item, depth + 1)
        elif type(value) is Tensor:
            self.tensors += [] if value.is_inference() else [value]
        elif isinstance(value, torch.Generator):
            self.generators.append(value)
        elif not isinstance(value, _WITHOUT_STATE) and not is_shared(type(value)) and hasattr(value, "__dict__"):
            self.note_attributes(value, depth + 1)

    def restore(self) -> None:
        for container, contents in self.contents:
            if _identities(container) != _identities(contents):
                container.clear()
                container.update(contents) if isinstance(container, dict | set) else container.extend(contents)
        for attributes, earlier in self.parts:
            for name, value in list(attributes.items()):
                if not isinstance(value, _DATA) or "hook" in name:
                    continue  # The runtime may have hooked the module meanwhile.
                if name in earlier:
                    attributes[name] = earlier[name]
                else:
                    del attributes[name]


def _contents_of(container: Any) -> dict[Any, Any] | list[Any]:
    return dict(container.items()) if isinstance(container, dict) else list(container)


def _identities(container: Any) -> list[int]:
    return list(map(id, (*container, *container.values()) if isinstance(container, dict) else container))


def _sum_of(tensor: Tensor) -> Tensor:
    """It is read only after a failure, so the host does not wait for the device."""
    with unobserved():
        return tensor.sum(dtype=torch.complex64 if tensor.is_complex() else torch.float32)
