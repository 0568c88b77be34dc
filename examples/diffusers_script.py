"""A script written for diffusers' own group offloading, with one line added.

Usage: python diffusers_script.py MODEL SPILL_FOLDER OUTPUT.png
"""

import sys

import torch
from diffusers import DiffusionPipeline

import offload_disk

offload_disk.install()  # the added line

model, spill_folder, output = sys.argv[1:]

pipe = DiffusionPipeline.from_pretrained(model)
pipe.enable_group_offload(
    onload_device=torch.device("cuda" if torch.cuda.is_available() else "cpu"),
    offload_device=torch.device("cpu"),
    offload_type="block_level",
    num_blocks_per_group=1,
    offload_to_disk_path=spill_folder,
)

image = pipe("a lighthouse at dusk", num_inference_steps=4, generator=torch.Generator().manual_seed(0)).images[0]
image.save(output)
