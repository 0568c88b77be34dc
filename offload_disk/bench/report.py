"""The results of one run: tables of measurements, and each figure that has a target beside that target."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any, Literal, TypeVar

from rich import box
from rich.console import Console
from rich.table import Table

from offload_disk.plan import format_size

T = TypeVar("T")
Unit = Literal["ratio", "share", "seconds", "bytes", "count", "speed"]


@dataclass
class Samples:
    values: list[float]
    median: float = field(init=False)

    def __post_init__(self) -> None:
        self.median = median(self.values)


@dataclass(frozen=True)
class Target:
    case: str
    value: float
    measured: str
    target: str
    met: bool


@dataclass
class Report:
    """A column's unit is the last word of its key: ratio, seconds, bytes, or speed in bytes per second."""

    benchmark: str
    model: dict[str, Any]
    machine: dict[str, Any]
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)
    same_bits: bool | None = None  # of offload-disk's outputs and the plain model's; None if they were not compared
    notes: list[str] = field(default_factory=list)

    def add(self, table: str, row: dict[str, Any]) -> None:
        self.tables.setdefault(table, []).append(row)

    def at_most(self, case: str, value: float | None, limit: float, unit: Unit = "ratio") -> None:
        """A value that was not measured is left out."""
        if value is not None:
            self.targets.append(Target(case, value, _format(value, unit), f"<= {_format(limit, unit)}", value <= limit))

    def at_least(self, case: str, value: float | None, limit: float, unit: Unit = "ratio") -> None:
        if value is not None:
            self.targets.append(Target(case, value, _format(value, unit), f">= {_format(limit, unit)}", value >= limit))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            progress(f"note: {text}")

    def show(self, as_json: bool) -> None:
        console = Console(stderr=as_json, markup=False, highlight=False)
        if not console.is_terminal:
            console.width = 120
        model, machine = self.model, self.machine
        size = f" ({format_size(model['bytes'])})" if model["bytes"] else ""
        console.print(
            f"{model['name']}{size} on {machine['device']}; {machine['processor']}, "
            f"{machine['threads']} threads, {format_size(machine['memory_bytes'])} of RAM, {machine['drive']}"
        )
        targets = [{"case": t.case, "measured": t.measured, "target": t.target, "met": t.met} for t in self.targets]
        if self.same_bits is not None:
            measured = "same bits" if self.same_bits else "other bits"
            targets.append({"case": "output", "measured": measured, "target": "same bits", "met": self.same_bits})
        for title, rows in (*self.tables.items(), ("targets", targets)):
            if rows:
                console.print(_table(title, rows))
        for note in self.notes:
            console.print(note, soft_wrap=True)
        if as_json:
            print(json.dumps(asdict(self), indent=2))


def ratio(value: float | None, base: float | None) -> float | None:
    return value / base if value and base else None


def rounds(contestants: Sequence[T], repeats: int) -> list[T]:
    """The order reverses every round, so that a machine whose speed drifts treats them alike."""
    return [each for number in range(repeats) for each in contestants[:: -1 if number % 2 else 1]]


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _table(title: str, rows: list[dict[str, Any]]) -> Table:
    headings = (key.removesuffix("_seconds").removesuffix("_bytes").replace("_", " ") for key in rows[0])
    table = Table(*headings, title=title.capitalize(), title_justify="left", box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(_format(value, key.rpartition("_")[2]) for key, value in row.items()))
    return table


def _format(value: Any, unit: str) -> str:
    match value, unit:
        case None, _:
            return "-"
        case bool(), _:
            return "yes" if value else "NO"
        case Samples(values=values), _:
            spread = f" ({_format(min(values), unit)} to {_format(max(values), unit)})" if len(values) > 1 else ""
            return _format(value.median, unit) + spread
        case _, "ratio":
            return f"{value:.3f}"
        case _, "share":
            return f"{value:.1%}"
        case _, "seconds" if value < 1e-3:
            return f"{value * 1e6:.0f} us"
        case _, "seconds":
            return f"{value:.3f} s" if value < 1 else f"{value:.2f} s"
        case _, "bytes":
            return format_size(max(0, round(value)))
        case _, "speed":
            return f"{value / 1e9:.2f} GB/s"
    return str(value)
