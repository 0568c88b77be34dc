"""Where the quantizers keep the bytes of a weight."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

_PACKAGES = (
    *("bitsandbytes.", "comfy_kitchen.", "diffusers.quantizers.comfy.", "diffusers.quantizers.gguf."),
    *("optimum.quanto.", "torchao.", f"{__package__}.quantized."),
)


def is_quantized_class(tensor_class: type) -> bool:
    return tensor_class.__module__.startswith(_PACKAGES)


def is_quantizer_module(name: str) -> bool:
    return name.startswith(_PACKAGES)


def quantizer_tensors(module: nn.Module, weight: torch.Tensor) -> Iterator[tuple[dict[str, Any], str]]:
    """bitsandbytes keeps scales, and a second reference to an int8 weight, in objects of its own."""
    if getattr(weight, "CB", None) is not None and hasattr(module, "init_8bit_state"):
        module.init_8bit_state()  # type: ignore[operator]  # the first `forward` would move them
    state = getattr(weight, "quant_state", None)
    holders = [state, getattr(state, "state2", None)]
    if hasattr(weight, "SCB"):
        holders.append(getattr(module, "state", None))
    for holder in holders:
        for key, item in vars(holder).items() if holder is not None else ():
            if isinstance(item, torch.Tensor) and key in ("absmax", "code", "offset", "CB", "SCB"):
                yield vars(holder), key
