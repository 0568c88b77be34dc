"""peft's adapter layers."""

import re
import sys
from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

from offload_disk.integrations.internals import internals_of


def unwrapped_name(name: str) -> str:
    """What a base weight was called before an adapter layer was put around it."""
    return re.sub(r"(\.base_layer)+\.", ".", name)


def adapter_weights(root: nn.Module) -> dict[int, bool]:
    """The `id` of each adapter weight, and whether a `forward` would use it."""
    weights: dict[int, bool] = {}
    for layer in adapter_layers(root):
        with internals_of("peft"):
            active, attributes = set(layer.active_adapters), layer.adapter_layer_names
        for attribute in attributes:
            for name, item in getattr(layer, attribute, {}).items():
                for weight in item.parameters() if isinstance(item, nn.Module) else [item]:
                    weights[id(weight)] = weights.get(id(weight), False) or name in active
    return weights


def state_reader(root: nn.Module) -> Callable[[], Hashable]:
    layers = adapter_layers(root)
    return lambda: tuple(name for layer in layers for name in layer.active_adapters)


def adapter_layers(root: nn.Module) -> list[Any]:
    if sys.modules.get("peft") is None:  # without it there can be no such layer
        return []
    with internals_of("peft"):
        from peft.tuners.tuners_utils import BaseTunerLayer
    return [module for module in root.modules() if BaseTunerLayer in type(module).__mro__]
