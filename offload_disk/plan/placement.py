"""Groups + budgets -> a plan.

Each budget is spent in one order: the ring until it has its full size, then persisted groups, then residents, then
embedding tables. The full size does not depend on how large the budget is, so a larger budget never takes a
resident away.
"""

from collections.abc import Callable, Sequence

from offload_disk.errors import ArgumentError
from offload_disk.plan.grouping import Component, Piece, make_pieces, refine
from offload_disk.plan.records import Footprint, Group, Limits, Model, PlacedGroup, Tier
from offload_disk.plan.residents import pack, persistable, ranked
from offload_disk.plan.result import Plan
from offload_disk.plan.rings import Ring, Staging, deep_slot, least_ring, ring_for, split_over, squeeze
from offload_disk.plan.sizes import MIB, align_up, format_size
from offload_disk.plan.tree import build_tree

LARGE_TABLE = 64 * MIB
OUTLIER = 1.25
"""Under a budget, a group this many times the typical one is split rather than allowed to size the slots."""


class BudgetError(ArgumentError):
    """A budget is below the least that can work."""

    def __init__(self, message: str, argument: str = "", least: int = 0) -> None:
        super().__init__(message)
        self.argument = argument
        self.least = least


def padded(group: Group) -> Footprint:
    """The footprint of a group that lies in one piece."""
    return Footprint(align_up(group.nbytes), align_up(group.nbytes))


def make_plan(models: Sequence[Model], limits: Limits, footprint: Callable[[Group], Footprint] = padded) -> Plan:
    """Give every group of every model a tier, and size the rings. Raises `BudgetError` below the least."""
    components = [Component(model, root, footprint) for model in models if (root := build_tree(model))]
    return _Planner(components, limits).plan()


class _Planner:
    """The state of one call of `make_plan`."""

    def __init__(self, components: list[Component], limits: Limits) -> None:
        self.limits = limits
        self.components = components
        self.budget = limits.host if limits.on_cpu else limits.device  # of the onload device
        self.slots = 2 if limits.overlap else 1
        self.deep = deep_slot(sum(component.root.nbytes for component in components))
        self.pieces, self.tables = self._group()
        self.tiers: dict[Piece, Tier] = {}
        self.splits: dict[Piece, list[Piece]] = {}  # of the pieces that the ring could not hold

    def plan(self) -> Plan:
        limits = self.limits
        asked, trimmed = self.pieces, self._without_outliers()
        full_ring = ring_for([piece for piece in trimmed if piece not in self.tables], self.slots, self.deep)
        staging = Staging.ideal(full_ring.slot_bytes) if asked and not limits.on_cpu else Staging()
        spent = limits.fixed_host if limits.on_cpu else limits.fixed_device
        if limits.staging_on_device:
            staging = staging.few()
            spent += staging.nbytes

        if self.budget is None:
            self.tiers = {piece: Tier.PERSISTED for bundle in persistable(asked) for piece in bundle}
            ring = full_ring
        else:
            ring = self._spend_onload(self.budget, spent, trimmed, full_ring)
        if not limits.on_cpu and limits.host is not None:
            staging = self._spend_host(limits.host, ring, staging)
        return self._finish(ring, staging)

    def _group(self) -> tuple[list[Piece], set[Piece]]:
        """All pieces, and among them the tables that never stream from disk whole."""
        pieces = [piece for component in self.components for piece in make_pieces(component)]
        # Under a budget this takes in every table that some budget would find in its way. Were the choice made
        # for each budget, a larger one would go from reading a few rows to reading the table.
        layer = max((component.root.largest_layer for component in self.components), default=0)
        over = max(layer, LARGE_TABLE - 1) if self.budget is None else layer
        pieces = refine(pieces, lambda piece: any(node.largest_table > over for node in piece.nodes))
        if self.budget is None:
            over = max([over, *(piece.group.nbytes for piece in pieces if not piece.group.table)])
        return pieces, {piece for piece in pieces if piece.group.table and piece.group.nbytes > over}

    def _without_outliers(self) -> list[Piece]:
        """Split the few largest groups, where memory is counted and the user left the grouping open."""
        inner = [piece for piece in self.pieces if piece not in self.tables and not piece.outer]
        if self.budget is None or not inner:
            return self.pieces

        def is_open(piece: Piece) -> bool:
            return piece.splittable and piece.component.model.grouping.num_blocks_per_group is None

        kept = max((piece.footprint.slot for piece in inner if not is_open(piece)), default=0)
        layer = max(component.root.largest_layer for component in self.components)
        most = max(OUTLIER * _typical_slot(inner), kept, align_up(layer), self.deep)
        return refine(self.pieces, lambda piece: is_open(piece) and piece.footprint.slot > most)

    def _cost(self, piece: Piece) -> int:
        """What a resident takes on the onload device."""
        return piece.footprint.host if self.limits.on_cpu else piece.footprint.slot

    def _spend_onload(self, budget: int, spent: int, trimmed: list[Piece], full_ring: Ring) -> Ring:
        room = budget - spent
        everything = sum(self._cost(piece) for piece in self.pieces if piece not in self.tables)
        if everything <= room:
            self._keep_onload(room)
            return Ring()

        asked, self.pieces = self.pieces, trimmed
        if not self.limits.on_cpu and self.limits.host is not None:
            # A table can rest in RAM only if it can cross in a slot. A small one is worth that.
            small = [align_up(table.footprint.slot) for table in self.tables if table.group.nbytes < LARGE_TABLE]
            full_ring = full_ring._replace(slot_bytes=max([full_ring.slot_bytes, *small]))
        if full_ring.slots and full_ring.nbytes <= room:
            self._keep_onload(room - full_ring.nbytes)
            return full_ring

        streamed = [piece for piece in trimmed if piece not in self.tables]
        if streamed and (squeezed := squeeze(streamed, self.slots, self.deep, room)):
            ring, finer = squeezed
            largest = max((piece.footprint.slot for piece in finer if not piece.outer), default=0)
            self.splits = {piece: split_over([piece], largest) for piece in streamed}
            return ring

        ring, finest = least_ring(streamed)
        least = spent + min(everything, ring.nbytes)
        if self.limits.soft_host if self.limits.on_cpu else self.limits.soft_device:
            self.pieces = asked
            return self._spend_onload(least, spent, trimmed, full_ring)
        reason = "the weights"
        if ring.nbytes < everything:
            group = max(finest, key=lambda piece: piece.footprint.slot).group
            reason = f"one slot for the largest layer, {'.'.join(filter(None, (group.component, group.name)))}"
        raise _too_small("max_host_memory" if self.limits.on_cpu else "max_device_memory", budget, least, spent, reason)

    def _keep_onload(self, room: int) -> None:
        """Spend `room` on the onload device, stopping at the first thing that does not fit."""
        resident = Tier.HOST if self.limits.on_cpu else Tier.DEVICE
        bundles = persistable(self.pieces)
        for tables in (False, True):
            queue = [(bundle, Tier.PERSISTED) for bundle in bundles if (bundle[0] in self.tables) == tables]
            persisted = {piece for bundle, _ in queue for piece in bundle}
            others = ranked(p for p in self.pieces if p not in persisted and (p in self.tables) == tables)
            for bundle, tier in queue + [([piece], resident) for piece in others]:
                cost = sum(map(self._cost, bundle))
                if cost > room:
                    # RAM is the last tier, so its remainder is worth filling. Doing so on a device would change
                    # what is left for RAM, and could pack that worse.
                    if tier is Tier.HOST:
                        rest = [piece for piece in others if piece not in self.tiers]
                        self.tiers.update(dict.fromkeys(pack(rest, self._cost, room), tier))
                    return
                room -= cost
                self.tiers.update(dict.fromkeys(bundle, tier))

    def _spend_host(self, budget: int, ring: Ring, staging: Staging) -> Staging:
        """Spend the RAM behind an accelerator on staging, then on what the device left."""
        limits = self.limits
        in_ram = Staging() if limits.staging_on_device else staging
        least = limits.fixed_host + in_ram.least().nbytes
        if budget < least and not limits.soft_host:
            raise _too_small("max_host_memory", budget, least, limits.fixed_host, "two staging chunks")
        room = max(budget, least) - limits.fixed_host

        def cost(piece: Piece) -> int:
            return sum(part.footprint.host for part in self.splits.get(piece, [piece]))

        # Ranked before the device's groups are taken out, so that the order is the same for every device budget.
        persisted = {piece for bundle in persistable(self.pieces) for piece in bundle} - self.tables
        order = ranked(piece for piece in self.pieces if piece not in self.tables and piece not in persisted)
        order += [piece for piece in self.pieces if piece in persisted]
        order.sort(key=lambda piece: -piece.component.model.uses)
        left = [piece for piece in order if piece not in self.tiers]

        spare = room - sum(map(cost, left))
        if spare >= in_ram.least().nbytes:
            in_ram = in_ram.few().within(spare)
            tables = [p for p in self.pieces if p in self.tables and p not in self.tiers]
            left += pack((p for p in tables if p.footprint.slot <= ring.slot_bytes), cost, spare - in_ram.nbytes)
        elif room >= in_ram.nbytes:
            left = pack(left, cost, room - in_ram.nbytes)
        else:
            in_ram, left = in_ram.within(room), []
        self.tiers.update(dict.fromkeys(left, Tier.HOST))
        return staging if limits.staging_on_device else in_ram

    def _finish(self, ring: Ring, staging: Staging) -> Plan:
        """Give back what the rings reserved for groups that turned out to be resident, and add it all up."""
        limits = self.limits
        tiers = {
            part: self.tiers.get(piece, Tier.ROWS if piece in self.tables else Tier.DISK)
            for piece in self.pieces
            for part in self.splits.get(piece, [piece])
        }

        def within(*wanted: Tier) -> list[Piece]:
            return [piece for piece, tier in tiers.items() if tier in wanted]

        streamed = within(Tier.DISK) if limits.on_cpu else within(Tier.DISK, Tier.HOST)
        if not self.splits:
            ring = ring_for(streamed, self.slots, self.deep)
        if not within(Tier.DISK):
            staging = staging.few() if within(Tier.DEVICE, Tier.HOST) else Staging()
        elif staging.nbytes > (enough := Staging.ideal(ring_for(streamed, 1, self.deep).slot_bytes)).nbytes:
            staging = enough

        onload = ring.nbytes + sum(map(self._cost, within(Tier.PERSISTED, Tier.DEVICE)))
        device = 0 if limits.on_cpu else limits.fixed_device + onload
        host = limits.fixed_host + sum(piece.footprint.host for piece in within(Tier.HOST))
        if limits.on_cpu:
            host += onload
        elif limits.staging_on_device:
            device += staging.nbytes
        else:
            host += staging.nbytes

        most = max((component.model.uses for component in self.components), default=0)
        return Plan(
            groups=tuple(PlacedGroup(piece.group, tier) for piece, tier in tiers.items()),
            slots=ring.slots,
            slot_bytes=ring.slot_bytes,
            outer_bytes=ring.outer_bytes,
            staging_bytes=staging.nbytes,
            chunk_bytes=staging.chunk_bytes,
            device_bytes=device,
            host_bytes=host,
            on_cpu=limits.on_cpu,
            step_components=tuple(c.model.name for c in self.components if c.model.uses == most),
        )


def _typical_slot(pieces: list[Piece]) -> int:
    """The size that half of the traffic is at or below."""
    by_size = sorted((piece.footprint.slot, piece.footprint.slot * piece.component.model.uses) for piece in pieces)
    half = sum(traffic for _, traffic in by_size) / 2
    for size, traffic in by_size:
        half -= traffic
        if half <= 0:
            return size
    return by_size[-1][0]


def _too_small(argument: str, budget: int, least: int, spent: int, reason: str) -> BudgetError:
    enough = format_size(least, round_up=True)
    if spent:
        reason += f", and {format_size(spent)} that cannot stream, such as adapters and buffers"
    return BudgetError(
        f"{argument} is {format_size(budget)}, but the least that can work is {enough} ({least} bytes): {reason}. "
        f'Raise it to "{enough.replace(" ", "")}" or more.',
        argument,
        least,
    )
