"""Turns a plan into what the calls need: the transfer groups, their members, and the order to expect them in."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from offload_disk.alignment import align_up
from offload_disk.plan import Group, Limits, PlacedGroup, Plan, Tier, make_plan, modules_by_path
from offload_disk.runtime.execution.binding import Entry, Site
from offload_disk.runtime.model.component import Component
from offload_disk.runtime.transfer.layout import GroupLayout
from offload_disk.runtime.transfer.load import Load
from offload_disk.runtime.transfer.prefetcher import Backward
from offload_disk.runtime.transfer.transport import Transport
from offload_disk.store import Extent


@dataclass(frozen=True)
class Program:
    """Immutable. The group members go to the hooks and are not kept here, as they would keep a dropped model alive."""

    plan: Plan = field(default_factory=lambda: make_plan([], Limits(on_cpu=True, device=None, host=None)))
    names: Mapping[int, str] = field(default_factory=dict)  # each component's name in the plan, by its table's number
    groups: Mapping[Group, Load] = field(default_factory=dict)
    loads: Mapping[Hashable, Load] = field(default_factory=dict)  # by each member's key
    seed: Mapping[Hashable, Hashable] = field(default_factory=dict)  # the use to expect after each, at first


def extents_of(component: Component, group: Group) -> tuple[Extent, ...]:
    return tuple(dict.fromkeys(weight.extent for weight in component.weights(group)))


def make_program(
    plan: Plan, components: Mapping[str, Component], transport: Transport[Any]
) -> tuple[Program, dict[Component, list[Site]]]:
    """A transfer group that the transport already has is used again, so that a resident stays where it is."""
    known = {_identity(load): load for load in transport.loads if load.planned}
    groups: dict[Group, Load] = {}
    sites: dict[Component, list[Site]] = {}
    for name, component in components.items():
        own = [placed for placed in plan.groups if placed.component == name]
        loads = _loads(component, own, transport, plan.outer_bytes)
        loads = {group: known.get(_identity(load), load) for group, load in loads.items()}
        groups |= loads
        sites[component] = _sites(component, loads)
    by_key = {site.key: site.load for own in sites.values() for site in own}
    reused = {load for group, load in groups.items() if group.reused}
    seed = _seed((component, [site for site in own if site.load not in reused]) for component, own in sites.items())
    return Program(plan, {c.table.number: name for name, c in components.items()}, groups, by_key, seed), sites


def _identity(load: Load) -> Hashable:
    return load.tier, load.layout.extents, load.outer_at, load.restart, load.packed


def _loads(
    component: Component, own: Iterable[PlacedGroup], transport: Transport[Any], outer_bytes: int
) -> dict[Group, Load]:
    loads = {
        p.group: Load(f"{p.component}.{p.name}", GroupLayout(extents_of(component, p.group)), p.tier, packed=p.packed)
        for p in own
        if p.tier not in (Tier.PERSISTED, Tier.ROWS)
    }
    streamed = [group for group, load in loads.items() if not transport.stays(load)]
    # An outer group gets a fixed place after those of its ancestors. Their area is only as large as the deepest
    # nesting, so taking the first free gap would fragment it.
    outer = {group.members[0].module: group for group in streamed if group.outer}
    for path, group in outer.items():
        steps = path.split(".") if path else []
        ancestors = filter(None, (outer.get(".".join(steps[:depth])) for depth in range(len(steps))))
        below = sum(transport.footprint(loads[ancestor].layout).slot for ancestor in ancestors)
        if group.reused:  # the plan has added room for these at the end of the area
            below = outer_bytes - align_up(transport.footprint(loads[group].layout).slot)
        loads[group] = replace(loads[group], outer_at=below)
    # One group begins a new slot in each pass. With the largest, the least room is wasted.
    if largest := max((group for group in streamed if not group.outer), key=lambda group: group.nbytes, default=None):
        loads[largest] = replace(loads[largest], restart=True)
    return loads


def _sites(component: Component, loads: Mapping[Group, Load]) -> list[Site]:
    """One member for each module, however many names the module has."""
    modules = modules_by_path(component.module)
    sites: dict[int, Site] = {}
    for group, load in loads.items():
        for member in group.members:
            parts = component.streamable(member.weights)
            extents = [(part, part.weight.extent) for part in parts if part.weight is not None]
            entries = [Entry(part.holder, part.key, e, load.layout.index[e], part.cls) for part, e in extents]
            site = Site((component.table.number, member.module), member.module, load, entries)
            sites.setdefault(id(modules[member.module]), site)
    return list(sites.values())


def _seed(sites: Iterable[tuple[Component, Sequence[Site]]]) -> dict[Hashable, Hashable]:
    """The order to expect at first: module order, with each denoiser in a loop."""
    runs = [(component, own) for component, own in sites if own]
    seed: dict[Hashable, Hashable] = {}
    for index, (component, own) in enumerate(runs):
        keys = [site.key for site in own]
        following = own if component.settings.is_denoiser else runs[(index + 1) % len(runs)][1]
        seed |= dict(pairwise([*keys, following[0].key]))
        seed |= dict(pairwise([*map(Backward, reversed(keys)), keys[0]]))
    return seed
