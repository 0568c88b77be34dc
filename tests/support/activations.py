"""Predictions and chunked calls of a model that is not offloaded."""

from functools import partial

import torch

from offload_disk.activations.fakes import ACCELERATOR
from offload_disk.activations.peaks import fake_device, simulating
from offload_disk.activations.skeletons import Faker
from offload_disk.activations.tokens.calls import call_block, wrapping_blocks
from offload_disk.activations.tokens.deferral import Deferral


def predict_peak(module, args=(), kwargs=None, *, device=ACCELERATOR, entry=lambda skeleton: skeleton):
    """The peak of `entry(skeleton)(*args, **kwargs)`, with every block of a weightless copy of `module` followed."""
    device = fake_device(device)
    with torch.inference_mode(False):
        faker = Faker(module, device)
        call = entry(faker.copy(module))
        args, keywords = faker.copy((tuple(args), dict(kwargs or {})))
    with simulating(device) as counter:
        call(*args, **keywords)
    return counter.peak


def call_in_chunks(model, args, kwargs, chunks, on_chunked=lambda: None):
    with wrapping_blocks(model, lambda block: partial(call_block, block.forward)):
        return Deferral(chunks, on_chunked).run(model.forward, args, kwargs)
