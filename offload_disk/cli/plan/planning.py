"""Plan a recipe for this machine, or for the one that the flags describe."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from offload_disk.api import check_options, compressed_copy_bytes, dry_plan, resolve_device
from offload_disk.api.activations import ACTIVATION_MARGIN, dry_room, usable_device_bytes
from offload_disk.cli.notices import without_loading_bars
from offload_disk.cli.options import OffloadFlags
from offload_disk.cli.plan.activations import Activations
from offload_disk.cli.plan.forecast import Forecast, Speeds, with_more_memory
from offload_disk.cli.plan.report import Compression, Report
from offload_disk.errors import ArgumentError
from offload_disk.generation.request import Request
from offload_disk.io import read_speed
from offload_disk.plan import BudgetError, Plan, parse_size
from offload_disk.recipes.failures import check_name
from offload_disk.recipes.parts import CONFIG
from offload_disk.recipes.paths import expanded
from offload_disk.recipes.recipe import Recipe, resolve
from offload_disk.recipes.skeletons import skeletons_as_run
from offload_disk.store import default_folder

_USABLE_SHARE = 0.9  # of a card. The driver, the display and fragmentation take the rest.
_TYPICAL_TOGETHER = 4  # "auto" starts with so many


def make_report(
    request: Request,
    flags: OffloadFlags,
    disk_speed: str | None,
    bus_speed: str,
    compute_seconds: float | None,
    card: str | None,
) -> Report:
    disk = None if disk_speed is None else _parse_speed(disk_speed, "--disk-speed")
    bus = _parse_speed(bus_speed, "--bus-speed")
    options = flags.keywords()
    del options["max_device_memory"], options["offload_to_disk_path"]
    check_options(**options)
    onload, options["max_device_memory"] = _choose_device(
        flags.device or (card and "cuda"), flags.max_device_memory, card
    )
    usable = _usable_bytes(card, onload)

    with without_loading_bars():
        recipe = resolve(request.choices, for_plan=True)
        skeletons = skeletons_as_run(recipe, flags.compress)
    for name in flags.excluded:
        check_name(
            name, {*recipe.checkpoint.components, *skeletons}, "--exclude-modules: the pipeline has no component"
        )
    if flags.stage_checkpoint:
        skeletons = {name: each if name in flags.excluded else each.staged() for name, each in skeletons.items()}
    models = {name: skeleton.module for name, skeleton in skeletons.items()}
    make_plan = partial(dry_plan, models, onload, **options)
    planned, activations = make_plan(), None
    if card or request.size or request.frames or not _is_auto(options["max_activation_memory"] or "auto"):
        is_auto = usable is not None and _is_auto(flags.max_device_memory)
        planned = slots = _slots_under_auto(make_plan, usable or 0) if is_auto else planned
        room, budget = dry_room(planned, usable, onload, **options)
        with without_loading_bars():
            activations = Activations.of(request, models, room, budget, planned.on_cpu)
        if usable and is_auto and (peak := activations.peak_of(planned.step_components)) is not None:
            left = max(usable - int(peak * ACTIVATION_MARGIN), slots.device_bytes)
            make_plan = partial(make_plan, max_device_memory=left)
            planned = make_plan()

    copies = {
        name: compressed_copy_bytes(each.module) for name, each in skeletons.items() if name not in flags.excluded
    }
    written = {
        name: max(each.spill_bytes or 0, copies.get(name, 0) * flags.compress) for name, each in skeletons.items()
    }
    drive = disk or read_speed(_streamed_from(planned, recipe, written, flags.offload_to_disk_path))
    now = Forecast(planned, Speeds(drive, None if planned.on_cpu else bus, compute_seconds))
    later_step = make_plan(later_step=True)
    compression = None
    if any(copies.values()):
        with suppress(BudgetError):  # its slots are a little larger
            plans = make_plan(compress=True), make_plan(compress=True, later_step=True)
            compression = Compression(flags.compress, sum(copies.values()), *plans)
    together = _TYPICAL_TOGETHER if request.together == "auto" else request.together
    return Report(
        onload, skeletons, now, with_more_memory(make_plan, now), later_step, compression, together, activations
    )


def _parse_speed(text: str, flag: str) -> int:
    speed = parse_size(text.strip().removesuffix("/s"), None, flag)
    if not speed:
        raise ArgumentError(f"{flag} {text}: give a speed above zero, such as 3GB/s.")
    return speed


def _slots_under_auto(make_plan: Callable[..., Plan], usable: int) -> Plan:
    """As in a run, the slots take at most half of the card if they can."""
    slots = make_plan(max_device_memory=None)
    with suppress(BudgetError):
        return make_plan(max_device_memory=usable // 2) if slots.device_bytes > usable // 2 else slots
    return slots


def _is_auto(budget: str) -> bool:
    return budget.strip().lower() == "auto"


def _usable_bytes(card: str | None, device: str) -> int | None:
    """What the card has for weights and activations. None on the CPU, and for a card that is not here."""
    if card is None:
        return usable_device_bytes(device)
    if device == "cpu":
        raise ArgumentError("--card describes a GPU, so it does not go with --device cpu.")
    # A card that is sold as 8 GB has 8 GiB.
    return int(parse_size(re.sub(r"(?i)(?<=[GM])B?\s*$", "iB", card), None, "--card") * _USABLE_SHARE)


def _choose_device(name: str | None, budget: str, card: str | None) -> tuple[str, str | None]:
    """The device and its budget. A GPU can be planned for on a machine that has none."""
    is_auto = _is_auto(budget)
    if card is not None and "%" in budget:
        raise ArgumentError(f"--max-device-memory {budget}: with --card, give a size.")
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
    return str(device), None if is_auto and card else budget


def _streamed_from(planned: Plan, recipe: Recipe, written: dict[str, int], spill_folder: Path | None) -> Path:
    """A place on the drive that a step would read from."""
    stepping = [part for part in recipe.models if part.name in planned.step_components]
    size = sum(placed.nbytes for placed in planned.groups if placed.component in planned.step_components)
    if not stepping or 2 * sum(written[name] for name in planned.step_components) > size:
        return expanded(spill_folder or default_folder())
    folders = [(part, part.folder.fetch([CONFIG])) for part in stepping]
    paths = [
        *(part.file.fetch() for part in stepping if part.file),
        *(folder / name for part, folder in folders for name in part.weight_files),
    ]
    return max(filter(Path.is_file, paths), key=lambda path: path.stat().st_size, default=folders[0][1])
