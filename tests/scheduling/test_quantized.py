"""Reads are shared with the real quantizers' weights, and a LoRA on top."""

import contextlib

import pytest
import torch

from tests.support import models
from tests.support.offloading import both_levels, stream
from tests.weights.test_quantized import QUANTIZERS, add_lora, load  # noqa: F401

pytestmark = [pytest.mark.exhaustive, pytest.mark.filterwarnings("error::offload_disk.errors.OffloadWarning")]


def call(step, prompt):
    latents, text = models.noise(1, 16, 16, seed=step), models.flux_inputs()["encoder_hidden_states"] + prompt
    return models.flux_inputs() | dict(hidden_states=latents, encoder_hidden_states=text)


@both_levels
@pytest.mark.parametrize("quantizer", QUANTIZERS)
@torch.no_grad()
def test_passes_and_calls_share_packed_weights(load, tmp_path, quantizer, level):  # noqa: F811
    plain, model = load(quantizer), load(quantizer)
    add_lora(plain.requires_grad_(False))
    add_lora(model.requires_grad_(False))
    calls = [call(step, prompt) for step in range(3) for prompt in range(2)]
    expected = [plain(**each)[0] for each in calls]
    with contextlib.closing(stream(model, tmp_path, level, share_passes=True)) as offload:
        torch.testing.assert_close([model(**each)[0] for each in calls], expected, rtol=0, atol=0)
        apart = offload.stats()
        assert (apart.passes_shared, apart.passes_discarded) == (2, 0)
        torch.testing.assert_close([result[0] for result in offload.run_many(calls, 6)], expected, rtol=0, atol=0)
        assert offload.stats().bytes_read - apart.bytes_read < apart.bytes_read / 2
