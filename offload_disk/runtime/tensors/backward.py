"""Autograd over streamed weights: a graph keeps a reference to a weight, never the slot that it was in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from offload_disk.errors import OffloadError
from offload_disk.torch_private import (
    DisableTorchFunctionSubclass,
    any_autocast,
    has_storage,
    make_subclass,
    make_wrapper_subclass,
    no_torch_function,
    saved_tensors_hooks,
    saved_tensors_hooks_allowed,
    storage_address,
    tree_map_only,
)

Reload = Callable[[], torch.Tensor]
_FREEZE = (
    "Freeze the model with requires_grad_(False), then add adapters or unfreeze up to half of its weights. To train "
    "more, name their modules in exclude_modules, or call close(restore=True)."
)


class _Streamed(torch.autograd.Function):
    """Links a loaded weight to its offloaded tensor. As a leaf it would stay in the graph, and hold its slot."""

    @staticmethod
    def forward(ctx: Any, offloaded: torch.Tensor, make: Reload) -> torch.Tensor:
        ctx.weight = offloaded._weight  # type: ignore[attr-defined]
        return make()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        if (weight := ctx.weight).materialized is not None:
            return grads[0], None
        raise OffloadError(
            f"Backward asked for the gradient of {weight.name}, which is streamed and cannot be trained. "
            + (weight.table.training_advice or _FREEZE)
        )


def as_used(offloaded: torch.Tensor, loaded: torch.Tensor, cls: type[torch.Tensor]) -> torch.Tensor:
    """`loaded` as a `cls` with the offloaded tensor's `requires_grad`, which selects kernels even without grad mode."""
    with DisableTorchFunctionSubclass():
        if offloaded.requires_grad and torch.is_grad_enabled():
            return _Streamed.apply(offloaded, lambda: make_subclass(cls, loaded, False))
        return make_subclass(cls, loaded, offloaded.requires_grad)


def forget_autocast_copies() -> None:
    """Autocast caches a cast of every leaf that requires grad. Clear those, or they add up to the whole model."""
    if any_autocast() and not torch.is_grad_enabled():
        torch.clear_autocast_cache()


@dataclass(frozen=True)
class _Reference:
    reload: Reload
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    def load(self) -> torch.Tensor:
        base = self.reload()
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


class _Deferred(torch.Tensor):
    """A reference in the form of a tensor, which loads the weight when it is used."""

    __torch_function__ = no_torch_function
    reference: _Reference

    @classmethod
    def like(cls, tensor: torch.Tensor, reference: _Reference) -> "_Deferred":
        self: _Deferred = make_wrapper_subclass(
            cls, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )
        self.reference = reference
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda deferred: deferred.reference.load(), (args, kwargs or {}))
        return op(*args, **kwargs)


class SavingReferences(torch.autograd.graph.saved_tensors_hooks):
    """While active, views of the added weights are saved as references. Other tensors go to the enclosing hooks."""

    def __init__(self) -> None:
        # The graph keeps these two functions, so they must hold no tensor.
        weights: dict[int, tuple[Reload, torch.dtype, int, int]] = {}
        self._weights = weights
        outer = saved_tensors_hooks()
        pack_other, unpack_other = outer or (_pack_plain, _unpack_plain)
        # Gradient checkpointing pairs saved tensors with recomputed ones by counting. A weight may be bound inside its
        # region in one pass and outside in the other, so the weights must be counted too.
        counts = getattr(pack_other, "counts", getattr(pack_other, "__module__", "") == "torch.utils.checkpoint")

        def pack(tensor: torch.Tensor) -> Any:
            with DisableTorchFunctionSubclass():
                if has_storage(tensor) and (weight := weights.get(storage_address(tensor))):
                    reload, dtype, offset, version = weight
                    if tensor.dtype == dtype and tensor._version == version:
                        start = int(tensor.storage_offset()) - offset
                        reference = _Reference(reload, tensor.shape, tensor.stride(), start)
                        if counts:
                            pack_other(_Deferred.like(tensor, reference))
                        return reference
            return pack_other(tensor)

        def unpack(saved: Any) -> torch.Tensor:
            return saved.load() if isinstance(saved, _Reference) else unpack_other(saved)

        pack.counts = counts  # type: ignore[attr-defined]
        super().__init__(pack, unpack)

    @staticmethod
    def needed() -> bool:
        return torch.is_grad_enabled() and saved_tensors_hooks_allowed()

    def end(self) -> None:
        """Leave the context if it is active. After an interrupt it may not be."""
        top = saved_tensors_hooks()
        if top is not None and top[0] is self.pack_hook:
            self.__exit__()

    def add(self, base: torch.Tensor, reload: Reload) -> None:
        self._weights[storage_address(base)] = reload, base.dtype, int(base.storage_offset()), base._version


def _pack_plain(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return tensor.detach(), tensor._version


def _unpack_plain(saved: tuple[torch.Tensor, int]) -> torch.Tensor:
    # Autograd leaves this check to whoever installs hooks.
    tensor, version = saved
    if tensor._version != version:
        raise RuntimeError("A tensor needed for gradient computation has been modified by an inplace operation.")
    return tensor
