"""The stored, immutable value of a weight."""

from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise

import torch

from offload_disk.runtime.transfer.streams import stream_module
from offload_disk.store import Extent, Memory, Original, alignment_offset_of
from offload_disk.store.copies import CPU, allocate, copy_at, move


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """The tensor in `extent` after `casts`. On the CPU its address modulo 64 is `alignment_offset`."""

    extent: Extent
    alignment_offset: int
    casts: tuple[torch.dtype, ...] = ()
    content: object = field(default_factory=object)  # identifies the stored numbers, also after they move

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Value":
        """The value of a plain tensor. On the CPU it shares the tensor's memory."""
        return cls(Extent.of(move(tensor.detach(), CPU)), alignment_offset_of(tensor))

    @property
    def dtype(self) -> torch.dtype:
        return self.casts[-1] if self.casts else self.extent.dtype

    @property
    def nbytes(self) -> int:
        return self.extent.nbytes // self.extent.dtype.itemsize * self.dtype.itemsize

    @property
    def in_memory(self) -> bool:
        return isinstance(self.extent.source, Memory)

    @property
    def in_checkpoint(self) -> bool:
        return not isinstance(self.extent.source, Memory) and not self.extent.source.spilled

    @property
    def lossy_casts(self) -> tuple[torch.dtype, ...]:
        """The casts up to the last one that loses bits. Those are worth storing; the rest only widen."""
        steps = enumerate(pairwise((self.extent.dtype, *self.casts)), 1)
        return self.casts[: max((count for count, (old, new) in steps if not holds(new, old)), default=0)]

    @property
    def original(self) -> Original:
        """What a compressed copy of it would be made from."""
        return Original(self.extent, self.lossy_casts)

    def narrowed_extent(self) -> Extent:
        """The extent, with the length that it will have once the lossy casts are stored."""
        if not (casts := self.casts and self.lossy_casts):
            return self.extent
        length = self.extent.nbytes // self.extent.dtype.itemsize * casts[-1].itemsize
        return replace(self.extent, length=length, encoding=None)

    def has_layout_of(self, other: "Value") -> bool:
        own, its = ((v.dtype, v.extent.shape, v.extent.strides, v.alignment_offset) for v in (self, other))
        return own == its

    def cast(self, dtype: torch.dtype) -> "Value":
        """This value after `.to(dtype)`. A round trip through wider types cancels out."""
        path = (self.extent.dtype, *self.casts)
        for index, earlier in enumerate(path):
            if earlier == dtype and all(holds(later, dtype) for later in path[index:]):
                return replace(self, alignment_offset=0, casts=self.casts[:index])
        return replace(self, alignment_offset=0, casts=(*self.casts, dtype))

    def moved_to(self, extent: Extent) -> "Value":
        return replace(self, extent=extent)

    def stored_as(self, extent: Extent) -> "Value":
        """This value once `extent` holds its tensor after the lossy casts."""
        casts = self.lossy_casts
        return Value(extent, 0, self.casts[len(casts) :]) if casts else self.moved_to(extent)

    def finish(self, stored: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Turn the stored tensor into this value on `device`. Returns `stored` itself if nothing is left to do."""
        tensor = move(stored, device)
        for dtype in self.casts:
            tensor = tensor.to(dtype)
        # A device with streams aligns every weight, wherever it lay in its file.
        if alignment_offset_of(tensor) != self.alignment_offset and tensor.is_cpu and stream_module(device) is None:
            return copy_at(tensor, self.alignment_offset)
        return tensor

    def blank(self, device: torch.device) -> torch.Tensor:
        """Uninitialized memory with this value's layout."""
        return allocate(self.extent.shape, self.extent.strides, self.dtype, self.alignment_offset, device)


@cache
def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of the floating type `narrow` is a value of `wide`."""
    if wide == narrow:
        return True
    outer, inner = torch.finfo(wide), torch.finfo(narrow)
    covers = outer.eps <= inner.eps and outer.max >= inner.max and outer.tiny * outer.eps <= inner.tiny * inner.eps
    return wide.itemsize > narrow.itemsize and covers
