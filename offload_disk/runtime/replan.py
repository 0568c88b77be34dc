"""Plans, and makes the models match: stores what must leave RAM, exchanges the tensors, and builds the program.

Everything that can fail comes before the first change to a model.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from offload_disk.alignment import BLOCK
from offload_disk.errors import OffloadError
from offload_disk.interrupts import uninterrupted
from offload_disk.io import trim_heap
from offload_disk.plan import BudgetError, Footprint, Group, Plan, Tier, format_size, refit
from offload_disk.runtime.budgets import Budgets, Demand, is_on_cpu, plan_within
from offload_disk.runtime.execution.hooks import Hooks
from offload_disk.runtime.model.component import Component
from offload_disk.runtime.model.inventory import Kind
from offload_disk.runtime.model.new_parameters import track_new_parameters
from offload_disk.runtime.program import Program, extents_of, make_program
from offload_disk.runtime.settings import SessionSettings
from offload_disk.runtime.transfer.fetcher import Fetcher
from offload_disk.runtime.weights import spilling
from offload_disk.runtime.weights.table import Weight
from offload_disk.store.group_layout import GroupLayout
from offload_disk.store.runs import read_unit

_COMPRESSED_SHARE = 64
"""A compressed file is only written for at least 1/64 of a model, so small edits stay uncompressed."""
_ADAPTER_SHARE = 4
_MOST_ADAPTER_BYTES = 1 << 30
"""Adapters stream once they take over a quarter of the budget, or over 1 GiB where there is no budget."""


class Replan:
    """One round of planning. Unless it is `strict`, weights that do not fit the disk stay in RAM, with a warning."""

    def __init__(
        self, models: Iterable[Hooks], fetcher: Fetcher, settings: SessionSettings, budgets: Budgets, strict: bool
    ) -> None:
        self._fetcher, self._transport = fetcher, fetcher.transport
        self._settings, self._budgets, self._strict = settings, budgets, strict
        self._hooks = {hooks.component: hooks for hooks in models}
        self._components = _by_distinct_name(self._hooks)

    def run(self, favoured: Callable[[str], frozenset[str]]) -> Program:
        """Make a new plan and apply it. `favoured` gives the modules of each component that get memory first."""
        plan = self._first_plan(favoured)
        while self._store(plan):  # storing changes the sizes, since a file has other padding
            plan = self._plan(favoured)
        self._drop_residents(plan)
        prepared = {c: c.prepare_exchange(_persisted(plan, name)) for name, c in self._components.items()}
        with uninterrupted():
            for component, hooks in self._hooks.items():
                if not component.offloaded:
                    hooks.apply_plan(())  # if the rest fails, the hooks make the model's next call finish it
                component.carry_out(prepared.pop(component))
        return self._apply_plan(plan)

    def patch(self, old: Program) -> Program | None:
        """Keep the plan when only values have changed, with new transfer groups. None if the values do not fit it."""
        if any(component.settings.compress for component in self._components.values()):
            return None  # how much a weight shrinks depends on its values
        self._store(old.plan)
        changed = {
            group: (self._transport.footprint(transfer_group.layout), self._footprint(group))
            for group, transfer_group in old.groups.items()
            if transfer_group.layout.extents != extents_of(self._components[group.component], group)
        }
        if (plan := refit(old.plan, changed)) is None:
            return None
        self._drop_residents(plan)
        return self._apply_plan(plan)

    def _first_plan(self, favoured: Callable[[str], frozenset[str]]) -> Plan:
        """Adapters stay on the onload device, unless they are large or no plan has room for them."""
        components = self._components.values()
        sizes = {id(part.tensor): part.nbytes for component in components for part in component.adapters_in_files()}
        budget = self._budgets.host if is_on_cpu(self._settings) else self._budgets.device
        if sum(sizes.values()) <= (_MOST_ADAPTER_BYTES if budget is None else budget // _ADAPTER_SHARE):
            try:
                self._add_weights()
                return self._plan(favoured)
            except BudgetError:
                if not sizes:
                    raise
        for component in components:
            component.stream_adapters()
        self._add_weights()
        return self._plan(favoured)

    def _add_weights(self) -> None:
        for component in self._components.values():
            component.add_weights(component.parts_without_weights(), component.inventory)

    def _plan(self, favoured: Callable[[str], frozenset[str]]) -> Plan:
        models = [replace(each.describe(name), favoured=favoured(name)) for name, each in self._components.items()]
        sources = {weight.extent.source for each in self._components.values() for weight in each.weights()}
        demand = Demand(
            fixed=self._bytes(Kind.FIXED, Kind.OPAQUE),
            parked=self._parked_bytes(),
            read_unit=max([BLOCK, *map(read_unit, sources)]),
            footprint=cache(self._footprint),
            widened=self._widened_bytes,
        )
        return plan_within(models, self._settings, self._budgets, demand)

    def _footprint(self, group: Group) -> Footprint:
        values = {weight.extent: weight.value for weight in self._weights(group)}
        return self._transport.footprint(GroupLayout([value.narrowed_extent() for value in values.values()]))

    def _widened_bytes(self, group: Group) -> int:
        values = (weight.value for weight in self._weights(group))
        return sum(value.nbytes for value in values if value.casts and value.casts != value.lossy_casts)

    def _bytes(self, *kinds: Kind) -> int:
        parts = (part for component in self._components.values() for part in component.parts if part.kind in kinds)
        return sum({id(part.tensor): part.nbytes for part in parts}.values())

    def _parked_bytes(self) -> int:
        """An inactive adapter that rests in its file takes no RAM."""
        parts = (part for component in self._components.values() for part in component.parts)
        values = (part.weight.value for part in parts if part.kind is Kind.PARKED and part.weight)
        return sum(extent.length for extent in {value.extent for value in values if value.in_memory})

    def _weights(self, group: Group) -> list[Weight]:
        return self._components[group.component].weights(group)

    def _weights_in(self, plan: Plan, name: str, *tiers: Tier) -> list[Weight]:
        return [weight for group in _groups(plan, name, *tiers) for weight in self._weights(group)]

    def _store(self, plan: Plan) -> bool:
        """Put on disk what the plan streams from there. Returns whether any bytes moved."""
        return any([self._store_component(plan, name) for name in self._components])  # noqa: C419

    def _store_component(self, plan: Plan, name: str) -> bool:
        component = self._components[name]
        table, settings, weights = component.table, component.settings, component.weights()
        on_disk, resident = (
            self._weights_in(plan, name, *t) for t in ((Tier.DISK, Tier.ROWS), (Tier.DEVICE, Tier.HOST))
        )
        spills = bool(on_disk or settings.disk_path or settings.compress or self._settings.max_host_memory is not None)
        nbytes = sum(weight.value.narrowed_extent().length for weight in weights)
        spilling.configure(table, spills, nbytes, self._budgets.host)
        before = [weight.value for weight in weights]
        # The model's own copies are found again by their contents, which an adapter must not change.
        adapters = {part.weight for part in component.inventory.adapters}

        def own(weights: list[Weight]) -> list[Weight]:
            return [weight for weight in weights if weight not in adapters]

        try:
            uncompressed = spilling.compressible(table, own(on_disk + resident)) if settings.compress else []
            if sum(weight.value.narrowed_extent().length for weight in uncompressed) * _COMPRESSED_SHARE > nbytes:
                # All of them, so that the file does not depend on the budgets and a later run finds it again.
                spilling.compress(table, own(weights))
                return True
            spilling.store_casts(table, on_disk + resident)
            spilling.spill(table, on_disk + (self._weights_in(plan, name, Tier.DEVICE) if spills else []))
            if settings.stage_checkpoint is not False:
                force = bool(settings.stage_checkpoint)
                spilling.stage(table, own(on_disk + (resident if force else [])), force)
            spilling.reclaim(table)
        except OffloadError as error:
            if self._strict:
                raise
            spilling.note_unspilled(table, error)
        return any(weight.value is not value for weight, value in zip(weights, before, strict=True))

    def _drop_residents(self, plan: Plan) -> None:
        """Free the residents that the plan no longer has, before anything new is allocated."""
        staying = {(p.tier, p.packed, extents_of(self._components[p.component], p.group)) for p in plan.groups}
        known = self._transport.groups
        self._transport.forget({old for old in known if (old.tier, old.packed, old.layout.extents) not in staying})

    def _apply_plan(self, plan: Plan) -> Program:
        self._keep_in_ram(plan)
        program, members = make_program(plan, self._components, self._transport)
        with uninterrupted():
            for name, component in self._components.items():
                component.keep_reused(_groups(plan, name, Tier.DISK, Tier.HOST))
                self._hooks[component].apply_plan(members[component])
                component.table.by_row = frozenset(weight.extent for weight in self._weights_in(plan, name, Tier.ROWS))
                component.mark_planned()
                track_new_parameters(component)
        self._fetcher.apply_plan(plan, program.by_key, program.seed)
        self._account(plan)
        trim_heap()
        return program

    def _keep_in_ram(self, plan: Plan) -> None:
        """Move the values that stay in RAM to memory that suits the transport, group by group."""
        pin = self._transport.pin_residents
        batches: list[tuple[list[Weight], bool]] = [
            (self._weights(placed.group), pin and placed.tier is Tier.HOST)
            for placed in plan.groups
            if placed.tier is not Tier.PERSISTED
        ]
        for component in self._components.values():
            batches.append(([p.weight for p in component.parts if p.weight and p.kind is Kind.PARKED], False))
        batches = [([weight for weight in weights if weight.value.in_memory], pins) for weights, pins in batches]
        pinned = (weight.extent for weights, pins in batches if pins for weight in weights)
        with self._transport.room_for_staging(plan, pinned):
            for weights, pins in batches:
                if extents := dict.fromkeys(weight.extent for weight in weights):
                    weights[0].table.relocate(self._transport.keep_in_ram(extents, pins), weights)

    def _account(self, plan: Plan) -> None:
        counters = self._fetcher.counters
        parts = [part for component in self._components.values() for part in component.parts]
        plain = sum({id(part.tensor): part.nbytes for part in parts if part.weight is None}.values())
        values = (part.weight.value for part in parts if part.weight)
        in_ram = sum(extent.length for extent in {value.extent for value in values if value.in_memory})
        counters.device.fix(0 if plan.on_cpu else plain)
        counters.host.fix(in_ram + (plain if plan.on_cpu else 0))
        from_disk = sum(placed.nbytes for placed in plan.groups if placed.tier is Tier.DISK)
        if from_disk and self._budgets.host is not None and self._settings.max_host_memory is None:
            self._fetcher.fallbacks.note(
                "ram",
                f"The weights do not all fit in RAM, so {format_size(from_disk)} of them stream from disk. "
                "Set max_host_memory or offload_to_disk_path to choose this yourself.",
            )


def _by_distinct_name(components: Iterable[Component]) -> Mapping[str, Component]:
    """The components under distinct names, in the order in which they run."""
    named: dict[str, Component] = {}
    for component in sorted(components, key=lambda component: component.settings.role):
        name, count = component.settings.name, 1
        while name in named:
            name = f"{component.settings.name}_{(count := count + 1)}"
        named[name] = component
    return named


def _groups(plan: Plan, name: str, *tiers: Tier) -> Sequence[Group]:
    return [placed.group for placed in plan.groups if placed.component == name and placed.tier in tiers]


def _persisted(plan: Plan, name: str) -> set[str]:
    return {weight for group in _groups(plan, name, Tier.PERSISTED) for m in group.members for weight in m.weights}
