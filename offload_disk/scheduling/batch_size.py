"""How many requests share a read."""

from typing import Literal

from offload_disk.io.platform.memory import available_memory
from offload_disk.runtime import OffloadedModel

Together = int | Literal["auto"]

_FIRST_COUNT = 4
_MOST = 16
_WAITING = 0.2  # of a shared step, from which "auto" doubles the count
_ACTIVATIONS = 128  # a generous guess at what a call holds between two blocks, as a multiple of its inputs


class BatchSize:
    """A number stays as it is. "auto" grows while a step still waits for weights, and shrinks when memory runs out."""

    def __init__(self, count: Together, model: OffloadedModel) -> None:
        self.count = _FIRST_COUNT if count == "auto" else count
        self.has_stopped = False
        self._adapts = count == "auto"
        self._most = _MOST
        self._model = model

    def fitting(self, nbytes: int) -> int:
        """How many calls may enter a model together, if each has inputs of this size."""
        return (
            max(min(self.count, self._room_for(nbytes), self._model.calls_that_fit), 1) if self._adapts else self.count
        )

    def idle_seconds(self) -> float:
        return self._model.counters.idle_streaming.seconds

    def learn(self, calls: int, nbytes: int, idle: float, seconds: float) -> None:
        """From so many calls that went through a denoiser together."""
        if self._adapts and calls == self.count and idle >= _WAITING * seconds:
            self.count = max(min(2 * self.count, self._most, self._room_for(nbytes)), self.count)

    def shrink(self, running: int) -> bool:
        """Memory ran out with so many requests. Returns whether there will be fewer."""
        if self._adapts:
            self.count = self._most = max(min(self.count, running // 2), 1)
        return self._adapts

    def stop_sharing(self) -> None:
        self.count, self._adapts, self.has_stopped = 1, False, True

    def _room_for(self, nbytes: int) -> int:
        streams, held = self._model.streams, self._model.counters.device.now
        free = available_memory() if streams is None else streams.memory.available() + held // 2  # residents give way
        return free // max(_ACTIVATIONS * nbytes, 1)
