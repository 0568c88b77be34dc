"""Follows one pass of a model to learn what each tensor will be at the later timesteps.

A tensor that derives from the timestep carries its later values, and each function that is applied to it is applied to
those too, one at a time: another shape could take another kernel. A tensor that derives from the latents is unknown.
Any other will be what it is now.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from offload_disk import operators
from offload_disk.runtime.tensors.offloaded_tensor import OffloadedTensor
from offload_disk.torch_private import pop_function_mode, tree_flatten, tree_leaves

Later = Sequence[torch.Tensor] | None
"""A tensor's values at the later timesteps. Empty if they are what it is now, and None if they are unknown."""

_MOST_BYTES = 32 << 20  # of one tensor's later values
_METADATA = frozenset({bool, int, float, str, slice, torch.Size, torch.dtype, torch.device, torch.layout})
_TAKE_ONLY_A_LAYOUT = {"to", "type_as", "expand_as", "view_as", "reshape_as"}  # from all but their first argument


@dataclass(frozen=True)
class _Deferred:
    """Later values that are computed when they are asked for. Most never are: they go into the latents, not a layer."""

    outputs: Callable[[], Sequence[Later]]  # of one call of a function
    index: int
    steps: int

    def __len__(self) -> int:
        return self.steps


def _values(later: Later | _Deferred) -> Later:
    return later.outputs()[later.index] if isinstance(later, _Deferred) else later


class Precomputer(TorchFunctionMode):
    """It sees whole functions, not operators: under a dispatch mode torch decomposes some of them differently."""

    is_internal = True

    def __init__(self) -> None:
        super().__init__()
        self.paused = False
        self._later: dict[int, tuple[weakref.ref[torch.Tensor], Later | _Deferred]] = {}  # by each tensor's `id`

    def later(self, tensor: torch.Tensor) -> Later:
        """Call it while paused."""
        return _values(self._known(tensor))

    def mark(self, tensor: torch.Tensor, later: Later | _Deferred) -> None:
        if type(tensor) is torch.Tensor:  # a function may return a weight, which a weak reference would pin
            later = None if later and len(later) * tensor.nbytes > _MOST_BYTES else later
            self._later[id(tensor)] = weakref.ref(tensor, partial(_forget, weakref.ref(self), id(tensor))), later

    def unseen(self, function: Callable[[], Any]) -> Any:
        """Run compiled code, which under a mode would be compiled a second time. Its results are unknown."""
        was_in_force = pop_function_mode(self)
        try:
            outputs = _tensors(result := function())
            for output in outputs:
                self.mark(output, None)
            return result
        finally:
            if was_in_force:
                self.__enter__()

    def _known(self, tensor: torch.Tensor) -> Later | _Deferred:
        return entry[1] if (entry := self._later.get(id(tensor))) else ()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not (self.paused or type(result) in _METADATA or torch.compiler.is_compiling()):
            name = getattr(func, "__name__", "")
            if outputs := _tensors(args[0] if name == "__setitem__" else result):
                self._follow(func, name, args, kwargs, outputs)
        return result

    def _follow(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any, outputs: list[torch.Tensor]) -> None:
        if name.endswith("_like") or name.startswith("new_"):
            return
        inputs = _tensors(args[:1] if name in _TAKE_ONLY_A_LAYOUT else (args, kwargs))
        laters = list(map(self._known, inputs))
        if not (is_unknown := None in laters) and not any(laters):
            return
        writes = operators.may_write(func, kwargs)
        if outputs[0] is inputs[0] and not writes:
            return
        steps = 0 if is_unknown else max(len(later or ()) for later in laters)
        repeatable = (
            not is_unknown
            and _has_no_effects(func, name)
            and not any(isinstance(tensor, OffloadedTensor) for tensor in inputs)
            and (not writes or (bool(laters[0]) and "out" not in kwargs))
            and steps * sum(output.nbytes for output in outputs) <= _MOST_BYTES
        )
        if not repeatable:
            for output in outputs:
                self.mark(output, None)
            return
        leaves, structure = tree_flatten((args, kwargs))
        known = {at: self._known(leaf) for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
        changing = {at: later for at, later in known.items() if later}
        others = [None if at in changing else leaf for at, leaf in enumerate(leaves)]
        results = cache(partial(_repeat, _Call(func, name, structure, others, changing, writes), steps, len(outputs)))
        # A call that waited would keep its other tensors alive, and those may be views of a slot.
        waits = len(changing) == len(known)
        for index, output in enumerate(outputs):
            self.mark(output, _Deferred(results, index, steps) if waits else results()[index])


def _forget(precomputer: "weakref.ref[Precomputer]", key: int, _: object) -> None:
    if (alive := precomputer()) is not None:
        alive._later.pop(key, None)


class _Call(NamedTuple):
    func: Callable[..., Any]
    name: str
    structure: Any
    leaves: list[Any]  # of its arguments, but for those that are `changing`
    changing: Mapping[int, Later | _Deferred]
    writes: bool


def _repeat(call: _Call, steps: int, outputs: int) -> Sequence[Later]:
    """The later values of each of its outputs."""
    results = []
    try:
        changing: dict[int, Any] = {at: _values(later) for at, later in call.changing.items()}
        for step in range(steps):
            leaves = [changing[at][step] if at in changing else leaf for at, leaf in enumerate(call.leaves)]
            if call.writes:  # to any of its arguments
                leaves = [leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
            args, kwargs = call.structure.unflatten(leaves)
            result = call.func(*args, **kwargs)
            results.append(_tensors(args[0] if call.name == "__setitem__" else result))
    except Exception:  # the model may never get to that timestep
        return [None] * outputs
    return list(zip(*results, strict=True)) if {*map(len, results)} == {outputs} else [None] * outputs


def _tensors(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    if type(tree) in (tuple, list, dict):
        items = tree.values() if type(tree) is dict else tree
        return [tensor for item in items if type(item) not in _METADATA for tensor in _tensors(item)]
    return [] if tree is None else [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _has_no_effects(func: Callable[..., Any], name: str) -> bool:
    """Whether it is torch's own, draws no random number, and writes nothing but what its name says."""
    module = getattr(func, "__module__", None) or "torch"
    if module.partition(".")[0] != "torch" or module.startswith(("torch._ops", "torch.distributed")):
        return False
    return _is_harmless(name, is_python=isinstance(func, FunctionType))


@lru_cache(maxsize=1024)
def _is_harmless(name: str, is_python: bool) -> bool:
    if name.startswith("__"):
        return True
    if name in operators.BYPASSES:
        return False
    packet = getattr(operators.aten, name, None)
    if packet is None or not hasattr(packet, "overloads"):
        return not is_python  # such as `Tensor.float`
    random = any(torch.Tag.nondeterministic_seeded in getattr(packet, each).tags for each in packet.overloads())
    return not random and not name.endswith(("batch_norm", "instance_norm"))
