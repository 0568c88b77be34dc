"""Resolves `max_device_memory="auto"`: the weights get the memory that the activations leave free."""

from collections.abc import Hashable
from dataclasses import dataclass

from offload_disk.io.device_memory import DeviceMemory
from offload_disk.plan import Plan, Tier
from offload_disk.runtime.budgets import bytes_without_residents
from offload_disk.runtime.counters import Gauge

_DEVICE_MARGIN = 0.05  # of the total, for fragmentation and workspaces outside torch's allocator
ACTIVATION_MARGIN = 1.25
_ABOUT_RIGHT = 1.15  # a measurement over its prediction, which the margin covers
_WORTH_GROWING = 1.05
_NEARLY = 1.25  # a measurement also serves for inputs this much larger, such as a longer prompt
_RESIDENTS_KEPT = 0.75  # the share of the plan's device memory that is kept after running out
_SLOTS_KEPT = 0.5  # the same, if there were no residents to give up

Size = tuple[int, ...]
"""The number of elements of each input. In a sum, a large prompt embedding would hide that the latents have doubled."""


@dataclass
class _Call:
    entry: Hashable
    size: Size
    planned: int  # the plan's bytes on the device
    others: int  # the device memory in use that is not ours
    others_reserved: int | None  # the same in whole segments, if the call began with an empty cache
    peak_before: int
    running: bool = True


class DeviceBudget:
    """Tracks what the activations need. A call of a new kind or size is measured.

    Until then its prediction counts, and without one it runs without residents.
    For each call, call `adapt`, plan anew if that asks for it, then `begin` and `end`, and `ran_out` if memory ran out.
    """

    def __init__(self, memory: DeviceMemory, gauge: Gauge) -> None:
        self._memory = memory
        self._gauge = gauge
        self._peaks: dict[Hashable, dict[Size, int]] = {}  # entry point -> input size -> bytes
        self._ceilings: dict[Hashable, dict[Size, int]] = {}  # likewise, the limit after running out without residents
        self._unusable = 0  # memory that seemed free, and was not
        self._busy_needs: dict[Hashable, int] = {}
        self._call: _Call | None = None
        self._empties_cache = False
        self._held = 0  # our bytes on the device at the end of the last call
        self.limit = self.usable() // 2
        self.residents = False

    def adapt(
        self, entry: Hashable, size: Size, busy: bool, plan: Plan, predicted: int | None = None, at_least: bool = False
    ) -> bool:
        """Fit the limit to a call that is about to start. Returns whether a new plan is needed.

        Only the components that run most, the `busy` ones, raise the limit: the others would give the memory back
        before residents paid off.
        """
        if full := self._memory.is_full():
            self._memory.empty_cache()  # what has overflowed into system RAM must not count as available
        measured, usable, planned = self._estimate(entry, size), self.usable(), plan.device_bytes
        # A new plan reads the residents again, so a prediction that was about right stands.
        low = 0 if at_least or not predicted else predicted / 2
        stands = measured is None or (predicted and low <= measured <= predicted * _ABOUT_RIGHT)
        need = predicted if stands else measured
        ceilings = self._ceilings.get(entry, {}).items()
        ceiling = min((most for failed, most in ceilings if _covers(size, failed)), default=usable)
        slots = bytes_without_residents(plan, Tier.DEVICE)
        if need is None or (measured is None and (ceiling < usable or usable - need * ACTIVATION_MARGIN < slots)):
            limit, residents = min(usable // 2, ceiling), False
            changes = self.residents or (planned > limit and limit < self.limit)
        else:
            if busy:
                self._busy_needs[entry] = need
                need = max(self._busy_needs.values())
            # The margin is not worth reading blocks in parts, which a chunked block would have to keep anyway.
            least = min(slots, usable - need) if predicted else 0
            limit, residents = max(usable - int(need * ACTIVATION_MARGIN), least, 0), True
            grows = busy and (not self.residents or limit > self.limit * _WORTH_GROWING)
            changes = grows or (planned > limit and limit < self.limit)
        if changes:
            self.limit, self.residents = limit, residents
        self._empties_cache = changes or full or measured is None
        return changes

    def begin(self, entry: Hashable, size: Size, planned: int) -> bool:
        """Start measuring. Returns whether the allocator's cache was emptied; then allocate the plan's memory now."""
        memory, ours, others_reserved = self._memory, self._gauge.now, None
        if empties := self._empties_cache or ours < self._held:  # we hold less after a release
            # This returns dropped residents to the driver, so new ones split no segment that activations will need.
            memory.empty_cache()
            others_reserved = memory.reserved() - ours
        if self._estimate(entry, size) is None:
            memory.reset_peak()  # torch keeps one peak, so the user's own reading of it starts again too
        self._call = _Call(entry, size, planned, memory.allocated() - ours, others_reserved, memory.peak_allocated())
        return empties

    def end(self, finished: bool) -> None:
        """Stop measuring. A call that was not `finished` may have stopped before its peak, so it does not count."""
        call = self._call
        if call is None or not call.running:
            return
        call.running, self._held = False, self._gauge.now
        if not finished:
            return
        known, peak, ours = self._estimate(call.entry, call.size), self._memory.peak_allocated(), self._gauge.now
        seen = peak - call.others - ours if known is None or peak > call.peak_before else 0
        if call.others_reserved is not None:  # the segments show what fragmentation really costs
            seen = max(seen, int((self._memory.reserved() - call.others_reserved - ours) / ACTIVATION_MARGIN))
        if known is None or seen > known:
            self._peaks.setdefault(call.entry, {})[call.size] = max(seen, 0)

    def ran_out(self) -> bool:
        """Memory ran out in the last call, or after it. Returns whether the next such call will hold less."""
        call, self._call = self._call, None
        if call is None:
            return False
        self._peaks.pop(call.entry, None)
        if self.residents:  # by the measurements it should have fitted
            self._unusable += max(self.limit - int(call.planned * _RESIDENTS_KEPT), 0)
        else:
            self._ceilings.setdefault(call.entry, {})[call.size] = int(call.planned * _SLOTS_KEPT)
        return 0 < call.planned <= self.limit  # a plan above its limit is already the smallest that works

    def usable(self) -> int:
        """The bytes that the weights and the activations can take together."""
        margin = int(self._memory.total() * _DEVICE_MARGIN)
        return max(self._memory.available() + self._gauge.now - margin - self._unusable, 0)

    def _estimate(self, entry: Hashable, size: Size) -> int | None:
        """Estimate the peak from measured calls that were nearly as large, or larger. At worst it is quadratic."""
        peaks = self._peaks.get(entry, {})
        growths = ((_growth(known, size), peak) for known, peak in peaks.items() if len(known) == len(size))
        return min((int(peak * growth**2) for growth, peak in growths if growth <= _NEARLY), default=None)


def _covers(size: Size, other: Size) -> bool:
    """Whether a call of `size` needs at least about as much memory as one of the `other` size."""
    return len(size) == len(other) and _growth(size, other) <= _NEARLY


def _growth(old: Size, new: Size) -> float:
    return max([1.0, *(now / max(before, 1) for before, now in zip(old, new, strict=True))])
