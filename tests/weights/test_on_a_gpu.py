"""A sample of the changes on the accelerator path, under the simulator's race check."""

import copy

import peft
import pytest
import torch

from offload_disk import enable_group_offload
from tests.support.pairs import Net, assert_same
from tests.support.simulated_gpu import simulated_gpu


def fuse_a_lora(model):
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["up"], r=2, init_lora_weights=False), model)
    model()
    for block in model.blocks:
        block.up.merge()


CHANGES = [
    lambda model: model.blocks[0].up.weight[3:].mul_(2),
    lambda model: model.state_dict()["blocks.1.down.weight"].add_(0.1),
    lambda model: model.blocks[2].load_state_dict(model.blocks[0].state_dict()),
    lambda model: model.double(),
    lambda model: model.bfloat16(),
    fuse_a_lora,
    lambda model: model.blocks.append(copy.deepcopy(model.blocks[0])),
]


@pytest.mark.parametrize("tier", ["disk", "ram", "device"])
def test_changes_in_every_tier(tier, tmp_path):
    plain, model = Net(), Net()
    options = dict(
        offload_to_disk_path=None if tier == "ram" else tmp_path, max_device_memory="1MB" if tier == "device" else None
    )
    with simulated_gpu(), torch.no_grad():
        offload = enable_group_offload(model, "cpu", persistence_threshold=0, **options)
        for change in CHANGES:
            for each in (plain, model):
                torch.manual_seed(0)
                change(each)
            assert_same(model(), plain())
            assert_same(offload.get("blocks.0.down.weight"), plain.blocks[0].down.weight)
        assert_same(model.state_dict(), plain.state_dict())
        assert offload.stats().prefetch_hits > 0
        offload.close()
