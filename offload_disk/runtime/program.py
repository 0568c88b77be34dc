"""Turns a plan into what the calls need: the transfer groups, their members, and the order to expect them in."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from offload_disk.alignment import align_up
from offload_disk.plan import Group, Limits, PlacedGroup, Plan, Tier, make_plan, modules_by_path
from offload_disk.runtime.execution.binding import Entry, GroupMember
from offload_disk.runtime.model.component import Component
from offload_disk.runtime.transfer.group import TransferGroup
from offload_disk.runtime.transfer.prefetcher import Backward
from offload_disk.runtime.transfer.transport import Transport
from offload_disk.store import Extent
from offload_disk.store.group_layout import GroupLayout


@dataclass(frozen=True)
class Program:
    """Immutable. The group members go to the hooks and are not kept here, as they would keep a dropped model alive."""

    plan: Plan = field(default_factory=lambda: make_plan([], Limits(on_cpu=True, device=None, host=None)))
    names: Mapping[int, str] = field(default_factory=dict)  # each component's name in the plan, by its table's number
    groups: Mapping[Group, TransferGroup] = field(default_factory=dict)
    by_key: Mapping[Hashable, TransferGroup] = field(default_factory=dict)  # by each member's key
    seed: Mapping[Hashable, Hashable] = field(default_factory=dict)  # the use to expect after each, at first


def extents_of(component: Component, group: Group) -> tuple[Extent, ...]:
    return tuple(dict.fromkeys(weight.extent for weight in component.weights(group)))


def make_program(
    plan: Plan, components: Mapping[str, Component], transport: Transport[Any]
) -> tuple[Program, dict[Component, list[GroupMember]]]:
    """A transfer group that the transport already has is used again, so that a resident stays where it is."""
    known = {_identity(each): each for each in transport.groups if each.planned}
    groups: dict[Group, TransferGroup] = {}
    members: dict[Component, list[GroupMember]] = {}
    for name, component in components.items():
        own = [placed for placed in plan.groups if placed.component == name]
        new = _transfer_groups(component, own, transport, plan.outer_bytes)
        transfer_groups = {group: known.get(_identity(each), each) for group, each in new.items()}
        groups |= transfer_groups
        members[component] = _members(component, transfer_groups)
    by_key = {member.key: member.group for own in members.values() for member in own}
    names = {component.table.number: name for name, component in components.items()}
    return Program(plan, names, groups, by_key, _seed(members.items())), members


def _identity(group: TransferGroup) -> Hashable:
    return group.tier, group.layout.extents, group.outer_at, group.restart, group.packed


def _transfer_groups(
    component: Component, own: Iterable[PlacedGroup], transport: Transport[Any], outer_bytes: int
) -> dict[Group, TransferGroup]:
    transfer_groups: dict[Group, TransferGroup] = {}
    for placed in own:
        if placed.tier not in (Tier.PERSISTED, Tier.ROWS):
            name, layout = f"{placed.component}.{placed.name}", GroupLayout(extents_of(component, placed.group))
            transfer_groups[placed.group] = TransferGroup(name, layout, placed.tier, packed=placed.packed)
    streamed = [group for group, transfer_group in transfer_groups.items() if not transport.stays(transfer_group)]
    # An outer group gets a fixed place after those of its ancestors. Their area is only as large as the deepest
    # nesting, so taking the first free gap would fragment it.
    outer = {group.members[0].module: group for group in streamed if group.outer}
    for path, group in outer.items():
        steps = path.split(".") if path else []
        ancestors = filter(None, (outer.get(".".join(steps[:depth])) for depth in range(len(steps))))
        below = sum(transport.footprint(transfer_groups[ancestor].layout).slot for ancestor in ancestors)
        if group.reused:  # the plan has added room for these at the end of the area
            below = outer_bytes - align_up(transport.footprint(transfer_groups[group].layout).slot)
        transfer_groups[group] = replace(transfer_groups[group], outer_at=below)
    # One group begins a new slot in each pass. With the largest, the least room is wasted.
    if largest := max((group for group in streamed if not group.outer), key=lambda group: group.nbytes, default=None):
        transfer_groups[largest] = replace(transfer_groups[largest], restart=True)
    return transfer_groups


def _members(component: Component, transfer_groups: Mapping[Group, TransferGroup]) -> list[GroupMember]:
    """One member for each module, however many names the module has, in module order."""
    modules = modules_by_path(component.module)
    members: dict[int, GroupMember] = {}
    for group, transfer_group in transfer_groups.items():
        for planned in group.members:
            parts = component.streamable(planned.weights)
            extents = [(part, part.weight.extent) for part in parts if part.weight is not None]
            entries = [Entry(part.holder, part.key, e, transfer_group.layout.index[e], part.cls) for part, e in extents]
            member = GroupMember((component.table.number, planned.module), planned.module, transfer_group, entries)
            members.setdefault(id(modules[planned.module]), member)
    return [members[key] for key in dict.fromkeys(map(id, modules.values())) if key in members]


def _seed(members: Iterable[tuple[Component, Sequence[GroupMember]]]) -> dict[Hashable, Hashable]:
    """The order to expect at first: module order, with each denoiser in a loop."""
    runs = [(component, own) for component, own in members if own]
    seed: dict[Hashable, Hashable] = {}
    for index, (component, own) in enumerate(runs):
        keys = [member.key for member in own]
        following = own if component.settings.is_denoiser else runs[(index + 1) % len(runs)][1]
        seed |= dict(pairwise([*keys, following[0].key]))
        seed |= dict(pairwise([*map(Backward, reversed(keys)), keys[0]]))
    return seed
