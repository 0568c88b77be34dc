"""The ways of holding weights that are compared."""

from typing import Any

from offload_disk.api import enable_group_offload
from offload_disk.bench.runner import Mode, Runner
from offload_disk.io import host_buffer
from offload_disk.store.extent import CPU_ALIGNMENT

SAVINGS_OFF: dict[str, Any] = {"reuse_results": False, "share_passes": False}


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


RESIDENT = Mode("resident", _move_to_device, offloads=False)
RESIDENT_HUGE = Mode("resident-huge", _copy_to_huge_pages, offloads=False)
DIFFUSERS = Mode("diffusers", _enable_diffusers, is_peer=True)
ACCELERATE = Mode("accelerate", _enable_accelerate, is_peer=True)
# These are compared with the time of reading the whole model.
OURS = ours("offload-disk", **SAVINGS_OFF, num_blocks_per_group=1)
OURS_LEAF = ours("offload-disk-leaf", **SAVINGS_OFF, offload_type="leaf_level")
OURS_COMPRESSED = ours("offload-disk-compressed", **OURS.options, compress=True)
