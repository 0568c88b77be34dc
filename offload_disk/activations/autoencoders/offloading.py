"""Keeps an offloaded autoencoder's `encode` and `decode` within `max_activation_memory`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from offload_disk.activations.autoencoders.calls import call_in_strips, entry_points
from offload_disk.activations.autoencoders.prediction import method_for
from offload_disk.activations.budget import ActivationBudget
from offload_disk.activations.trees import tensors_in
from offload_disk.runtime import OffloadedModel
from offload_disk.torch_private import compiler_callback


class MethodsInStrips:
    """Wraps the methods and not the modules that they call, since caches and finished frames live between those."""

    def __init__(self, offloaded: OffloadedModel, budget: ActivationBudget | None, device: torch.device) -> None:
        self._offloaded, self._device = offloaded, device
        for name in entry_points(offloaded.module):
            offloaded.intercept_method(name, None if budget is None else partial(self._call, budget, name))

    @torch.compiler.disable(recursive=False)
    def _call(
        self, budget: ActivationBudget, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if compiler_callback() and self._fits(budget, name, args, kwargs):
            return method(*args, **kwargs)  # Only here does the compiler see it.
        return self._call_within(budget, name, method, args, kwargs)

    @torch.compiler.disable
    def _fits(self, budget: ActivationBudget, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        with self._offloaded.lock.take():
            method = method_for(self._offloaded.module, name, self._device)
            return self._is_exempt(args, kwargs) or not budget.choice(self._entry(name), method, args, kwargs).chunks

    @torch.compiler.disable
    def _call_within(
        self, budget: ActivationBudget, name: str, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if self._is_exempt(args, kwargs):
            return method(*args, **kwargs)
        with self._offloaded.lock.take():
            strips = method_for(self._offloaded.module, name, self._device)
            return budget.call(self._entry(name), strips, partial(self._run, method), args, kwargs)

    def _is_exempt(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether gradients are recorded, or the model has been closed."""
        tensors = (*self._offloaded.module.parameters(), *tensors_in((args, kwargs))) if torch.is_grad_enabled() else ()
        return self._offloaded.closed or any(tensor.requires_grad for tensor in tensors)

    def _entry(self, name: str) -> str:
        """Switches such as `use_tiling` change the peak, so a choice holds only while they stay."""
        switches = (key for key, value in vars(self._offloaded.module).items() if key.startswith("use_") and value)
        return " ".join([name, *switches])

    def _run(self, method: Callable[..., Any], size: int | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with _undoing_caches_on_failure(self._offloaded.module):
            if size is None:
                return method(*args, **kwargs)
            with self._offloaded.lasting_reservation():
                return call_in_strips(method, args, kwargs, size, self._count)

    def _count(self) -> None:
        self._offloaded.counters.chunked_calls += 1


@contextmanager
def _undoing_caches_on_failure(model: nn.Module) -> Iterator[None]:
    """Some layers keep the last frames in an attribute until the call ends. A second try would continue from them."""
    before = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        yield
    except BaseException:
        for attributes, earlier in before:
            changed = [name for name in earlier if attributes.get(name) is not earlier[name]]
            attributes.update({name: earlier[name] for name in changed if tensors_in(attributes.get(name))})
        raise
