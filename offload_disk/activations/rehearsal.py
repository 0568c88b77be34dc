"""Finds the calls that a generation makes of its models, by running it on fake tensors."""

from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offload_disk.activations import autoencoders
from offload_disk.activations.fakes import HOST, FakeTensor, has_no_values, unobserved
from offload_disk.activations.peaks import simulating
from offload_disk.activations.repeated_calls import RepeatedCalls
from offload_disk.activations.skeletons import skeleton_of
from offload_disk.activations.trees import map_tensors, tensors_in
from offload_disk.plan import has_forward


class RecordedCall(NamedTuple):
    """Its tensors are on the meta device, unless their values are known."""

    component: str
    path: str
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Rehearsal:
    """Build a pipeline around `skeletons`, and give its call to `run`."""

    def __init__(self, models: Mapping[str, nn.Module]) -> None:
        self.skeletons = {name: skeleton_of(model, HOST) for name, model in models.items()}
        self.calls: list[RecordedCall] = []
        self._results: dict[str, Any] = {}
        self._inside = False

    def run(self, generate: Callable[[], Any]) -> None:
        """Raises what the generation raises. The calls up to then are recorded."""
        for component, skeleton in self.skeletons.items():
            # A model is also entered through its children, as the runtime sees it.
            modules = [("", skeleton), *skeleton.named_children()]
            entries = [("", skeleton, name) for name in autoencoders.entry_points(skeleton)]
            for path, module, method in entries or [(*each, "forward") for each in modules if has_forward(each[1])]:
                own = getattr(module, method)  # whose signature a pipeline may read
                vars(module)[method] = wraps(own)(partial(self._record, (component, path, method), own))
        with simulating(HOST) as counter:
            for skeleton in filter(autoencoders.entry_points, self.skeletons.values()):
                RepeatedCalls(counter, HOST).wrap_children(skeleton)
            generate()

    def _record(self, entry: tuple[str, str, str], method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return method(*args, **kwargs)
        key = repr((entry, [each.shape for each in tensors_in((args, kwargs))]))
        if key not in self._results:
            self.calls.append(RecordedCall(*entry, *map_tensors(_lasting, (args, kwargs))))
            self._inside = True
            try:
                self._results[key] = method(*args, **kwargs)
            finally:
                self._inside = False
        return self._results[key]


def _lasting(tensor: Tensor) -> Tensor:
    is_unknown = has_no_values(tensor)
    with unobserved():
        if is_unknown:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return (tensor.inner if isinstance(tensor, FakeTensor) else tensor).clone()
