"""The methods of an offloaded model that act on all its weights: `load_state_dict`, `to` and others."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from offload_disk.errors import OffloadError
from offload_disk.runtime.model.component import Component
from offload_disk.runtime.model.transaction import all_or_nothing
from offload_disk.runtime.tensors.offloaded_tensor import OffloadedTensor

Convert = Callable[[torch.Tensor], torch.Tensor]
Method = Callable[..., Any]


class Planner(Protocol):
    """What these methods need of the session."""

    def update_plan(self) -> None:
        """Update the plan for what has changed, or raise if that cannot be stored."""

    def release(self) -> None: ...

    def let_go(self, component: Component) -> None:
        """Stop offloading the component, and make it a plain model."""


def load_state_dict(component: Component, planner: Planner, method: Method, *args: Any, **kwargs: Any) -> Any:
    state: Mapping[str, Any] = args[0] if args else kwargs.get("state_dict", {})
    table = component.table
    with _stored_or_undone(component, planner, written=state):
        if table.spills and isinstance(state, Mapping) and not kwargs.get("assign", len(args) > 2 and args[2]):
            table.store.check_space(sum(part.nbytes for part in component.parts if part.weight and part.name in state))
        earlier = table.refusal
        try:
            result = method(*args, **kwargs)
        except RuntimeError:
            if table.refusal is not None and table.refusal is not earlier:
                raise table.refusal from None  # torch has folded this error into a message of its own
            raise
    table.stale_aliases.supersede(state)
    return result


def replicate(component: Component, planner: Planner, method: Method) -> Any:
    """Refuse `DataParallel`: a replica would have the original's hooks, and so would run the original."""
    raise OffloadError(
        f"{component.settings.name} is offloaded, so DataParallel cannot copy it. Start a process for each device."
    )


def apply(component: Component, planner: Planner, method: Method, fn: Convert, *args: Any, **kwargs: Any) -> Any:
    device = component.table.device
    probes = [torch.empty(0, dtype=dtype, device=device) for dtype in (torch.float32, torch.float16)]
    results = [fn(probe) for probe in probes]
    target = results[0].device
    if target.type == "meta":
        return _drop(component, planner, method, fn, *args, **kwargs)
    if target != device:
        if target.type != "cpu":
            raise OffloadError(
                f"{component.settings.name} is offloaded for {device} and cannot move to {target}. "
                f"Call close(restore=True), then move it or offload it for {target}."
            )
        planner.release()
        fn = _cast_only(results[0].dtype if results[0].dtype == results[1].dtype else None)
    elif _only_copies(fn, device):
        return component.module
    with _stored_or_undone(component, planner, written=()):
        return method(fn, *args, **kwargs)


def _only_copies(fn: Convert, device: torch.device) -> bool:
    """Whether `fn` only copies tensors, as `to("cpu:0")` does. `ComponentsManager` calls that before each call."""
    for dtype in (torch.float32, torch.float16):
        probe = torch.arange(16, dtype=dtype, device=device).view(2, 2, 2, 2)
        result = fn(probe)
        if result is probe or (result.dtype, result.stride()) != (dtype, probe.stride()) or not result.equal(probe):
            return False
    return True


def _drop(component: Component, planner: Planner, method: Method, fn: Convert, *args: Any, **kwargs: Any) -> Any:
    """Handle `to("meta")`: read nothing, and leave a plain model without data."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        return fn(tensor._meta() if isinstance(tensor, OffloadedTensor) else tensor)

    with component.table.locked():
        if component.table.closed:
            return method(convert, *args, **kwargs)
        planner.release()
        result = method(convert, *args, **kwargs)
        planner.let_go(component)
        return result


def _cast_only(dtype: torch.dtype | None) -> Convert:
    return lambda tensor: tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor


@contextmanager
def _stored_or_undone(component: Component, planner: Planner, written: Container[str]) -> Iterator[None]:
    """Store what the block changes. If the store refuses, put every weight back. `written` names in-place targets."""
    table = component.table
    with table.locked():
        component.require_open()
        if table.lock.calls:  # layerwise casting does this around every call
            yield
            return
        parts = component.take_inventory().parts
        try:
            with all_or_nothing((part.tensor, part.name in written) for part in parts):
                yield
                table.note_change(moved=True)
                planner.update_plan()
        except (OffloadError, KeyboardInterrupt):
            for part in parts:
                part.holder[part.key] = part.tensor
            table.note_change(moved=True)
            raise
