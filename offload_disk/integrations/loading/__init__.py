"""Load a model without holding it in RAM: its weights end as plain tensors that map a file."""

from offload_disk.integrations.loading.loaders import low_memory_loading

__all__ = ["low_memory_loading"]
