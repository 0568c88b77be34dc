"""What "auto" means: the RAM that is available, and the device memory that the activations leave."""

import os
from collections.abc import Hashable
from dataclasses import dataclass

from offload_disk.io import available_memory
from offload_disk.runtime.device import StreamDevice
from offload_disk.runtime.stats import Gauge

_HOST_SHARE = 0.8  # the rest is for the outputs, other programs and the page cache
_CPU_SHARE = 0.6  # when the activations are in RAM too
_DEVICE_MARGIN = 0.05  # of the total, for fragmentation and workspaces outside torch's allocator
_ACTIVATION_MARGIN = 1.25
_WORTH_GROWING = 1.05
_NEARLY = 1.25  # a longer prompt, say

Size = tuple[int, ...]
"""The elements of each input. In a sum, a prompt's embedding would hide that the latents have doubled."""


def spare_host_memory(held: int, on_cpu: bool) -> int:
    """This rank's share of the machine's RAM. `held` is what the weights take of it already."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    share = available_memory() / max(int(ranks) if ranks.isdecimal() else 1, 1)
    return int((share + held) * (_CPU_SHARE if on_cpu else _HOST_SHARE))


@dataclass
class _Measurement:
    entry: Hashable
    size: Size
    others: int  # the device memory in use that is not ours
    peak_before: int


class DeviceBudget:
    """Follows the activations' needs. A call of a new kind or size runs without residents, and is measured."""

    def __init__(self, device: StreamDevice, gauge: Gauge) -> None:
        self._device = device
        self._gauge = gauge
        self._peaks: dict[Hashable, dict[Size, int]] = {}  # entry point -> input size -> bytes
        self._busy_needs: dict[Hashable, int] = {}
        self._measurement: _Measurement | None = None
        self.limit = self._usable() // 2
        self.residents = False

    def adapt(self, entry: Hashable, size: Size, busy: bool, planned: int) -> bool:
        """Fit the limit to a call that is about to start. Returns whether a new plan is needed.

        Only the components that run most, the `busy` ones, raise the limit: the others would give the memory back
        before residents paid off.
        """
        need, usable = self._estimate(entry, size), self._usable()
        if need is None:
            limit, residents = usable // 2, False
            changes = self.residents or (planned > limit and limit < self.limit)
        else:
            if busy:
                self._busy_needs[entry] = need
                need = max(self._busy_needs.values())
            limit, residents = max(usable - int(need * _ACTIVATION_MARGIN), 0), True
            grows = busy and (not self.residents or limit > self.limit * _WORTH_GROWING)
            changes = grows or (planned > limit and limit < self.limit)
        if changes:
            self.limit, self.residents = limit, residents
        return changes

    def begin(self, entry: Hashable, size: Size) -> None:
        if self._estimate(entry, size) is None:
            self._device.reset_peak()  # torch keeps one peak, so the user's own reading of it starts again too
        others = self._device.allocated() - self._gauge.now
        self._measurement = _Measurement(entry, size, others, self._device.peak_allocated())

    def end(self, failed: bool) -> None:
        measurement, self._measurement = self._measurement, None
        if measurement is None:
            return
        entry, size, peak = measurement.entry, measurement.size, self._device.peak_allocated()
        if failed:
            self._peaks.pop(entry, None)
        elif (known := self._estimate(entry, size)) is None or peak > measurement.peak_before:
            seen = max(peak - measurement.others - self._gauge.now, known or 0)
            self._peaks.setdefault(entry, {})[size] = seen

    def _usable(self) -> int:
        free, total = self._device.free_and_total()
        return max(free + self._gauge.now - int(total * _DEVICE_MARGIN), 0)

    def _estimate(self, entry: Hashable, size: Size) -> int | None:
        """From the measured calls that were no smaller, or nearly. Attention grows with the square at worst."""
        peaks = self._peaks.get(entry, {})
        growths = ((_growth(known, size), peak) for known, peak in peaks.items() if len(known) == len(size))
        return min((int(peak * growth**2) for growth, peak in growths if growth <= _NEARLY), default=None)


def _growth(old: Size, new: Size) -> float:
    return max([1.0, *(now / max(before, 1) for before, now in zip(old, new, strict=True))])
