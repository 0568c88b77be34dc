from offload_disk.plan import Limits, Tier, make_plan
from offload_disk.plan.activity import Activity
from tests.support.plans import MIB, describe, stack


def plan_with(budget):
    models = [describe(stack(8, 40 * MIB), "denoiser", 30), describe(stack(8, 2 * MIB), "vae", 1)]
    return make_plan(models, Limits(True, None, budget))


def test_memory_that_was_only_left_over_is_no_reason_to_plan_again():
    plan, activity = plan_with(180 * MIB), Activity()
    assert any(placed.tier is Tier.HOST for placed in plan.groups if placed.component == "vae")
    assert not any(activity.see(("denoiser", ""), plan) for _ in range(100))


def test_a_loop_gets_the_memory_of_what_is_idle():
    plan, activity = plan_with(160 * MIB), Activity()
    assert any(activity.see(("vae", ""), plan) for _ in range(10))
    assert activity.favoured("vae") == {""}
