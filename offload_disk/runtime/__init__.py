"""Brings a group of weights in and lets it go. docs/architecture.md walks through the parts.

The layers above use `Session`, `OffloadedModel` and the interceptors that it takes.
"""

from offload_disk.runtime.execution.interception import Call, Proceed, Stage
from offload_disk.runtime.offloaded import OffloadedModel
from offload_disk.runtime.session import Session
from offload_disk.runtime.settings import Budget, ComponentSettings, SessionSettings
from offload_disk.runtime.stats import Stats

__all__ = [
    "Budget",
    "Call",
    "ComponentSettings",
    "OffloadedModel",
    "Proceed",
    "Session",
    "SessionSettings",
    "Stage",
    "Stats",
]
