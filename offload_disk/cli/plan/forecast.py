"""A plan's step time, and what more memory would do to it."""

from collections.abc import Callable
from dataclasses import dataclass

from offload_disk.plan import Plan, format_size, parse_size, predict_step

_SHARES = (0.25, 0.5, 1.0)
"""How much of a step's traffic each larger budget is meant to remove."""
_PADDING = 1.01


@dataclass(frozen=True)
class Speeds:
    disk: float  # bytes per second
    bus: float | None  # None on the CPU
    compute_seconds: float | None


@dataclass(frozen=True)
class Forecast:
    plan: Plan
    speeds: Speeds

    @property
    def budgets(self) -> dict[str, int | None]:
        """In bytes, by argument; `None` means slots only. An "auto" that is too small was raised to the least."""
        plan, limits = self.plan, self.plan.limits
        return {
            "max_device_memory": None
            if plan.on_cpu or limits.device is None
            else max(limits.device, plan.device_bytes),
            "max_host_memory": max(limits.host or 0, plan.host_bytes),
        }

    @property
    def least_step_seconds(self) -> float:
        """However fast the device computes."""
        bus = self.plan.bus_bytes_per_step / self.speeds.bus if self.speeds.bus else 0.0
        return max(self.plan.bytes_per_step / self.speeds.disk, bus)

    @property
    def predicted_step_seconds(self) -> float | None:
        compute = self.speeds.compute_seconds
        return None if compute is None else predict_step(self.plan, self.speeds.disk, self.speeds.bus, compute)


def with_more_memory(make_plan: Callable[..., Plan], now: Forecast) -> list[Forecast]:
    """Larger budgets, one at a time, up to where the traffic that each can remove is gone."""
    tiers = (
        ("max_host_memory", now.plan.host_bytes, now.plan.bytes_per_step),
        ("max_device_memory", now.plan.device_bytes, now.plan.bus_bytes_per_step),
    )
    forecasts = []
    for argument, held, traffic in tiers:
        last = now.plan
        for share in _SHARES if traffic else ():
            # Rounded as it is shown, so that typing it gives this very plan.
            typed = format_size((now.budgets[argument] or held) + traffic * share * _PADDING, round_up=True)
            plan = make_plan(**now.budgets | {argument: parse_size(typed, None, argument)})
            if plan.bytes_per_step < last.bytes_per_step or plan.bus_bytes_per_step < last.bus_bytes_per_step:
                forecasts.append(Forecast(plan, now.speeds))
                last = plan
    return forecasts
