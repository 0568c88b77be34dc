"""Read and set the scales of a pipeline's or a model's adapters, whoever loaded them."""

import math
from collections.abc import Callable, Collection, Mapping
from numbers import Real
from typing import Any

from torch import nn

from offload_disk.errors import ArgumentError
from offload_disk.integrations.adapters import adapter_layers
from offload_disk.integrations.pipelines import models_of


def set_scales(pipeline: Any, scales: Mapping[str, float]) -> None:
    """Turn on the named adapters at these scales, and turn off all others. If it raises, nothing has changed."""
    layers = _layers(pipeline)
    loaded = {name for layer in layers for name in layer.scaling}
    for name, scale in scales.items():
        if name not in loaded:
            raise ArgumentError(f"No adapter is called {name!r}. Loaded: {', '.join(sorted(loaded)) or 'none'}.")
        check_scale(scale)
    if any(layer.merged for layer in layers):
        raise ArgumentError("An adapter is fused into the weights, so scales have no effect. Call unfuse_lora() first.")
    for layer in layers:
        _activate(layer, list(scales), enabled=True)
        for name, scale in scales.items():
            layer.set_scale(name, float(scale))


def turn_on(model: nn.Module, name: str, scale: float, beside: Collection[str]) -> None:
    """The adapters `beside` it keep their scales, which may differ from layer to layer."""
    for layer in _layers(model):
        _activate(layer, [*beside, name], enabled=True)
        layer.set_scale(name, float(scale))


def scales_of(pipeline: Any) -> dict[str, float]:
    """The adapters that are on. One whose layers have different scales is given with that of its first layer."""
    scales: dict[str, float] = {}
    for layer in _layers(pipeline):
        for name in () if layer.disable_adapters else layer.active_adapters:
            if name in layer.scaling and name not in scales:
                # peft keeps only the product with alpha / rank. Twelve digits undo the rounding of that.
                scales[name] = float(f"{layer.scaling[name] / _scaling_at_one(layer, name):.12g}")
    return scales


def saved_scales(pipeline: Any) -> Callable[[], None]:
    """A function that puts every layer's scales back as they are now, also where they differ from layer to layer."""
    saved = [
        (layer, list(layer.active_adapters), not layer.disable_adapters, dict(layer.scaling))
        for layer in _layers(pipeline)
    ]

    def restore() -> None:
        for layer, active, enabled, scaling in saved:
            _activate(layer, active, enabled)
            layer.scaling.update({name: value for name, value in scaling.items() if name in layer.scaling})

    return restore


def check_scale(scale: object) -> None:
    if not isinstance(scale, Real) or not math.isfinite(scale):
        raise ArgumentError(f"An adapter's scale must be a finite number, not {scale!r}.")


def _layers(target: Any) -> list[Any]:
    layers = (layer for model in models_of(target).values() for layer in adapter_layers(model))
    return [layer for layer in layers if hasattr(layer, "set_scale")]


def _activate(layer: Any, names: list[str], enabled: bool) -> None:
    # peft's setters also set `requires_grad`, so they are called only for a change.
    if list(layer.active_adapters) != names:
        layer.set_adapter(names)
    if layer.disable_adapters == enabled:
        layer.enable_adapters(enabled)


def _scaling_at_one(layer: Any, name: str) -> float:
    alphas = getattr(layer, "lora_alpha", None) or getattr(layer, "alpha", None)
    if not alphas or not alphas[name]:
        return 1.0
    rank = layer.r[name]
    return alphas[name] / (math.sqrt(rank) if getattr(layer, "use_rslora", {}).get(name) else rank)
