"""How much of a device's memory is available, according to the driver and torch's caching allocator.

The allocator takes *segments* from the driver and splits them into tensors. It can give a segment back only when all of
it is free, and does so only when the driver refuses more. On Windows and WSL2 the driver does not refuse: it overflows
into system RAM, which is many times slower. So the cache has to be emptied by hand.
"""

from typing import Any

import torch

_FULL = 0.01  # of the total: with less than this free, memory may have overflowed into system RAM


class DeviceMemory:
    """`module` is the device's `torch.cuda`-shaped module."""

    def __init__(self, device: torch.device, module: Any) -> None:
        self._device = device
        self._module = module
        self._earlier_peak = 0

    def allocated(self) -> int:
        return int(self._module.memory_allocated(self._device))

    def reserved(self) -> int:
        return int(self._module.memory_reserved(self._device))

    def peak_allocated(self) -> int:
        """The most bytes in tensors since `reset_peak`."""
        return int(self._module.max_memory_allocated(self._device))

    def peak_reserved(self) -> int:
        """The most that torch has taken from the driver, also before `reset_peak`."""
        return max(self._earlier_peak, int(self._module.max_memory_reserved(self._device)))

    def reset_peak(self) -> None:
        self._earlier_peak = self.peak_reserved()
        self._module.reset_peak_memory_stats(self._device)

    def empty_cache(self) -> None:
        """This waits for the device, so it must not be called in a steady step."""
        self._module.empty_cache()

    def total(self) -> int:
        return self._from_driver()[1]

    def is_full(self) -> bool:
        free, total = self._from_driver()
        return free < total * _FULL

    def available(self) -> int:
        """The bytes that new tensors of any size can take: what is free, and the cached segments that are whole."""
        free, total = self._from_driver()
        reserved = self.reserved()
        split = self._module.memory_stats(self._device).get("inactive_split_bytes.all.current", 0)
        whole = reserved - self.allocated() - split
        fraction = getattr(self._module, "get_per_process_memory_fraction", None)  # older XPU versions lack it
        allowed = int(total * fraction(self._device)) if fraction else total
        return max(int(min(free, allowed - reserved) + whole), 0)

    def _from_driver(self) -> tuple[int, int]:
        try:
            free, total = self._module.mem_get_info(self._device)
        except RuntimeError:  # some Intel cards do not tell what is free
            total = self._module.get_device_properties(self._device).total_memory
            free = max(total - self.reserved(), 0)
        return int(free), int(total)
