"""`get`, `set` and `update`."""

import pytest
import torch

from offload_disk import OffloadError
from offload_disk.api import store_counts
from tests.support import models
from tests.support.models import noise
from tests.support.pairs import WIDTH, Net, assert_same

UP = "blocks.1.up.weight"


def test_get_returns_a_plain_copy_of_every_weight(pair):
    pair.check()
    for name, weight in pair.plain.state_dict().items():
        copy = pair.offload.get(name)
        assert type(copy) is torch.Tensor and not copy.requires_grad
        assert_same(copy, weight)
        copy.zero_()
    pair.check()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_update_replaces_weights_that_were_prefetched(pair, mode):
    pair.check()
    with mode():
        new = Net(seed=1).state_dict()
        pair.offload.update(new)
        pair.plain.load_state_dict(new)
        for tensor in new.values():
            tensor.zero_()  # the model must not share the caller's memory
    pair.check()


def test_set_reaches_a_tied_weight_under_both_names(pair):
    pair.offload.set("head.weight", noise(11, WIDTH))
    pair.plain.head.weight.data.copy_(noise(11, WIDTH))
    assert_same(pair.offload.get("embed.weight"), noise(11, WIDTH))
    pair.check()


@pytest.mark.parametrize("new", [noise(WIDTH, 2 * WIDTH).t(), noise(WIDTH).expand(2 * WIDTH, WIDTH)])
def test_set_keeps_the_strides_of_the_weight(pair, new):
    pair.offload.set(UP, new)
    pair.plain.get_parameter(UP).data.copy_(new)
    assert pair.model.get_parameter(UP).is_contiguous()
    pair.check()


@pytest.mark.parametrize("source", [lambda model: dict(model.named_parameters()), lambda model: model.state_dict()])
def test_update_can_swap_two_weights(pair, source):
    names = [f"blocks.{index}.{key}" for key in ("up.weight", "norm.bias") for index in (0, 1)]
    swapped = dict(zip(names, [names[1], names[0], names[3], names[2]], strict=True))
    pair.offload.update({name: source(pair.model)[other] for name, other in swapped.items()})
    pair.plain.load_state_dict({name: source(pair.plain)[other].clone() for name, other in swapped.items()}, False)
    pair.check()


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("blocks.1.up.wieght", noise(1), f"Did you mean '{UP}'"),
        (UP, noise(3, 3), f"{UP} has the shape"),
        (UP, noise(2 * WIDTH, WIDTH).half(), f"{UP} has the dtype"),
        (UP, torch.empty(2 * WIDTH, WIDTH, device="meta"), "has data"),
        (UP, [1.0], "dense tensor"),
    ],
)
def test_one_bad_entry_changes_nothing(disk_pair, name, tensor, message):
    with pytest.raises(OffloadError, match=message):
        disk_pair.offload.update({"shift": noise(WIDTH), name: tensor})
    disk_pair.check()


def test_update_of_many_weights_makes_one_file_and_one_sync(make_pair):
    pair = make_pair("checkpoint-block", lambda: Net(blocks=30))
    new = Net(blocks=30, seed=1).state_dict()
    assert len(new) > 200
    pair.offload.update(new)
    pair.plain.load_state_dict(new)
    pair.check()
    assert store_counts(pair.offload) == (1, 1)


def test_updates_without_a_call_between_them_do_not_grow_the_folder(disk_pair):
    sizes = []
    for seed in range(5):
        disk_pair.offload.set(UP, noise(2 * WIDTH, WIDTH, seed=seed))
        sizes.append(disk_pair.spilled_bytes())
    assert len(set(sizes)) == 1


def test_names_in_a_pipeline_begin_with_the_component(make_pair):
    pair = make_pair("checkpoint-block", models.sd_pipeline, models.generate)
    new = {"unet.conv_in.bias": noise(8), "vae.decoder.conv_out.bias": noise(3)}
    pair.offload.update(new)
    pair.plain.unet.conv_in.bias.data.copy_(noise(8))
    pair.plain.vae.decoder.conv_out.bias.data.copy_(noise(3))
    pair.check()
    with pytest.raises(KeyError, match=r"Did you mean 'unet\.time_embedding"):
        pair.offload.get("time_embedding.linear_1.bias")
