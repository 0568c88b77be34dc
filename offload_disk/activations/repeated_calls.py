"""Shortens a prediction, in which most calls of a block or a decoder are like an earlier one."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from offload_disk.activations.fakes import storage_of
from offload_disk.activations.peaks import Peak, PeakCounter
from offload_disk.activations.trees import map_tensors, tensors_in
from offload_disk.torch_private import DisableTorchDispatch


class RepeatedCalls:
    """A module that is like an earlier one, and is given the same shapes, takes what that one took.

    `through(forward, *args, **kwargs)` makes each call.
    """

    def __init__(self, counter: PeakCounter, device: torch.device, through: Callable[..., Any] = operator.call) -> None:
        self._counter, self._device, self._through = counter, device, through
        self._seen: dict[str, tuple[Peak, Any]] = {}

    def wrapper_of(self, module: nn.Module) -> Callable[..., Any]:
        flags = [value for part in module.modules() for value in vars(part).values() if isinstance(value, bool)]
        kind = repr((type(module), [tuple(each.shape) for each in module.parameters()], flags))
        return partial(self._call, kind, module.forward)

    def _call(self, kind: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._through(lambda *_, **__: None, *args, **kwargs)  # Deferred arguments are computed before the count.
        counter, before = self._counter, dict(self._counter.live)
        total, key = counter.peak, kind + repr(map_tensors(lambda x: (x.shape, x.dtype), (args, kwargs)))
        if key in self._seen:
            own, like = self._seen[key]
            result = self._through(partial(map_tensors, partial(torch.empty_like, device=self._device), like))
        else:
            counter.peak = Peak(**before)
            result = self._through(forward, *args, **kwargs)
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

    def wrap_children(self, skeleton: nn.Module) -> None:
        for child in skeleton.children():
            child.forward = self.wrapper_of(child)
