"""The device budget "auto", on a card whose allocator and driver behave as real ones do."""

import contextlib
import gc

import pytest
import torch

from offload_disk import OffloadError
from offload_disk.plan import Tier
from tests.support import models
from tests.support.stacks import BLOCK_BYTES, Stack, rows

# The savings hash their inputs on the device, with buffers that are larger than these models.
AUTO = dict(max_device_memory="auto", reuse_results=False, share_passes=False)


def resident(offload):
    return sum(group.nbytes for group in offload.plan.groups if group.tier is Tier.DEVICE)


class Hungry(Stack):
    """Needs `appetite` times its input's bytes for a moment."""

    def __init__(self, appetite, **options):
        super().__init__(**options)
        self.appetite = appetite

    def forward(self, x, prompt=None):
        return super().forward(x, after=lambda index, x: x.repeat(self.appetite, 1)[: len(x)].clone())


def leave_room(gpu, blocks):
    gc.collect()
    gpu.empty_cache()
    gpu.capacity = gpu.memory_allocated() + blocks * BLOCK_BYTES


def with_residents(rig, blocks, room):
    model = Hungry(32, blocks=blocks)
    offload = rig.enable(model, **AUTO)
    leave_room(rig.gpu, room)
    for _ in range(2):
        model(rows(16))
    return model, offload


@pytest.mark.parametrize("predicts", [True, False])
def test_auto_fills_the_device_at_once_by_a_prediction_or_else_after_measuring_a_pass(simulated, predicts):
    model, small = Hungry(32, blocks=24), rows(16)  # four blocks' worth of activations
    expected = model(small)
    offload = simulated.enable(model, **AUTO, max_activation_memory="auto" if predicts else None)
    leave_room(simulated.gpu, 20)
    assert torch.equal(model(small), expected)
    assert (resident(offload) >= 9 * BLOCK_BYTES) if predicts else (resident(offload) == 0)
    for _ in range(2):
        assert torch.equal(model(small), expected)
    assert 9 * BLOCK_BYTES <= resident(offload) <= 14 * BLOCK_BYTES
    allocations = len(simulated.gpu.steps("allocate"))
    model(small)
    assert len(simulated.gpu.steps("allocate")) == allocations


@pytest.mark.parametrize("prompt_rows", [0, 1000], ids=["alone", "beside a far larger prompt"])
def test_auto_gives_residents_up_when_the_input_grows(simulated, prompt_rows):
    model, small, large, prompt = Hungry(32, blocks=24), rows(16), rows(40), rows(prompt_rows)
    expected = model(large)
    offload = simulated.enable(model, **AUTO)
    leave_room(simulated.gpu, 20)
    for _ in range(2):
        model(small, prompt)
    before = resident(offload)
    for _ in range(3):
        assert torch.equal(model(large, prompt), expected)
    assert 0 < resident(offload) < before


def test_auto_gives_residents_up_when_another_program_takes_memory(simulated):
    model, offload = with_residents(simulated, blocks=24, room=20)
    before = resident(offload)
    simulated.gpu.capacity -= 4 * BLOCK_BYTES
    model(rows(16))
    assert 0 < resident(offload) < before


@pytest.mark.slow
def test_auto_makes_room_for_a_vae_in_every_generation_and_takes_it_back(simulated):
    pipe, gpu = models.flux_pipeline(transformer=models.flux(num_single_layers=24)), simulated.gpu
    expected = models.generate(pipe, num_inference_steps=3)
    size = sum(weight.nbytes for weight in pipe.transformer.parameters())
    pipe.vae.decoder.conv_out.register_forward_hook(lambda m, a, out: out + torch.zeros(size * 3 // 16)[0])
    offload = simulated.enable(pipe, **AUTO)
    gc.collect()
    gpu.capacity = gpu.memory_allocated() + size * 5 // 4
    held = []
    pipe.transformer.register_forward_hook(lambda *_: held.append(resident(offload)))
    for _ in range(3):
        assert torch.equal(models.generate(pipe, num_inference_steps=3), expected)
        assert resident(offload) < size // 2 < held[-1]


def hungry_under_auto(rig, room=30, **options):
    """Returns a function that runs three steps and checks their bits, and the handle."""
    model, x = Hungry(32, blocks=48), rows(16)
    expected = model(x)
    offload = rig.enable(model, **AUTO, **options)
    leave_room(rig.gpu, room)

    def generate():
        for _ in range(3):
            assert torch.equal(model(x), expected)

    return generate, offload


@pytest.mark.parametrize(("unusable", "most_failures"), [(0.15, 1), (0.4, 3)])
def test_auto_holds_less_after_running_out_until_it_fits(simulated, unusable, most_failures):
    generate, offload = hungry_under_auto(simulated, room=40, max_activation_memory=None)
    simulated.gpu.allocator.unusable = int(unusable * simulated.gpu.capacity)
    with pytest.raises(OffloadError, match="the next call holds less"):
        generate()
    for _ in range(most_failures - 1):
        with contextlib.suppress(torch.OutOfMemoryError):
            generate()
    generate()
    generate()
    assert resident(offload) > 0


def test_a_call_that_runs_out_is_repeated_with_fewer_residents_before_it_is_chunked(simulated):
    generate, offload = hungry_under_auto(simulated, room=40)
    simulated.gpu.allocator.unusable = int(0.4 * simulated.gpu.capacity)
    generate()
    assert resident(offload) > 0 and offload.stats().chunked_calls == 0


def test_a_size_that_cannot_fit_costs_the_smaller_ones_nothing(simulated):
    model, offload = with_residents(simulated, blocks=48, room=30)
    before = resident(offload)
    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError):
            model(rows(160))
    gc.collect()
    for _ in range(2):
        model(rows(16))
    assert resident(offload) >= 0.85 * before > 0


def test_auto_keeps_to_the_process_memory_fraction(simulated):
    generate, offload = hungry_under_auto(simulated, room=60)
    simulated.gpu.allocator.fraction = 0.5
    generate()
    assert 0 < resident(offload) < simulated.gpu.capacity // 2


def test_auto_does_not_count_on_the_rest_of_a_split_segment(simulated):
    generate, offload = hungry_under_auto(simulated, room=40)
    parts = []
    for _ in range(12):  # each leaves a rest that no block fits in
        simulated.gpu.allocate(2 * BLOCK_BYTES - 512)
        parts.append(simulated.gpu.allocate(BLOCK_BYTES))
    generate()
    assert resident(offload) > 0


def test_where_memory_overflows_without_an_error_auto_stays_on_the_card(simulated):
    model, gpu = Hungry(32, blocks=48), simulated.gpu
    gpu.allocator.overflows = True
    offload = simulated.enable(model, **AUTO)
    leave_room(gpu, 40)
    for count in (16, 16, 40, 40, 24, 40):
        model(rows(count))
        assert gpu.memory_reserved() <= gpu.capacity
    gpu.capacity -= 10 * BLOCK_BYTES  # another program
    for _ in range(3):
        model(rows(40))
    assert gpu.memory_reserved() <= gpu.capacity and resident(offload) > 0


def test_a_steady_step_leaves_the_cache_alone_and_never_waits_for_the_compute_stream(simulated):
    gpu = simulated.gpu
    generate, _ = hungry_under_auto(simulated)
    generate()
    flushes, waits = gpu.cache_flushes, len(gpu.host_waits)
    generate()
    assert gpu.cache_flushes == flushes
    assert all(wait.stream is not gpu.default_stream for wait in gpu.host_waits[waits:])


def test_a_card_that_does_not_tell_its_free_memory_has_budgets_too(simulated, monkeypatch):
    def refuse(device):
        raise RuntimeError("The device doesn't support querying the available free memory.")

    monkeypatch.setattr(simulated.gpu, "mem_get_info", refuse)
    other = Stack(blocks=48)
    generate, offload = hungry_under_auto(simulated)
    generate()
    assert resident(offload) > 0
    half = simulated.enable(other, max_device_memory="50%")
    assert 0 < resident(half) <= simulated.gpu.capacity // 2
