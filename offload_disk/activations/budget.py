"""Keeps an offloaded model's calls within `max_activation_memory`, and repeats one that runs out of memory."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import nn

from offload_disk.activations.choosing import Choice, Method, Room, choose
from offload_disk.activations.global_caches import cleaning_global_caches
from offload_disk.activations.repeating import CallState, ModelState, is_out_of_memory
from offload_disk.activations.trees import map_leaves, tensors_in
from offload_disk.plan import format_size
from offload_disk.runtime import Budget, OffloadedModel
from offload_disk.runtime.errors import DeviceMemoryError

_MOST_BYTES_PER_VALUE, _MOST_BYTES_PER_TOKEN = 128 << 10, 1 << 20
"""More than any model takes for an element of its inputs. A call that fits by this measure is not predicted."""
_AFTER_RUNNING_OUT = 0.75  # of the peak that did not fit
_NEARLY = 1.25
_REMEMBERED = 256

Run = Callable[[Any, Sequence[Any], dict[str, Any]], Any]
"""Makes a call, in these chunks or, for None, as it is."""


_used: ContextVar[dict[str, str] | None] = ContextVar("used", default=None)


@contextmanager
def recording_chunks() -> Iterator[dict[str, str]]:
    """Collects, by the name of the model, the chunks in which this thread's calls were last computed."""
    token = _used.set(used := dict[str, str]())
    try:
        yield used
    finally:
        _used.reset(token)


class Libraries(Protocol):
    """What must be known of the libraries that built a model."""

    @property
    def attention_backends(self) -> AbstractContextManager[None]:
        """Inside it, the libraries' attention kernels are `chunkable`."""

    def has_step_cache(self, model: nn.Module) -> bool: ...

    def has_foreign_processor(self, module: nn.Module) -> bool: ...


class ActivationBudget:
    """For one model. Each shape of call is predicted once, so a later call costs one look-up."""

    def __init__(self, offloaded: OffloadedModel, budget: Budget, libraries: Libraries) -> None:
        self.last: dict[str, Choice] = {}
        """By the entry point through which the model was called."""
        self.copied_weights = 0
        """The bytes of weights that a chunked block keeps among its activations."""
        self._offloaded, self._budget, self._libraries = offloaded, budget, libraries
        self._choices: dict[tuple[Hashable, tuple[int, ...]], tuple[Choice, Room]] = {}
        self._state: ModelState | None = None
        self._untried: set[Hashable] = set()
        """The calls that ran out of memory, and have not yet been made in their smaller chunks."""

    def forget(self) -> None:
        """A caller may release the model before it tries again, which must not bring back the chunks that failed."""
        self._state = None
        self._choices = {key: each for key, each in self._choices.items() if key in self._untried}

    def choice(self, entry: str, method: Method, args: Sequence[Any], kwargs: dict[str, Any]) -> Choice:
        """Also tells the scheduler how many such calls fit side by side."""
        key = _key(entry, args, kwargs)
        if key not in self._choices or self._has_more_room_now(*self._choices[key]):
            room = self._room()
            if not room.device:  # The weights do not fit, which the runtime will say.
                return Choice()
            made = self._without_predicting(key, args, kwargs, room) or self._choose(method, args, kwargs, room)
            if len(self._choices) >= _REMEMBERED:
                del self._choices[next(iter(self._choices))]
            self._choices[key] = made, room
        choice, room = self._choices[key]
        held = choice.peak.between_blocks if choice.peak else 0
        spare = max(room.device - choice.peak.device, 0) if choice.peak else 0
        self._offloaded.calls_that_fit = 1 + spare // held if held else sys.maxsize
        return choice

    def call(self, entry: str, method: Method, run: Run, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make a thread's outermost call into the model."""
        offloaded = self._offloaded
        # When calls that share a read run out of memory, the scheduler tries again with fewer.
        may_retry = self._budget == "auto" and not offloaded.is_running and offloaded.calls_together == 1
        before = CallState(self._model_state(), offloaded.device, args, kwargs) if may_retry else None
        while True:
            choice = self.last[entry] = self.choice(entry, method, args, kwargs)
            if self._untried:
                self._untried.discard(_key(entry, args, kwargs))
            if not offloaded.is_running:
                self._reserve(choice)
            if choice.chunks is not None and (used := _used.get()) is not None:
                used[f"{offloaded.settings.name}.{entry}".rstrip(".")] = str(choice.chunks)
            try:
                return run(choice.chunks, args, kwargs)
            except (RuntimeError, MemoryError) as error:
                if before is None or not is_out_of_memory(error):
                    raise
                drops_residents = getattr(error, "holds_less", False) and offloaded.has_device_residents
                if not drops_residents and not self._shrink(entry, method, args, kwargs):
                    raise
                if isinstance(error, DeviceMemoryError):
                    error.holds_less = True
                if self._libraries.has_step_cache(offloaded.module) or not before.restore():
                    raise
            offloaded.empty_cache()  # Only now has the traceback let go of the activations.

    def _model_state(self) -> ModelState:
        state = self._state if self._state and self._state.is_current() else ModelState(self._offloaded.module)
        # It keeps the attributes' old values alive, which is worth it only for a model that is called at every step.
        self._state = state if self._offloaded.settings.is_denoiser and not torch.is_grad_enabled() else None
        return state

    def _room(self) -> Room:
        device, host = self._offloaded.room_for_activations()
        return Room(self._budget if isinstance(self._budget, int) else device, host)

    def _has_more_room_now(self, choice: Choice, room: Room) -> bool:
        """Another program may have had the memory when nothing seemed to fit."""
        return choice.exceeds(room) and self._room().device > room.device * _NEARLY

    def _reserve(self, choice: Choice) -> None:
        if (peak := choice.peak) is None:
            return self._offloaded.reserve_activations(None, 0)
        together = self._offloaded.calls_together
        self._offloaded.reserve_activations(peak.device + (together - 1) * peak.between_blocks, peak.host)

    def _without_predicting(
        self, key: tuple[Hashable, tuple[int, ...]], args: Sequence[Any], kwargs: dict[str, Any], room: Room
    ) -> Choice | None:
        """For a small call, and for one that is nearly an earlier one, as each of a language model's is."""
        bounds = (
            each.numel() * (_MOST_BYTES_PER_VALUE if each.is_floating_point() else _MOST_BYTES_PER_TOKEN)
            for each in tensors_in((args, kwargs))
        )
        if sum(bounds) <= room.device:
            return Choice()
        for (kind, sizes), (choice, _) in self._choices.items():
            if kind == key[0] and choice.chunks is None:
                growth = max((new / max(old, 1) for old, new in zip(sizes, key[1], strict=True)), default=1.0)
                if choice.why_unknown:
                    return choice
                if choice.peak and 1 / _NEARLY <= growth <= _NEARLY:  # Attention grows with the square at worst.
                    peak = replace(choice.peak, device=int(choice.peak.device * max(growth, 1) ** 2))
                    return Choice(None, peak, peak) if peak.device <= room.device else None
        return None

    def _predicted(self, method: Method, args: Sequence[Any], kwargs: dict[str, Any], room: Room) -> Choice:
        def predict(args: Sequence[Any], kwargs: dict[str, Any], chunks: Any) -> Any:
            peak = method.predict(args, kwargs, chunks)
            return replace(peak, device=peak.device + (self.copied_weights if chunks else 0))

        with self._libraries.attention_backends, cleaning_global_caches(self._offloaded.module):
            return choose(method._replace(predict=predict), args, kwargs, room)

    def _choose(self, method: Method, args: Sequence[Any], kwargs: dict[str, Any], room: Room) -> Choice:
        choice, name = self._predicted(method, args, kwargs, room), self._offloaded.settings.name
        if choice.why_unknown and (self._budget != "auto" or choice.plain):
            choice = replace(choice, chunks=method.guess(room))
            self._offloaded.fallbacks.note(
                f"prediction of {name}",
                f"The activations of {name} cannot be predicted ({choice.why_unknown}). It is computed in chunks, "
                "and may exceed max_activation_memory.",
            )
        elif choice.peak and choice.exceeds(room):
            self._offloaded.fallbacks.note(
                f"activations of {name}",
                f"The activations of {name} take {format_size(choice.peak.device)} even in the smallest chunks, "
                f"and max_activation_memory allows {format_size(room.device)}. Try a smaller size.",
            )
        elif choice.peak and choice.peak.host > room.host:
            self._offloaded.fallbacks.note(
                f"activations of {name}",
                f"The activations of {name} need {format_size(choice.peak.host)} of RAM, and max_host_memory leaves "
                f"{format_size(room.host)}. Try a smaller size, or tile the VAE.",
            )
        return choice

    def _shrink(self, entry: str, method: Method, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Choose smaller chunks for this call from now on. Returns whether there are any."""
        if (key := _key(entry, args, kwargs)) not in self._choices:
            return False
        failed, room = self._choices[key]
        position = -1 if failed.chunks is None else method.ladder.index(failed.chunks)
        if not (rest := method.ladder[position + 1 :]):
            return False
        known = failed.peak or self._predicted(method, args, kwargs, room._replace(device=sys.maxsize)).peak
        if known is None:
            choice = replace(failed, chunks=method._replace(ladder=rest).guess(room))
        else:
            room = room._replace(device=int(known.device * _AFTER_RUNNING_OUT))
            choice = self._predicted(method._replace(ladder=rest), args, kwargs, room)
            if choice.peak is None or choice.peak.device >= known.device:
                return False
        self._choices[key] = choice, room._replace(device=choice.peak.device if choice.peak else 0)
        self._untried.add(key)
        name = self._offloaded.settings.name
        self._offloaded.fallbacks.note(
            f"memory of {name}", f"{name} ran out of memory, so such calls are now computed in smaller chunks."
        )
        return True


def _key(entry: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Hashable, tuple[int, ...]]:
    """The kind of call, and the lengths of its tensors' axes. Numbers are left out, since a timestep may be one."""
    flags: list[bool] = []
    map_leaves(flags.append, (args, kwargs), bool)
    tensors = tensors_in((args, kwargs))
    kind = entry, tuple(flags), tuple((each.dtype, each.ndim) for each in tensors), torch.is_grad_enabled()
    return kind, tuple(each.numel() for each in tensors)
