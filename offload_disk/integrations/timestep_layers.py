"""Guesses from their names which of a denoiser's layers never see the latents.

The guess makes the first plan, and is all that `offload-disk plan` has. A run corrects it by following the data.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from offload_disk.plan import Reused

_STEPS = 30
_TEXT_TOKENS = 512
_OF_THE_TIMESTEP = re.compile(
    r"norm\w*\.linear|_mod\.|modulation|adaln|\.ada\w*$|time\w*_(emb|proj)|t_embed|guidance_embed|condition_embedder",
    re.IGNORECASE,
)
_OF_THE_TEXT = re.compile(r"^(context_embedder|caption_projection|txt_in)(\.|$)|^condition_embedder\.text_")


def likely_results(model: nn.Module, steps: int, arguments: Mapping[Any, Any]) -> dict[str, int]:
    """The bytes of each such layer's results for one prompt. `arguments` are a call's, as far as they are known."""
    text, timestep = arguments.get("encoder_hidden_states"), arguments.get("timestep")
    tokens = text.shape[:-1].numel() if isinstance(text, torch.Tensor) else _TEXT_TOKENS
    timesteps = steps * (timestep.numel() if isinstance(timestep, torch.Tensor) else 1)
    sizes: dict[str, int] = {}
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and (weight := layer._parameters.get("weight")) is not None:
            parent, _, name = path.removesuffix(".base_layer").rpartition(".")
            attends = name in ("to_k", "to_v") and getattr(model.get_submodule(parent), "is_cross_attention", False)
            of_the_text = attends or _OF_THE_TEXT.search(path)
            if rows := tokens if of_the_text else timesteps * bool(_OF_THE_TIMESTEP.search(path)):
                sizes[path] = rows * layer.out_features * max(weight.element_size(), 2)
    return sizes


def likely_reused(model: nn.Module) -> Reused:
    """For a typical generation."""
    sizes, modules = likely_results(model, _STEPS, {}), dict[str, Any](model.named_modules())
    layers = [path for path in sizes if Reused.is_worth_it(sizes[path], modules[path].weight.nbytes)]
    return Reused(frozenset(layers), sum(sizes[path] for path in layers))
