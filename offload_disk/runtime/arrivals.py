"""Moves new parameters out of memory while a model is still being changed.

The plan takes in a replaced parameter or a new module at the model's next call. Code that replaces every weight, as
merging a LoRA into a 4-bit model does, would by then have the whole model in memory.
"""

import weakref
from collections.abc import Hashable
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch._C import DisableTorchFunctionSubclass
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from offload_disk.errors import OffloadError
from offload_disk.runtime import exchange
from offload_disk.runtime.stand_in import StandIn
from offload_disk.runtime.survey import Role
from offload_disk.runtime.value import Cell, Value, is_borrowed, plain_mode

if TYPE_CHECKING:
    from offload_disk.runtime.component import Component

_owners: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[Component]]" = weakref.WeakKeyDictionary()


def expect_arrivals(component: "Component") -> None:
    """Count what is assigned to the component's present modules from now on."""
    _listen()
    _owners.update(dict.fromkeys(component.module.modules(), weakref.ref(component)))


@cache
def _listen() -> None:
    # Torch has these hooks only for the whole process.
    register_module_parameter_registration_hook(_on_assignment)
    register_module_module_registration_hook(_on_assignment)


def _on_assignment(module: nn.Module, name: str, new: nn.Module | nn.Parameter | None) -> None:
    if torch.compiler.is_compiling() or new is None or not isinstance(module, Hashable) or module not in _owners:
        return
    component = _owners[module]()
    if component is None or component.keeper.closed or not component.keeper.spills:
        return
    keeper = component.keeper
    with keeper.schedule.lock:
        # Only the earlier arrivals leave: this one is not in the model yet, and its maker may still be filling it.
        if keeper.arrived >= keeper.backlog_limit and not keeper.schedule.running:
            keeper.arrived = 0
            _spill_arrivals(component)
        if isinstance(new, nn.Module):
            _owners.update({added: _owners[module] for added in new.modules() if added not in _owners})
        weights = new.parameters() if isinstance(new, nn.Module) else [new]
        keeper.arrived += sum(w.numel() * w.element_size() for w in weights if not isinstance(w, StandIn) and _real(w))


def _real(weight: torch.Tensor) -> bool:
    return not nn.parameter.is_lazy(weight) and not weight.is_meta


def _spill_arrivals(component: "Component") -> None:
    keeper = component.keeper
    with plain_mode(), DisableTorchFunctionSubclass():
        parts = [part for part in component.survey().parts if part.cell is None and part.role is Role.STREAMABLE]
        persisted = {part.place() for part in component.streamable() if not isinstance(part.tensor, StandIn)}
        parts = [part for part in parts if part.place() not in persisted and not is_borrowed(part.tensor)]
        cells: dict[Any, Cell] = {}
        for part in parts:
            if part.place() not in cells:
                cells[part.place()] = Cell(keeper, part.name, Value.of(part.tensor))
            part.cell = cells[part.place()]
        try:
            keeper.spill(cells.values())
        except OffloadError as error:
            keeper.note_unspilled(error)
            return
        exchange.carry_out(exchange.to_stand_ins(parts))
        keeper.touched = True
