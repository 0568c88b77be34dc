"""Plan + speeds -> the time of a step.

`max(compute, disk, bus)` is a floor. The ring bounds how far reads can run ahead, so a run of residents idles the
disk and a run of streamed groups stalls the compute. Walking the groups through the ring counts both.
"""

import math
from collections import deque
from statistics import fmean

from offload_disk.alignment import align_up
from offload_disk.plan.records import Tier
from offload_disk.plan.result import Plan

WARM_STEPS = 2
TIMED_STEPS = 4


def predict_step(plan: Plan, disk_speed: float, bus_speed: float | None = None, compute_seconds: float = 0.0) -> float:
    """The seconds of a steady step.

    Speeds are in bytes per second, and a bus without one costs nothing. `compute_seconds` is a step with all
    weights resident; it is shared among the groups by their size and density.
    """
    bus_speed = bus_speed or math.inf
    walked = fmean(_walk(plan, step, disk_speed, bus_speed, compute_seconds) for step in plan.steps)
    # A ring that holds more than a step's reads starts with a lead that a few steps do not use up.
    return max(walked, compute_seconds, plan.bytes_per_step / disk_speed, plan.bus_bytes_per_step / bus_speed)


def _walk(plan: Plan, step: tuple[str, ...], disk_speed: float, bus_speed: float, compute_seconds: float) -> float:
    groups = [placed for placed in plan.groups if placed.component in step and not placed.group.reused]
    total = sum(placed.nbytes / placed.density for placed in groups)
    if not total:
        return compute_seconds
    streamed = (Tier.DISK,) if plan.on_cpu else (Tier.DISK, Tier.HOST)
    ring, transfers = _Ring(plan), _DiskAndBus(plan, disk_speed, bus_speed)

    now = 0.0
    ends = []
    for _ in range(WARM_STEPS + TIMED_STEPS):
        for placed in groups:
            if placed.tier in streamed:
                free = ring.take(0 if placed.group.outer else align_up(placed.nbytes))
                now = max(now, transfers.deliver(placed.nbytes, placed.tier is Tier.DISK, free))
            now += compute_seconds * placed.nbytes / placed.density / total
            if placed.tier in streamed:
                ring.release(now)
        ends.append(now)
    return (ends[-1] - ends[WARM_STEPS - 1]) / TIMED_STEPS


class _Ring:
    """When each range of the slots is free again. Positions count up for ever rather than wrap."""

    def __init__(self, plan: Plan) -> None:
        self._slot, self._size = plan.slot_bytes, plan.slots * plan.slot_bytes
        self._start = self._end = 0
        self._held: deque[tuple[int, float]] = deque()  # where a group starts, and when it is done
        self._free = 0.0

    def take(self, nbytes: int) -> float:
        """Reserve the next range, and say from when it can be filled."""
        fits = self._end % self._slot + nbytes <= self._slot
        self._start = self._end if fits else align_up(self._end, self._slot)
        self._end = self._start + nbytes
        while self._held and self._held[0][0] < self._end - self._size:
            self._free = self._held.popleft()[1]
        return self._free

    def release(self, when: float) -> None:
        self._held.append((self._start, when))


class _DiskAndBus:
    """When the disk, the bus and each staging chunk between them are idle again."""

    def __init__(self, plan: Plan, disk_speed: float, bus_speed: float) -> None:
        self._disk_speed, self._bus_speed = disk_speed, bus_speed
        self._chunk = plan.chunk_bytes
        self._chunks = deque([0.0] * (plan.staging_bytes // plan.chunk_bytes if plan.chunk_bytes else 0))
        self._disk = self._bus = 0.0

    def deliver(self, nbytes: int, from_disk: bool, slot_free: float) -> float:
        """When a group is ready in a slot that is free from `slot_free`."""
        if not self._chunks and from_disk:
            self._disk = max(self._disk, slot_free) + nbytes / self._disk_speed
            return self._disk
        self._bus = max(self._bus, slot_free)
        if not from_disk:
            self._bus += nbytes / self._bus_speed
            return self._bus
        for at in range(0, nbytes, self._chunk):
            length = min(self._chunk, nbytes - at)
            self._disk = max(self._disk, self._chunks.popleft()) + length / self._disk_speed
            self._bus = max(self._bus, self._disk) + length / self._bus_speed
            self._chunks.append(self._bus)
        return self._bus
