"""What the commands want to know beyond the public API."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from offload_disk.alignment import align_up
from offload_disk.api.handle import Offload
from offload_disk.api.options import parse_options, resolve_device
from offload_disk.codec import has_fast_decoder, typical_nbytes
from offload_disk.integrations.timestep_layers import likely_reused
from offload_disk.io.device_memory import DeviceMemory
from offload_disk.plan import Footprint, Group, Model, Plan, Reused, format_size, padded
from offload_disk.runtime.budgets import Budgets, Demand, host_budget, plan_within
from offload_disk.runtime.errors import DeviceMemoryError
from offload_disk.runtime.model.inventory import is_fixed_buffer
from offload_disk.runtime.transfer.streams import stream_module
from offload_disk.store.unpacking import typical_slot_bytes

_STALL_THAT_MATTERS = 0.15  # of the run's time
_FIRST_LOAD_THAT_MATTERS = 0.5  # below this, what limits each step is the more useful answer
_DEVICE_SHARE = 0.7  # of free memory: a dry run cannot measure the activations


def bottleneck(offload: Offload, seconds: float) -> str:
    """One sentence on what limited a run that took `seconds`, and what would help."""
    plan, counters = step_plan(offload), offload._session.counters
    first_load, streaming = counters.idle_first_load.seconds, counters.idle_streaming.seconds
    if not plan.bytes_per_step and not plan.bus_bytes_per_step:  # only what runs once has streamed
        first_load, streaming = first_load + streaming, 0.0
    once = min(first_load / seconds, 1.0) if seconds else 0.0
    if once > _FIRST_LOAD_THAT_MATTERS:
        return f"The first load: {once:.0%} of the time went to reading weights, once. More prompts a run would help."
    share = min(streaming / seconds, 1.0) if seconds else 0.0
    disk, bus = counters.disk.seconds_for(plan.bytes_per_step), counters.bus.seconds_for(plan.bus_bytes_per_step)
    if share >= _STALL_THAT_MATTERS and bus > disk:
        return (
            f"The bus: {share:.0%} of the time went to waiting for {format_size(plan.bus_bytes_per_step)} a step. "
            f"A larger --max-device-memory would help.{_compression_advice(offload)}"
        )
    if share >= _STALL_THAT_MATTERS:
        return (
            f"The disk: {share:.0%} of the time went to waiting for {format_size(plan.bytes_per_step)} a step. "
            "A larger --max-host-memory, or fewer bytes (--dtype, fp8 or GGUF), would help."
            f"{_compression_advice(offload)}"
        )
    waiting = min(share + once, 1.0)
    return f"Compute: {waiting:.0%} of the time went to waiting. Fewer --steps or a smaller size would help."


def _compression_advice(offload: Offload) -> str:
    """A sentence to append, if compression is off, would shrink the denoiser by a tenth, and decodes fast."""
    components = [model.component for model in offload._models().values()]
    if any(component.settings.compress for component in components):
        return ""
    has_denoiser = any(component.settings.is_denoiser for component in components)
    copy = plain = compressed = 0
    for component in components:
        for extent in (weight.extent for weight in component.weights()):
            nbytes = _compressed_size(extent.dtype, extent.length)
            copy += nbytes if nbytes < extent.length else 0
            if component.settings.is_denoiser or not has_denoiser:
                plain, compressed = plain + extent.length, compressed + nbytes
    if 10 * compressed >= 9 * plain or not has_fast_decoder(offload._session.fetcher.device):
        return ""
    return f" So would --compress, with identical output; its copy takes {format_size(copy)} of disk."


def _compressed_size(dtype: torch.dtype, nbytes: int) -> int:
    """An estimate. Whether fp32 values shrink shows only when they are read."""
    typical = typical_nbytes(nbytes // dtype.itemsize)
    return typical if dtype is torch.bfloat16 and 10 * typical <= 9 * nbytes else nbytes


def compressed_copy_bytes(model: nn.Module) -> int:
    """The disk space that compressing a model would take. It may be on the meta device."""
    weights = {weight for weight in model.state_dict(keep_vars=True).values() if isinstance(weight, torch.Tensor)}
    return sum(_compressed_size(weight.dtype, weight.nbytes) for weight in weights if weight.dtype is torch.bfloat16)


def step_plan(offload: Offload) -> Plan:
    """The plan under which the denoiser last ran."""
    return offload._session.step_plan or offload.plan


def peak_vram(offload: Offload) -> int | None:
    """The most that torch has taken of the onload device, though "auto" resets torch's own mark. None on the CPU."""
    devices = [session.fetcher.streams for session in offload._sessions()]
    return max((device.memory.peak_reserved() for device in devices if device), default=None)


def holds_less_after(offload: Offload, error: BaseException) -> bool:
    """Whether `error` says that the device ran out of memory, and "auto" will hold less in another try."""
    if isinstance(error, DeviceMemoryError):
        return error.holds_less
    # Raised between the models' calls, where the budget has not seen it.
    budget = offload._session.device_budget
    return isinstance(error, torch.OutOfMemoryError) and budget is not None and budget.ran_out()


def hook_seconds(offload: Offload) -> tuple[float, int]:
    """The calling thread's time in hooks, stalls apart, and the number of binds."""
    counters = offload._session.counters
    return counters.hook_seconds, counters.binds


def store_counts(offload: Offload) -> tuple[int, int]:
    """The number of spill files written, and of syncs."""
    stores = [model.component.store for model in offload._models().values()]
    return sum(store.files_written for store in stores), sum(store.syncs for store in stores)


def dry_plan(
    components: Mapping[str, nn.Module], onload_device: str, *, later_step: bool = False, **keywords: Any
) -> Plan:
    """The plan for models that may be on the meta device. Only a budget of "auto" or a share needs the device.

    It is that of a generation's first step, unless a `later_step` is asked for, whose reused layers are guessed.
    """
    options, device = parse_options(keywords), torch.device(onload_device)
    on_cpu = stream_module(device) is None
    if not on_cpu and isinstance(size := options.max_device_memory, str) and ("%" in size or "auto" in size.lower()):
        device = resolve_device(device)
    settings = options.settings(device)
    owns = {name: options.component_settings(name, model, None) for name, model in components.items()}
    models, fixed, plain_sizes = [], 0, {}
    for name in sorted(
        components.keys() - set(options.exclude_modules or ()), key=lambda name: (owns[name].role, name)
    ):
        model, own = components[name], owns[name]
        staying = {id(buffer) for buffer in model.buffers() if is_fixed_buffer(buffer)}
        weights = {key: item for key, item in model.state_dict(keep_vars=True).items() if id(item) not in staying}
        firsts = {id(weight): key for key, weight in reversed(weights.items())}
        sizes = {
            key: weight.nbytes for key, weight in weights.items() if isinstance(weight, torch.Tensor) and weight.nbytes
        }
        ties = {key: firsts[id(weights[key])] for key in sizes if firsts[id(weights[key])] != key}
        plain_sizes[name] = {key: (ties.get(key, key), nbytes) for key, nbytes in sizes.items()}
        if own.compress:
            sizes = {key: _compressed_size(weights[key].dtype, nbytes) for key, nbytes in sizes.items()}
        fixed += sum(buffer.nbytes for key, buffer in model.named_buffers() if key not in weights)
        reused = likely_reused(model) if later_step and own.is_denoiser else Reused()
        models.append(
            Model(
                name, model, own.grouping, own.role.calls_per_generation, own.persistence_threshold, sizes, ties, reused
            )
        )
    on_device = settings.max_device_memory
    if on_device == "auto":
        on_device = None if on_cpu else int(DeviceMemory(device, stream_module(device)).available() * _DEVICE_SHARE)
    budgets = Budgets(on_device, host_budget(settings, bool(options.offload_to_disk_path)))
    footprint = partial(_compressed_footprint, plain_sizes) if options.compress else padded
    return plan_within(models, settings, budgets, Demand(fixed, footprint=footprint))


def _compressed_footprint(plain_sizes: Mapping[str, Mapping[str, tuple[str, int]]], group: Group) -> Footprint:
    """`plain_sizes` gives each weight's first name and its bytes, by component."""
    sizes = plain_sizes[group.component]
    plain = sum(dict(sizes[name] for member in group.members for name in member.weights).values())
    if plain == group.nbytes:
        return padded(group)
    stored = align_up(group.nbytes)
    return Footprint(typical_slot_bytes(plain, stored), stored, packed=stored)
