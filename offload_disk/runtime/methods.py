"""The methods of an offloaded model that act on all its weights: `state_dict`, `load_state_dict` and `to`."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from offload_disk.errors import OffloadError
from offload_disk.runtime.snapshot import take_snapshots
from offload_disk.runtime.stand_in import StandIn
from offload_disk.runtime.value import Cell

if TYPE_CHECKING:
    from offload_disk.runtime.component import Component
    from offload_disk.runtime.survey import Survey

Convert = Callable[[torch.Tensor], torch.Tensor]


def state_dict(component: "Component", method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with component.keeper.schedule.lock:
        component.keeper.require_open(component.settings.name)
        with _inner_tensors_mapped(component.survey()):
            state = method(*args, **kwargs)
        if not kwargs.get("keep_vars", len(args) > 2 and args[2]):
            take_snapshots(state)
        return state


@contextmanager
def _inner_tensors_mapped(found: "Survey") -> Iterator[None]:
    """A wrapper tensor may take itself apart for a `state_dict`, and then knows only plain inner tensors."""
    holders = {id(vars(holder[key])) for holder, key in found.wrappers}
    inner = [part for part in found.parts if id(part.holder) in holders and isinstance(part.tensor, StandIn)]
    try:
        for part in inner:
            assert isinstance(part.tensor, StandIn)
            part.holder[part.key] = part.tensor.mapped()
        yield
    finally:
        for part in inner:
            part.holder[part.key] = part.tensor


def load_state_dict(component: "Component", method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    state: Mapping[str, Any] = args[0] if args else kwargs.get("state_dict", {})
    with _all_or_nothing(component, written=state):
        keeper = component.keeper
        if keeper.spills and isinstance(state, Mapping) and not kwargs.get("assign", len(args) > 2 and args[2]):
            keeper.store.check_space(sum(part.nbytes for part in component.parts if part.cell and part.name in state))
        try:
            return method(*args, **kwargs)
        except RuntimeError:
            if keeper.failure is not None:  # torch turns the error of each copy into a line of its own message
                raise keeper.failure from None
            raise


def apply(component: "Component", method: Callable[..., Any], fn: Convert, *args: Any, **kwargs: Any) -> Any:
    device = component.keeper.device
    probes = [torch.empty(0, dtype=dtype, device=device) for dtype in (torch.float32, torch.float16)]
    results = [fn(probe) for probe in probes]
    target = results[0].device
    if target != device:
        if target.type != "cpu":
            raise OffloadError(
                f"{component.settings.name} is offloaded for {device} and cannot move to {target}. "
                "Call close(restore=True) first."
            )
        component.keeper.schedule.release()
        fn = _cast_only(results[0].dtype if results[0].dtype == results[1].dtype else None)
    with _all_or_nothing(component, written=()):
        return method(fn, *args, **kwargs)


def _cast_only(dtype: torch.dtype | None) -> Convert:
    return lambda tensor: tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor


@contextmanager
def _all_or_nothing(component: "Component", written: Any) -> Iterator[None]:
    """Store what the block changes. If the store refuses, put every weight back. `written` names in-place targets."""
    keeper = component.keeper
    with keeper.schedule.lock:
        keeper.require_open(component.settings.name)
        if keeper.schedule.running:  # layerwise casting does this around every call
            yield
            return
        saved = [(p.holder, p.key, _Saved(p.tensor, p.name in written)) for p in component.survey().parts]
        keeper.failure = None
        try:
            yield
            keeper.touched = True
            keeper.schedule.settle()
        except (OffloadError, KeyboardInterrupt):
            for holder, key, state in saved:
                holder[key] = state.restore()
            keeper.touched = True
            raise


class _Saved:
    """Holds no cell, so that the files of replaced values count as superseded. They stay readable by descriptor."""

    def __init__(self, tensor: torch.Tensor, written: bool) -> None:
        self._tensor = tensor
        if isinstance(tensor, StandIn):
            self._cell = weakref.ref(tensor._cell)
            self._stored = tensor._cell.keeper, tensor._cell.name, tensor._cell.value, tensor._meta()
            bound = tensor._cell.bound  # kept, and so written in place
            self._copy = bound.clone() if written and bound is not None else None
        else:
            self._data = tensor.data
            self._copy = tensor.detach().clone() if written else None

    def restore(self) -> torch.Tensor:
        if isinstance(self._tensor, StandIn):
            keeper, name, value, layout = self._stored
            cell = self._cell() or Cell(keeper, name, value)
            cell.value = value
            if self._copy is not None and cell.bound is not None:
                cell.bound.copy_(self._copy)
            self._tensor.data = StandIn.of(cell, layout)
        else:
            self._tensor.data = self._data if self._copy is None else self._data.copy_(self._copy)
        return self._tensor
