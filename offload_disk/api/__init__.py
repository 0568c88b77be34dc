"""Check arguments, wire the parts, return the handle. What `offload_disk` does not export is for the commands."""

from offload_disk.api.enable import enable_group_offload
from offload_disk.api.handle import Offload, offload_of
from offload_disk.api.insight import (
    bottleneck,
    compressed_copy_bytes,
    dry_plan,
    holds_less_after,
    hook_seconds,
    peak_vram,
    step_plan,
    store_counts,
)
from offload_disk.api.installation import install, uninstall
from offload_disk.api.options import check_options, resolve_device
from offload_disk.api.requests import run_tasks
from offload_disk.api.savings import what_was_shared, why_nothing_is_reused
from offload_disk.api.timeline import record_timeline
from offload_disk.integrations.loading import low_memory_loading

__all__ = [
    "Offload",
    "bottleneck",
    "check_options",
    "compressed_copy_bytes",
    "dry_plan",
    "enable_group_offload",
    "holds_less_after",
    "hook_seconds",
    "install",
    "low_memory_loading",
    "offload_of",
    "peak_vram",
    "record_timeline",
    "resolve_device",
    "run_tasks",
    "step_plan",
    "store_counts",
    "uninstall",
    "what_was_shared",
    "why_nothing_is_reused",
]
