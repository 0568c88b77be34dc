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
_LIKELY_BYTES = 1 << 20  # at least. CLIP's hidden states take about as much.
_LIKELY_SHARE = 256  # of the model's size, reserved until a result is seen. T5's two prompts take a quarter of that.
_MOST_RESULTS = 16


class EncoderResults:
    """They rest in RAM, and are all of one state of the model."""

    def __init__(self, model: SharedModel, spare_bytes: Callable[[], int | None]) -> None:
        """`spare_bytes` is what the host's budget leaves for this model's results, if there is a budget."""
        self.answered = 0  # calls
        self.cache = ResultCache()
        self._model = model
        self._spare_bytes = spare_bytes
        self._state: Fingerprint | None = None
        self._is_set_up = False

    @property
    def claimed_bytes(self) -> int:
        return max(self.cache.nbytes, self._model.offloaded.reserved.output_bytes)

    def guess(self) -> None:
        """Reserve room before the residents take all of it."""
        offloaded = self._model.offloaded
        if offloaded.streams_weights and self._model.savings.reuse_results and not self.claimed_bytes:
            self._reserve(max(offloaded.nbytes // _LIKELY_SHARE, _LIKELY_BYTES))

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
                self.cache.add(key, copy := HostCopy(result, model.offloaded.nbytes // _SHARE), copy.nbytes)
                # A negative prompt may follow. If the new plan has no room after all, it trims the results.
                if 2 * copy.nbytes > self._room() and self._reserve(2 * copy.nbytes):
                    return result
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

    def _reserve(self, nbytes: int) -> bool:
        """Returns whether a new plan is to come."""
        offloaded = self._model.offloaded
        nbytes = min(nbytes, offloaded.nbytes // _SHARE)
        if grows := nbytes > offloaded.reserved.output_bytes and self._spare_bytes() is not None:
            offloaded.reserve(offloaded.reserved._replace(output_bytes=nbytes))
        return grows

    def _room(self) -> int:
        room, spare = self._model.offloaded.nbytes // _SHARE, self._spare_bytes()
        return room if spare is None else min(room, spare)
