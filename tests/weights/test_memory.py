"""Changing every weight never has the model in RAM, and a weight that is kept holds no slot."""

import pytest
import torch
from torch import nn

from offload_disk.runtime.tensors.offloaded_tensor import OffloadedTensor
from offload_disk.runtime.weights import spilling
from offload_disk.store import writer
from tests.support.models import noise
from tests.support.pairs import Net

pytestmark = pytest.mark.filterwarnings("error::offload_disk.errors.OffloadWarning")
BUDGET = 4 << 20
LAYER_BYTES = 4 * 256 * 512


def bytes_in_ram(model):
    return sum(w.nbytes for w in model.parameters() if not isinstance(w, OffloadedTensor) or w._weight.value.in_memory)


def replace_module(block):
    new = nn.Linear(256, 512)
    block.up = new
    new.weight.copy_(noise(512, 256))


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.up.weight.mul_(2),
        lambda block: setattr(block.up.weight, "data", block.up.weight * 2),
        lambda block: setattr(block.up, "weight", nn.Parameter(block.up.weight * 2)),
        replace_module,
    ],
    ids=["in place", "data", "parameter", "module"],
)
def test_changed_weights_leave_ram_before_the_next_call(make_pair, change, monkeypatch):
    staging, host_buffer = [], writer.host_buffer
    monkeypatch.setattr(writer, "host_buffer", lambda n, **options: staging.append(n) or host_buffer(n, **options))
    pair = make_pair("memory-leaf", lambda: Net(width=256, blocks=10), max_host_memory=BUDGET)
    resident = bytes_in_ram(pair.model)
    for index in range(10):
        pair.both(lambda model, index=index: change(model.blocks[index]))
        assert bytes_in_ram(pair.model) - resident <= 3.1 * LAYER_BYTES
    pair.check()
    assert max(staging) <= BUDGET // 4


@pytest.mark.slow
def test_changing_every_weight_writes_each_once(make_pair, monkeypatch):
    monkeypatch.setattr(spilling, "_LEAST_BACKLOG", 0)  # as for a model of gigabytes
    pair = make_pair("checkpoint-block", lambda: Net(width=128, blocks=64))
    model_bytes = sum(weight.nbytes for weight in pair.plain.parameters())
    for rounds in (1, 2):
        pair.both(lambda model: [weight.mul_(0.5) for weight in model.parameters()])
        pair.check()
        assert 0.9 < pair.offload.stats().bytes_written / (rounds * model_bytes) < 1.15


class Keeping(nn.Linear):
    def forward(self, x):
        vars(self).setdefault("kept", [self.weight])
        return nn.functional.linear(x, self.kept[0], self.bias)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_weight_that_is_kept_beyond_its_forward_stays_the_weight(make_pair, setup, mode):
    def rewire(model):
        for block in model.blocks:
            block.up.__class__ = Keeping

    pair = make_pair(setup, lambda: Net(blocks=5), before=rewire)
    pair.agree(pair.run, mode)
    pair.both(lambda model: model.blocks[0].up.kept[0].mul_(2), mode)
    pair.both(lambda model: model.blocks[1].up.weight.mul_(2), mode)
    pair.both(lambda model: setattr(model.blocks[2].up.weight, "data", model.blocks[2].up.weight + 1))
    pair.check(mode)


class Viewing(nn.Linear):
    def forward(self, x):
        vars(self).setdefault("kept", [self.weight.data.t()])
        self.kept[0][0].add_(0.25)
        return x @ self.kept[0] + super().forward(x)


def keep_views(model):
    model.blocks[0].up.__class__ = model.blocks[3].up.__class__ = Viewing


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["as stored", "widened"])
def test_a_view_that_is_kept_beyond_its_forward_stays_a_view_of_the_weight(make_pair, setup, mode, dtype, recwarn):
    pair = make_pair(setup, lambda: Net(blocks=5), before=keep_views)
    pair.both(lambda model: model.to(dtype))
    pair.agree(pair.run, mode)
    pair.both(lambda model: model.blocks[0].up.kept[0].mul_(2), mode)
    pair.both(lambda model: model.blocks[3].up.weight.mul_(2), mode)
    pair.check(mode)
    pair.both(lambda model: model.load_state_dict(Net(blocks=5, seed=1).state_dict()))
    pair.check(mode)


def test_the_last_write_to_a_kept_view_outlives_it(make_pair, setup, recwarn):
    def write_and_drop(model):
        model.blocks[0].up.__class__ = nn.Linear
        vars(model.blocks[0].up).pop("kept")[0].mul_(2)

    pair = make_pair(setup, lambda: Net(blocks=5), before=keep_views)
    pair.agree(pair.run)
    pair.both(write_and_drop)
    pair.check()
    assert pair.model.blocks[0].up.weight._weight.loaded is None
    pair.offload.close(restore=True)
    pair.agree(lambda model: model.state_dict())
