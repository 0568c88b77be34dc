"""Answers an encoder's call from the result of an earlier one with the same arguments."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from offload_disk.scheduling.fingerprints import Fingerprint
from offload_disk.scheduling.model import SharedModel
from offload_disk.scheduling.modes import RandomState
from offload_disk.scheduling.results import ResultCache
from offload_disk.scheduling.values import Arguments, HostCopy

_SHARE = 16  # the results take at most the model's size over this
_MOST_RESULTS = 16


class EncoderResults:
    """They rest in RAM, and are all of one state of the model."""

    def __init__(self, model: SharedModel, spare_bytes: Callable[[], int | None]) -> None:
        """`spare_bytes` is what the host's budget leaves, if there is one."""
        self.answered = 0  # calls
        self.cache = ResultCache()
        self._model = model
        self._spare_bytes = spare_bytes
        self._state: Fingerprint | None = None
        self._is_set_up = False

    def call(self, arguments: Arguments, run: Callable[[], Any]) -> Any:
        model, device = self._model, self._model.offloaded.device
        if model.why_not_this_call(arguments) or model.why_not_pure():
            return run()
        self._drop_outdated()
        key, random = Fingerprint(arguments, model.modes()), RandomState(device)
        if (known := self.cache.get(key)) is not None:
            model.offloaded.counters.results_reused += 1
            self.answered += 1
            return known.copy()
        result = run()
        # One call may set things up, as transformers does to collect hidden states. Any other change is state.
        changed = self._drop_outdated()
        keeps_state, self._is_set_up = changed and self._is_set_up, changed or self._is_set_up
        if not keeps_state and random == RandomState(device) and key == Fingerprint(arguments, model.modes()):
            with suppress(pickle.PicklingError):
                self.cache.add(key, copy := HostCopy(result, self._room()), copy.nbytes)
        self.trim()
        return result

    def trim(self) -> None:
        self.cache.generation += 1
        self.cache.shrink_to(self._room(), _MOST_RESULTS)

    def release(self) -> None:
        self._state = None
        self.cache.keep_only()

    def _drop_outdated(self) -> bool:
        """Returns whether the model has changed."""
        if changed := (state := self._model.fingerprint()) != self._state:
            self._state = state
            self.cache.keep_only()
        return changed

    def _room(self) -> int:
        room, spare = self._model.offloaded.nbytes // _SHARE, self._spare_bytes()
        return room if spare is None else min(room, spare + self.cache.nbytes)
