"""Counts the bytes that a call's tensors take at their peak, and predicts that without running the call.

Weights, the call's arguments, kernels' workspaces and the allocator's fragmentation are not counted.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import flop_registry

from offload_disk.activations.fakes import ACCELERATOR, HOST, FakeMode, storage_of
from offload_disk.activations.trees import tensors_in
from offload_disk.torch_private import TorchDispatchMode, without_dispatch_modes


@dataclass
class Peak:
    """The most bytes that were live at once on the onload device and, if that is not the CPU, in RAM."""

    device: int = 0
    host: int = 0
    between_blocks: int = 0
    """What the call holds on the device while another call, with which it shares a read, is computing."""
    flops: int = 0
    """The arithmetic of matrix products, convolutions and attention."""


class PeakCounter(TorchDispatchMode):
    """Counts the storages that operators make while it is in force, on real or on fake tensors."""

    def __init__(self, device: torch.device = HOST) -> None:
        super().__init__()
        self.peak = Peak()
        self.live = {"device": 0, "host": 0}
        self._device = device
        self._counted: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if not op.is_view and not op._schema.is_mutable:
            given = {id(storage_of(x)) for x in tensors_in(args)}
            for tensor in tensors_in(result):
                if id(storage_of(tensor)) not in given:
                    self.count(tensor)
        if formula := flop_registry.get(op.overloadpacket):
            self.peak.flops += formula(*args, **kwargs or {}, out_val=result)
        return result

    def count(self, tensor: Tensor) -> None:
        """Count the tensor's storage from now until it is freed."""
        storage = storage_of(tensor)
        key, nbytes = id(storage), storage.nbytes()
        place = "host" if tensor.device == HOST != self._device else "device"

        def freed(_: object) -> None:
            self.live[place] -= nbytes
            del self._counted[key]

        if key not in self._counted:
            self._counted[key] = weakref.ref(storage, freed)
            self.live[place] += nbytes
            setattr(self.peak, place, max(getattr(self.peak, place), self.live[place]))


class _FusedKernels(TorchFunctionMode):
    """On fake tensors these functions decompose, and would make temporaries that the real kernels do not."""

    def __init__(self, counter: PeakCounter) -> None:
        super().__init__()
        self._counter = counter

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.scaled_dot_product_attention:
            return self._attend(*args, **kwargs or {})
        if function is Tensor.__deepcopy__:  # which refuses a real tensor that makes fake ones
            return args[0].clone()
        if function in (functional.rms_norm, torch.rms_norm) and args[0].device != HOST:
            return args[0].new_empty(args[0].shape)
        return function(*args, **kwargs or {})

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **__: Any
    ) -> Tensor:
        *batch, heads, rows, width = (1, *query.shape) if query.ndim == 2 else query.shape
        self._counter.peak.flops += 2 * (query.numel() // width) * key.shape[-2] * (width + value.shape[-1])
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = query.new_empty(attn_mask.shape)  # The kernels take a mask as a bias.
        if query.ndim != 4:
            return query.new_empty(*query.shape[:-1], value.shape[-1])
        return query.new_empty(*batch, rows, heads, value.shape[-1]).transpose(1, 2)


@contextmanager
def simulating(device: torch.device = ACCELERATOR) -> Iterator[PeakCounter]:
    """Run what is inside on fake tensors, and count them. `device` is `ACCELERATOR` or `HOST`."""
    counter = PeakCounter(device)
    with (
        without_dispatch_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        FakeMode(),
        counter,
        _FusedKernels(counter),
    ):
        yield counter


def fake_device(device: torch.device) -> torch.device:
    """The device of the fake tensors that stand for those on a real device."""
    return HOST if device == HOST else ACCELERATOR
