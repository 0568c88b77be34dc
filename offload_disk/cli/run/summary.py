"""What a run says at its end about speed and memory."""

from pathlib import Path

import torch

from offload_disk.api import Offload, bottleneck, peak_vram, step_plan, what_was_shared, why_nothing_is_reused
from offload_disk.io import peak_memory
from offload_disk.plan import format_size
from offload_disk.store import SpillFolder, default_folder


def spilled_bytes(path: Path | None, since: float) -> int:
    """Of the spill files that were made or taken up again since that time, and are still in use."""
    folder = SpillFolder(path or default_folder())
    # A file's time is the kernel's, which lags by a tick.
    return sum(file.nbytes for file in folder.files() if file.last_use >= since - 1 and folder.in_use(file.path))


def _savings(offload: Offload) -> str:
    stats, plan = offload.stats(), step_plan(offload)
    savings = [f"no layer's results reused: {why_nothing_is_reused(offload)}"]
    if plan.reused_bytes:
        reused, later = format_size(plan.reused_bytes), format_size(plan.bytes_per_step)
        savings = [f"{reused} of layers computed only once, so that a later step read {later}"]
    shared = what_was_shared(offload)
    if shared.encoder_calls:
        savings.append(f"{shared.encoder_calls} calls of a text encoder were not repeated")
    if stats.passes_shared:
        savings.append(f"{stats.passes_shared} guidance passes shared a read")
    elif shared.why_no_passes:
        savings.append(f"no guidance passes shared: {shared.why_no_passes}")
    if shared.most_together > 1:
        savings.append(f"up to {shared.most_together} generations shared a read")
    return "; ".join(savings)


def summarize(
    offload: Offload,
    device: torch.device,
    generations: int,
    loading: float,
    generating: float,
    spilled: int,
    advice: str = "",
) -> str:
    """`loading` and `generating` are in seconds. `advice` is for a run that compute limits."""
    stats, plan = offload.stats(), step_plan(offload)
    each = f" ({generating / generations:.1f} s for each of {generations} generations)" if generations > 1 else ""
    memory = f"weights took at most {format_size(stats.peak_host_bytes)} of RAM"
    if device.type != "cpu":
        memory += f" and {format_size(stats.peak_device_bytes)} of VRAM"
    memory += f"; the process peaked at {format_size(peak_memory())} of RAM"
    if (vram := peak_vram(offload)) is not None:
        memory += f" and {format_size(vram)} of VRAM"
    read = stats.bytes_read - stats.bytes_mapped
    disk = [f"{format_size(read)} read with {stats.io_backend}, {format_size(int(read / generating))}/s"]
    if stats.bytes_mapped:
        disk.append(f"{format_size(stats.bytes_mapped)} mapped from the page cache")
    limit = bottleneck(offload, generating)
    rows = {
        "Time": f"{loading:.1f} s loading, {generating:.1f} s generating{each}",
        "Disk": f"{'; '.join(disk)}; {stats.stall_seconds:.1f} s waiting for weights",
        "Weights": (
            f"{format_size(plan.bytes_per_step + plan.saved_bytes_per_step)} from disk in a step; "
            f"{format_size(spilled) if spilled else 'nothing'} in converted or copied files"
        ),
        "Savings": _savings(offload),
        "Memory": memory,
        "Bottleneck": f"{limit} {advice}".strip() if limit.startswith("Compute") else limit,
    }
    return "\n".join(f"{label:<12}{text}" for label, text in rows.items())
