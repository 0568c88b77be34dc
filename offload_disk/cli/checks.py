"""What a command checks before it loads a model."""

import warnings
from typing import Any

from offload_disk.api import check_options, resolve_device
from offload_disk.cli.notices import warn_of_missing_bf16
from offload_disk.cli.options import OffloadFlags
from offload_disk.errors import OffloadWarning
from offload_disk.generation.request import Request
from offload_disk.recipes.failures import check_name
from offload_disk.recipes.recipe import Recipe, resolve
from offload_disk.store import check_folder


def checked_offload_options(flags: OffloadFlags, device: str | None) -> dict[str, Any]:
    """For `enable_group_offload`."""
    options = flags.keywords() | {
        "onload_device": device,
        "offload_to_disk_path": flags.offload_to_disk_path and check_folder(flags.offload_to_disk_path),
    }
    check_options(**options)
    if flags.max_device_memory.lower() != "auto" and resolve_device(device).type == "cpu":
        message = "This run computes on the CPU, so --max-device-memory is not used. --max-host-memory limits RAM."
        warnings.warn(message, OffloadWarning, stacklevel=1)
    return options


def checked_recipe(request: Request, offload_options: dict[str, Any]) -> Recipe:
    recipe = resolve(request.choices)
    device = resolve_device(offload_options["onload_device"])
    warn_of_missing_bf16(device, [recipe.dtype_of(part.name) for part in recipe.models])
    components = {*recipe.checkpoint.components, *(part.name for part in recipe.parts)}
    for name in offload_options["exclude_modules"]:
        check_name(name, components, "--exclude-modules: the pipeline has no component")
    return recipe
