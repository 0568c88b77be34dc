"""Predicts the peak of an autoencoder's call, whole or in strips."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from offload_disk.activations.autoencoders.calls import call_in_strips
from offload_disk.activations.autoencoders.deferral import whole
from offload_disk.activations.choosing import Method
from offload_disk.activations.fakes import ACCELERATOR, HOST
from offload_disk.activations.peaks import Peak, fake_device, simulating
from offload_disk.activations.repeated_calls import RepeatedCalls
from offload_disk.activations.skeletons import Faker
from offload_disk.activations.trees import map_tensors, tensors_in
from offload_disk.plan import format_size


class Strips(int):
    """The bytes that a call in strips aims to stay under."""

    def __str__(self) -> str:
        return f"strips for {format_size(self)}"


LADDER = tuple(Strips(halves << shift) for shift in range(35, 14, -1) for halves in (3, 2))
"""The sizes to choose from, largest first, so that nearly equal budgets give the same strips and the same bits."""

_FRAMES_TO_FOLLOW = 4


def method_for(model: nn.Module, name: str, device: torch.device) -> Method:
    return Method(partial(predict, model, name, device=device), LADDER, aims=True)


def predict(
    model: nn.Module,
    name: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    size: int | None = None,
    device: torch.device = ACCELERATOR,
    *,
    every_frame: bool = False,
) -> Peak:
    """The peak of the method `name`, in strips unless `size` is None.

    A model that goes frame by frame soon has all its caches, and then only its result grows. So in strips, where a
    frame takes a second to follow, only the first are followed unless `every_frame` asks for all.
    """
    device = fake_device(device)

    def simulate(size: int | None, frames: int | None = None) -> tuple[Peak, Any]:
        with torch.inference_mode(False):
            skeleton, fakes, keywords = Faker(model, device).copy((model, tuple(args), kwargs))
        for child in skeleton.children() if frames else ():
            child.forward = _at_most(frames or 0, child.forward)
        method, result = getattr(skeleton, name), None
        with simulating(device) as counter, suppress(_Followed):
            if not size:
                RepeatedCalls(counter, device).wrap_children(skeleton)
            result = call_in_strips(method, fakes, keywords, size) if size else method(*fakes, **keywords)
        return counter.peak, result

    peak, result = simulate(size, _FRAMES_TO_FOLLOW if size and not every_frame else None)
    if result is None:
        later_frames = sum(tensor.nbytes for tensor in tensors_in(simulate(None)[1]))
        if device == HOST or peak.device + later_frames <= (size or 0):
            peak.device += later_frames
        else:
            peak.device, peak.host = max(peak.device, later_frames), peak.host + later_frames
    return peak


class _Followed(Exception):
    """The prediction has seen enough."""


def _at_most(calls: int, forward: Callable[..., Any]) -> Callable[..., Any]:
    numbers = itertools.count(1)

    def limited(*args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        if next(numbers) < calls:
            return result
        map_tensors(whole, result)  # What is still pending counts too.
        raise _Followed

    return limited
