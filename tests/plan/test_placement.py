from itertools import groupby

import pytest
import torch
from diffusers import FluxTransformer2DModel
from torch import nn

from offload_disk.plan import BudgetError, Limits, Tier, make_plan, predict_step
from tests.support.plans import KIB, MIB, Block, describe, layer, names, stack, table


def cpu(host, **more):
    return Limits(on_cpu=True, device=None, host=host, **more)


def gpu(device, host, **more):
    return Limits(on_cpu=False, device=device, host=host, **more)


def tiers(plan):
    return {placed.name: placed.tier for placed in plan.groups}


def test_without_budgets_only_the_rings_are_held():
    plan = make_plan([describe(stack(8, 100 * MIB))], gpu(None, None))
    assert set(tiers(plan).values()) == {Tier.DISK}
    assert (plan.slots, plan.slot_bytes, plan.device_bytes) == (2, 100 * MIB, 200 * MIB)
    assert 200 * MIB <= plan.host_bytes == plan.staging_bytes < 232 * MIB


def test_on_the_cpu_small_groups_get_a_third_slot_and_give_it_up_first():
    few, many = [describe(stack(8, 40 * MIB))], [describe(stack(40, 40 * MIB))]
    assert (make_plan(few, cpu(None)).slots, make_plan(many, gpu(None, None)).slots) == (2, 2)
    for budget, slots in ((None, 3), (120 * MIB, 3), (119 * MIB, 2)):
        plan = make_plan(many, cpu(budget))
        assert (plan.slots, plan.slot_bytes, len(plan.groups)) == (slots, 40 * MIB, 40)


def test_without_overlap_there_is_one_slot():
    assert make_plan([describe(stack(8, MIB))], gpu(None, None, overlap=False)).slots == 1


@pytest.mark.parametrize(("limits", "tier"), [(cpu(8 * MIB), Tier.HOST), (gpu(8 * MIB, None), Tier.DEVICE)])
def test_when_everything_fits_nothing_streams(limits, tier):
    plan = make_plan([describe(stack(8, MIB))], limits)
    assert set(tiers(plan).values()) == {tier}
    assert (plan.slots, plan.slot_bytes, plan.bytes_per_step, plan.bus_bytes_per_step) == (0, 0, 0, 0)


def test_memory_goes_to_the_most_used_component_first():
    models = [describe(stack(8, MIB), "text_encoder"), describe(stack(8, MIB), "transformer", uses=30)]
    plan = make_plan(models, gpu(6 * MIB, 8 * MIB))
    placed = [[group.tier for group in plan.groups if group.component == model.name] for model in models]
    assert [placed[0].count(tier) for tier in (Tier.DEVICE, Tier.HOST, Tier.DISK)] == [0, 2, 6]
    assert [placed[1].count(tier) for tier in (Tier.DEVICE, Tier.HOST, Tier.DISK)] == [4, 4, 0]
    assert (plan.bytes_per_step, plan.bus_bytes_per_step) == (0, 4 * MIB)


@pytest.mark.parametrize(("residents", "longest_resident", "longest_streamed"), [(8, 1, 3), (16, 1, 1), (24, 3, 1)])
def test_residents_are_spread_evenly(residents, longest_resident, longest_streamed):
    plan = make_plan([describe(stack(32, 40 * MIB))], cpu((residents + 3) * 40 * MIB))
    runs = [(tier, len(list(run))) for tier, run in groupby(tiers(plan).values())]
    assert max(length for tier, length in runs if tier is Tier.HOST) == longest_resident
    assert max(length for tier, length in runs if tier is Tier.DISK) == longest_streamed


@pytest.mark.parametrize("offload_type", ["block_level", "leaf_level"])
def test_residents_leave_large_and_small_blocks_the_same_bytes_to_stream(offload_type):
    large, small = stack(16, *[12 * MIB] * 7), stack(32, *[12 * MIB] * 3)
    model = describe(Block(large=large.blocks, small=small.blocks), offload_type=offload_type, num_blocks_per_group=1)
    plan = make_plan([model], cpu(1500 * MIB))
    on_disk = [placed for placed in plan.groups if placed.tier is Tier.DISK]
    in_large, in_small = (sum(p.nbytes for p in on_disk if p.name.startswith(kind)) for kind in ("large", "small"))
    assert in_large / 16 == pytest.approx(in_small / 32, rel=0.2) and in_small


def test_a_larger_device_budget_only_adds_residents():
    model = describe(stack(20, 40 * MIB))
    kept = [set(names(make_plan([model], gpu(count * 40 * MIB, None)), Tier.DEVICE)) for count in range(2, 21)]
    assert kept == sorted(kept) and all(kept[at] < kept[at + 1] for at in range(len(kept) - 1))


def test_what_is_already_spent_counts_against_the_budget():
    model = describe(stack(8, MIB))
    assert len(names(make_plan([model], gpu(6 * MIB, None, fixed_device=MIB)), Tier.DEVICE)) == 3
    with pytest.raises(BudgetError, match=r"6\.29 MB that cannot stream"):
        make_plan([model], gpu(6 * MIB, None, fixed_device=6 * MIB))


@pytest.mark.parametrize(("budget", "groups", "slots"), [(16, 4, 2), (8, 8, 2), (4, 16, 2), (3, 16, 1), (2, 16, 1)])
def test_a_short_budget_splits_groups_step_by_step_then_gives_up_a_slot(budget, groups, slots):
    plan = make_plan([describe(stack(8, 2 * MIB, 2 * MIB), num_blocks_per_group=2)], cpu(budget * MIB))
    assert (len(plan.groups), plan.slots) == (groups, slots)


def test_below_the_least_the_error_names_the_layer_and_the_size_to_type():
    with pytest.raises(BudgetError, match=r'max_device_memory is 1 MB.*model\.blocks\.0\.layer1.*"3\.15MB"'):
        make_plan([describe(stack(8, MIB, 3 * MIB))], gpu(10**6, None))


def test_small_groups_get_a_slot_that_keeps_the_disk_busy():
    model = describe(stack(1000, MIB))
    assert make_plan([model], cpu(None)).slot_bytes == 32 * MIB
    assert make_plan([model], cpu(10 * MIB)).slot_bytes == 5 * MIB


def test_reading_straight_to_the_device_takes_no_ram():
    plan = make_plan([describe(stack(8, 100 * MIB))], gpu(None, 0, staging_on_device=True))
    assert (plan.host_bytes, plan.device_bytes) == (0, 232 * MIB)


class TestPersistence:
    @staticmethod
    def module():
        sizes = [900 * KIB, 100 * KIB, 800 * KIB, 700 * KIB, 50 * MIB, 50 * MIB]
        return Block(blocks=nn.ModuleList(map(layer, sizes)))

    @pytest.mark.parametrize(("threshold", "persisted"), [(None, [1, 2, 3]), (0, []), (750 * KIB, [1, 3])])
    def test_small_groups_stay_smallest_first(self, threshold, persisted):
        plan = make_plan([describe(self.module(), threshold=threshold)], gpu(None, None))
        assert names(plan, Tier.PERSISTED) == [f"blocks.{at}" for at in persisted]

    def test_a_budget_wins_over_the_threshold(self):
        plan = make_plan([describe(self.module(), threshold=2**40)], gpu(100 * MIB + 200 * KIB, None))
        assert names(plan, Tier.PERSISTED) == ["blocks.1"]

    def test_a_weight_tied_to_a_streamed_one_is_not_persisted(self):
        module = Block(head=layer(4 * KIB), blocks=stack(2, 4 * KIB, MIB).blocks)
        module.blocks[0].layer0.weight = module.head.weight
        assert not names(make_plan([describe(module, threshold=MIB)], cpu(None)), Tier.PERSISTED)


class TestTables:
    @staticmethod
    def encoder(nbytes, **options):
        embeddings = Block(tokens=table(nbytes, **options), positions=layer(MIB))
        return Block(embeddings=embeddings, blocks=stack(8, 2 * MIB).blocks)

    def test_a_large_table_is_looked_up_and_takes_no_slot(self):
        plan = make_plan([describe(self.encoder(64 * MIB))], gpu(None, 2**40))
        assert names(plan, Tier.ROWS) == ["embeddings.tokens"]
        assert plan.slot_bytes < 8 * MIB

    def test_a_small_table_is_looked_up_only_under_a_budget(self):
        model = describe(self.encoder(10 * MIB))
        assert not names(make_plan([model], cpu(None)), Tier.ROWS)
        assert names(make_plan([model], cpu(4 * MIB)), Tier.ROWS) == ["embeddings.tokens"]

    def test_a_table_is_resident_only_in_memory_that_nothing_else_wants(self):
        model = describe(self.encoder(64 * MIB))
        assert names(make_plan([model], cpu(80 * MIB)), Tier.ROWS, Tier.DISK) == ["embeddings.tokens"]
        assert not names(make_plan([model], cpu(81 * MIB)), Tier.ROWS, Tier.DISK)

    def test_a_small_table_rests_in_ram_when_the_device_has_a_slot_for_it(self):
        module = Block(tokens=table(4 * MIB), blocks=stack(8, 2 * MIB).blocks)
        assert tiers(make_plan([describe(module)], gpu(10 * MIB, 2**40)))["tokens"] is Tier.HOST

    def test_a_table_that_renormalizes_its_rows_is_loaded_whole(self):
        assert not names(make_plan([describe(self.encoder(64 * MIB, max_norm=1))], cpu(None)), Tier.ROWS)

    @pytest.mark.parametrize(("twin", "looked_up"), [(table, ["embeddings.tokens", "head"]), (layer, [])])
    def test_a_tied_table_is_looked_up_only_if_every_user_is_an_embedding(self, twin, looked_up):
        module = self.encoder(64 * MIB)
        module.head = twin(1)
        module.head.weight = module.embeddings.tokens.weight
        assert names(make_plan([describe(module)], cpu(None)), Tier.ROWS) == looked_up


@pytest.mark.parametrize("count", [None, 1])
def test_a_model_with_a_few_large_blocks_makes_good_use_of_every_budget(count):
    with torch.device("meta"):
        module = FluxTransformer2DModel(
            num_layers=2,
            num_single_layers=18,
            num_attention_heads=16,
            joint_attention_dim=1024,
            pooled_projection_dim=256,
        )
    model = describe(module, threshold=None, num_blocks_per_group=count)
    size = sum(model.sizes.values())
    assert make_plan([model], cpu(None)).host_bytes <= 0.23 * size
    assert make_plan([model], cpu(size // 20)).slots == 2
    assert make_plan([model], cpu(size * 6 // 10)).bytes_per_step <= 0.52 * size


def test_the_table_shows_each_components_tiers():
    models = [describe(stack(4, 10**8), "text_encoder"), describe(stack(12, 10**8), "transformer", uses=30)]
    assert str(make_plan(models, gpu(510 * 10**6, 820 * 10**6))).splitlines() == [
        "component     where                       groups    size  # VRAM   = RAM  . disk",
        "text_encoder  [........................]       4  400 MB       -       -  400 MB",
        "transformer   [######============......]      12  1.2 GB  300 MB  600 MB  300 MB",
        "",
        "buffers   2 x 100 MB of VRAM, 200 MB of RAM",
        "in all    500 MB of VRAM, 800 MB of RAM",
        "per step  300 MB from disk, 900 MB to the GPU",
    ]


def test_a_step_calls_one_of_two_experts_and_every_other_denoising_model():
    blocks = {"controlnet": 1, "transformer": 2, "transformer_2": 4}
    plan = make_plan([describe(stack(count, MIB), name, uses=30) for name, count in blocks.items()], cpu(None))
    assert plan.bytes_per_step == (1 + (2 + 4) // 2) * MIB
    assert predict_step(plan, disk_speed=MIB) == pytest.approx(4, rel=0.1)
