"""The plan, and the table that it prints as."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from offload_disk.plan.records import Limits, PlacedGroup, Tier
from offload_disk.plan.sizes import format_size

BAR_WIDTH = 24
# ASCII, because a plan is printed to logs and to consoles of any encoding.
_MARKS = {"device": "#", "RAM": "=", "disk": ".", "rows": ":"}
_HEADINGS = {"device": "VRAM", "RAM": "RAM", "disk": "disk", "rows": "lookup"}


@dataclass(frozen=True, repr=False)
class Plan:
    """Where every group rests, and all the memory that this takes. Prints as a table."""

    groups: tuple[PlacedGroup, ...]  # in model order, then module order
    slots: int
    slot_bytes: int  # small groups share a slot, and none straddles two
    outer_bytes: int  # beside the slots: room for the deepest nest of streamed outer groups
    staging_bytes: int  # accelerators only: the ring of chunks that reads pass through
    chunk_bytes: int
    device_bytes: int  # all that is held; 0 on the CPU
    host_bytes: int
    steps: tuple[tuple[str, ...], ...]  # the most used components, which a step calls once each: one set per expert
    limits: Limits = field(compare=False)  # what it was made for
    result_bytes: int = 0  # of what is held, the room for the results of reused layers
    saved_bytes_per_step: int = 0  # how much more a step would read if nothing were reused

    @property
    def on_cpu(self) -> bool:
        return self.limits.on_cpu

    @property
    def step_components(self) -> frozenset[str]:
        return frozenset(component for step in self.steps for component in step)

    @property
    def bytes_per_step(self) -> int:
        """What a step reads from disk, on average over the experts."""
        return self._per_step(Tier.DISK)

    @property
    def bus_bytes_per_step(self) -> int:
        """What a step copies to an accelerator."""
        return 0 if self.on_cpu else self._per_step(Tier.DISK, Tier.HOST)

    @property
    def reused_bytes(self) -> int:
        """The weights that only the first step of a generation needs."""
        return sum(placed.nbytes for placed in self.groups if placed.group.reused)

    def _per_step(self, *tiers: Tier) -> int:
        groups = [placed for placed in self.groups if placed.tier in tiers and not placed.group.reused]
        moved = (placed.nbytes for step in self.steps for placed in groups if placed.component in step)
        return sum(moved) // len(self.steps)

    def __str__(self) -> str:
        return "\n".join([*_component_lines(self), "", *_summary_lines(self)])

    __repr__ = __str__  # a notebook shows the repr, and thousands of groups would bury the answer


def bytes_by_place(plan: Plan) -> dict[str, dict[str, int]]:
    """For each component, its bytes on the "device", in "RAM", on "disk" and looked up by "rows". Ties count once."""
    places = {
        Tier.PERSISTED: "RAM" if plan.on_cpu else "device",
        Tier.DEVICE: "device",
        Tier.HOST: "RAM",
        Tier.DISK: "disk",
        Tier.ROWS: "rows",
    }
    totals: dict[str, dict[str, int]] = {}
    for placed in plan.groups:
        sizes = totals.setdefault(placed.component, dict.fromkeys(_MARKS, 0))
        sizes[places[placed.tier]] += placed.nbytes - placed.group.tied_bytes
    return totals


def _component_lines(plan: Plan) -> list[str]:
    totals = bytes_by_place(plan)
    places = ["RAM", "disk"] if plan.on_cpu else ["device", "RAM", "disk"]
    if any(sizes["rows"] for sizes in totals.values()):
        places.append("rows")
    rows = [["component", "where", "groups", "size", *(f"{_MARKS[place]} {_HEADINGS[place]}" for place in places)]]
    for component, sizes in totals.items():
        count = sum(placed.component == component for placed in plan.groups)
        cells = [format_size(sizes[place]) if sizes[place] else "-" for place in places]
        rows.append([component or "model", _bar(sizes), str(count), format_size(sum(sizes.values())), *cells])
    return aligned(rows, left=2)


def _bar(sizes: dict[str, int]) -> str:
    total = sum(sizes.values()) or 1
    bar, so_far = "", 0
    for place, nbytes in sizes.items():
        so_far += nbytes
        bar = bar.ljust(round(BAR_WIDTH * so_far / total), _MARKS[place])
    return f"[{bar:{BAR_WIDTH}}]"


def aligned(rows: Sequence[Sequence[str]], left: int) -> list[str]:
    """Columns two spaces apart, the first `left` of them flush left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell:{'<' if at < left else '>'}{widths[at]}}" for at, cell in enumerate(row)).rstrip()
        for row in rows
    ]


def _summary_lines(plan: Plan) -> list[str]:
    memory = f"{format_size(plan.host_bytes)} of RAM"
    step = f"{format_size(plan.bytes_per_step)} from disk"
    if not plan.on_cpu:
        memory = f"{format_size(plan.device_bytes)} of VRAM, {memory}"
        step += f", {format_size(plan.bus_bytes_per_step)} to the GPU"
    rows = [["buffers", _buffers(plan)]]
    if plan.reused_bytes:
        results, layers = format_size(plan.result_bytes), format_size(plan.reused_bytes)
        rows.append(["reused", f"{results} of results in place of {layers} of weights"])
    return aligned([*rows, ["in all", memory], ["per step", step]], left=2)


def _buffers(plan: Plan) -> str:
    """The memory that streamed weights pass through."""
    sizes = [f"{plan.slots} x {format_size(plan.slot_bytes)}"] if plan.slots else []
    if plan.outer_bytes:
        sizes.append(format_size(plan.outer_bytes))
    parts = [f"{' + '.join(sizes)} of {'RAM' if plan.on_cpu else 'VRAM'}"] if sizes else []
    if plan.staging_bytes:
        parts.append(f"{format_size(plan.staging_bytes)} of RAM")
    return ", ".join(parts) or "none: nothing streams"
