"""Spills new parameters while a model is still being changed.

The plan only sees a replaced parameter or a new module at the model's next call. Code that replaces every weight, such
as merging a LoRA into a 4-bit model, would by then have the whole model in memory.
"""

import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from offload_disk.errors import OffloadError
from offload_disk.runtime.model import exchange
from offload_disk.runtime.model.component import Component
from offload_disk.runtime.model.inventory import Kind
from offload_disk.runtime.tensors.offloaded_tensor import OffloadedTensor
from offload_disk.runtime.weights import spilling
from offload_disk.store import is_borrowed
from offload_disk.store.copies import normal_mode
from offload_disk.torch_private import DisableTorchFunctionSubclass


class _NewParameters:
    def __init__(self, component: Component) -> None:
        self.component = weakref.ref(component)
        self.nbytes = 0  # of new parameters that the plan has not seen


_by_module: weakref.WeakKeyDictionary[nn.Module, _NewParameters] = weakref.WeakKeyDictionary()


def track_new_parameters(component: Component) -> None:
    """From now on, count the parameters that are assigned to the component's present modules."""
    _by_module.update(dict.fromkeys(component.module.modules(), _NewParameters(component)))


def watch_assignments() -> Callable[[], None]:
    """Register torch's assignment hooks, which apply to the whole process. Returns the function that removes them."""
    hooks = ExitStack()
    hooks.enter_context(register_module_parameter_registration_hook(_on_assignment))
    hooks.enter_context(register_module_module_registration_hook(_on_assignment))
    return hooks.close


def _on_assignment(module: nn.Module, name: str, new: nn.Module | nn.Parameter | None) -> None:
    if torch.compiler.is_compiling() or new is None:
        return
    if isinstance(module, nn.parallel.DistributedDataParallel) and isinstance(new, nn.Module):
        _prepare_for_reducer(new)
    if not isinstance(module, Hashable) or module not in _by_module:
        return
    pending = _by_module[module]
    component = pending.component()
    if component is None or component.table.closed or not component.table.spills:
        return
    lock, backlog = component.table.lock, component.table.backlog
    with lock.if_free() as locked:
        # Only earlier parameters are spilled: this one is not in the model yet, and may still be being filled.
        if locked and not lock.calls and pending.nbytes >= backlog.limit:
            pending.nbytes = 0
            lock.change(_spill_new_parameters, component)
    if isinstance(new, nn.Module):
        _by_module.update({added: pending for added in new.modules() if added not in _by_module})
    tensors = new.parameters() if isinstance(new, nn.Module) else [new]
    pending.nbytes += sum(tensor.numel() * tensor.element_size() for tensor in tensors if _has_memory(tensor))


def _prepare_for_reducer(wrapped: nn.Module) -> None:
    """Materialize the trained parameters now, because they cannot be exchanged once DDP holds them."""
    for component in {_by_module[module].component() for module in wrapped.modules() if module in _by_module}:
        if component is not None and not component.table.closed:
            with component.table.locked():
                if not (lock := component.table.lock).calls:
                    lock.change(component.begin_training)


def _has_memory(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, OffloadedTensor) and not nn.parameter.is_lazy(tensor) and not tensor.is_meta


def _spill_new_parameters(component: Component) -> None:
    table, inventory = component.table, component.take_inventory()
    with normal_mode(), DisableTorchFunctionSubclass():
        parts = [part for part in inventory.parts if part.weight is None and part.kind is Kind.STREAMABLE]
        parts = [part for part in parts if not exchange.is_held(part.tensor)]
        persisted = {part.place() for part in component.streamable() if not isinstance(part.tensor, OffloadedTensor)}
        parts = [part for part in parts if part.place() not in persisted and not is_borrowed(part.tensor)]
        component.add_weights(parts, inventory)
        try:
            spilling.spill(table, (part.weight for part in parts if part.weight is not None))
        except OffloadError as error:
            spilling.note_unspilled(table, error)
            return
        exchange.carry_out(exchange.to_offloaded(parts), table)
