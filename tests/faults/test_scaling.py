"""Ten times the tensors cost ten times the work and memory. Work is counted in lines run, so no clock is involved."""

import gc
import sys
import tracemalloc
from contextlib import closing, nullcontext

import pytest
import torch
from safetensors.torch import load_file, save_file

import offload_disk
from offload_disk.runtime.weights import aliases
from tests.support.stacks import Stack, rows


def cost_of(action):
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    tracer = sys.gettrace()
    gc.disable()  # a collection would run the finalizers of earlier tests' models
    tracemalloc.start()
    sys.settrace(count)
    try:
        action()
    finally:
        sys.settrace(tracer)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        gc.enable()
    return lines, peak


def costs(blocks, folder, source, options):
    folder.mkdir()
    model, inputs, state = Stack(blocks, 8), rows(width=8), Stack(blocks, 8, seed=1).state_dict()
    if source == "checkpoint":
        save_file(model.state_dict(), folder / "model.safetensors")
        model.load_state_dict(load_file(folder / "model.safetensors"), assign=True)

    def write_each():
        for weight in model.parameters():
            weight.mul_(0.5)

    options = {"persistence_threshold": 0, "offload_to_disk_path": folder} | options
    actions = {
        "enable": lambda: offload_disk.enable_group_offload(model, "cpu", **options),
        "first call": lambda: model(inputs),
        "call": lambda: model(inputs),
        "plan": lambda: str(offload_disk.offload_of(model).plan),
        "state_dict": model.state_dict,
        "update": lambda: offload_disk.offload_of(model).update(state),
        "writes in place": write_each,
        "cast": lambda: model.to(torch.bfloat16),
        "restore": lambda: offload_disk.offload_of(model).close(restore=True),
    }
    return {name: cost_of(action) for name, action in actions.items()}


@pytest.mark.parametrize(
    ("blocks", "source", "options"),
    [
        (10, "checkpoint", {}),
        pytest.param(100, "checkpoint", {"max_host_memory": "4MB"}, marks=pytest.mark.exhaustive),
        pytest.param(100, "memory", {"offload_type": "leaf_level"}, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.slow
def test_work_and_memory_grow_in_proportion_to_the_number_of_tensors(tmp_path, blocks, source, options):
    costs(3, tmp_path / "warm-up", source, options)
    few, many = (costs(count, tmp_path / str(count), source, options) for count in (blocks, 10 * blocks))
    growth = {name: (many[name][0] / few[name][0], many[name][1] / max(few[name][1], 1 << 16)) for name in few}
    assert not {name: factors for name, factors in growth.items() if max(factors) > 14}


@pytest.mark.filterwarnings("ignore:No slot was free")
@pytest.mark.parametrize("blocks", [10, pytest.param(100, marks=pytest.mark.exhaustive)])
def test_blocks_that_each_keep_a_view_cost_in_proportion(tmp_path, monkeypatch, blocks):
    monkeypatch.setattr(aliases, "_RECENT", aliases._RECENT * blocks // 100)

    def lines(count):
        model, inputs = Stack(count, 8), rows(width=8)
        for block in model.blocks:
            block.linear.register_forward_hook(lambda module, *_: setattr(module, "kept", module.weight.t()))
        with closing(
            offload_disk.enable_group_offload(model, "cpu", persistence_threshold=0, offload_to_disk_path=tmp_path)
        ):
            return cost_of(lambda: (model(inputs), model(inputs)))[0]

    assert lines(10 * blocks) <= 14 * lines(blocks)


@pytest.mark.parametrize("action", ["overwrite", "report", "replace"])
def test_views_from_before_offloading_cost_in_proportion(tmp_path, action):
    def lines(count):
        model = Stack(count, 8)
        views = [weight.detach() for weight in model.parameters()]
        options = {"persistence_threshold": 0, "offload_to_disk_path": tmp_path}

        def act():
            for block, view in zip(model.blocks, views, strict=True):
                view.mul_(2)
                if action == "overwrite":
                    block.linear.weight.fill_(1)
                elif action == "replace":
                    block.linear.weight = torch.nn.Parameter(torch.ones(8, 8))
            with pytest.raises(offload_disk.OffloadError, match="Repeat") if action == "report" else nullcontext():
                model.state_dict()

        with closing(offload_disk.enable_group_offload(model, "cpu", **options)):
            return cost_of(act)[0]

    assert lines(200) <= 11 * lines(20)
