import pytest
from torch import nn

from offload_disk.plan import Limits, make_plan, predict_step
from tests.support.plans import MIB, Block, describe, layer, stack

GROUP = 64 * MIB
"""The disk below reads one of these in a second."""


def predict(module, limits, compute, bus=None):
    return predict_step(make_plan([describe(module)], limits), GROUP, bus, compute)


@pytest.mark.parametrize(("compute", "step"), [(0, 16), (8, 16), (16, 16), (32, 32)])
def test_two_slots_hide_the_faster_of_disk_and_compute(compute, step):
    assert predict(stack(16, GROUP), Limits(True, None, None), compute) == pytest.approx(step)


def test_with_one_slot_they_take_turns():
    assert predict(stack(16, GROUP), Limits(True, None, GROUP), 8) == pytest.approx(24)


def test_reads_hide_behind_residents():
    assert predict(stack(16, GROUP), Limits(True, None, 10 * GROUP), 8) == pytest.approx(8)


def test_unequal_groups_cost_more_than_the_bare_maximum():
    module = Block(blocks=nn.ModuleList(layer(nbytes) for nbytes in [GROUP, GROUP * 5 // 8] * 8))
    assert predict(module, Limits(True, None, None), 13) == pytest.approx(
        8 * (1 + 13 / 16)
    )  # a large read, then a block


@pytest.mark.parametrize(("host", "bus", "step"), [(None, 4 * GROUP, 16), (None, GROUP / 2, 32), (2**40, 4 * GROUP, 4)])
def test_behind_an_accelerator_the_slowest_stage_sets_the_step(host, bus, step):
    assert predict(stack(16, GROUP), Limits(False, None, host), 2, bus) == pytest.approx(step)


def test_with_one_device_slot_the_disk_still_runs_ahead():
    assert predict(stack(16, GROUP), Limits(False, None, None, overlap=False), 8, 4 * GROUP) == pytest.approx(16)


def test_a_step_is_a_call_of_the_most_used_components():
    models = [describe(stack(4, GROUP), name, uses) for name, uses in [("encoder", 1), ("unet", 30), ("control", 30)]]
    assert predict_step(make_plan(models, Limits(True, None, None)), GROUP) == pytest.approx(8)


def test_without_streaming_a_step_is_its_compute():
    assert predict(stack(4, GROUP), Limits(True, None, 2**40), 3) == pytest.approx(3)
    assert predict(Block(), Limits(True, None, None), 3) == 3
