"""Turns a bound weight that someone kept beyond its `forward` into an offloaded tensor of the same weight.

That frees its slot, and later writes to it reach the weight. If a kernel of another thread may be using the tensor, it
stays as it is and counts as a kept view.
"""

import sys
import time

import torch

from offload_disk.runtime.tensors.bound import BoundTensor
from offload_disk.runtime.tensors.offloaded_tensor import OffloadedTensor
from offload_disk.runtime.tensors.swapping import idle_counts, others_may_compute, swap
from offload_disk.torch_private import tensor_use_count

_PAUSE_AFTER_A_FAILED_SEARCH = 20  # times as long as the search took
_next_search = 0.0


def swap_for_offloaded(tensors: list[torch.Tensor], offloaded_tensors: list[OffloadedTensor]) -> None:
    """Swap those `tensors` that are referenced from outside this list. No module holds any of them any more."""
    global _next_search
    indices = [index for index, count in enumerate(map(sys.getrefcount, tensors)) if count > 2]
    indices = [index for index in indices if _can_be_swapped(tensors[index])]
    if not indices or ((start := time.monotonic()) < _next_search and others_may_compute()):
        return
    escaped = [tensors[index] for index in indices]
    counts = idle_counts(escaped)
    if None in counts:
        _next_search = time.monotonic() + _PAUSE_AFTER_A_FAILED_SEARCH * (time.monotonic() - start)
    for at, (index, count) in enumerate(zip(indices, counts, strict=True)):
        offloaded = offloaded_tensors[index]
        twin = OffloadedTensor.of(offloaded._weight, offloaded._meta()).requires_grad_(escaped[at].requires_grad)
        twin.__dict__ = offloaded.__dict__
        if count is not None:
            swap(escaped, at, count, twin)


def _can_be_swapped(tensor: torch.Tensor) -> bool:
    """Swapping does not help if a view or a graph refers to the tensor, because that would still hold the slot."""
    return isinstance(tensor, BoundTensor) and tensor_use_count(tensor) == 1 and tensor.grad_fn is None
