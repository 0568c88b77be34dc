"""Reads the arguments of a denoiser's call: what changes from step to step, and what the timestep will be next."""

import inspect
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from offload_disk.scheduling.fingerprints import Fingerprint, read_all
from offload_disk.scheduling.model import fingerprint_of
from offload_disk.scheduling.values import plain_tensors, size_of

HORIZON = 64  # timesteps that are precomputed at once
_REMEMBERED = 1024
_LARGEST_ARGUMENT = 64 << 20  # reading a larger one at each step would cost more than it could save
_CHANGES_UNTIL_VARYING = 2

Conversion = Callable[[torch.Tensor, torch.dtype], torch.Tensor]
_CONVERSIONS: tuple[Conversion, ...] = (
    lambda timestep, dtype: timestep.to(dtype),
    lambda timestep, dtype: timestep.to(dtype) / 1000,
    lambda timestep, dtype: (timestep / 1000).to(dtype),
    lambda timestep, dtype: ((1000 - timestep) / 1000).to(dtype),
    lambda timestep, dtype: (1000 - timestep.to(dtype)) / 1000,
    lambda timestep, dtype: (1 - timestep / 1000).to(dtype),
    lambda timestep, dtype: (timestep * 1000).to(dtype),
)
"""What pipelines do to their scheduler's timestep before they pass it."""


@dataclass(frozen=True)
class Pass:
    """One call of a denoiser."""

    varying: list[torch.Tensor]  # the latents, and whatever else is new at each step
    timesteps: list[torch.Tensor]
    conditions: Hashable  # the values of all other tensors
    step: Hashable  # the values of the timesteps


def steps_of(timesteps: Sequence[Sequence[torch.Tensor]]) -> list[Hashable]:
    """What `Pass.step` will be for each of these."""
    steps = [list(map(Fingerprint, step)) for step in timesteps]
    read_all(each for step in steps for each in step)
    return [tuple(each.values for each in step) for step in steps]


class PassReader:
    """Learns from one model's calls."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._names = list(inspect.signature(forward).parameters)[1:]
        self._varying = set(self._names[:1])
        self._seen: dict[str, deque[Hashable]] = {}
        self._changes: dict[str, int] = {}  # how many steps in a row brought a value that was never seen
        self._history: deque[tuple[Hashable, list[torch.Tensor]]] = deque(maxlen=_REMEMBERED)
        self.trusts_identity = True  # until a guess from it has been wrong
        self._latents: Callable[[], Any] = type(None)  # a weak reference to those of the last pass
        self._conditions = WeakIdKeyDictionary()  # the values of each condition's first tensor, when it was last read

    @property
    def last_step(self) -> Hashable:
        return self._history[-1][0] if self._history else None

    def read(self, args: Sequence[Any], kwargs: dict[str, Any], may_guess: bool) -> Pass:
        """If it `may_guess`, a guidance pass is recognized by the identity of its tensors, without waiting for them."""
        given = {**dict(zip(self._names, args, strict=False)), **kwargs}
        tensors = {name: found for name, item in given.items() if (found := plain_tensors(item))}
        timesteps = [tensor for name in tensors if _is_timestep(name) for tensor in tensors[name]]
        others = [name for name in tensors if not _is_timestep(name)]
        names = [name for name in others if name not in self._varying and size_of(given[name]) <= _LARGEST_ARGUMENT]
        latents = next((tensors[name][0] for name in others if name not in names), None)
        values = {name: self._conditions.get(tensors[name][0]) for name in names}
        if (
            may_guess
            and self.trusts_identity
            and latents is not None
            and self._latents() is latents
            and all(values.values())
        ):
            step = self.last_step
        else:
            steps, conditions = list(map(fingerprint_of, timesteps)), [fingerprint_of(given[name]) for name in names]
            read_all([*steps, *conditions])
            step = tuple(each.values for each in steps)
            values = {name: each.values for name, each in zip(names, conditions, strict=True)}
            self._conditions.update({tensors[name][0]: values[name] for name in names})
        self._latents = type(None) if latents is None else weakref.ref(latents)
        values = {name: each for name, each in values.items() if not self._keeps_changing(name, each, step)}
        varying = [tensor for name in others if name not in values for tensor in tensors[name]]
        return Pass(varying, timesteps, tuple(values.items()), step)

    def remember(self, call: Pass) -> None:
        if call.step != self.last_step and sum(timestep.numel() for timestep in call.timesteps) <= _REMEMBERED:
            self._history.append((call.step, [timestep.clone() for timestep in call.timesteps]))

    def later_timesteps(self, call: Pass, schedules: Sequence[torch.Tensor]) -> list[list[torch.Tensor]] | None:
        """For each later step, what `call.timesteps` will be: by a scheduler, else as in an earlier generation.

        None if neither knows this timestep.
        """
        laters = [_from_schedules(timestep, schedules) for timestep in call.timesteps]
        if laters and all(later is not None for later in laters):
            return [list(step) for step in zip(*laters, strict=False)]
        steps = [step for step, _ in self._history]
        if call.step not in steps[:-1]:
            return None
        start = len(steps) - 1 - steps[-2::-1].index(call.step)
        return [timesteps for step, timesteps in islice(self._history, start, start + HORIZON) if step != call.step]

    def _keeps_changing(self, name: str, values: Hashable, step: Hashable) -> bool:
        seen = self._seen.setdefault(name, deque(maxlen=HORIZON))
        if values in seen:
            self._changes[name] = 0
            return False
        self._changes[name] = self._changes.get(name, 0) + (step != self.last_step and bool(seen))
        seen.append(values)
        if self._changes[name] >= _CHANGES_UNTIL_VARYING:
            self._varying.add(name)
        return name in self._varying


def _is_timestep(name: str) -> bool:
    return "timestep" in name or name in ("t", "sigma")


def _from_schedules(timestep: torch.Tensor, schedules: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
    """Its largest value is taken for the step's, and any other, such as a given frame's zero, to stay."""
    if not timestep.numel():
        return None
    now = timestep.max()
    for schedule in schedules:
        for convert in _CONVERSIONS:
            values = convert(schedule.to(timestep.device).flatten(), timestep.dtype)
            if values.dtype == timestep.dtype and (places := (values == now).nonzero().flatten().tolist()):
                later = values[places[0] + 1 :][:HORIZON]
                return [torch.where(timestep == now, value, timestep) for value in later]
    return None
