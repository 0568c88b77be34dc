"""Group offloading for diffusers: the same bits as the plain model, streamed from disk while it computes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from offload_disk.errors import OffloadError

if TYPE_CHECKING:
    from offload_disk.api import Offload, enable_group_offload, install, low_memory_loading, offload_of, uninstall

__all__ = [
    "Offload",
    "OffloadError",
    "enable_group_offload",
    "install",
    "low_memory_loading",
    "offload_of",
    "uninstall",
]


def __getattr__(name: str) -> Any:
    # The runtime imports torch's compiler, which `offload_disk.io` and most commands can do without.
    if name in __all__:
        return getattr(import_module("offload_disk.api"), name)
    raise AttributeError(f"module 'offload_disk' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
