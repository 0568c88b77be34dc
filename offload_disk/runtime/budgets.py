"""Turns settings into limits, and limits into a plan. Sessions and dry runs share this, so they cannot disagree."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from offload_disk.alignment import BLOCK
from offload_disk.io import available_memory
from offload_disk.plan import Footprint, Group, Limits, Model, Plan, Tier, padded, plan_with_reuse
from offload_disk.runtime.settings import SessionSettings
from offload_disk.runtime.transfer import streams

_HOST_SHARE = 0.8  # the rest is for the outputs, other programs and the page cache
_CPU_SHARE = 0.6  # when the activations are in RAM too


class Budgets(NamedTuple):
    """The two budgets in bytes, with "auto" and the defaults resolved. None means slots only."""

    device: int | None
    host: int | None
    device_residents: bool = True  # False: `device` only bounds the slots


class Demand(NamedTuple):
    """What the models need besides their groups."""

    fixed: int = 0  # bytes that stay on the onload device
    parked: int = 0  # bytes that stay in RAM
    read_unit: int = BLOCK
    footprint: Callable[[Group], Footprint] = padded
    widened: Callable[[Group], int] = lambda group: 0  # the bytes of a group's weights once they are widened


class Reservation(NamedTuple):
    """The predicted peak of a call's activations, in bytes."""

    device: int | None = None  # None: it is not known, and will be measured
    host: int = 0
    lasts: bool = False  # it is for several calls and the work between them, so measuring one does not lower it


def is_on_cpu(settings: SessionSettings) -> bool:
    """Whether the slots are in RAM, as they are for any device without streams."""
    return streams.stream_module(settings.device) is None


def host_budget(settings: SessionSettings, has_disk_path: bool, held: Callable[[], int] = lambda: 0) -> int | None:
    """The given budget, or this rank's share of the available RAM. `held` returns what the weights already take."""
    budget = settings.max_host_memory
    if isinstance(budget, int) or (budget is None and has_disk_path):
        return budget
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    share = available_memory() / max(int(ranks) if ranks.isdecimal() else 1, 1)
    return int((share + held()) * (_CPU_SHARE if is_on_cpu(settings) else _HOST_SHARE))


def bytes_without_residents(plan: Plan, tier: Tier) -> int:
    """What the plan holds on the device or in RAM besides the residents, which can give way to activations."""
    held = plan.device_bytes if tier is Tier.DEVICE else plan.host_bytes
    return held - sum(placed.nbytes for placed in plan.groups if placed.tier is tier)


def room_beside(
    plan: Plan, settings: SessionSettings, host: int | None, usable: int | None, host_held: int
) -> tuple[int, int]:
    """For activations on the onload device and in RAM. `usable` is what the device has for them and the weights."""
    least_host = bytes_without_residents(plan, Tier.HOST)
    if usable is None:
        weights = plan.host_bytes if isinstance(settings.max_host_memory, int) else least_host
        return max(available_memory() + host_held - weights, 0), 0
    is_explicit = isinstance(settings.max_device_memory, int)
    weights = plan.device_bytes if is_explicit else bytes_without_residents(plan, Tier.DEVICE)
    return max(usable - weights, 0), available_memory() if host is None else max(host - least_host, 0)


def host_left_for_weights(plan: Plan, settings: SessionSettings, host: int | None, reserved: Reservation) -> int | None:
    """What activations leave of the host's budget. None if they take none of it."""
    if host is None:
        return None
    taken = reserved.host
    if plan.on_cpu and not isinstance(settings.max_host_memory, int):  # Its share of the RAM leaves some for them.
        taken = (reserved.device or 0) - int(host * (_HOST_SHARE / _CPU_SHARE - 1))
    return max(host - taken, min(bytes_without_residents(plan, Tier.HOST), host)) if taken > 0 else None


def plan_within(models: Sequence[Model], settings: SessionSettings, budgets: Budgets, demand: Demand) -> Plan:
    on_cpu = is_on_cpu(settings)

    def plan_for(device: int | None, fixed: int) -> Plan:
        limits = Limits(
            on_cpu=on_cpu,
            device=device,
            host=budgets.host,
            overlap=settings.overlap or on_cpu,
            fixed_device=0 if on_cpu else fixed,
            fixed_host=demand.parked + (fixed if on_cpu else 0),
            soft_host=not isinstance(settings.max_host_memory, int),
            soft_device=settings.max_device_memory == "auto",
            staging_on_device=settings.io_backend == "gds",
            read_unit=demand.read_unit,
        )
        return plan_with_reuse(models, limits, demand.footprint)

    plan = plan_for(budgets.device if budgets.device_residents else None, demand.fixed)
    if budgets.device is not None and not budgets.device_residents and plan.device_bytes > budgets.device:
        plan = plan_for(budgets.device, demand.fixed)
    if (plan.limits.host if on_cpu else plan.limits.device) is not None:
        bound = (placed.group for placed in plan.groups if placed.tier not in (Tier.PERSISTED, Tier.ROWS))
        if widened := max(map(demand.widened, bound), default=0):
            plan = plan_for(plan.limits.device, demand.fixed + widened)
    return plan
