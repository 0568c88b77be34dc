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
