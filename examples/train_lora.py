"""Train a LoRA on a UNet whose frozen weights stream from disk, and compare the losses with the plain model's.

Usage: python train_lora.py UNET_FOLDER SPILL_FOLDER
"""

import sys

import torch
from diffusers import UNet2DConditionModel
from peft import LoraConfig

import offload_disk

folder, spill_folder = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"


def load() -> UNet2DConditionModel:
    unet = UNet2DConditionModel.from_pretrained(folder).requires_grad_(False)
    torch.manual_seed(0)
    unet.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v"]))
    unet.enable_gradient_checkpointing()
    return unet


def train(unet: UNet2DConditionModel, steps: int = 4) -> list[float]:
    optimizer = torch.optim.AdamW([weight for weight in unet.parameters() if weight.requires_grad], lr=1e-3)
    size, losses = unet.config.sample_size, []
    torch.manual_seed(1)
    for _ in range(steps):  # random tensors take the place of a data set
        latents, noise = torch.randn(2, 1, unet.config.in_channels, size, size, device=device)
        text = torch.randn(1, 8, unet.config.cross_attention_dim, device=device)
        loss = torch.nn.functional.mse_loss(unet(latents + noise, 500, text).sample, noise)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


plain_losses = train(load().to(device))

unet = load()
offload = offload_disk.enable_group_offload(unet, device, offload_to_disk_path=spill_folder)
offloaded_losses = train(unet)

print("plain    ", plain_losses)
print("offloaded", offloaded_losses)
