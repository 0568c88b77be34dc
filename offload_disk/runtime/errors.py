"""The errors of a call that concern the device."""

import torch

from offload_disk.errors import OffloadError
from offload_disk.plan import format_size


class DeviceMemoryError(OffloadError, torch.OutOfMemoryError):
    """The device ran out of memory inside an offloaded model. Handlers of torch's error catch it too."""

    holds_less = False  # whether the next call will hold fewer weights, so that a retry is worthwhile

    @classmethod
    def of(cls, device: torch.device, held: int, holds_less: bool) -> "DeviceMemoryError":
        advice = "Lower max_device_memory or max_activation_memory, or use a smaller size."
        if holds_less:
            advice = 'With max_device_memory="auto" the next call holds less, so try again.'
        error = cls(f"{device} ran out of memory while it held {format_size(held)} of weights. {advice}")
        error.holds_less = holds_less
        return error


class GraphCaptureError(OffloadError):
    """The call was refused before it began. Nothing is cleaned up: waiting for the device would break the capture."""
