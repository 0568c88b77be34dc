"""The answer of `plan`, for people and as JSON."""

from dataclasses import dataclass
from typing import Any

import torch

from offload_disk.cli.plan.activations import Activations
from offload_disk.cli.plan.forecast import Forecast
from offload_disk.codec import has_fast_decoder
from offload_disk.plan import Plan, aligned, bytes_by_place, format_size
from offload_disk.recipes.skeletons import Skeleton

_WORTH_COMPRESSING = 0.9


@dataclass(frozen=True)
class Compression:
    """What `--compress` gives, whether or not it is on."""

    is_on: bool
    copy_bytes: int
    plan: Plan
    later_step: Plan


@dataclass(frozen=True)
class Report:
    device: str
    skeletons: dict[str, Skeleton]
    now: Forecast
    more: list[Forecast]
    later_step: Plan  # with results reused
    compression: Compression | None  # None: no weight would shrink
    together: int
    activations: Activations | None  # None: no flag has asked for them

    def as_json(self) -> dict[str, Any]:
        plan = self.now.plan
        places = bytes_by_place(plan)
        return {
            "device": self.device,
            "disk_speed": self.now.speeds.disk,
            "bus_speed": self.now.speeds.bus,
            "compute_seconds": self.now.speeds.compute_seconds,
            **_figures(self.now),
            "slots": plan.slots,
            "slot_bytes": plan.slot_bytes,
            "staging_bytes": plan.staging_bytes,
            "device_bytes": plan.device_bytes,
            "host_bytes": plan.host_bytes,
            "components": {
                name: {
                    "dtype": str(skeleton.dtype).removeprefix("torch."),
                    "spill_bytes": skeleton.spill_bytes,
                    **{f"{place.lower()}_bytes": nbytes for place, nbytes in places.get(name, {}).items()},
                    "groups": [
                        {"name": placed.name, "bytes": placed.nbytes, "tier": placed.tier.value}
                        for placed in plan.groups
                        if placed.component == name
                    ],
                }
                for name, skeleton in self.skeletons.items()
            },
            "savings": {name: {"one_pass_bytes": one, "two_passes_bytes": two} for name, one, two in self._savings()},
            "compression": self.compression
            and {
                "on": self.compression.is_on,
                "recommended": self._recommends_compression(),
                "copy_bytes": self.compression.copy_bytes,
                "bytes_per_step": self.compression.plan.bytes_per_step,
                "bus_bytes_per_step": self.compression.plan.bus_bytes_per_step,
            },
            "activations": self.activations and self.activations.as_json(),
            "more_memory": [_figures(more) for more in self.more],
        }

    def __str__(self) -> str:
        facts = [["budgets", self._budgets()], ["writes", self._spills()], ["speeds", self._speeds()]]
        facts.append(["step time", self._step()])
        if self._recommends_compression():
            facts.append(["advice", self._compression_advice()])
        sections = [[str(self.now.plan)], aligned(facts, left=2)]
        if self.activations:
            sections.append(self.activations.lines())
        if self.now.plan.bytes_per_step:
            rows = ([name, *map(format_size, sizes)] for name, *sizes in self._savings())
            sections.append(
                aligned([["a step reads, for each prompt", "one pass", "two guidance passes"], *rows], left=1)
            )
        if self.more:
            sections.append(aligned(self._more_rows(), left=1))
        return "\n\n".join("\n".join(lines) for lines in sections)

    def _savings(self) -> list[tuple[str, int, int]]:
        """Each includes those before it."""
        first, later = self.now.plan.bytes_per_step, self.later_step.bytes_per_step
        is_compressed = self.compression is not None and self.compression.is_on
        rows = [
            ("compressed" if is_compressed else "without savings", first, 2 * first),
            ("with results reused (estimated)", later, 2 * later),
            ("and passes shared", later, later),
        ]
        if self.compression is not None and self._recommends_compression():
            later = self.compression.later_step.bytes_per_step
            rows.append(("and --compress", later, later))
        return [*rows, (f"and {self.together} prompts together", later // self.together, later // self.together)]

    def _recommends_compression(self) -> bool:
        """If it takes a tenth off transfers that may be what a step waits for."""
        if self.compression is None or self.compression.is_on:
            return False
        now, then = self.now.least_step_seconds, Forecast(self.compression.plan, self.now.speeds).least_step_seconds
        helps = then < _WORTH_COMPRESSING * now and now > (self.now.speeds.compute_seconds or 0)
        return helps and has_fast_decoder(torch.device(self.device))

    def _compression_advice(self) -> str:
        assert self.compression is not None
        least = Forecast(self.compression.plan, self.now.speeds).least_step_seconds
        return (
            f"--compress cuts the transfers to {_seconds(least)} with identical output, "
            f"and takes {format_size(self.compression.copy_bytes)} of disk"
        )

    def _budgets(self) -> str:
        device, host = self.now.budgets.values()
        ram = f"{format_size(host or 0)} of RAM"
        if self.now.plan.on_cpu:
            return f"{ram}, computing on the CPU"
        if device is None:
            return f"no weights kept on {self.device}, which is not in this machine; {ram}"
        return f"{format_size(device)} of VRAM on {self.device}, {ram}"

    def _spills(self) -> str:
        sizes = {name: skeleton.spill_bytes for name, skeleton in self.skeletons.items()}
        parts = [f"{format_size(nbytes)} for {name}" for name, nbytes in sizes.items() if nbytes]
        spills = [f"{', '.join(parts)}, converted once"] if parts else []
        if self.compression is not None and self.compression.is_on:
            spills.append(f"about {format_size(self.compression.copy_bytes)} compressed, written once")
        if unknown := [name for name, nbytes in sizes.items() if nbytes is None]:
            spills.append(f"not known for {', '.join(unknown)}: no safetensors files")
        return "; ".join(spills) or "nothing: the checkpoint is read in place"

    def _speeds(self) -> str:
        disk = f"disk {format_size(self.now.speeds.disk)}/s"
        return disk if self.now.speeds.bus is None else f"{disk}, RAM to VRAM {format_size(self.now.speeds.bus)}/s"

    def _step(self) -> str:
        least = f"at least {_seconds(self.now.least_step_seconds)}"
        if self.now.predicted_step_seconds is not None:
            return f"{_seconds(self.now.predicted_step_seconds)} predicted; the transfers take {least}"
        if not self.now.least_step_seconds:
            return "that of the compute alone"
        return f"{least}; --compute-seconds gives a prediction"

    def _more_rows(self) -> list[list[str]]:
        columns = {
            "from disk": lambda more: format_size(more.plan.bytes_per_step),
            "to the GPU": lambda more: format_size(more.plan.bus_bytes_per_step),
            "least step": lambda more: _seconds(more.least_step_seconds),
            "predicted": lambda more: _seconds(more.predicted_step_seconds),
        }
        if self.now.plan.on_cpu:
            del columns["to the GPU"]
        if self.now.speeds.compute_seconds is None:
            del columns["predicted"]
        rows = [[self._flag(more), *(cell(more) for cell in columns.values())] for more in self.more]
        return [["with more memory", *columns], *rows]

    def _flag(self, more: Forecast) -> str:
        name, budget = next(item for item in more.budgets.items() if item[1] != self.now.budgets[item[0]])
        return f"--{name.replace('_', '-')} {format_size(budget or 0).replace(' ', '')}"


def _figures(forecast: Forecast) -> dict[str, Any]:
    return {
        **forecast.budgets,
        "bytes_per_step": forecast.plan.bytes_per_step,
        "bus_bytes_per_step": forecast.plan.bus_bytes_per_step,
        "least_step_seconds": forecast.least_step_seconds,
        "predicted_step_seconds": forecast.predicted_step_seconds,
    }


def _seconds(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if 0 < seconds < 0.1 else f"{seconds:.2f} s"
