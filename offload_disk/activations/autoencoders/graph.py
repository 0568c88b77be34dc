"""Values that are held, or still to be computed, as strips of rows."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offload_disk.activations.autoencoders.rules import Window, aten
from offload_disk.activations.fakes import HOST
from offload_disk.errors import OffloadError

_serials = itertools.count()


class Shares(NamedTuple):
    """How a budget is divided, in bytes."""

    small: int
    """A tensor up to this size is not worth cutting."""
    strip: int
    """A strip of the largest tensor. About six are live at once."""
    pending: int
    """The copies of weights, and the halos, of the operators that are not computed yet."""
    held: int
    """Those, and the computed values that stay on the device."""
    scores: int
    """One attention's scores."""

    @classmethod
    def of(cls, budget: int) -> "Shares":
        return cls(budget // 128, max(budget // 32, 1), budget // 2, budget * 3 // 4, budget // 8)


@dataclass(eq=False)
class Strip:
    start: int
    stop: int
    tensor: Tensor


@dataclass(eq=False)
class Node:
    """One value. It is *pending* while it has `compute`, and *stored* once `strips` holds all its rows."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    window: Window
    inputs: list["Node"] = field(default_factory=list)
    compute: Callable[[list[Tensor], int, int], Any] | None = None
    """Given the rows that `window` needs of each input, returns the rows from a start to a stop."""
    overhead: int = 0
    """The bytes that it takes while it is pending."""
    is_costly: bool = False
    """It must not be computed twice."""
    strips: deque[Strip] = field(default_factory=deque)
    done: int = 0
    """The rows before this one have been computed."""
    serial: int = field(default_factory=lambda: next(_serials))

    @classmethod
    def of(cls, tensor: Tensor, axis: int) -> "Node":
        height = tensor.shape[axis]
        strips = deque([Strip(0, height, tensor)])
        return cls(tensor.shape, tensor.dtype, tensor.device, Window(axis), strips=strips, done=height)

    @property
    def axis(self) -> int:
        return self.window.axis

    @property
    def height(self) -> int:
        return self.shape[self.axis]

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def rows(self, start: int, stop: int) -> Tensor:
        """These rows, on the value's device. They may share memory with a strip, so they must not be written."""
        parts = []
        for strip in self.strips:
            if (first := max(start, strip.start)) < (last := min(stop, strip.stop)):
                part = strip.tensor
                if last - first < strip.stop - strip.start:
                    part = part.narrow(self.axis, first - strip.start, last - first)
                parts.append(part if part.device == self.device else aten._to_copy(part, device=self.device))
        if sum(part.shape[self.axis] for part in parts) != stop - start:
            raise OffloadError("This tensor is left from an autoencoder's call that failed, and has no value.")
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.axis)

    def release(self, row: int) -> None:
        """Free the rows before this one. A halo is copied out of its strip, so that the rest of the strip is freed."""
        while self.strips and self.strips[0].stop <= row:
            self.strips.popleft()
        if self.compute and self.strips and row - (strip := self.strips[0]).start >= strip.stop - row:
            self.strips[0] = Strip(row, strip.stop, self.rows(row, strip.stop).clone())


def with_ancestors(nodes: Iterable[Node]) -> list[Node]:
    """The nodes and all that they are computed from, inputs first."""
    found = set(stack := list(nodes))
    while stack:
        new = set(stack.pop().inputs) - found
        found |= new
        stack += new
    return sorted(found, key=lambda node: node.serial)


class Store:
    """Leaves stored strips on their device up to `limit` bytes, and moves the others to RAM.

    Those that came first stay. A decoder reads its caches in a cycle, where evicting the oldest would miss every time.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._reserved = limit, 0
        self._on_device: weakref.WeakKeyDictionary[Strip, int] = weakref.WeakKeyDictionary()

    def add(self, strip: Strip) -> None:
        if strip.tensor.device != HOST:
            self._on_device[strip] = strip.tensor.nbytes
            self.reserve(self._reserved)

    def reserve(self, nbytes: int) -> None:
        """Leave this much of the limit to other uses, in place of what was reserved before."""
        self._reserved = nbytes
        excess = sum(self._on_device.values()) + nbytes - self._limit
        while excess > 0 and self._on_device:
            strip, freed = self._on_device.popitem()
            strip.tensor = aten._to_copy(strip.tensor, device=HOST)
            excess -= freed
