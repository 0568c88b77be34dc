"""Whether a call that ran out of memory can be made again as if for the first time."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from offload_disk.torch_private import DisableTorchDispatch

_CONSTANTS = bool, int, float, str, Enum, torch.dtype, torch.device, type(None)


def is_out_of_memory(error: BaseException) -> bool:
    # torch has a class for it on CUDA and XPU only.
    marks = ("can't allocate memory", "not enough memory", "out of memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(mark in str(error) for mark in marks)


class CallState:
    """What a call may change: its arguments, the model's own attributes and the random generators."""

    def __init__(self, model: nn.Module, device: torch.device, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._model, self._attributes = model, dict(vars(model))
        self._contents: list[tuple[Any, Any]] = []
        self._versions: list[tuple[Tensor, int]] = []
        generators = getattr(getattr(torch, device.type), "default_generators", ())
        self._generators = [torch.default_generator, *generators[device.index or 0 :][:1]]
        self._is_complete = self._note((args, kwargs))
        with DisableTorchDispatch():
            self._states = [generator.get_state() for generator in self._generators]

    def _note(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            self._versions += [] if value.is_inference() else [(value, value._version)]
        elif isinstance(value, torch.Generator):
            self._generators.append(value)
        elif isinstance(value, list | tuple | dict):
            self._contents += [] if isinstance(value, tuple) else [(value, value.copy())]
            return all([self._note(item) for item in (value.values() if isinstance(value, dict) else value)])  # noqa: C419
        else:
            return isinstance(value, _CONSTANTS)
        return True

    def restore(self) -> bool:
        """Returns False if the call may have changed something that cannot be put back."""
        # A cache that is patched into `forward` counts the steps in the model's attributes.
        rebound = (name for name, value in vars(self._model).items() if self._attributes.get(name) is not value)
        written = (tensor._version != version for tensor, version in self._versions)
        if not self._is_complete or any(written) or any(not name.startswith("_") for name in rebound):
            return False
        for container, contents in self._contents:
            container.clear()
            container.update(contents) if isinstance(container, dict) else container.extend(contents)
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)
        return True
