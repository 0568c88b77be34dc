"""LoRAs and their relatives: read any trainer's file, attach it to a model, and scale it."""

from offload_disk.adapters.loading import load_adapter
from offload_disk.adapters.scales import saved_scales, scales_of, set_scales

__all__ = ["load_adapter", "saved_scales", "scales_of", "set_scales"]
