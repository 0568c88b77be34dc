"""Brings a group of weights in and lets it go. docs/architecture.md walks through the parts.

The layers above use `Session`, `OffloadedModel` and the interceptors that it takes.
"""

from offload_disk.runtime.execution.hooks import Wrapper
from offload_disk.runtime.execution.interception import Call, Proceed, Stage
from offload_disk.runtime.offloaded import OffloadedModel
from offload_disk.runtime.session import Session
from offload_disk.runtime.settings import Budget, ComponentSettings, Role, SessionSettings
from offload_disk.runtime.turn import Baton, take_all

__all__ = [
    "Baton",
    "Budget",
    "Call",
    "ComponentSettings",
    "OffloadedModel",
    "Proceed",
    "Role",
    "Session",
    "SessionSettings",
    "Stage",
    "Wrapper",
    "take_all",
]
