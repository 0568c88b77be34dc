"""Makes a denoiser compute faster with diffusers' attention backends, its step caches and `torch.compile`."""

import inspect
from typing import Any

from torch import nn

from offload_disk.errors import ArgumentError
from offload_disk.integrations.pipelines import models_of, role_of
from offload_disk.integrations.step_caches import StepCaches
from offload_disk.integrations.timestep_layers import likely_results
from offload_disk.plan import has_forward, is_below
from offload_disk.runtime import Role
from offload_disk.scheduling.model import FOR_ANY_SIZE


def denoisers_of(target: Any) -> list[Any]:
    """A pipeline's, without its ControlNets, or the lone model."""
    models = {model: name for name, model in models_of(target).items() if "controlnet" not in name}
    return [model for model, name in models.items() if role_of(model, name) is Role.DENOISER]


def has_backends(model: nn.Module) -> bool:
    return any(hasattr(getattr(module, "processor", None), "_attention_backend") for module in model.modules())


def use_attention(model: Any, name: str) -> None:
    """`name` is one of diffusers' backends."""
    if not has_backends(model):
        raise ArgumentError(f"diffusers cannot choose an attention backend for {type(model).__name__}.")
    try:
        model.set_attention_backend(name)
    except (ValueError, RuntimeError, ImportError, OSError) as error:
        raise ArgumentError(f"The attention backend {name} cannot be used: {error}") from error


def has_cache_contexts(pipeline: Any) -> bool:
    """Without a `cache_context` a cache fails, or takes one guidance pass for the other. Modular blocks set theirs."""
    files = {inspect.getmodule(cls) for cls in type(pipeline).__mro__ if "__call__" in vars(cls)}
    sources = map(inspect.getsource, filter(None, files))
    return hasattr(pipeline, "blocks") or any("cache_context(" in source for source in sources)


def use_cache(model: Any, name: str, threshold: float | None = None) -> None:
    """The `threshold` of "first-block" is the change below which a step is skipped. That of "taylorseer" is the number
    of steps from one that is computed to the next."""
    from diffusers import FirstBlockCacheConfig, TaylorSeerCacheConfig

    config: Any
    if name == "first-block":
        config = FirstBlockCacheConfig() if threshold is None else FirstBlockCacheConfig(threshold)
    elif name == "taylorseer":
        # The lite mode skips whole blocks and keeps only the model's output. The other keeps gigabytes on the device.
        config = TaylorSeerCacheConfig(use_lite_mode=True, **{"cache_interval": int(threshold)} if threshold else {})
    else:
        raise ArgumentError(f"The step cache must be first-block or taylorseer, not {name!r}.")
    refusal = f"diffusers has no {name} cache for {type(model).__name__}."
    try:
        model.enable_cache(config)
    except (AttributeError, ValueError, IndexError) as error:
        raise ArgumentError(refusal) from error
    cached = StepCaches(model).skippable
    if name == "taylorseer" and not ("proj_out" in cached and len(cached) > 1):  # it finds its modules by name
        model.disable_cache()
        raise ArgumentError(refusal)


def compile_blocks(model: nn.Module, **options: Any) -> None:
    """Compile the attention and the feed-forward of each repeated block, for inputs of any size.

    The rest of a block stays outside the graphs, so its modulation layers can be reused and a cache can skip it unread.
    What is compiled depends on the model alone, so no budget changes the bits. `options` are `torch.compile`'s.
    """
    kinds, outside = getattr(model, "_repeated_blocks", None) or (), likely_results(model, 1, {})
    blocks = ((path, module) for path, module in model.named_modules() if type(module).__name__ in kinds)
    parts = [
        child
        for path, block in blocks
        for name, child in block.named_children()
        if child._modules and has_forward(child) and not any(is_below(layer, [f"{path}.{name}"]) for layer in outside)
    ]
    if not parts:
        raise ArgumentError(f"diffusers names no repeated blocks of {type(model).__name__} to compile.")
    for part in parts:
        part.compile(dynamic=True, **options)
        setattr(part._compiled_call_impl, FOR_ANY_SIZE, True)
