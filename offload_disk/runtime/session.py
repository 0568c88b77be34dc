"""A session serves the models that share an engine, a ring and two budgets.

Invariant: only the session starts a change of the plan, under the session lock and while no call is running.
"""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from offload_disk.errors import Fallbacks, OffloadError
from offload_disk.interrupts import uninterrupted
from offload_disk.io import open_engine
from offload_disk.plan import BudgetError, PlacedGroup, Plan
from offload_disk.plan.activity import Activity
from offload_disk.runtime import process
from offload_disk.runtime.budgets import Budgets, Reservation, host_budget, host_left_for_weights, room_beside
from offload_disk.runtime.counters import Counters, profiled
from offload_disk.runtime.device_budget import DeviceBudget
from offload_disk.runtime.errors import DeviceMemoryError, GraphCaptureError
from offload_disk.runtime.execution.calls import Executor
from offload_disk.runtime.execution.inputs import tensors_in
from offload_disk.runtime.lock import lock_all
from offload_disk.runtime.model.component import Change, Component
from offload_disk.runtime.offloaded import OffloadedModel
from offload_disk.runtime.program import Program
from offload_disk.runtime.replan import Replan
from offload_disk.runtime.settings import ComponentSettings, SessionSettings
from offload_disk.runtime.transfer.fetcher import Fetcher
from offload_disk.runtime.weights import commits
from offload_disk.store import Store
from offload_disk.store.copies import CPU, normal_mode


class Session:
    def __init__(self, settings: SessionSettings, engine_path: Path | None) -> None:
        """The engine uses the tuning of the drive on which `engine_path` lies."""
        self.settings = settings
        self.fallbacks = Fallbacks()
        engine = open_engine(settings.io_backend, path=engine_path, fallbacks=self.fallbacks)
        self.fetcher = Fetcher(settings.device, engine, self.fallbacks, settings.pin_residents)
        self.lock, self.counters, self.prefetcher = self.fetcher.lock, self.fetcher.counters, self.fetcher.prefetcher
        self.executor = Executor(self.prefetcher, self.lock, self.counters, self)
        self.device_budget: DeviceBudget | None = None
        self.reservation = Reservation()  # for the activations of the next call
        self.closed = False
        self._engine_path = engine_path
        self._host_budget: int | None = None
        self._host_for_weights: int | None = None  # what the activations of the last call left of it, if less
        self._models: weakref.WeakKeyDictionary[OffloadedModel, None] = weakref.WeakKeyDictionary()
        self._stores: dict[Store, weakref.finalize[Any, Any]] = {}
        self._program = Program()
        self.step_plan: Plan | None = None  # the plan of the last denoiser call; the VAE may have had another since
        self._activity = Activity()
        self._planned_for: int | None = None  # the number of models in the program; None if that is out of date
        self._lost_in_fork = False
        process.add_session(self)

    @property
    def components(self) -> list[Component]:
        return [model.component for model in self._models]

    @property
    def models(self) -> list[OffloadedModel]:
        return list(self._models)

    def spare_host_bytes(self) -> int | None:
        return None if self._host_budget is None else self._host_budget - self._program.plan.host_bytes

    def room_for_activations(self) -> tuple[int, int]:
        """The bytes on the onload device, and those in RAM, that the weights can leave to a call."""
        counters, streams = self.counters, self.fetcher.streams
        usable = (self.device_budget or DeviceBudget(streams.memory, counters.device)).usable() if streams else None
        return room_beside(self._program.plan, self.settings, self._host_budget, usable, counters.host.now)

    def disk_bytes(self) -> tuple[int, int]:
        """The bytes that were read and written so far, by the transport and by the models' stores."""
        tallies: list[Counters | Store] = [self.counters, *self._stores]
        read = self.fetcher.engine.bytes_dropped + sum(each.bytes_read for each in tallies)
        return read, sum(each.bytes_written for each in tallies)

    # Models join and leave

    def configure(self, settings: SessionSettings, joining: Mapping[OffloadedModel, ComponentSettings]) -> None:
        """Plan anew with these settings and models. If that fails before a model is changed, nothing has changed."""
        others = {model.session for model in joining} - {self}
        with lock_all(session.lock for session in (self, *others)):
            for session in (self, *others):
                session._require_idle("enable offloading")
            if new_models := [model for model in joining if not model.component.offloaded]:
                process.collect_dropped_models()
            before = {model: (model.session, model.component.settings) for model in joining if model not in new_models}
            old = self.settings, self._host_budget, self.device_budget
            try:
                self._use_transport(settings)
                with uninterrupted():
                    for model, component_settings in joining.items():
                        self._admit(model, component_settings)
                self._resolve_budgets()
                self.update_plan()
            except BaseException:
                if not any(model.component.offloaded for model in new_models):  # or their next call finishes the plan
                    with uninterrupted():
                        for model in new_models:
                            self._forget(model)
                        for model, (session, component_settings) in before.items():
                            session._admit(model, component_settings)
                        self._use_transport(old[0])
                        self._host_budget, self.device_budget = old[1:]
                raise
            for session in others:
                session.close_if_empty()

    def remove(self, models: Sequence[OffloadedModel], restore: bool) -> None:
        with self.lock.take():
            self.release() if len(models) == len(self._models) else self._require_idle("close it")
            restored = [model.component.prepare_restore() if restore else None for model in models]
            with uninterrupted():
                for model in models:
                    self.lock.change(model.component.close, restored.pop(0))
                    model.hooks.close(remove=restore)
                    while model.extensions:
                        model.extensions.popitem()[1].released()
                    self._forget(model)
                self.close_if_empty()
            if not self.closed:
                self.update_plan(strict=False)

    def let_go(self, component: Component) -> None:
        self.remove([model for model in self._models if model.component is component], restore=True)

    def close_if_empty(self) -> None:
        if not self._models:
            self.closed = True
            self.fetcher.close()
            self._program = Program()
            process.remove_session(self)

    def release(self) -> None:
        with self.lock.take():
            self._require_idle("release it")
            if not self.closed:
                self._take_writes()
                for extension in [each for model in self._models for each in model.extensions.values()]:
                    extension.released()
                self.lock.change(self.fetcher.release)

    def _use_transport(self, settings: SessionSettings) -> None:
        engine = self.fetcher.engine
        with uninterrupted():
            if settings.io_backend not in (self.settings.io_backend, engine.name):
                engine = open_engine(settings.io_backend, path=self._engine_path, fallbacks=self.fallbacks)
            if engine is not self.fetcher.engine or settings.pin_residents != self.settings.pin_residents:
                self.fetcher.restart(engine, settings.pin_residents)
                for component in self.components:
                    component.table.join(self.fetcher)
            self.settings, self._planned_for = settings, None

    def _resolve_budgets(self) -> None:
        streams, counters = self.fetcher.streams, self.counters
        if self.settings.max_device_memory != "auto" or streams is None:
            self.device_budget = None
        elif self.device_budget is None:
            self.device_budget = DeviceBudget(streams.memory, counters.device)

        def held() -> int:
            joining = (component.take_inventory().parts for component in self.components if not component.parts)
            return counters.host.now + sum(part.nbytes for parts in joining for part in parts if part.takes_ram)

        has_disk_path = any(component.settings.disk_path for component in self.components)
        self._host_budget, self._host_for_weights = host_budget(self.settings, has_disk_path, held), None

    def _admit(self, model: OffloadedModel, settings: ComponentSettings) -> None:
        if model.session is not self:
            model.session._forget(model)
        model.session, model.hooks.executor = self, self.executor
        model.component.join(self.fetcher, settings)
        self._models[model], self._planned_for = None, None
        if (store := model.component.store) not in self._stores:
            self._stores[store] = weakref.finalize(model, _retire_store, self._stores, store, self.counters)
            self._stores[store].atexit = False

    def _forget(self, model: OffloadedModel) -> None:
        self._models.pop(model, None)
        if finalizer := self._stores.get(model.component.store):
            finalizer()
        self._planned_for = None

    def _require_idle(self, action: str) -> None:
        if self.lock.calls:
            raise OffloadError(f"The model is running. You can {action} only between calls.")

    # The plan

    def current_plan(self) -> Plan:
        with self.lock.take():
            if not self.lock.calls and not self.closed:
                for component in self.components:
                    component.table.note_change(moved=True)
                self.update_plan(strict=False)
            return self._program.plan

    def plan_of(self, model: OffloadedModel) -> tuple[Plan, list[PlacedGroup]]:
        """The plan as it was last made, and the model's groups in it."""
        table, plan = model.component.table, self._program.plan
        name = self._program.names.get(table.number)
        return plan, [placed for placed in plan.groups if placed.component == name]

    def invalidate_plan(self) -> None:
        """Plan anew before the next call."""
        self._planned_for = None

    def update_plan(self, strict: bool = True) -> None:
        """Plan anew if the models have changed. Unless it is `strict`, a lack of room causes only a warning."""
        with self.lock.take(), normal_mode(), ExitStack() as trees:
            for component in self.components:
                trees.enter_context(component.without_temporary_wrappers())
            try:
                self.lock.change(profiled, "plan", self._update_plan, strict)
            except BudgetError as error:
                if strict or not any([each.refuse_training(error) for each in self.components]):  # noqa: C419
                    raise
                self.lock.change(profiled, "plan", self._update_plan, strict)

    def _update_plan(self, strict: bool) -> None:
        models = list(self._models)
        self._take_writes()
        # Only the model that is being called has looked for changes, but a plan is made for all of them.
        changed = [m.component for m in models if m.component.may_have_changed or m.component.has_new_modules()]
        change = max((component.refresh() for component in changed), default=Change.NONE)
        if self._planned_for != len(models):
            change = Change.STRUCTURE
        if change is Change.NONE:
            return
        self._planned_for = None
        self.prefetcher.stop()
        replan = Replan((model.hooks for model in models), self.fetcher, self.settings, self._budgets(), strict)
        self._program = (replan.patch(self._program) if change is Change.VALUES else None) or replan.run(
            self._activity.favoured
        )
        self._planned_for = len(models)
        for model in models:
            for extension in model.extensions.values():
                extension.plan_changed(*self.plan_of(model))

    def _budgets(self) -> Budgets:
        host = self._host_for_weights or self._host_budget
        if auto := self.device_budget:
            return Budgets(auto.limit, host, auto.residents)
        device = self.settings.max_device_memory
        return Budgets(device if isinstance(device, int) else None, host)

    def _take_writes(self) -> None:
        for component in self.components:
            commits.take_writes(component.table)

    # Calls

    def check_usable(self, component: Component) -> None:
        if self._lost_in_fork:
            raise OffloadError(
                f"{component.settings.name} was offloaded for {self.settings.device} before a fork, and only the "
                "parent can use that device. Start processes with 'spawn', and offload in each."
            )
        component.require_open()

    def before_call(self, component: Component, path: str, inputs: Any) -> None:
        transport, budget = self.fetcher.transport, self.device_budget
        if self._program.by_key and transport.streams is not None and transport.streams.is_capturing():
            raise GraphCaptureError(
                f"{component.settings.name} is offloaded and cannot be captured in a CUDA graph: a replay would not "
                "bring its weights in. Call it outside the capture."
            )
        self.lock.change(self.fetcher.begin_call)
        self._take_writes()
        commits.end_exposures(component.table)
        name = self._program.names.get(component.table.number, "")
        if self._activity.see((name, path), self._program.plan):
            self._planned_for = None
        reserved, plan = self.reservation, self._program.plan
        self.reservation = reserved if reserved.lasts else Reservation()
        left = host_left_for_weights(plan, self.settings, self._host_budget, reserved)
        if left != self._host_for_weights and (
            component.settings.is_denoiser or plan.host_bytes > (left or plan.host_bytes)
        ):
            self._host_for_weights, self._planned_for = left, None
        if budget is not None:
            entry, size = (component.table.number, path), tuple(tensor.numel() for tensor in tensors_in(inputs))
            busy = component.settings.is_denoiser or not any(other.settings.is_denoiser for other in self.components)
            if budget.adapt(entry, size, busy, plan, reserved.device, reserved.lasts):
                self._planned_for = None
        if component.may_have_changed or self._planned_for != len(self._models):
            self.update_plan(strict=False)
        if component.settings.is_denoiser:
            self.step_plan = self._program.plan
        if budget is not None and budget.begin(entry, size, self._program.plan.device_bytes):
            self.lock.change(transport.allocate_planned)

    def note_compiled(self, component: Component) -> None:
        for model in self._models:
            for extension in model.extensions.values() if model.component is component else ():
                extension.compiled()

    def after_call(self, error: BaseException | None) -> None:
        if self.closed or isinstance(error, GraphCaptureError):
            return
        out_of_memory, budget = isinstance(error, torch.OutOfMemoryError), self.device_budget
        if budget is not None:
            budget.end(finished=error is None)
        holds_less = budget is not None and out_of_memory and budget.ran_out()
        held = self.counters.device.now
        if out_of_memory or isinstance(error, OffloadError | KeyboardInterrupt | SystemExit):
            self.lock.change(self.prefetcher.reset)  # the next call may never come, so keep no read and no slot
        if out_of_memory and not isinstance(error, DeviceMemoryError):
            raise DeviceMemoryError.of(self.settings.device, held, holds_less) from error

    def after_fork(self) -> None:
        self.lock.after_fork()
        self.executor.abandon()
        usable = self.settings.device == CPU and self.fetcher.streams is None
        self.fetcher.after_fork(usable)
        self._planned_for = None
        if not usable:
            self.closed = self._lost_in_fork = True
            for component in self.components:
                component.table.closed = True  # refuses every use, and touches no memory


def _retire_store(stores: dict[Store, Any], store: Store, counters: Counters) -> None:
    del stores[store]
    counters.bytes_read += store.bytes_read
    counters.bytes_written += store.bytes_written
