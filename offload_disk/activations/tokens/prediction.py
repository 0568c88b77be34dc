"""Predicts the peak of a transformer's call, whole or in chunks. It follows one block of each kind."""

from collections.abc import Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from offload_disk.activations.choosing import Method
from offload_disk.activations.fakes import ACCELERATOR, HOST
from offload_disk.activations.peaks import Peak, fake_device, simulating
from offload_disk.activations.repeated_calls import RepeatedCalls
from offload_disk.activations.skeletons import Faker
from offload_disk.activations.tokens.calls import call_block, wrapping_blocks
from offload_disk.activations.tokens.deferral import Deferral
from offload_disk.activations.tokens.sweeps import Chunks, InRam
from offload_disk.activations.trees import map_leaves

LADDER = (
    *(Chunks(tokens) for tokens in (4096, 2048, 1024, 512)),
    *(Chunks(tokens, InRam.RESULTS) for tokens in (2048, 1024, 512)),
    *(Chunks(tokens, InRam.KEYS) for tokens in (2048, 512, 4)),
)
"""The last rung is as small as a sweep allows, which makes a limited number of chunks."""
CPU_LADDER = tuple(Chunks(tokens) for tokens in (4096, 2048, 1024, 768, 512, 256, 64, 16, 4))
"""torch's attention on the CPU is fastest with at least 768 queries."""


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
    with (
        simulating(device) as counter,
        wrapping_blocks(skeleton, RepeatedCalls(counter, device, call_block).wrapper_of),
    ):
        if chunks is None:
            skeleton(*args, **kwargs)
        else:
            Deferral(chunks, lambda: None, sample=not every_chunk).run(skeleton, args, kwargs)
    return counter.peak


def _refuse(callback: Any) -> None:
    raise ValueError("it is given a function, which a prediction must not call")
