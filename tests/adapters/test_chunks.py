"""Blocks with an adapter are computed in chunks, and keep to the budget for activations."""

import pytest
import torch

from offload_disk import load_adapter
from tests.activations.test_budget import close, peak_of, video, wan
from tests.support.offloading import stream
from tests.support.trainers import TRAINERS, train

pytestmark = pytest.mark.filterwarnings("error::offload_disk.errors.OffloadWarning")
RARE = [pytest.param(kind, marks=pytest.mark.exhaustive) for kind in ("dora-of-columns", "loha", "diff")]


@pytest.mark.parametrize("kind", ["decomposed-lokr", *RARE])
@torch.no_grad()
@pytest.mark.slow
def test_a_chunked_call_gives_the_merged_models_result(kind, tmp_path):
    model, merged, inputs = wan(), wan(), video(frames=16)
    load_adapter(model, train(model, merged, TRAINERS["comfyui"], kind, "diffusion_model."))
    _, whole = peak_of(model, inputs)
    offload = stream(model, tmp_path, max_activation_memory=whole // 2, reuse_results=False)
    for _ in range(2):
        model(*inputs)
    result, peak = peak_of(model, inputs)
    close(result, merged(*inputs)[0])
    assert peak <= whole // 2 and offload.stats().chunked_calls > 0 and offload.stats().bytes_read > 0
