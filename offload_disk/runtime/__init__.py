"""Bring a group in and let it go.

A weight's way in: `survey` finds it, `settle` gives it a place in the plan and a `stand_in`, `prefetcher` starts its
`route` in the predicted `order`, and around `forward` the `hooks` have `binding` put it in the module.
Its way back: the `stand_in` or the `binding` hands a written value to the `keeper`, which spills it.
"""

from offload_disk.runtime.component import Component
from offload_disk.runtime.schedule import Schedule
from offload_disk.runtime.settings import Budget, ComponentSettings, Settings
from offload_disk.runtime.stats import Stats

__all__ = ["Budget", "Component", "ComponentSettings", "Schedule", "Settings", "Stats"]
