"""The peers that need a package of their own or a GPU, and which peers can run here."""

import sys
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec, module_from_spec

import torch

from offload_disk.bench.modes import ACCELERATE, DIFFUSERS
from offload_disk.bench.report import Report
from offload_disk.bench.runner import Mode, Runner, Setup
from offload_disk.io import available_memory

_AT_REST = ("offload_dtype", "offload_device", "onload_dtype", "onload_device")
_ACTIVATION_GIB = 2  # what DiffSynth-Studio is told to leave free on a card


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


DIFFSYNTH = Mode("diffsynth", _enable_diffsynth, is_peer=True)
CACHE_DIT = Mode("cache-dit", _enable_cache_dit, is_peer=True, options={"async_transfer": True, "transfer_buckets": 4})
DIFFUSERS_LEAF = replace(
    DIFFUSERS, name="diffusers-leaf", options={"offload_type": "leaf_level", "offload_to_disk_path": None}
)
FROM_DISK = (ACCELERATE, DIFFSYNTH, DIFFUSERS)
FROM_RAM = (CACHE_DIT, DIFFUSERS_LEAF)
_PACKAGES = {DIFFSYNTH: "diffsynth", CACHE_DIT: "cache_dit"}


def why_not(mode: Mode, setup: Setup) -> str | None:
    if mode in FROM_RAM and setup.device.type != "cuda":
        return "it needs a CUDA device"
    if mode in FROM_RAM and setup.model_bytes > available_memory():
        return "it needs the whole model in RAM"
    return "it is not installed" if mode in _PACKAGES and not find_spec(_PACKAGES[mode]) else None


def available(setup: Setup, report: Report, wanted: tuple[Mode, ...] = FROM_DISK + FROM_RAM) -> list[Mode]:
    """Those of the `wanted` peers that can run here. The others get a note."""
    reasons = {mode: why_not(mode, setup) for mode in wanted}
    for mode in filter(reasons.get, wanted):
        report.note(f"{mode.name} was left out: {reasons[mode]}.")
    return [mode for mode in wanted if not reasons[mode]]
