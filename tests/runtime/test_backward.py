import contextlib

import pytest
import torch
from peft import LoraConfig
from torch import nn

from offload_disk import OffloadError
from tests.support import models
from tests.support.offloading import both_levels, stream
from tests.support.simulated_gpu import simulated_gpu
from tests.support.stacks import BLOCKS, WIDTH, Stack, rows


def input_gradient(model):
    inputs = models.flux_inputs()
    sample = inputs["hidden_states"].requires_grad_()
    return torch.autograd.grad(model(**inputs)[0].square().sum(), sample)[0]


@both_levels
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("frozen", [True, False])
def test_the_gradient_of_an_input(tmp_path, level, checkpointing, frozen):
    plain, model = models.flux(), models.flux()
    for each in (plain, model):
        each.requires_grad_(not frozen)
        if checkpointing:
            each.enable_gradient_checkpointing()
    offload = stream(model, tmp_path, level)
    for _ in range(2):
        assert torch.equal(input_gradient(model), input_gradient(plain))
    misses = offload.stats().prefetch_misses
    input_gradient(model)
    stats = offload.stats()
    assert stats.bytes_read > 0
    assert stats.prefetch_misses == misses
    assert stats.fallbacks == ()
    assert stats.peak_host_bytes <= offload.plan.host_bytes


def test_checkpointed_regions_inside_a_group(tmp_path):
    def gradient(model):
        inputs = models.unet_inputs()
        model.requires_grad_(False).enable_gradient_checkpointing()
        return torch.autograd.grad(inputs["sample"].requires_grad_().sum() + model(**inputs)[0].sum(), inputs["sample"])

    model = models.unet()
    offload = stream(model, tmp_path, num_blocks_per_group=1)
    for _ in range(2):
        assert torch.equal(gradient(model)[0], gradient(models.unet())[0])
    assert offload.stats().bytes_read > 0
    assert offload.stats().fallbacks == ()


def test_backward_on_a_device_with_streams(tmp_path):
    plain, model = models.flux(), models.flux()
    expected = input_gradient(plain)
    with simulated_gpu():
        offload = stream(model, tmp_path)
        assert all(torch.equal(input_gradient(model), expected) for _ in range(2))
        assert offload.stats().bytes_read > 0
        assert offload.stats().fallbacks == ()
        offload.close()


def test_the_first_backward_is_prefetched_in_reverse(tmp_path):
    model = Stack()
    offload = stream(model, tmp_path, num_blocks_per_group=1)
    loss = model(rows().requires_grad_()).sum()
    before = offload.stats()
    loss.backward()
    assert offload.stats().prefetch_hits - before.prefetch_hits >= BLOCKS - 1


def test_a_streamed_weight_cannot_be_trained(tmp_path):
    model = models.flux()
    stream(model, tmp_path)
    with pytest.raises(OffloadError, match=r"proj_out.*requires_grad_\(False\)"):
        model(**models.flux_inputs())[0].sum().backward()
    assert torch.equal(input_gradient(model), input_gradient(models.flux()))


def losses(model, parameters, autocast=False):
    optimizer, seen = torch.optim.SGD(parameters, lr=0.1), []
    for _ in range(3):
        with torch.autocast("cpu", torch.bfloat16) if autocast else contextlib.nullcontext():
            loss = model(**models.flux_inputs())[0].float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append(loss.item())
    assert len(set(seen)) == 3
    return seen


@both_levels
@pytest.mark.parametrize("autocast", [False, True])
def test_lora_training_matches(tmp_path, level, autocast):
    plain, model = models.flux(), models.flux()
    offload = stream(model, tmp_path, level)
    results = []
    for each in (plain, model):
        torch.manual_seed(0)
        each.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
        results.append(losses(each, [weight for weight in each.parameters() if weight.requires_grad], autocast))
    assert results[0] == results[1]
    assert offload.stats().bytes_read > 0


def test_the_few_weights_that_are_left_unfrozen_train(tmp_path):
    plain, model = models.flux(), models.flux()
    offload = stream(model, tmp_path)
    results = []
    for each in (plain, model):
        each.requires_grad_(False).proj_out.requires_grad_(True)
        results.append(losses(each, list(each.proj_out.parameters())))
    assert results[0] == results[1]
    assert offload.stats().bytes_read > 0


def test_other_saved_tensors_reach_the_hooks_in_force(tmp_path):
    model, saved = Stack(), []
    stream(model, tmp_path)
    sample = rows().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape) or tensor, lambda t: t):
        loss = model(sample).sum()
    assert saved and (WIDTH, WIDTH) not in saved
    assert torch.equal(torch.autograd.grad(loss, sample)[0], torch.autograd.grad(Stack()(sample).sum(), sample)[0])


def test_an_activation_that_was_overwritten_is_still_noticed(tmp_path):
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Sigmoid())).requires_grad_(False)
    stream(model, tmp_path)
    output = model(torch.ones(4, requires_grad=True)).mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        output.sum().backward()


def test_backward_after_release_and_twice(tmp_path):
    model, sample = Stack(), rows().requires_grad_()
    offload = stream(model, tmp_path)
    expected = torch.autograd.grad(Stack()(sample).sum(), sample)[0]
    loss = model(sample).sum()
    for _ in range(2):
        offload.release()
        assert torch.equal(torch.autograd.grad(loss, sample, retain_graph=True)[0], expected)


def test_backward_inside_a_call(tmp_path):
    def guided(model):
        sample = rows().requires_grad_()
        return model(sample, after=lambda index, x: x - torch.autograd.grad(x.sum(), sample, retain_graph=True)[0])

    model = Stack()
    offload = stream(model, tmp_path)
    assert torch.equal(guided(model), guided(Stack()))
    assert offload.stats().bytes_read > 0
