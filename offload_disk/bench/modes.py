"""The ways of holding weights that are compared: ours, the resident model and the peers."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any

import torch

from offload_disk.api import enable_group_offload
from offload_disk.bench.report import Report
from offload_disk.bench.runner import Mode, Runner, Setup
from offload_disk.io import available_memory, host_buffer
from offload_disk.store.extent import CPU_ALIGNMENT

SAVINGS_OFF: dict[str, Any] = {"reuse_results": False, "share_passes": False}
_AT_REST = ("offload_dtype", "offload_device", "onload_dtype", "onload_device")  # DiffSynth-Studio's settings
_ACTIVATION_GIB = 2  # what DiffSynth-Studio is told to leave free on a card


def ours(name: str, together: bool = False, **options: Any) -> Mode:
    return Mode(name, _enable_ours, options=options, together=together)


def _enable_ours(runner: Runner) -> None:
    options: dict[str, Any] = {"offload_to_disk_path": runner.folder} | runner.mode.options
    runner.offload = enable_group_offload(runner.target, runner.setup.device, **options)


def _move_to_device(runner: Runner) -> None:
    runner.target.to(runner.setup.device)


def _copy_to_huge_pages(runner: Runner) -> None:
    weights = [weight for module in runner.modules.values() for weight in module.parameters()]
    sizes = [-(-weight.nbytes // CPU_ALIGNMENT) * CPU_ALIGNMENT for weight in weights]
    places = host_buffer(sum(sizes), lock=False).data[: sum(sizes)].split(sizes)
    for weight, place in zip(weights, places, strict=True):
        weight.data = place[: weight.nbytes].view(weight.dtype).view(weight.shape).copy_(weight)


def _enable_diffusers(runner: Runner) -> None:
    from diffusers.hooks import apply_group_offloading

    streams = runner.setup.device.type in ("cuda", "xpu")  # its fastest setting
    for name, module in runner.modules.items():
        options = {"num_blocks_per_group": 1, "offload_to_disk_path": str(runner.folder / name)} | runner.mode.options
        apply_group_offloading(module, runner.setup.device, use_stream=streams, record_stream=streams, **options)


def _enable_accelerate(runner: Runner) -> None:
    from accelerate import disk_offload

    for name, module in runner.modules.items():
        disk_offload(module, runner.folder / name, execution_device=runner.setup.device)


def _import_diffsynth() -> None:
    """Its disk mode needs only torch, while its packages import much else. So it runs after `pip --no-deps` too."""
    for package in ("diffsynth", "diffsynth.core"):
        if package not in sys.modules and (spec := find_spec(package)):
            sys.modules[package] = module_from_spec(spec)
    import_module("diffsynth.core.vram")


def _enable_diffsynth(runner: Runner) -> None:
    """Linear layers read the checkpoint at each call, and all else is resident. On a card that is limited, the
    denoiser's layers stay there while there is room."""
    runner.excuse(_import_diffsynth)
    from diffsynth.core.vram import AutoWrappedLinear, DiskMap, enable_vram_management

    device, limit = runner.setup.device, None
    if device.type == "cuda" and (share := torch.cuda.get_per_process_memory_fraction(device.index)) < 1:
        limit = share * torch.cuda.get_device_properties(device).total_memory / 2**30 - _ACTIVATION_GIB
    config: dict[str, object] = dict.fromkeys(_AT_REST, "disk")
    config |= {"preparing_device": device, "computation_device": device, "computation_dtype": runner.setup.model.dtype}
    for name, module in runner.modules.items():
        files = DiskMap([str(shard) for shard in runner.setup.shards if shard.parent.name == name], device)
        enable_vram_management(module, {torch.nn.Linear: AutoWrappedLinear}, config, limit, disk_map=files)
        layers = {each.weight: each for each in module.modules() if isinstance(each, AutoWrappedLinear)}
        for weight in module.parameters():  # as after its own loader, none stays mapped
            weight.data = (weight.new_zeros(()) if weight in layers else weight).to(device, copy=True).expand_as(weight)
        for layer in layers.values():
            layer.preparing_dtype = layer.computation_dtype = layer.weight.dtype  # diffusers keeps some in fp32
            if limit and name == "transformer":
                layer.onload()
        module.to(device)
        # Its mappings would keep the model in the page cache.
        module.register_forward_hook(lambda *_, files=files: runner.excuse(files.flush_files))


def _enable_cache_dit(runner: Runner) -> None:
    runner.excuse(import_module, "cache_dit")
    from cache_dit import layerwise_cpu_offload

    for module in runner.modules.values():
        layerwise_cpu_offload(module, onload_device=runner.setup.device, **runner.mode.options)


RESIDENT = Mode("resident", _move_to_device, offloads=False)
RESIDENT_HUGE = Mode("resident-huge", _copy_to_huge_pages, offloads=False)
# These are compared with the time of reading the whole model.
OURS = ours("offload-disk", **SAVINGS_OFF, num_blocks_per_group=1)
OURS_LEAF = ours("offload-disk-leaf", **SAVINGS_OFF, offload_type="leaf_level")
OURS_COMPRESSED = OURS.variant("offload-disk-compressed", compress=True)
ACCELERATE = Mode("accelerate", _enable_accelerate, peer="accelerate")
DIFFSYNTH = Mode("diffsynth", _enable_diffsynth, peer="diffsynth")
DIFFUSERS = Mode("diffusers", _enable_diffusers, peer="diffusers")
DIFFUSERS_LEAF = DIFFUSERS.variant("diffusers-leaf", offload_type="leaf_level", offload_to_disk_path=None)
CACHE_DIT = Mode("cache-dit", _enable_cache_dit, "cache_dit", options=dict(async_transfer=True, transfer_buckets=4))
FROM_DISK, FROM_RAM = (ACCELERATE, DIFFSYNTH, DIFFUSERS), (CACHE_DIT, DIFFUSERS_LEAF)


def why_not(mode: Mode, setup: Setup) -> str | None:
    if mode in FROM_RAM and setup.device.type != "cuda":
        return "it needs a CUDA device"
    if mode in FROM_RAM and setup.model_bytes > available_memory():
        return "it needs the whole model in RAM"
    return "it is not installed" if mode.peer and not find_spec(mode.peer) else None


def available_peers(setup: Setup, report: Report, wanted: tuple[Mode, ...] = FROM_DISK + FROM_RAM) -> list[Mode]:
    """Those of the `wanted` peers that can run here. The others get a note."""
    reasons = {mode: why_not(mode, setup) for mode in wanted}
    for mode in filter(reasons.get, wanted):
        report.note(f"{mode.name} was left out: {reasons[mode]}.")
    return [mode for mode in wanted if not reasons[mode]]
