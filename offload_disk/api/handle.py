"""The handle of an offloaded model or pipeline."""

import difflib
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from offload_disk.errors import ArgumentError, OffloadError
from offload_disk.integrations.pipelines import is_pipeline, models_of
from offload_disk.plan import Plan
from offload_disk.runtime import Component, Schedule, Stats, access

_ATTRIBUTE = "_offload_disk_handle"


class UnknownWeightError(ArgumentError, KeyError):
    __str__ = Exception.__str__  # KeyError would put the message in quotes


class Offload:
    """Made by `enable_group_offload`, and kept alive by its model or pipeline."""

    def __init__(self, target: Any, schedule: Schedule) -> None:
        self._target = target
        self._last_schedule = schedule
        self._closed = False

    @property
    def plan(self) -> Plan:
        """Each group's size and tier, the slots and the bytes per step. Prints as a table."""
        return self._schedule.current_plan()

    def stats(self) -> Stats:
        """What has been read, written and held so far, and which slow paths are in use."""
        return Stats.total([schedule.stats() for schedule in self._schedules()])

    def get(self, name: str) -> torch.Tensor:
        """A CPU copy of the weight with this `state_dict` key. In a pipeline, the component's name leads."""
        with self._locked():
            return access.read(self._find(name))

    def set(self, name: str, tensor: torch.Tensor) -> None:
        """Replace one weight's values."""
        self.update({name: tensor})

    def update(self, mapping: Mapping[str, torch.Tensor]) -> None:
        """Replace several weights' values, all or none, with one file and one sync for each component."""
        if not isinstance(mapping, Mapping):
            raise ArgumentError(f"update() takes a mapping of names to tensors, not {type(mapping).__name__}.")
        with self._locked():
            changes = [(self._find(name), tensor) for name, tensor in mapping.items()]
            for name, (weight, tensor) in zip(mapping, changes, strict=True):
                _check_replacement(name, weight, tensor)
            access.write(changes)

    def release(self) -> None:
        """Park an idle model: give back its residents and slots. The next call refills them."""
        for schedule in self._schedules():
            schedule.release()

    def close(self, restore: bool = False) -> None:
        """Free threads, files and buffers. The model is unusable afterwards, unless `restore` gives it CPU weights."""
        components = self._components()
        if is_pipeline(self._target):  # a component that another pipeline uses stays with that one
            components = {name: c for name, c in components.items() if not set(c.pipelines) - {self}}
        for schedule in self._schedules():
            closing = [c for c in dict.fromkeys(components.values()) if c.keeper.schedule is schedule]
            if closing:
                schedule.remove(closing, restore)
        for component in self._components().values():
            component.pipelines.discard(self)
        self._closed = True

    def __repr__(self) -> str:
        return f"<Offload of {type(self._target).__name__}{', closed' if self._closed else ''}>"

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of a pipeline has plain weights, and so no handle

    @property
    def _schedule(self) -> Schedule:
        return self._schedules()[0]

    def _components(self) -> dict[str, Component]:
        return {} if self._closed else open_components(self._target)

    def _schedules(self) -> list[Schedule]:
        schedules = list(dict.fromkeys(component.keeper.schedule for component in self._components().values()))
        self._last_schedule = schedules[0] if schedules else self._last_schedule
        return schedules or [self._last_schedule]

    def _locked(self) -> ExitStack:
        if not self._components():
            raise OffloadError("This offload has been closed.")
        with ExitStack() as locks:
            for schedule in self._schedules():
                locks.enter_context(schedule.lock)
            return locks.pop_all()

    def _find(self, name: str) -> torch.Tensor:
        models = {f"{prefix}." if prefix else "": model for prefix, model in models_of(self._target).items()}
        for prefix, model in models.items():
            if isinstance(name, str) and name.startswith(prefix):
                path, _, key = name.removeprefix(prefix).rpartition(".")
                try:
                    owner = model.get_submodule(path)
                except AttributeError:
                    continue
                if (weight := owner._parameters.get(key, owner._buffers.get(key))) is not None:
                    return weight
        known = [
            prefix + key
            for prefix, model in models.items()
            for key, _ in (
                *model.named_parameters(remove_duplicate=False),
                *model.named_buffers(remove_duplicate=False),
            )
        ]
        nearest = [key for key in known if key.endswith(f".{name}")] or difflib.get_close_matches(
            str(name), known, 1, 0
        )
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise UnknownWeightError(f"There is no weight named {name!r}.{hint}")


def _check_replacement(name: str, weight: torch.Tensor, tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta or tensor.layout != torch.strided:
        raise ArgumentError(f"The new value of {name} must be a dense tensor that has data.")
    if tensor.shape != weight.shape:
        raise ArgumentError(f"{name} has the shape {tuple(weight.shape)}, not {tuple(tensor.shape)}.")
    if tensor.dtype != weight.dtype:
        raise ArgumentError(f"{name} has the dtype {weight.dtype}, not {tensor.dtype}. Cast the new value first.")


def open_components(target: Any) -> dict[str, Component]:
    found = {name: Component.of(model) for name, model in models_of(target).items()}
    return {name: component for name, component in found.items() if component and not component.keeper.closed}


def offload_of(target: Any) -> Offload | None:
    """The handle of an offloaded model or pipeline, or None. A pipeline's model gives the pipeline's handle."""
    components = list(open_components(target).values())
    if not components:
        return None
    first = components[0]
    if is_pipeline(target):
        handle: Offload | None = vars(target).get(_ATTRIBUTE)
        if handle is None or handle._closed or handle._target is not target:
            handle = vars(target)[_ATTRIBUTE] = Offload(target, first.keeper.schedule)
        return handle
    handle = first.handle or next(iter(first.pipelines), None)
    if handle is None:
        handle = first.handle = Offload(first.module, first.keeper.schedule)
    return handle
