"""An extent says where one weight's bytes are, and how to see them as a tensor again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from offload_disk.codec import Encoding
from offload_disk.store.source import SourceFile

CPU_ALIGNMENT = 64
"""What torch's CPU allocator aligns to. Kernels choose their path, and so their bits, by the address modulo this."""


@dataclass(frozen=True, eq=False)
class Memory:
    """Bytes that are in no file."""

    data: torch.Tensor  # uint8, one dimension
    pinned: bool = False


@dataclass(frozen=True, eq=False)
class Extent:
    """One tensor's bytes in memory order, from its first element to its last. Compared by identity."""

    source: SourceFile | Memory
    offset: int
    length: int  # as stored
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment_offset: int  # the address modulo CPU_ALIGNMENT that the tensor has in the plain model
    encoding: Encoding | None = None  # if the stored bytes are compressed, which they are only in a file

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Extent":
        """The extent of a plain tensor where it lies. Shares its memory."""
        tensor = tensor.resolve_conj().resolve_neg()  # copies only a lazy view, whose bytes are not its values
        data = bytes_of(tensor)
        layout = tensor.dtype, tuple(tensor.shape), tuple(tensor.stride())
        return cls(Memory(data), 0, data.numel(), *layout, alignment_offset_of(tensor))

    @property
    def nbytes(self) -> int:
        """Of the tensor, once it is decoded."""
        return self.length if self.encoding is None else self.encoding.numel * self.dtype.itemsize

    @property
    def is_aligned_in_file(self) -> bool:
        """Whether the tensor lands at its alignment offset when whole pages of the file are read or mapped."""
        return self.encoding is None and self.offset % CPU_ALIGNMENT == self.alignment_offset

    def as_bytes(self) -> "Extent":
        """The stored bytes as a flat tensor of their own."""
        return replace(self, dtype=torch.uint8, shape=(self.length,), strides=(1,), alignment_offset=0, encoding=None)

    def view(self, data: torch.Tensor, at: int = 0) -> torch.Tensor:
        """The tensor whose plain bytes start at `data[at]`, on a storage object of its own that keeps `data` alive."""
        start = int(data.storage_offset()) + at
        storage = data.untyped_storage()[start : start + self.nbytes]
        return torch.empty(0, dtype=self.dtype, device=data.device).set_(storage, 0, self.shape, self.strides)

    def memory(self) -> torch.Tensor:
        """The bytes of an extent that is in no file."""
        assert isinstance(self.source, Memory)
        return self.source.data[self.offset : self.offset + self.length]

    def allocate(self) -> torch.Tensor:
        """Unset CPU bytes for this extent, at its alignment offset."""
        start = self.alignment_offset
        return torch.empty(start + self.nbytes, dtype=torch.uint8, device="cpu")[start:]


def span(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> int:
    """The bytes from a tensor's first element to its last, gaps included."""
    if 0 in shape:
        return 0
    return (1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))) * dtype.itemsize


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill their span, in whatever order, without a gap or an overlap."""
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != expected:
            return 0 in shape
        expected *= size
    return True


def is_row_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    steps = [stride for size, stride in zip(shape, strides, strict=True) if size != 1]
    return is_dense(shape, strides) and steps == sorted(steps, reverse=True)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """The memory that `tensor` spans, as uint8. Shares it."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    length = span(tensor.shape, tensor.stride(), tensor.dtype)
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(
        tensor.untyped_storage(), start, (length,), (1,)
    )


def alignment_offset_of(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() % CPU_ALIGNMENT if tensor.device.type == "cpu" else 0


def is_borrowed(tensor: torch.Tensor) -> bool:
    """Whether a CPU tensor may lie in a mapped file, where truncating the file would kill the process."""
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.numel() == 0:
        return False
    storage = tensor.untyped_storage()
    return not storage.resizable() and not hasattr(storage, "_is_anonymous")
