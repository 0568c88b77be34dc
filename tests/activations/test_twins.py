"""With chunking forced, every twin's denoiser gives what its plain self gives."""

import pytest
import torch

from offload_disk.activations.tokens.calls import blocks_of
from offload_disk.activations.tokens.prediction import CPU_LADDER
from offload_disk.activations.trees import tensors_in
from offload_disk.integrations.pipelines import role_of
from offload_disk.runtime import Role
from tests.support.offloading import stream
from tests.support.twins import PIPELINES
from tests.support.twins.twin import models_in, run

SMALLEST_CHUNK = CPU_LADDER[-1].tokens
ALWAYS = {"Flux 2", "Qwen-Image", "Wan image-to-video", "HunyuanVideo"}


@pytest.mark.filterwarnings("ignore:The activations of")
@pytest.mark.parametrize(
    "twin",
    [
        pytest.param(twin, id=twin.name.replace(" ", "_"), marks=() if twin.name in ALWAYS else pytest.mark.exhaustive)
        for twin in PIPELINES
        if twin.name != "Flux Redux"  # which has no denoiser
    ],
)
def test_a_chunked_twin_equals_its_plain_self(twin, tmp_path, monkeypatch):
    plain, target = twin.build(), twin.build()
    twin.finish(plain)
    twin.finish(target)
    expected, called, chunked = run(twin.use, plain), set(), set()
    denoisers = [model for name, model in models_in(target).items() if role_of(model, name) is Role.DENOISER]
    offloads = [stream(model, tmp_path, max_activation_memory="1kB") for model in denoisers]
    for model, offload in zip(denoisers, offloads, strict=True):
        for _, block in blocks_of(model):
            watch(block, offload, called, chunked)

    for got, wanted in zip(run(twin.use, target), expected, strict=True):
        tolerance = 1e-5 * max(float(wanted.abs().max()), 1) if wanted.is_floating_point() else 1
        torch.testing.assert_close(got, wanted, atol=tolerance, rtol=0)
    assert sum(offload.stats().bytes_read for offload in offloads) > 0
    assert any(offload.stats().chunked_calls for offload in offloads) and chunked >= called


def watch(block, offload, called, chunked):
    """Notes whether the block is given more tokens than the smallest chunk holds, and whether it is chunked."""
    counts = []

    def before(block, args, kwargs):
        counts.append(offload.stats().chunked_calls)
        if any(each.ndim == 3 and each.shape[1] > SMALLEST_CHUNK for each in tensors_in((args, kwargs))[:1]):
            called.add(block)

    def after(block, args, result):
        if offload.stats().chunked_calls > counts.pop():
            chunked.add(block)

    block.register_forward_pre_hook(before, with_kwargs=True)
    block.register_forward_hook(after)
