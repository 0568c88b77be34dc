"""One run of a benchmark: from the user's choices to the printed report."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from offload_disk.bench import machine
from offload_disk.bench.checkpoint import provide_checkpoint
from offload_disk.bench.models import Model
from offload_disk.bench.report import Report
from offload_disk.bench.runner import Setup
from offload_disk.errors import ArgumentError, OffloadError
from offload_disk.io import home_folder
from offload_disk.store import check_folder


@dataclass(frozen=True)
class Run:
    """The flags that these benchmarks share."""

    small: bool
    device: str
    repeats: int
    folder: Path | None
    as_json: bool

    def measure(self, name: str, model: Model, copies: int, benchmark: Callable[..., None], *arguments: Any) -> None:
        """Call `benchmark(setup, report, *arguments)`, with room for `copies` of the checkpoint."""
        model = replace(model, small=self.small)
        with self.reporting(name, model.name) as (scratch, report):
            checkpoint = provide_checkpoint(model, scratch.parent if self.folder else scratch, copies)
            setup = Setup(model, torch.device(self.device), checkpoint, scratch, self.repeats)
            report.model.update(dtype=str(model.dtype), bytes=setup.model_bytes)
            benchmark(setup, report, *arguments)

    @contextmanager
    def reporting(self, name: str, subject: str, portable: bool = False) -> Iterator[tuple[Path, Report]]:
        """Yields a scratch folder and an empty report, which is printed afterwards."""
        if sys.platform != "linux" and not portable:
            raise OffloadError("This benchmark needs Linux, to empty the page cache. `bench io` runs here.")
        device, parent = _parse_device(self.device), check_folder(self.folder or home_folder()).resolve()
        report = Report(name, {"name": subject, "small": self.small, "bytes": None}, machine.describe(device, parent))
        with tempfile.TemporaryDirectory(dir=parent, prefix="bench-") as scratch:
            yield Path(scratch), report
        report.show(self.as_json)
        if report.same_bits is False:
            raise OffloadError("The offloaded model's output differs from the plain model's. Please report this.")


def _parse_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ArgumentError(f"--device takes a name such as cpu, cuda or cuda:1, not {name!r}.") from None
    if device.type != "cpu":
        present = torch.accelerator.current_accelerator(check_available=True)
        if present is None or present.type != device.type or (device.index or 0) >= torch.accelerator.device_count():
            raise ArgumentError(f"This machine has no device {name}. Use --device {present or 'cpu'}.")
    return device
