"""Brings a group of weights in and lets it go. docs/architecture.md walks through the parts.

The layers above use `Session`, `OffloadedModel` and the interceptors that it takes.
"""

from offload_disk.runtime.execution.hooks import Wrapper
from offload_disk.runtime.execution.interception import Call, Proceed, Stage
from offload_disk.runtime.lock import Delegation, lock_all
from offload_disk.runtime.offloaded import OffloadedModel
from offload_disk.runtime.session import Session
from offload_disk.runtime.settings import Budget, ComponentSettings, Role, SessionSettings
from offload_disk.runtime.transfer.prefetcher import Need

__all__ = [
    "Budget",
    "Call",
    "ComponentSettings",
    "Delegation",
    "Need",
    "OffloadedModel",
    "Proceed",
    "Role",
    "Session",
    "SessionSettings",
    "Stage",
    "Wrapper",
    "lock_all",
]
