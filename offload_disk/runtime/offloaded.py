"""What the runtime offers to the layers above it, for one model."""

import sys
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import nn

from offload_disk.errors import Fallbacks
from offload_disk.plan import PlacedGroup, Plan, Reused, Tier
from offload_disk.runtime.budgets import Reservation
from offload_disk.runtime.counters import Counters
from offload_disk.runtime.execution.hooks import Hooks
from offload_disk.runtime.execution.interception import Interception, Interceptor, Stage
from offload_disk.runtime.lock import SessionLock
from offload_disk.runtime.model import versions
from offload_disk.runtime.model.component import Component
from offload_disk.runtime.model.inventory import Part
from offload_disk.runtime.settings import ComponentSettings, Conventions
from offload_disk.runtime.transfer.prefetcher import Need
from offload_disk.runtime.transfer.streams import StreamDevice

if TYPE_CHECKING:
    from offload_disk.runtime.session import Session


class Extension(Protocol):
    """State that a higher layer keeps for a model. Its methods are called with the session lock held."""

    def plan_changed(self, plan: Plan, groups: list[PlacedGroup]) -> None:
        """`groups` are this model's."""

    def released(self) -> None:
        """Give back all memory and threads."""

    def compiled(self) -> None:
        """The model is called under `torch.compile`, so no interceptor runs."""


class OffloadedModel:
    """A model's place in its session. The model keeps it alive through its hooks, and the session does not.

    Whoever calls a method holds the session lock, as an interceptor and an extension always do.
    """

    def __init__(
        self, module: nn.Module, settings: ComponentSettings, session: "Session", conventions: Conventions
    ) -> None:
        self.session = session
        self.module = module
        self.component = Component(module, settings, conventions, session.fetcher)
        self.hooks = Hooks(self.component, session.executor, self)
        self.extensions: dict[type, Any] = {}  # each is an `Extension`, under its class
        self.calls_that_fit = sys.maxsize  # how many like the last have room for their activations side by side
        self.handle: Any = None  # the API's handle for this model alone
        self.pipelines: weakref.WeakSet[Any] = weakref.WeakSet()  # the handles of pipelines that hold it

    @staticmethod
    def of(module: nn.Module) -> "OffloadedModel | None":
        hooks = Hooks.of(module)
        return None if hooks is None else hooks.owner

    @property
    def closed(self) -> bool:
        return self.component.table.closed

    @property
    def settings(self) -> ComponentSettings:
        return self.component.settings

    @property
    def device(self) -> torch.device:
        return self.session.settings.device

    @property
    def streams(self) -> StreamDevice | None:
        """None where the host computes, or waits for each kernel."""
        return self.session.fetcher.streams

    @property
    def counters(self) -> Counters:
        return self.session.counters

    @property
    def lock(self) -> SessionLock:
        return self.session.lock

    @property
    def fallbacks(self) -> Fallbacks:
        return self.session.fallbacks

    @property
    def is_running(self) -> bool:
        """Whether a call into any model of its session is open."""
        return bool(self.lock.calls)

    @property
    def streams_weights(self) -> bool:
        """Whether each call reads or copies some weights."""
        return self.hooks.transfers_weights

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.component.parts)

    @property
    def may_have_changed(self) -> bool:
        """Whether its weights may no longer be as the plan knows them."""
        return self.component.may_have_changed

    def wrapper_tensors(self) -> list[Any]:
        """Its quantized weights that are made of inner tensors."""
        return [holder.get(key) for holder, key in self.component.inventory.wrappers]

    def extend(self, extension: Extension) -> None:
        """Add the extension in place of an earlier one of its class, and tell it the present plan."""
        if (earlier := self.extensions.get(type(extension))) is not None:
            earlier.released()
        self.extensions[type(extension)] = extension
        extension.plan_changed(*self.session.plan_of(self))

    def announce(self, inputs: Any) -> None:
        """The next call will share its read with others. These are the inputs of all, for the device's budget."""
        self.session.executor.next_inputs = inputs

    def intercept(
        self, stage: Stage, order: int, interceptor: Interceptor, paths: Collection[str] | None = None
    ) -> None:
        """Intercept the calls of these modules, or of all that are hooked. Replaces what had this stage and order."""
        self.hooks.intercept(stage, order, Interception(interceptor, paths))

    def intercept_method(self, name: str, interceptor: Callable[..., Any] | None) -> None:
        """Call `interceptor(method, *args, **kwargs)` for a method such as `decode`, without the session lock."""
        self.hooks.intercept_method(name, interceptor)

    def version(self, path: str = "") -> versions.Version | None:
        """The version of the model's weights, or of one of its `separable_layers`. None while it is unknown."""
        return versions.of_layer(self.component, path) if path else versions.of_model(self.component)

    # Memory for activations

    @property
    def calls_together(self) -> int:
        """How many calls have been announced to enter together."""
        return len(self.session.executor.next_inputs or [None])

    @property
    def has_device_residents(self) -> bool:
        plan, _ = self.session.plan_of(self)
        return any(placed.tier is Tier.DEVICE for placed in plan.groups)

    def room_for_activations(self) -> tuple[int, int]:
        """The bytes on the onload device, and those in RAM, that the weights can leave to a call."""
        return self.session.room_for_activations()

    def reserve_activations(self, device: int | None, host: int) -> None:
        """Have the residents leave these bytes to the next call. None for a peak that is not known."""
        self.session.reservation = Reservation(device, host)

    @contextmanager
    def lasting_reservation(self) -> Iterator[None]:
        """What was reserved for the next call holds for all calls inside."""
        self.session.reservation = self.session.reservation._replace(lasts=True)
        try:
            yield
        finally:
            self.session.reservation = Reservation()

    def empty_cache(self) -> None:
        if self.streams is not None:
            self.streams.memory.empty_cache()

    # Layers that are groups of their own, so that a call can do without them

    @property
    def separable_layers(self) -> Mapping[str, Sequence[Part]]:
        """The tensors of each layer that a plan can give a group of its own, by path."""
        return self.component.separable_layers

    @property
    def reserved(self) -> Reused:
        """What `reserve` has asked for, less what a plan has refused."""
        return self.component.reused

    def reserve(self, reused: Reused) -> None:
        """Have the next plan give these layers groups of their own, and leave room for their results."""
        self.component.reused = reused
        self.session.invalidate_plan()

    def expect(self, paths: Iterable[str], need: Need) -> None:
        """Say whether the coming calls of these modules will need their groups, which are only then read ahead."""
        self.lock.change(self.session.prefetcher.expect, map(self._key, paths), need)

    def fill(self, paths: Iterable[str]) -> None:
        """Read the residents among these modules' groups while other models compute."""
        self.session.prefetcher.fill(map(self._key, paths))

    def skip(self, path: str) -> None:
        """Record a call of this module that did not need its group."""
        self.lock.change(self.session.prefetcher.skip, self._key(path))

    def _key(self, path: str) -> Hashable:
        return self.component.table.number, path
