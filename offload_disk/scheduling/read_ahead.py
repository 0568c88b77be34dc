"""Tells the prefetcher what the order of earlier calls cannot: which blocks a cache may skip, and when a loop ends."""

from collections.abc import Callable, Sequence
from typing import Any

from offload_disk.plan import PlacedGroup, is_below
from offload_disk.runtime import Call, Need, Proceed, Stage
from offload_disk.scheduling.model import SharedModel


class ReadAhead:
    """For one model's groups, but for its reused layers. The blocks that a step cache may skip are not read until a
    pass enters the first of them."""

    def __init__(self, model: SharedModel, is_last_step: Callable[[], bool]) -> None:
        self.paths: list[str] = []  # of the groups' members
        self._model, self._offloaded = model, model.offloaded
        self._is_last_step = is_last_step
        self._cached: frozenset[str] | None = None  # the modules that a cache may skip
        self._certain: list[str] = []
        self._skippable: set[str] = set()
        self._is_undecided = False

    def plan_changed(self, groups: Sequence[PlacedGroup]) -> None:
        self.paths = [member.module for each in groups if not each.group.reused for member in each.group.members]
        if self._offloaded.settings.is_denoiser:
            self._cached = None
            self.follow_caches()

    def follow_caches(self) -> None:
        if (cached := self._model.caches.skippable) != self._cached:
            self._cached, self._skippable = cached, {path for path in self.paths if is_below(path, cached)}
            self._certain = [path for path in self.paths if path not in self._skippable]
            self._offloaded.intercept(Stage.UNBOUND, 2, self._intercept, {"", *self._skippable})

    def _intercept(self, call: Call, proceed: Proceed) -> Any:
        if not call.path:
            self._offloaded.fill(())
            self._offloaded.expect(self._skippable, Need.UNKNOWN)
            self._offloaded.expect(self._certain, Need.ONCE if self._is_last_step() else Need.ALWAYS)
            self._is_undecided = True
        elif self._is_undecided:
            self._is_undecided = False
            self._offloaded.expect(self._skippable, Need.ONCE)
        return proceed(*call.args, **call.kwargs)
