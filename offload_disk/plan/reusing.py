"""Plans for models some of whose layers are read only once in a generation, because their results are reused."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from offload_disk.alignment import align_up
from offload_disk.plan.placement import BudgetError, make_plan, padded
from offload_disk.plan.records import Footprint, Group, Limits, Member, Model, PlacedGroup, Tier
from offload_disk.plan.result import Plan


def plan_with_reuse(models: Sequence[Model], limits: Limits, footprint: Callable[[Group], Footprint] = padded) -> Plan:
    """Leaves RAM unspent for the models' outputs, if residents can give it up. The slots never do."""
    if limits.host is not None and (outputs := sum(model.reused.output_bytes for model in models)):
        with suppress(BudgetError):
            plan = _with_reused_layers(models, replace(limits, host=max(limits.host - outputs, 0)), footprint)
            if any(placed.tier is Tier.HOST for placed in plan.groups):
                return replace(plan, limits=limits)
    return _with_reused_layers(models, limits, footprint)


def _with_reused_layers(models: Sequence[Model], limits: Limits, footprint: Callable[[Group], Footprint]) -> Plan:
    """Each reused layer is a group of its own, which passes through the ring's outer area while its block is bound.

    Where that and the results leave too little of a budget, the plan is the one without reuse.
    """
    whole = make_plan(models, limits, footprint)
    groups = [group for model in models for group in _reused_groups(model)]
    if not groups:
        return whole
    taken = {(group.component, name) for group in groups for name in group.members[0].weights}
    rest = [replace(m, sizes={n: size for n, size in m.sizes.items() if (m.name, n) not in taken}) for m in models]
    area = max(align_up(footprint(group).slot) for group in groups)
    results = sum(model.reused.result_bytes for model in models)
    if limits.on_cpu:
        spent = replace(limits, fixed_host=limits.fixed_host + area + results)
    else:
        spent = replace(limits, fixed_device=limits.fixed_device + area + results)
    try:
        lean = make_plan(rest, spent, footprint)
    except BudgetError:
        return whole
    if not _is_better(lean, whole):
        return whole
    host, placed = lean.host_bytes, []
    for group in groups:
        fits = limits.host is not None and host + footprint(group).host <= limits.host
        host += footprint(group).host if fits else 0
        packed = fits and limits.on_cpu and bool(footprint(group).packed)
        placed.append(PlacedGroup(group, Tier.HOST if fits else Tier.DISK, packed=packed))
    return replace(
        lean,
        groups=(*lean.groups, *placed),
        outer_bytes=lean.outer_bytes + area,
        host_bytes=host,
        result_bytes=results,
        saved_bytes_per_step=whole.bytes_per_step - lean.bytes_per_step,
        limits=limits,
    )


def _reused_groups(model: Model) -> list[Group]:
    weights: dict[str, list[str]] = {}
    for name in model.sizes:
        if (path := name.rpartition(".")[0]) in model.reused.layers:
            weights.setdefault(path, []).append(name)
    return [
        Group(
            model.name, path, (Member(path, tuple(names)),), sum(model.sizes[name] for name in names), True, reused=True
        )
        for path, names in weights.items()
    ]


def _is_better(lean: Plan, whole: Plan) -> bool:
    """A soft budget does not refuse, so it is checked here."""
    limits = whole.limits
    uses = (lean.device_bytes, whole.device_bytes, limits.device), (lean.host_bytes, whole.host_bytes, limits.host)
    fits = all(budget is None or now <= max(before, budget) for now, before, budget in uses)
    overlaps = not 0 < lean.slots < min(whole.slots, 2)
    return (
        fits
        and overlaps
        and (lean.bytes_per_step, lean.bus_bytes_per_step) < (whole.bytes_per_step, whole.bus_bytes_per_step)
    )
