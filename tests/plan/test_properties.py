"""What holds for any models under any budgets."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from offload_disk.plan import BudgetError, Limits, Tier, make_plan, parse_size, predict_step
from tests.support.plans import KIB, MIB, Block, check_groups, check_memory, describe, footprint, layer, table

# Derandomized, so that a failure in CI is the same failure at a desk.
COMMON = {"deadline": None, "derandomize": True, "database": None, "suppress_health_check": list(HealthCheck)}


@pytest.fixture(params=[80, pytest.param(1500, marks=pytest.mark.exhaustive)])
def examples(request):
    return settings(max_examples=request.param, **COMMON)


def random_module(chance, scale, depth):
    def size():
        return 1 + int(scale * chance.choice([0.001, 0.1, 1, 1, 3]) * chance.uniform(0.9, 1))

    kind = chance.choice(
        ["layer", "table", "list", "list", "dict", "block", "block"] if depth else ["layer"] * 9 + ["table"]
    )
    if kind in ("layer", "table"):
        return layer(size()) if kind == "layer" else table(size() * chance.choice([1, 10]))
    children = {f"child{at}": random_module(chance, scale, depth - 1) for at in range(chance.randint(1, 4))}
    if kind == "list":
        return chance.choice([nn.ModuleList, lambda blocks: nn.Sequential(*blocks)])(children.values())
    if kind == "dict":
        return nn.ModuleDict(children)
    return Block(**children, **({"own": size()} if chance.random() < 0.3 else {}))


@st.composite
def pipelines(draw):
    chance = random.Random(draw(st.integers(0, 2**32)))
    scale = draw(st.sampled_from([20 * KIB, MIB, 40 * MIB]))
    models = []
    for at in range(draw(st.integers(1, 3))):
        blocks = nn.ModuleList(random_module(chance, scale, 2) for _ in range(draw(st.integers(0, 6))))
        module = Block(head=random_module(chance, scale, 2), blocks=blocks, tail=random_module(chance, scale, 1))
        options = {
            "uses": draw(st.sampled_from([1, 2, 30])),
            "threshold": draw(st.sampled_from([None, 0, scale])),
            "offload_type": draw(st.sampled_from(["block_level", "leaf_level"])),
            "num_blocks_per_group": draw(st.sampled_from([None, 1, 3])),
        }
        if draw(st.booleans()):
            module.embed = table(scale * 5)
            module.tail = nn.ModuleList([module.tail, tied := chance.choice([table, layer])(1)])
            tied.weight = module.embed.weight
        models.append(describe(module, f"model{at}", **options))
    return models


@st.composite
def cases(draw):
    """Models, and limits from nothing to more than the models' size."""
    models = draw(pipelines())
    budgets = st.none() | st.integers(0, 120).map(lambda share: size_of(models) * share // 100)
    on_cpu = draw(st.booleans())
    return models, Limits(
        on_cpu,
        None if on_cpu else draw(budgets),
        draw(budgets),
        overlap=draw(st.booleans()),
        fixed_device=0 if on_cpu else draw(st.sampled_from([0, 12345])),
        fixed_host=draw(st.sampled_from([0, 54321])),
        soft_host=True,
        soft_device=True,
        staging_on_device=not on_cpu and draw(st.booleans()),
    )


def size_of(models):
    return sum(sum(model.sizes.values()) for model in models)


def traffic(plan, models, *tiers):
    uses = {model.name: model.uses for model in models}
    return sum(placed.nbytes * uses[placed.component] for placed in plan.groups if placed.tier in tiers)


def test_a_plan_fits_its_budgets_or_the_error_states_the_least_that_does(examples):
    @examples
    @given(cases())
    def check(case):
        models, soft = case
        limits = replace(soft, soft_host=False, soft_device=False)
        raised = {}
        while True:
            try:
                plan = make_plan(models, limits, footprint)
                break
            except BudgetError as error:
                tier = {"max_host_memory": "host", "max_device_memory": "device"}[error.argument]
                assert tier not in raised
                raised[tier] = error.least
                assert parse_size(str(error).split('"')[-2], None, "advice") >= error.least
                with pytest.raises(BudgetError):
                    make_plan(models, replace(limits, **{tier: error.least - 1}), footprint)
                limits = replace(limits, **{tier: error.least})
        check_groups(plan, models)
        check_memory(plan, limits)
        assert make_plan(models, soft, footprint) == plan

    check()


@pytest.mark.parametrize("tier", ["host", "device"])
def test_more_memory_never_means_more_traffic(examples, tier):
    @examples
    @given(cases(), st.integers(0, 100), st.sampled_from([3, 20, 200]))
    def check(case, start, fineness):
        models, limits = case
        if tier == "device":
            limits = replace(limits, on_cpu=False)
        total = size_of(models)
        budgets = [0, *(total * start // 100 + total * at // (6 * fineness) for at in range(5)), 3 * total + 99 * MIB]
        plans = [make_plan(models, replace(limits, **{tier: budget}), footprint) for budget in budgets]
        for less, more in pairwise(plans):
            assert traffic(more, models, Tier.DISK) <= traffic(less, models, Tier.DISK)
            assert more.bytes_per_step <= less.bytes_per_step
            if tier == "device":
                crossing = Tier.DISK, Tier.HOST, Tier.ROWS
                assert traffic(more, models, *crossing) <= traffic(less, models, *crossing)
        assert traffic(plans[-1], models, Tier.DISK) == 0

    check()


def test_a_predicted_step_lies_between_full_overlap_and_none(examples):
    @examples
    @given(cases(), st.sampled_from([0, 0.01, 1]))
    def check(case, compute):
        plan = make_plan(*case)
        parts = compute, plan.bytes_per_step / 1e9, plan.bus_bytes_per_step / 4e9
        assert max(parts) <= predict_step(plan, 1e9, 4e9, compute) <= sum(parts) + 1e-9

    check()
