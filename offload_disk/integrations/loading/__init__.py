"""Load a model without holding it in RAM: its weights end as tensors that map a file."""

from offload_disk.integrations.loading.components import (
    EmptyComponent,
    empty_component,
    load_component,
    scheduler_for_file,
    single_file_shapes,
)
from offload_disk.integrations.loading.loaders import casts_left_out, low_memory_loading

__all__ = [
    "EmptyComponent",
    "casts_left_out",
    "empty_component",
    "load_component",
    "low_memory_loading",
    "scheduler_for_file",
    "single_file_shapes",
]
