"""Offload a pipeline with one call.

Usage: python offload_pipeline.py MODEL SPILL_FOLDER OUTPUT.png
"""

import sys

import torch
from diffusers import DiffusionPipeline

import offload_disk

model, spill_folder, output = sys.argv[1:]

with offload_disk.low_memory_loading(spill_folder):
    pipe = DiffusionPipeline.from_pretrained(model)
offload = offload_disk.enable_group_offload(pipe, offload_to_disk_path=spill_folder)
print(offload.plan)

image = pipe("a lighthouse at dusk", num_inference_steps=4, generator=torch.Generator().manual_seed(0)).images[0]
image.save(output)
print(offload.stats())
