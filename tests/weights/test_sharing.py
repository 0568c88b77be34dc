"""Snapshots, casts and kept views share memory with a weight, and each still behaves as with the plain model."""

import contextlib
import copy
import os

import pytest
import torch
from torch import nn

from offload_disk import OffloadError
from offload_disk.runtime.transfer import mapped as mapped_transport
from tests.support.forking import in_forked_child
from tests.support.pairs import Net, assert_same

UP = "blocks.0.up.weight"


class Caching(nn.Linear):
    interrupt = False

    def forward(self, x):
        kept = vars(self).setdefault("kept", [self.weight.data.t()])
        if vars(self).pop("interrupt", False):
            raise KeyboardInterrupt
        return x @ kept[0] + self.bias


class Writing(nn.Linear):
    def forward(self, x):
        self.weight[0].data.add_(0.25)
        return super().forward(x)


def with_layer(cls):
    return lambda model: setattr(model.blocks[0].up, "__class__", cls)


def load_other(model):
    model.load_state_dict(Net(seed=1).state_dict())


def test_a_state_dict_is_deep_copied(pair):
    pair.agree(lambda model: copy.deepcopy(model.state_dict()))
    pair.check()


def test_a_snapshot_takes_a_write_from_an_offloaded_tensor(pair):
    pair.both(lambda model: model.state_dict()[UP].lerp_(model.blocks[1].up.weight, 0.5))
    pair.check()


def test_a_snapshot_of_a_truncated_file_is_not_copied_into_an_offloaded_tensor(make_pair):
    pair = make_pair("checkpoint-block")
    backup = pair.model.state_dict()
    load_other(pair.model)
    os.truncate(list(pair.checkpoints)[1], 100)
    with pytest.raises(OffloadError, match="changed while"), torch.no_grad():
        pair.model.get_parameter(UP).copy_(backup[UP])


def test_a_write_to_the_data_of_a_slice_is_kept(make_pair, setup):
    make_pair(setup, before=with_layer(Writing)).check()


@pytest.mark.parametrize("setup", ["ram", "checkpoint-ram"])
@pytest.mark.parametrize("layer", [Writing, Caching])
def test_a_cast_and_a_snapshot_do_not_see_later_writes(make_pair, setup, layer):
    pair = make_pair(setup, before=with_layer(layer))
    before = pair.plain.get_parameter(UP).detach().clone()
    cast, snapshot = pair.model.get_parameter(UP).detach().double(), pair.model.state_dict()[UP]
    pair.agree(pair.run)
    pair.both(lambda model: model.get_parameter(UP).mul_(2))
    assert_same([cast, snapshot], [before.double(), before])
    pair.check()


def test_a_view_that_an_interrupted_forward_kept_follows_its_weight(make_pair, setup, recwarn):
    def interrupted(model):
        model.blocks[0].up.interrupt = True
        with contextlib.suppress(KeyboardInterrupt):
            model()

    pair = make_pair(setup, before=with_layer(Caching))
    pair.both(interrupted)
    pair.both(load_other)
    pair.check()


def test_an_interrupted_load_puts_a_kept_weight_back(make_pair, setup, recwarn):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    pair = make_pair(setup, before=with_layer(Caching))
    pair.agree(pair.run)
    with pytest.raises(KeyboardInterrupt), pair.model.head.register_load_state_dict_pre_hook(interrupt):
        load_other(pair.model)
    pair.check()


def test_only_a_snapshot_taken_after_a_write_to_a_kept_weight_can_write(make_pair, disk_setup, recwarn):
    pair = make_pair(disk_setup, before=with_layer(Caching))
    pair.agree(pair.run)
    stale = pair.model.state_dict()[UP]
    pair.both(lambda model: model.get_parameter(UP).mul_(2))
    with pytest.raises(OffloadError, match="Take a new one"):
        stale.zero_()
    pair.both(lambda model: model.state_dict()[UP].add_(1).mul_(2))
    pair.check()


def test_a_kept_mapping_of_a_truncated_file_is_not_served(make_pair, monkeypatch, recwarn):
    monkeypatch.setattr(mapped_transport, "MAP_FROM_BYTES", 0)
    pair = make_pair("checkpoint-block", before=with_layer(Caching))
    pair.agree(pair.run)
    os.truncate(list(pair.checkpoints)[1], 0)
    with pytest.raises(OffloadError, match="changed while"):
        pair.offload.get(UP)


def test_a_forked_child_goes_on_with_the_views_that_are_kept(make_pair, recwarn):
    pair = make_pair("checkpoint-block", before=with_layer(Caching))
    pair.agree(pair.run)
    in_forked_child(lambda: pair.agree(pair.run))
    del pair.model.blocks[0].up.kept
    in_forked_child(lambda: pair.agree(pair.run))
