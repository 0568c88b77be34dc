"""Writes through offloaded tensors and bound weights, and changes to the module tree."""

import copy
import ctypes
import operator

import pytest
import torch
from accelerate.utils import set_module_tensor_to_device
from torch import nn
from torch.nn.utils import parametrizations, prune

from offload_disk import OffloadError, enable_group_offload
from offload_disk.plan import Tier
from offload_disk.runtime.tensors.offloaded_tensor import OffloadedTensor
from tests.support import models
from tests.support.models import noise
from tests.support.pairs import WIDTH, Block, Net, sampled

SHAPE = (2 * WIDTH, WIDTH)
MODES = [torch.no_grad, torch.inference_mode]


def assign(weight, new):
    weight.data = new


def add_through_data(weight):
    weight.data += 0.25


def write_two_views(weight):
    first, second = weight.chunk(2)
    first.add_(second)
    second.mul_(first)


def write_a_view_of_replaced_data(weight):
    view = weight.data[0]
    weight.data = weight.data + 1
    view.zero_()


WRITES = {
    "mul_": lambda w: w.mul_(1.5),
    "copy_": lambda w: w.copy_(noise(*SHAPE)),
    "copy_ that broadcasts and casts": lambda w: w.copy_(noise(WIDTH).half()),
    "copy_ from itself": lambda w: w.copy_(w.flip(0)),
    "normal_": lambda w: w.normal_(std=0.1),
    "init": nn.init.xavier_uniform_,
    "orthogonal init": nn.init.orthogonal_,
    "addmm_": lambda w: w.addmm_(noise(2 * WIDTH, 2), noise(2, WIDTH), alpha=0.1),
    "out": lambda w: torch.add(w, 1, out=w),
    "inplace keyword": lambda w: nn.functional.relu(w, inplace=True),
    "inplace by position": lambda w: nn.functional.leaky_relu(w, 0.5, True),
    "foreach": lambda w: torch._foreach_mul_([w], 0.5),
    "operator": lambda w: operator.imul(w, 2),
    "bitwise operator": lambda w: operator.iand(w.data.view(torch.int32), -256),
    "row": lambda w: operator.setitem(w, 3, 0.5),
    "mask": lambda w: operator.setitem(w, w < 0, 0),
    "indices": lambda w: operator.setitem(w, ([1, 5], slice(2, 9)), noise(2, 7)),
    "slice": lambda w: w[::2, 3:].zero_(),
    "transpose": lambda w: w.T[2].fill_(1),
    "reshape": lambda w: w.reshape(-1)[5:50].neg_(),
    "flatten": lambda w: w.flatten()[7].add_(1),
    "contiguous": lambda w: w.contiguous().add_(1),
    "cast to the same dtype": lambda w: w.float().add_(1),
    "cast to another dtype": lambda w: w.double().add_(1),
    "diagonal": lambda w: w.fill_diagonal_(2),
    "einsum view": lambda w: torch.einsum("ij->ji", w)[0].zero_(),
    "unbind": lambda w: [row.add_(index / 50) for index, row in enumerate(w)],
    "two views": write_two_views,
    "detach": lambda w: w.detach().clamp_(-0.1, 0.1),
    "data in place": lambda w: w.data.mul_(2),
    "data +=": add_through_data,
    "data =": lambda w: assign(w, noise(*SHAPE)),
    "data = other strides": lambda w: assign(w, noise(WIDTH, 2 * WIDTH).t()),
    "data = part of a tensor": lambda w: assign(w, noise(2 * WIDTH, WIDTH + 3)[:, 3:]),
    "data = its own view": lambda w: assign(w, w.data[:1].expand(SHAPE)),
    "data = round trip": lambda w: assign(w, w.data.bfloat16().float()),
    "view of replaced data": write_a_view_of_replaced_data,
    "set_": lambda w: w.set_(noise(*SHAPE)),
    "t_ twice": lambda w: w.t_().t_(),
    "apply_": lambda w: w.data.apply_(lambda number: number / 2),
    "shallow copy": lambda w: copy.copy(w).add_(1),
    "data_ptr": lambda w: ctypes.memset(w[1].data_ptr(), 0, 4 * WIDTH),
    "dlpack, then an operator": lambda w: (torch.from_dlpack(w.data[2:]).neg_(), w.add_(1)),
    "storage": lambda w: w.new_empty(0).set_(w.untyped_storage(), w.storage_offset(), (5,)).zero_(),
    "map_": lambda w: w.data.map_(noise(*SHAPE), max),
}


def write_cases(writes):
    """Every write in two setups and both modes, and the other combinations in the long tail."""
    for index, name in enumerate(writes):
        for number, setup in enumerate(["checkpoint-block", "memory-leaf", "ram", "checkpoint-ram"]):
            for mode in MODES:
                default = (number, mode) in ((0, MODES[index % 2]), (1 + index % 3, MODES[1 - index % 2]))
                marks = () if default else pytest.mark.exhaustive
                yield pytest.param(writes[name], setup, mode, id=f"{name}-{setup}-{mode.__name__}", marks=marks)


@pytest.mark.parametrize(("write", "setup", "mode"), list(write_cases(WRITES)))
def test_a_write_between_calls_is_kept(make_pair, write, setup, mode):
    pair = make_pair(setup)
    pair.agree(pair.run, mode)
    pair.both(lambda model: write(model.blocks[0].up.weight), mode)
    pair.agree(lambda model: model.blocks[0].up.weight.stride())
    pair.check(mode)


WRITES_IN_FORWARD = ["mul_", "row", "data in place", "data +=", "data =", "data = round trip", "foreach", "set_"]


@pytest.mark.parametrize(("write", "setup", "mode"), list(write_cases({n: WRITES[n] for n in WRITES_IN_FORWARD})))
@pytest.mark.parametrize("writer", [0, 1], ids=["own", "next"])
def test_a_write_inside_forward_is_kept(make_pair, write, setup, mode, writer):
    class Writing(nn.Linear):
        def forward(self, x):
            write(self.target[0].weight)
            return super().forward(x)

    def rewire(model):
        model.blocks[0].up.__class__ = Writing
        model.blocks[0].up.target = [model.blocks[writer].up]

    pair = make_pair(setup, before=rewire)
    pair.check(mode)


@pytest.mark.parametrize("mode", MODES)
def test_batch_norm_keeps_its_running_statistics(make_pair, setup, mode):
    def add_norm(model):
        model.blocks[1].norm = nn.BatchNorm2d(2)

    make_pair(setup, before=add_norm).check(mode)


def test_an_embedding_with_max_norm_renormalizes_its_weight(make_pair, setup):
    make_pair(setup, before=lambda model: setattr(model.embed, "max_norm", 1.0)).check()


def test_a_write_before_offloading_is_kept(make_pair, setup):
    make_pair(setup, before=lambda model: model.blocks[1].up.weight[7, 3].add_(1)).check()


def test_a_view_sees_a_later_write(pair):
    def look(model):
        view = model.blocks[0].up.weight[2:5]
        model()
        model.blocks[0].up.weight.mul_(3)
        model()
        return view.clone()

    pair.agree(look)


def test_a_write_to_a_weight_that_requires_grad_is_refused_as_usual(disk_pair):
    with pytest.raises(RuntimeError, match="leaf Variable"):
        disk_pair.model.blocks[0].up.weight.mul_(2)
    disk_pair.check()


def test_a_failed_write_leaves_the_old_value(disk_pair):
    with pytest.raises(RuntimeError, match="size"):
        disk_pair.model.blocks[0].up.weight.data.copy_(noise(5, 5))
    with pytest.raises(OffloadError, match=r"blocks\.0\.up\.weight"):
        disk_pair.model.blocks[0].up.weight.data.resize_(4)
    disk_pair.check()


def tie(model):
    model.blocks[2].up.weight = model.blocks[0].up.weight
    model.blocks[0].up.weight.mul_(2)


def share_data(model):
    model.blocks[2].up.weight.data = model.blocks[0].up.weight.data
    model()
    model.blocks[0].up.weight.mul_(2)


def swap_blocks(model):
    model.blocks[0], model.blocks[2] = model.blocks[2], model.blocks[0]


def narrow(model):
    block = model.blocks[1]
    block.up.weight, block.up.bias = nn.Parameter(block.up.weight[:8]), nn.Parameter(block.up.bias[:8])
    block.down.weight.data = block.down.weight.data[:, :8]


def prune_for_good(model):
    prune.remove(prune.l1_unstructured(model.blocks[0].up, "weight", 0.5), "weight")


CHANGES = {
    "replaced parameter": lambda m: setattr(m.blocks[0].up, "weight", nn.Parameter(noise(*SHAPE))),
    "parameter of an offloaded tensor": lambda m: setattr(
        m.blocks[0].up, "weight", nn.Parameter(m.blocks[1].up.weight.data)
    ),
    "replaced buffer": lambda m: setattr(m.blocks[0], "gain", m.blocks[1].gain * 2),
    "removed parameter": lambda m: setattr(m.blocks[0].up, "bias", None),
    "untied": lambda m: setattr(m.head, "weight", nn.Parameter(m.head.weight * 2)),
    "tied": tie,
    "shared data": share_data,
    "narrowed": narrow,
    "added block": lambda m: m.blocks.insert(1, Block(WIDTH)),
    "removed block": lambda m: m.blocks.pop(0),
    "repeated block": lambda m: m.blocks.append(m.blocks[0]),
    "swapped blocks": swap_blocks,
    "wrapped layer": lambda m: setattr(m.blocks[1], "up", nn.Sequential(m.blocks[1].up, nn.ReLU())),
    "wrapped block": lambda m: operator.setitem(m.blocks, 1, nn.Sequential(m.blocks[1], nn.Linear(WIDTH, WIDTH))),
    "weight norm": lambda m: parametrizations.weight_norm(m.blocks[0].up),
    "spectral norm": lambda m: parametrizations.spectral_norm(m.blocks[0].up),
    "pruned": lambda m: prune.l1_unstructured(m.blocks[0].up, "weight", 0.5),
    "pruned for good": prune_for_good,
    "accelerate": lambda m: set_module_tensor_to_device(m, "blocks.0.up.weight", "cpu", noise(*SHAPE)),
    "load_state_dict": lambda m: m.load_state_dict(Net(seed=1).state_dict()),
    "load_state_dict of a block": lambda m: m.blocks[1].load_state_dict(m.blocks[0].state_dict()),
    "load_state_dict of its own": lambda m: m.load_state_dict(m.state_dict()),
    "load_state_dict of its own with assign": lambda m: m.load_state_dict(m.state_dict(), assign=True),
    "load_state_dict with assign": lambda m: m.load_state_dict(Net(seed=1).state_dict(), assign=True),
    "channels_last": lambda m: m.to(memory_format=torch.channels_last),
    "vector": lambda m: nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(m.parameters()) / 2, m.parameters()
    ),
}


@pytest.mark.parametrize(("change", "setup"), sampled(CHANGES))
def test_a_changed_model_is_followed(pair, change):
    pair.agree(pair.run)
    pair.both(change)
    pair.check()


def test_conversions_that_swap_parameters(pair):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        pair.both(lambda model: model.load_state_dict(Net(seed=1).state_dict()))
        pair.both(lambda model: model.bfloat16())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    pair.check()


@pytest.mark.parametrize("change", ["replaced parameter", "added block", "load_state_dict with assign"])
def test_new_weights_stream_too(disk_pair, change):
    disk_pair.both(CHANGES[change])
    disk_pair.check()
    assert all(isinstance(weight, OffloadedTensor) for weight in disk_pair.model.parameters())


def test_a_removed_block_still_runs(pair):
    def remove_and_run(model):
        block = model.blocks.pop(0)
        return model(), block(noise(2, WIDTH))

    pair.agree(remove_and_run)


def test_a_weight_of_another_offloaded_model_can_be_assigned(make_pair, disk_pair):
    other = make_pair("checkpoint-block", lambda: Net(seed=1))
    disk_pair.plain.blocks[0].up.weight.data = other.plain.blocks[0].up.weight.data
    disk_pair.model.blocks[0].up.weight.data = other.model.blocks[0].up.weight.data
    disk_pair.check()
    other.check()


@pytest.mark.parametrize("build", [models.flux, models.unet])
def test_fused_projections_stream_and_can_be_undone(make_pair, disk_setup, build):
    inputs = getattr(models, f"{build.__name__}_inputs")()
    pair = make_pair(disk_setup, build, lambda model: model(**inputs)[0])
    pair.both(lambda model: model.fuse_qkv_projections())
    pair.check()
    assert all(isinstance(weight, OffloadedTensor) for weight in pair.model.parameters())
    pair.both(lambda model: model.unfuse_qkv_projections())
    pair.check()


@pytest.mark.parametrize("budget", [None, "200KB"], ids=["streamed", "read by row"])
def test_an_embedding_table_grows_as_for_textual_inversion(make_pair, budget):
    def add_a_token(model):
        model.resize_token_embeddings(4001, mean_resizing=False)
        model.get_input_embeddings().weight.data[4000] = noise(models.WIDTH)

    def build():
        return models.clip(vocab_size=4000)

    pair = make_pair("checkpoint-block", build, lambda m: m(torch.tensor([[1, 4000, 2]]))[0], max_host_memory=budget)
    pair.both(add_a_token)
    pair.agree(pair.run)
    pair.agree(lambda model: model.state_dict())
    assert (Tier.ROWS in {group.tier for group in pair.offload.plan.groups}) == bool(budget)


@pytest.mark.parametrize("changed", [False, True])
def test_a_persisted_weight_that_begins_to_stream_is_written_only_if_changed(make_pair, changed):
    pair = make_pair("persisted")
    pair.both(lambda model: model.conv.bias.data.add_(int(changed)))
    enable_group_offload(pair.model, "cpu", **pair.options | {"persistence_threshold": 0})
    pair.check()
    assert (pair.offload.stats().bytes_written > 0) == changed
