"""Predicts the peak of a transformer's call, whole or in chunks. It follows one block of each kind."""

from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from offload_disk.activations.choosing import Method
from offload_disk.activations.fakes import ACCELERATOR, HOST, storage_of
from offload_disk.activations.peaks import Peak, PeakCounter, fake_device, simulating
from offload_disk.activations.skeletons import Faker
from offload_disk.activations.tokens.calls import call_block, wrapping_blocks
from offload_disk.activations.tokens.deferral import Deferral, current
from offload_disk.activations.tokens.sweeps import Chunks, InRam
from offload_disk.activations.trees import map_leaves, map_tensors, tensors_in
from offload_disk.torch_private import DisableTorchDispatch

LADDER = (
    *(Chunks(tokens) for tokens in (4096, 2048, 1024, 512)),
    *(Chunks(tokens, InRam.RESULTS) for tokens in (2048, 1024, 512)),
    *(Chunks(tokens, InRam.KEYS) for tokens in (2048, 512, 4)),
)
"""The last rung is as small as a sweep allows, which makes a limited number of chunks."""
CPU_LADDER = tuple(Chunks(tokens) for tokens in (4096, 2048, 1024, 512, 256, 64, 16, 4))


def method_for(model: nn.Module, device: torch.device) -> Method:
    return Method(partial(predict, model, device=device), CPU_LADDER if device == HOST else LADDER)


def predict(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    chunks: Chunks | None = None,
    device: torch.device = ACCELERATOR,
    *,
    every_chunk: bool = False,
) -> Peak:
    """The arithmetic of a chunked call is complete only with `every_chunk`, which takes longer."""
    map_leaves(_refuse, (args, kwargs), FunctionType | MethodType | partial)
    device = fake_device(device)
    with torch.inference_mode(False):
        skeleton, args, kwargs = Faker(model, device).copy((model, tuple(args), kwargs))
    with simulating(device) as counter, wrapping_blocks(skeleton, _RepeatedBlocks(counter, device).wrapper_of):
        if chunks is None:
            skeleton(*args, **kwargs)
        else:
            Deferral(chunks, lambda: None, sample=not every_chunk).run(skeleton, args, kwargs)
    return counter.peak


def _refuse(callback: Any) -> None:
    raise ValueError("it is given a function, which a prediction must not call")


class _RepeatedBlocks:
    """A block that is like an earlier one, and is given the same shapes, takes what that one took."""

    def __init__(self, counter: PeakCounter, device: torch.device) -> None:
        self._counter, self._device = counter, device
        self._seen: dict[str, tuple[Peak, Any]] = {}

    def wrapper_of(self, block: nn.Module) -> Callable[..., Any]:
        flags = [value for part in block.modules() for value in vars(part).values() if isinstance(value, bool)]
        kind = repr((type(block), [tuple(each.shape) for each in block.parameters()], flags))
        return partial(self._call, kind, block.forward)

    def _call(self, kind: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if deferral := current.get():
            deferral.compute((args, kwargs))
        counter, before = self._counter, dict(self._counter.live)
        total, key = counter.peak, kind + repr(map_tensors(lambda x: (x.shape, x.dtype), (args, kwargs)))
        if key in self._seen:
            own, like = self._seen[key]
            result = call_block(partial(map_tensors, partial(torch.empty_like, device=self._device), like))
        else:
            counter.peak = Peak(**before)
            result = call_block(forward, *args, **kwargs)
            own = Peak(
                counter.peak.device - before["device"], counter.peak.host - before["host"], 0, counter.peak.flops
            )
            counter.peak = total
            sizes = {id(storage): storage.nbytes() for storage in map(storage_of, tensors_in(result))}
            if counter.live["device"] - before["device"] == sum(sizes.values()) > 0:  # It keeps only its results.
                with DisableTorchDispatch():
                    like = map_tensors(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), result)
                self._seen[key] = own, like
        total.device = max(total.device, before["device"] + own.device)
        total.host = max(total.host, before["host"] + own.host)
        total.between_blocks = max(total.between_blocks, counter.live["device"])
        total.flops += own.flops
        return result
