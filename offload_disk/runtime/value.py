"""What a stand-in stands for.

A `Value` is an immutable tensor at rest. A `Cell` plays the part of a storage: stand-ins that would share memory
in the plain model share a cell, and an in-place write gives the cell a new value.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch

from offload_disk.store import CPU_ALIGNMENT, Extent, Memory, phase_of, span
from offload_disk.store import extent as extents

if TYPE_CHECKING:
    from offload_disk.runtime.keeper import Keeper

CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """The tensor in `extent`, taken through `casts`, at an address of `phase`."""

    extent: Extent
    phase: int
    casts: tuple[torch.dtype, ...] = ()
    as_stored: bool = field(init=False)  # the stored bytes can be used where they land

    def __post_init__(self) -> None:
        source = self.extent.source
        landing = self.extent.offset + (phase_of(source.data) if isinstance(source, Memory) else 0)
        object.__setattr__(self, "as_stored", not self.casts and landing % CPU_ALIGNMENT == self.phase)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Value":
        """The value of a plain tensor. On the CPU it shares the tensor's memory."""
        return cls(Extent.of(move(tensor.detach(), CPU)), phase_of(tensor))

    @property
    def dtype(self) -> torch.dtype:
        return self.casts[-1] if self.casts else self.extent.dtype

    @property
    def nbytes(self) -> int:
        return self.extent.length // self.extent.dtype.itemsize * self.dtype.itemsize

    @property
    def in_memory(self) -> bool:
        return isinstance(self.extent.source, Memory)

    @property
    def lossy_casts(self) -> tuple[torch.dtype, ...]:
        """The casts up to the last one that loses bits. Those are worth storing; the rest only widen."""
        steps = enumerate(pairwise((self.extent.dtype, *self.casts)), 1)
        return self.casts[: max((count for count, (old, new) in steps if not holds(new, old)), default=0)]

    def cast(self, dtype: torch.dtype) -> "Value":
        """This value after `.to(dtype)`. A round trip through wider types cancels out."""
        path = (self.extent.dtype, *self.casts)
        for index, earlier in enumerate(path):
            if earlier == dtype and all(holds(later, dtype) for later in path[index:]):
                return Value(self.extent, 0, self.casts[:index])
        return Value(self.extent, 0, (*self.casts, dtype))

    def moved_to(self, extent: Extent) -> "Value":
        return replace(self, extent=extent)

    def arrive(self, stored: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Turn the stored tensor into this value on `device`. Returns `stored` itself if nothing is left to do."""
        tensor = move(stored, device)
        for dtype in self.casts:
            tensor = tensor.to(dtype)
        if device.type == "cpu" and phase_of(tensor) != self.phase:
            return copy_at(tensor, self.phase)
        return tensor

    def blank(self, device: torch.device) -> torch.Tensor:
        """Unset memory with this value's layout."""
        return allocate(self.extent.shape, self.extent.strides, self.dtype, self.phase, device)


class Cell:
    """A weight's current value. While its group runs or a view of it is kept, `bound` is the tensor that holds it."""

    __slots__ = ("__weakref__", "bound", "edits", "keeper", "name", "sharers", "value")

    def __init__(self, keeper: "Keeper", name: str, value: Value) -> None:
        self.keeper = keeper
        self.name = name
        self.value = value
        self.edits = 0  # `value` also changes when the same bytes move
        self.bound: torch.Tensor | None = None
        self.sharers: WeakSet[object] | None = None  # all that rely on the bytes of `value`, if others do
        keeper.cells.add(self)

    def share_with(self, other: object) -> WeakSet[object]:
        """While `other` lives, no `forward` gets the value's own RAM, where it could write."""
        self.sharers = self.sharers or WeakSet([self])
        self.sharers.add(other)
        return self.sharers


@contextmanager
def plain_mode() -> Iterator[None]:
    """Make ordinary tensors whatever the caller's mode: an inference tensor has no version to reveal a write."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@cache
def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of the floating type `narrow` is a value of `wide`."""
    if wide == narrow:
        return True
    outer, inner = torch.finfo(wide), torch.finfo(narrow)
    covers = outer.eps <= inner.eps and outer.max >= inner.max and outer.tiny * outer.eps <= inner.tiny * inner.eps
    return wide.itemsize > narrow.itemsize and covers


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """All the elements from a tensor's first to its last, in memory order."""
    return tensor.as_strided((span(tensor.shape, tensor.stride(), tensor.dtype) // tensor.element_size(),), (1,))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill their span exactly once, so that `.to()` keeps the strides."""
    return extents.is_dense(tensor.shape, tensor.stride())


def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor.to(device)` that keeps the strides even of a tensor with gaps."""
    if tensor.device == device:
        return tensor
    if is_dense(tensor):
        return tensor.to(device)
    return flat(tensor).to(device).as_strided(tensor.shape, tensor.stride())


def allocate(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, phase: int, device: torch.device
) -> torch.Tensor:
    """An unset tensor that covers its whole storage and, on the CPU, starts at `phase`."""
    if device.type != "cpu" or phase == 0:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    end = phase + span(shape, strides, dtype)
    storage = torch.empty(end, dtype=torch.uint8, device=device).untyped_storage()[phase:end]
    storage._is_anonymous = True
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


def copy_at(tensor: torch.Tensor, phase: int) -> torch.Tensor:
    copy = allocate(tuple(tensor.shape), tensor.stride(), tensor.dtype, phase, tensor.device)
    flat(copy).copy_(flat(tensor.detach()))
    return copy


def is_wrapper(tensor: object) -> bool:
    """Whether it is made of inner tensors, as torchao's and quanto's weights are."""
    return isinstance(tensor, torch.Tensor) and hasattr(tensor, "__tensor_flatten__")


def map_inner(wrapper: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """A new wrapper around what `function` makes of each inner tensor."""
    names, context = wrapper.__tensor_flatten__()
    inner = {name: function(getattr(wrapper, name)) for name in names}
    return type(wrapper).__tensor_unflatten__(inner, context, wrapper.size(), wrapper.stride())


def is_borrowed(tensor: torch.Tensor) -> bool:
    """Whether a CPU tensor may lie in a mapped file, where truncating the file would kill the process."""
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.numel() == 0:
        return False
    storage = tensor.untyped_storage()
    return not storage.resizable() and not hasattr(storage, "_is_anonymous")
