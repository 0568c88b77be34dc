"""Allocates, copies and moves tensors so that their strides and their alignment offset stay as they are."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from offload_disk.store import alignment_offset_of, checked, mapping_of, span
from offload_disk.store import extent as extents

CPU = torch.device("cpu")


@contextmanager
def normal_mode() -> Iterator[None]:
    """Make normal tensors whatever the caller's mode, because an inference tensor has no version to reveal a write."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def reading_of(tensor: torch.Tensor) -> AbstractContextManager[None]:
    """A context that checks the reads of a tensor that may lie in a mapping of the store."""
    mapping = mapping_of(tensor)
    return nullcontext() if mapping is None else checked([mapping])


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
    with reading_of(tensor):
        if is_dense(tensor):
            return tensor.to(device)
        return flat(tensor).to(device).as_strided(tensor.shape, tensor.stride())


def allocate(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, alignment_offset: int, device: torch.device
) -> torch.Tensor:
    """An uninitialized tensor that covers its whole storage and, on the CPU, starts at `alignment_offset`."""
    if device.type != "cpu" or alignment_offset == 0:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    end = alignment_offset + span(shape, strides, dtype)
    storage = torch.empty(end, dtype=torch.uint8, device=device).untyped_storage()[alignment_offset:end]
    storage._is_anonymous = True
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


def copy_at(tensor: torch.Tensor, alignment_offset: int) -> torch.Tensor:
    copy = allocate(tuple(tensor.shape), tensor.stride(), tensor.dtype, alignment_offset, tensor.device)
    source = flat(tensor.detach())
    with reading_of(source):
        flat(copy).copy_(source)
    return copy


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return copy_at(tensor, alignment_offset_of(tensor))
