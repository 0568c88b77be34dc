import inspect

import pytest
import torch
from diffusers import FirstBlockCacheConfig
from diffusers.hooks import HookRegistry, ModelHook
from torch import nn

from tests.support import models
from tests.support.offloading import assert_same_outputs, both_levels, stream
from tests.support.stacks import BLOCK_BYTES, BLOCKS, Block, Stack, rows


def test_forward_keeps_its_signature(tmp_path):
    model = models.flux()
    stream(model, tmp_path)
    assert inspect.signature(model.forward) == inspect.signature(models.flux().forward)


def test_a_forward_that_is_patched_on_the_class_later_is_used(tmp_path, monkeypatch):
    model = Stack()
    stream(model, tmp_path)
    monkeypatch.setattr(Block, "forward", lambda self, x: self.linear(x))
    assert torch.equal(model(rows()), Stack()(rows()))


@pytest.mark.parametrize("hook_first", [True, False])
def test_diffusers_hooks_come_and_go_around_ours(tmp_path, hook_first):
    plain, model = models.flux(), models.flux()
    registry = HookRegistry.check_if_exists_or_initialize(model.transformer_blocks[0])
    if hook_first:
        registry.register_hook(ModelHook(), "other")
    offload = stream(model, tmp_path)
    if not hook_first:
        registry.register_hook(ModelHook(), "other")
    assert_same_outputs(plain, model, models.flux_inputs())
    registry.remove_hook("other")
    assert_same_outputs(plain, model, models.flux_inputs())
    assert offload.stats().stand_in_reads == 0


def test_a_block_that_a_cache_skips_is_not_read(tmp_path):
    model = models.flux(num_single_layers=12)
    model.enable_cache(FirstBlockCacheConfig(threshold=1e9))
    offload, read = stream(model, tmp_path), []
    with torch.no_grad(), model.cache_context("cond"):
        for _ in range(5):
            model(**models.flux_inputs())
            read.append(offload.stats().bytes_read)
    assert read[-1] - read[-2] < read[0] / 2


def test_a_step_reads_each_block_once_and_misses_nothing(tmp_path):
    model = Stack()
    offload = stream(model, tmp_path, num_blocks_per_group=1)
    model(rows())
    before = offload.stats()
    model(rows())
    after = offload.stats()
    assert after.bytes_read - before.bytes_read == BLOCKS * BLOCK_BYTES
    assert (after.prefetch_misses, after.bytes_written) == (before.prefetch_misses, before.bytes_written)


@both_levels
def test_a_weight_is_bound_at_the_alignment_it_has_in_the_plain_model(tmp_path, level):
    def alignments(model):
        seen = {}
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear):

                def forward(x, layer=layer, name=name):
                    seen[name] = layer.weight.data_ptr() % 64, layer.bias.data_ptr() % 64
                    return nn.Linear.forward(layer, x)

                layer.forward = forward
        return seen

    models.flux().save_pretrained(tmp_path / "model")
    plain, model = (type(models.flux()).from_pretrained(tmp_path / "model") for _ in range(2))
    expected, found = alignments(plain), alignments(model)
    stream(model, tmp_path / "spill", level)
    assert_same_outputs(plain, model, models.flux_inputs())
    assert found == expected


def test_a_read_outside_its_forward_is_prefetched_once_it_recurs(tmp_path):
    def run(model):
        return model(rows(), after=lambda index, x: x @ model.blocks[5].linear.weight if index == 1 else x)

    model = Stack()
    offload = stream(model, tmp_path, num_blocks_per_group=1)
    for _ in range(4):
        assert torch.equal(run(model), run(Stack()))
    assert offload.stats().stand_in_reads == 1


def test_batch_norm_statistics_follow_in_training(tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128)) for _ in range(3)))

    plain, model = build(), build()
    offload = stream(model, tmp_path)
    with torch.no_grad():
        for each in (plain, model):
            each(rows())
            each(rows(8))
        assert torch.equal(model.eval()(rows()), plain.eval()(rows()))
    assert offload.stats().bytes_read > 0
