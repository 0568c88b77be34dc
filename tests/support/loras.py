"""LoRA files for the tiny models."""

import torch
from torch import nn

_TARGETS = ("to_q", "to_v", "to_out.0", "proj_mlp", "conv1", "q_proj", "k_proj", "v_proj", "out_proj")


def lora_for(model, prefix, seed=0, rank=4):
    """A state dict in diffusers' format. The model must have no adapter yet."""
    generator, state = torch.Generator().manual_seed(seed), {}
    for name, layer in model.named_modules():
        if name.endswith(_TARGETS):
            linear = isinstance(layer, nn.Linear)
            down = (rank, layer.in_features) if linear else (rank, layer.in_channels, *layer.kernel_size)
            up = (layer.out_features, rank) if linear else (layer.out_channels, rank, 1, 1)
            for key, shape in (("lora_A", down), ("lora_B", up)):
                state[f"{prefix}.{name}.{key}.weight"] = 0.1 * torch.randn(shape, generator=generator)
    return state
