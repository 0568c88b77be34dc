"""The models in a pipeline, and when each of them runs."""

import copy
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from offload_disk.errors import ArgumentError
from offload_disk.integrations.methods import intercepted_by_subclass
from offload_disk.integrations.step_caches import StepCaches
from offload_disk.runtime import Role

_driving: ContextVar[Any] = ContextVar("driving", default=None)


def is_pipeline(target: Any) -> bool:
    return not isinstance(target, nn.Module | type) and isinstance(getattr(target, "components", None), Mapping)


def models_of(target: Any) -> dict[str, nn.Module]:
    """A pipeline's models by component name, or a lone model under the empty name."""
    if isinstance(target, nn.Module):
        return {"": _uncompiled(target)}
    if not is_pipeline(target):
        raise ArgumentError(f"Expected a diffusers pipeline or a torch.nn.Module, not {type(target).__name__}.")
    return {name: _uncompiled(item) for name, item in target.components.items() if isinstance(item, nn.Module)}


def role_of(model: nn.Module, name: str) -> Role:
    """A first guess from the model's interface. The real order of the calls is learned later."""
    if callable(getattr(model, "decode", None)) and not hasattr(model, "get_input_embeddings"):
        return Role.DECODER
    parameters = inspect.signature(type(model).forward).parameters
    if any("timestep" in parameter for parameter in parameters) or name.startswith(("transformer", "unet")):
        return Role.DENOISER
    if name in ("safety_checker", "vocoder"):
        return Role.POSTPROCESSOR
    return Role.ENCODER if name or hasattr(model, "get_input_embeddings") else Role.DENOISER


def schedules_of(pipelines: Iterable[Any]) -> list[torch.Tensor]:
    """The timesteps that the schedulers of these pipelines are set to, or that of the one which `driven_by` names."""
    pipelines = [own] if (own := _driving.get()) is not None else pipelines
    schedulers = (item for pipeline in pipelines for name, item in vars(pipeline).items() if "scheduler" in name)
    found = (getattr(scheduler, "timesteps", None) for scheduler in schedulers)
    return [timesteps for timesteps in found if isinstance(timesteps, torch.Tensor)]


@contextmanager
def driven_by(target: Any) -> Iterator[None]:
    """In this context the models are called by this pipeline, which may be a request's own copy."""
    token = _driving.set(target if is_pipeline(target) else None)
    try:
        yield
    finally:
        _driving.reset(token)


@contextmanager
def observing_steps(pipeline: Any, on_step: Callable[[int, torch.Tensor], Any]) -> Iterator[None]:
    """Show the number of finished steps and a copy of the latents after each step of the pipeline's scheduler."""
    scheduler, calls = getattr(pipeline, "scheduler", None), itertools.count(1)

    def step(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        count, order = next(calls), getattr(scheduler, "order", 1)
        if count % order == 0 or count == len(getattr(scheduler, "timesteps", ())):
            latents = result if isinstance(result, torch.Tensor) else result[0]
            devices = [] if latents.is_cpu else [latents.device]
            with torch.random.fork_rng(devices, device_type=latents.device.type if devices else "cuda"):
                on_step(-(-count // order), latents.detach().clone())
        return result

    with intercepted_by_subclass(scheduler, "step", step) if hasattr(type(scheduler), "step") else nullcontext():
        yield


def reset_step_caches(target: Any) -> None:
    """Otherwise the next generation would go on from the residuals of one that has failed or was stopped."""
    for model in models_of(target).values() if is_pipeline(target) else ():
        if (registry := vars(model).get("_diffusers_hook")) is not None:
            registry.reset_stateful_hooks()


def copy_for_a_call(target: Any, copies: dict[int, Any] | None = None) -> Any:
    """A pipeline with the same models, whose schedulers, guiders and inner pipelines are its own."""
    if not is_pipeline(target):
        return target
    # A guider or a scheduler may refer to a model.
    copies = {id(model): model for model in target.components.values() if isinstance(model, nn.Module)} | (copies or {})
    own = object.__new__(type(target))
    for name, item in vars(target).items():
        if _keeps_a_generation(name):
            item = copy.deepcopy(item, copies)
        elif type(item) in (dict, list, set):
            item = copy.copy(item)
        vars(own)[name] = item
    vars(own).update({name: copy_for_a_call(item, copies) for name, item in vars(own).items() if is_pipeline(item)})
    return own


def why_not_copied(target: Any) -> str | None:
    """A function that was put on a pipeline or its scheduler would go on using the original."""
    if not is_pipeline(target):
        has_cache = isinstance(target, nn.Module) and StepCaches(target)
        return "the model's step cache goes on from one call to the next" if has_cache else None
    attributes = vars(target).copy()  # a running call may add to them
    parts = {f"the {name}": item for name, item in attributes.items() if _keeps_a_generation(name)}
    for owner, part in {"the pipeline": target, **parts}.items():
        for name, value in getattr(part, "__dict__", {}).copy().items():
            if name != "progress_bar" and callable(value) and callable(getattr(type(part), name, None)):
                return f"{name} of {owner} has been replaced"
    return next(filter(None, map(why_not_copied, filter(is_pipeline, attributes.values()))), None)


def _keeps_a_generation(name: str) -> bool:
    return "scheduler" in name or "guider" in name


def default_block_modules(model: nn.Module) -> tuple[str, ...]:
    return tuple(getattr(model, "_group_offload_block_modules", None) or ())


def default_excluded_inputs(model: nn.Module) -> tuple[str, ...]:
    keys = getattr(model, "_skip_keys", None) or ()
    return (keys,) if isinstance(keys, str) else tuple(keys)


def _uncompiled(model: nn.Module) -> nn.Module:
    inner = model._modules.get("_orig_mod")
    return model if inner is None else inner
