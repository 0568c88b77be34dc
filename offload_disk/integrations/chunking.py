"""What the chunking of activations must know of diffusers."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from offload_disk.activations.shared_context import SharedContext
from offload_disk.activations.tokens.calls import chunkable
from offload_disk.integrations.internals import internals_of


@contextmanager
def _chunkable_backends() -> Iterator[None]:
    """The default backend needs nothing, since all it does is call torch's attention."""
    dispatch = sys.modules.get("diffusers.models.attention_dispatch")
    with internals_of("diffusers"):
        registry = dispatch._AttentionBackendRegistry._backends if dispatch else {}
        kernels = {name: each for name, each in registry.items() if dispatch and each is not dispatch._native_attention}
    registry.update({name: chunkable(kernel) for name, kernel in kernels.items()})
    try:
        yield
    finally:
        registry.update(kernels)


attention_backends = SharedContext(_chunkable_backends)


def has_step_cache(model: nn.Module) -> bool:
    """Whether the model has one of diffusers' caches or of cache-dit's, which count its calls."""
    registries = filter(None, (vars(module).get("_diffusers_hook") for module in model.modules()))
    with internals_of("diffusers"):
        is_stateful = any(hook._is_stateful for registry in registries for hook in registry.hooks.values())
    return is_stateful or bool(getattr(model, "_is_cached", False))


def has_foreign_processor(module: nn.Module) -> bool:
    processor = getattr(module, "processor", None)
    return processor is not None and not type(processor).__module__.startswith("diffusers.")
