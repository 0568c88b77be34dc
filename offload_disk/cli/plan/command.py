"""The flags of `plan`, and the machine that it plans for."""

import json
import math
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from offload_disk.api import check_options, dry_plan, resolve_device
from offload_disk.cli import options
from offload_disk.cli.headers import Files, find_files
from offload_disk.cli.paths import expanded
from offload_disk.cli.plan.forecast import Forecast, Speeds, with_more_memory
from offload_disk.cli.plan.report import Report
from offload_disk.cli.skeletons import Skeleton, build_skeletons
from offload_disk.errors import ArgumentError
from offload_disk.io import read_speed
from offload_disk.plan import Plan, parse_size
from offload_disk.store import default_folder


def _timing(help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Step time", **more)


def plan(
    model: Annotated[str, typer.Argument(help="A hub id, the folder of a pipeline or a model, or a single file.")],
    variant: options.Variant = None,
    revision: options.Revision = None,
    dtype: options.Dtypes = None,
    fp8: options.Fp8 = False,
    config: options.Config = None,
    device: options.Device = None,
    max_device_memory: options.DeviceMemory = "auto",
    max_host_memory: options.HostMemory = "auto",
    offload_to_disk_path: options.SpillFolder = None,
    offload_type: options.OffloadType = "block_level",
    num_blocks_per_group: options.BlocksPerGroup = None,
    persistence_threshold: options.PersistenceThreshold = None,
    compute_seconds: Annotated[
        float | None, _timing("A step with all weights resident. Gives a prediction.", metavar="SECONDS", min=0)
    ] = None,
    disk_speed: Annotated[
        str | None, _timing("Such as 3GB/s. Default: as tuned, else measured briefly.", metavar="SPEED")
    ] = None,
    bus_speed: Annotated[str, _timing("From RAM to the device.", metavar="SPEED")] = "12GB/s",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every group.")] = False,
) -> None:
    """Show where the weights would rest and what a step would cost, without loading any."""
    if compute_seconds is not None and not math.isfinite(compute_seconds):
        raise ArgumentError(f"--compute-seconds {compute_seconds}: give a number of seconds.")
    dtypes = options.parse_dtypes(dtype)
    disk = None if disk_speed is None else _parse_speed(disk_speed, "--disk-speed")
    bus = _parse_speed(bus_speed, "--bus-speed")
    layout = {
        "offload_type": offload_type,
        "num_blocks_per_group": num_blocks_per_group,
        "persistence_threshold": persistence_threshold,
    }
    check_options(**layout, max_host_memory=max_host_memory)
    onload, device_budget = _choose_device(device, max_device_memory)

    files = find_files(model, config, revision)
    skeletons = build_skeletons(files, variant, dtypes, fp8)
    make_plan = partial(dry_plan, {name: skeleton.module for name, skeleton in skeletons.items()}, onload, **layout)
    planned = make_plan(max_device_memory=device_budget, max_host_memory=max_host_memory)

    drive = disk or read_speed(_streamed_from(planned, files, skeletons, offload_to_disk_path))
    now = Forecast(planned, Speeds(drive, None if planned.on_cpu else bus, compute_seconds))
    report = Report(onload, skeletons, now, with_more_memory(make_plan, now))
    print(json.dumps(report.as_json(), indent=2) if as_json else report)


def _parse_speed(text: str, flag: str) -> int:
    speed = parse_size(text.strip().removesuffix("/s"), None, flag)
    if not speed:
        raise ArgumentError(f"{flag} {text}: give a speed above zero, such as 3GB/s.")
    return speed


def _choose_device(name: str | None, budget: str) -> tuple[str, str | None]:
    """The device and its budget. A GPU can be planned for on a machine that has none."""
    is_auto = budget.strip().lower() == "auto"
    if name is None and not is_auto and not torch.accelerator.is_available():
        name = "cuda"
    try:
        device = resolve_device(name)
    except ArgumentError:
        kind, _, index = (name or "").partition(":")
        if name is None or kind not in ("cuda", "xpu") or not (name == kind or index.isdecimal()):
            raise
        if "%" in budget:
            raise ArgumentError(f"--max-device-memory {budget}: there is no {name} here. Give a size.") from None
        check_options(max_device_memory=budget)
        return name, None if is_auto else budget
    check_options(onload_device=device, max_device_memory=budget)
    return str(device), budget


def _streamed_from(planned: Plan, files: Files, skeletons: dict[str, Skeleton], spill_folder: Path | None) -> Path:
    """A place on the drive that a step would read from."""
    stepping = [skeletons[name] for name in planned.step_components]
    size = sum(placed.nbytes for placed in planned.groups if placed.component in planned.step_components)
    if 2 * sum(skeleton.spill_bytes or 0 for skeleton in stepping) > size:
        return expanded(spill_folder or default_folder())
    paths = [files.folder / name for skeleton in stepping for name in skeleton.files]
    return max(filter(Path.is_file, paths), key=lambda path: path.stat().st_size, default=files.folder)
