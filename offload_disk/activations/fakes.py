"""Runs a model on tensors that have a shape and no memory.

A model reads some values to decide shapes: masks, indices, lengths. So whatever is small and does not depend on a
weight is computed for real, on the CPU, and all else on the meta device. torch's `FakeTensorMode` knows no such values,
and cannot pretend to have a GPU in a build without one.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

from offload_disk.activations.trees import map_tensors, tensors_in
from offload_disk.torch_private import (
    DisableTorchDispatch,
    DisableTorchFunction,
    TorchDispatchMode,
    dispatch_mode_stack,
    make_wrapper_subclass,
    no_torch_function,
    refuse_addresses,
    return_and_correct_aliasing,
    without_dispatch_modes,
)

HOST = torch.device("cpu")
ACCELERATOR = torch.device("cpu", 1)
"""The device of fake tensors that stand for a GPU's. It differs from `HOST`, so a move between the two is a copy."""

_MOST_KNOWN_FLOATS, _MOST_KNOWN_INTEGERS = 1 << 19, 1 << 24
_INDEXING = torch.ops.aten.index, torch.ops.aten.index_put, torch.ops.aten.index_put_
_AUTOCASTING = "cpu", "cuda", "mps", "xpu"
_T = TypeVar("_T", bound=Tensor)


def tensor_without_memory(cls: type[_T], like: Tensor, device: torch.device) -> _T:
    """A kernel that asks it for an address raises, where it would otherwise read from address 0."""
    tensor = make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    refuse_addresses(tensor)
    return tensor


class FakeTensor(Tensor):
    """Reports `device`, and holds either a meta tensor or, if its values are known, a CPU tensor."""

    inner: Tensor  # type: ignore[assignment]  # it hides the method `Tensor.inner`
    __torch_function__ = no_torch_function

    def __new__(cls, inner: Tensor, device: torch.device) -> "FakeTensor":
        self = tensor_without_memory(cls, inner, device)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached after the prediction, by one that a cache of the model's code has kept."""
        if any(_inner(tensor).is_meta for tensor in tensors_in((args, kwargs))):
            raise RuntimeError(
                "A cache kept a tensor without values from a prediction. Set max_activation_memory=None."
            )
        args, kwargs = map_tensors(lambda x: x.inner if isinstance(x, cls) else x, (args, kwargs or {}))
        return op(*args, **kwargs)

    def tolist(self) -> Any:
        with DisableTorchDispatch():
            return self.inner.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        with DisableTorchDispatch():
            return self.inner.numpy()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FakeTensor({tuple(self.shape)}, {self.dtype}, {self.device})"


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    """The storage that a tensor shares with its views, whether it is fake or not."""
    return (tensor.inner if isinstance(tensor, FakeTensor) else tensor).untyped_storage()


def has_no_values(tensor: Tensor) -> bool:
    """Whether it is a fake tensor whose values are not known."""
    modes = [mode for mode in dispatch_mode_stack() if isinstance(mode, FakeMode)]
    return bool(modes) and not modes[-1].is_known(tensor)


def is_simulating() -> bool:
    return any(isinstance(mode, FakeMode) for mode in dispatch_mode_stack())


def fake(tensor: Tensor, device: torch.device = ACCELERATOR, *, values: bool = True) -> FakeTensor:
    """A fake of the tensor. With `values`, it has a copy of them if they are few and in memory."""
    with unobserved():
        known = values and type(tensor) is Tensor and not tensor.is_meta and _is_small(tensor)
        return FakeTensor(tensor.detach().to(HOST, copy=True) if known else _meta(tensor), device)


def _is_small(tensor: Tensor) -> bool:
    continuous = tensor.is_floating_point() or tensor.is_complex()
    return tensor.numel() <= (_MOST_KNOWN_FLOATS if continuous else _MOST_KNOWN_INTEGERS)


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _inner(tensor: Tensor) -> Tensor:
    return tensor.inner if isinstance(tensor, FakeTensor) else tensor


class FakeMode(TorchDispatchMode):
    """Makes every operator return fake tensors. One that needs a value that is not known raises."""

    def __init__(self) -> None:
        super().__init__()
        self._overwritten: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._layouts: dict[str, Tensor] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = tensors_in((args, kwargs))
        device = kwargs.get("device") or next((x.device for x in given if x.device != HOST), HOST)
        if torch.Tag.inplace_view in op.tags:
            op(*map_tensors(_inner, args), **kwargs)
            return return_and_correct_aliasing(op, args, kwargs, FakeTensor(_inner(args[0]), device))
        if op.is_view:
            result = op(*map_tensors(_inner, args), **kwargs)
        else:
            result = self._compute(op, args, kwargs, given)
            if op._schema.is_mutable and isinstance(result, Tensor):
                written = kwargs.get("out", args[0] if args else None)
                if result.is_meta:
                    self._overwritten.add(storage_of(written))
                return written
        return map_tensors(lambda inner: FakeTensor(inner, device), result)

    def is_known(self, tensor: Tensor) -> bool:
        inner = _inner(tensor)
        return inner.device == HOST and inner.untyped_storage() not in self._overwritten

    def _compute(self, op: Any, args: Any, kwargs: dict[str, Any], given: list[Tensor]) -> Any:
        def run(device: str, convert: Callable[[Tensor], Tensor]) -> Any:
            replaced = dict(device=torch.device(device), pin_memory=False, generator=None)
            keywords = {name: replaced.get(name, value) for name, value in kwargs.items()}
            return op(*map_tensors(convert, args), **map_tensors(convert, keywords))

        reads_values = torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags
        if all(map(self.is_known, given)) and torch.Tag.nondeterministic_seeded not in op.tags:
            may_grow = not given or sum(x.numel() for x in given) > 1024
            if reads_values or not may_grow or all(map(_is_small, tensors_in(run("meta", _meta)))):
                # What is written to may be the model's own tensor, which must stay as it is.
                return run("cpu", lambda x: x.inner if isinstance(x, FakeTensor) else x.clone())
        if op.overloadpacket in _INDEXING:
            return run("meta", lambda x: _inner(x) if x.dtype == torch.bool and self.is_known(x) else _meta(x))
        if reads_values and all(x.dtype in (torch.int32, torch.int64) for x in given):
            # A router's choices. It takes the most memory if all tokens go to one expert.
            return run("cpu", lambda x: _inner(x) if self.is_known(x) else torch.zeros(x.shape, dtype=x.dtype))
        # Most meta kernels are written in Python, and a model repeats the same few calls.
        key = repr((op, map_tensors(lambda x: (x.shape, x.stride(), x.dtype), (args, kwargs))))
        if key not in self._layouts:
            self._layouts[key] = run("meta", _meta)
        return map_tensors(_meta, self._layouts[key])


class Layouts:
    """Finds the shape, strides, dtype and device of a function's result without computing it."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, str], tuple[Tensor, torch.device] | None] = {}

    def of(self, function: Any, args: Any, kwargs: Any) -> tuple[Tensor, torch.device] | None:
        """A dense meta tensor and a device. None if the function refuses these arguments or returns no tensor."""
        with unobserved():
            described = map_tensors(lambda x: (x.shape, x.stride(), x.dtype, x.device), (args, kwargs))
            autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _AUTOCASTING]
            key = function, repr((described, autocast))
        if key not in self._known:
            self._known[key] = self._find(function, args, kwargs)
        return self._known[key]

    @staticmethod
    def _find(function: Any, args: Any, kwargs: Any) -> tuple[Tensor, torch.device] | None:
        # Meta tensors would not do, since autocast ignores them.
        with without_dispatch_modes(), DisableTorchFunction(), suppress(Exception):
            args, kwargs = map_tensors(lambda x: FakeTensor(_meta(x), x.device), (args, kwargs))
            with FakeMode():
                result = function(*args, **kwargs)
            return torch.empty_like(_meta(result.inner)), result.device
        return None


@contextmanager
def unobserved() -> Iterator[None]:
    """No mode and no subclass sees what is done inside, which should be work on meta tensors."""
    with DisableTorchFunction(), DisableTorchDispatch():
        yield
