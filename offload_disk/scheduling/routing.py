"""Attaches the savings to a model, and decides for each outermost call which of them apply."""

from functools import partial
from typing import Any

import torch

from offload_disk.plan import PlacedGroup, Plan
from offload_disk.runtime import Call, Need, OffloadedModel, Proceed, Stage
from offload_disk.scheduling import lockstep
from offload_disk.scheduling.encoders import EncoderResults
from offload_disk.scheduling.layers import LayerResults
from offload_disk.scheduling.model import Libraries, Savings, SharedModel
from offload_disk.scheduling.passes import Passes, Solo
from offload_disk.scheduling.read_ahead import ReadAhead
from offload_disk.scheduling.values import Arguments, arguments_of


class Router:
    """The runtime's `Extension` for one model. A new one replaces the model's last."""

    def __init__(self, offloaded: OffloadedModel, savings: Savings, libraries: Libraries) -> None:
        self.model = SharedModel(offloaded, savings, libraries)
        self.encoder_results = EncoderResults(self.model, self._spare_bytes)
        self.layer_results = LayerResults(self.model) if offloaded.settings.is_denoiser else None
        self._offloaded = offloaded
        self._read_ahead = ReadAhead(self.model, self._begins_last_step)
        self._has_run = False
        self._solo = Solo()
        self._passes = Passes(self.model, self._solo)
        offloaded.intercept(Stage.OUTSIDE, 0, self._route)
        offloaded.intercept(Stage.UNBOUND, 0, lockstep.before_binding)
        offloaded.intercept(Stage.BOUND, 0, lockstep.while_bound)
        if offloaded.settings.is_encoder:
            offloaded.intercept(Stage.UNBOUND, 2, self._encode, {""})
        offloaded.extend(self)

    @staticmethod
    def of(offloaded: OffloadedModel) -> "Router | None":
        return offloaded.extensions.get(Router)

    def plan_changed(self, plan: Plan, groups: list[PlacedGroup]) -> None:
        self.encoder_results.trim()
        self._read_ahead.plan_changed(groups)
        if self.layer_results is not None:
            self.layer_results.plan_changed(plan, groups)

    def compiled(self) -> None:
        self._has_run = True
        if self.layer_results is not None:
            self.layer_results.stop_for_compiler()

    def released(self) -> None:
        """Guessing starts anew, even if it was given up."""
        self._passes = Passes(self.model, self._solo)
        self._solo.rest()
        self.encoder_results.release()
        self.model.release()
        if self.layer_results is not None:
            self.layer_results.release()

    def _route(self, call: Call, proceed: Proceed) -> Any:
        model, settings, worker = self.model, self._offloaded.settings, lockstep.current_worker()
        self._has_run = True
        request, arguments = worker and worker.request, arguments_of(call.args, call.kwargs)
        if (settings.is_denoiser or settings.is_encoder) and not (call.path or torch.is_grad_enabled()):
            for router in self._neighbours():
                router._guess(arguments if router is self else {})
        if not settings.is_denoiser:
            for router in self._neighbours():
                router._passes.end_generation() if settings.is_encoder else router._passes.end_step()
        elif not torch.is_grad_enabled() and (self._offloaded.streams_weights or self._offloaded.reserved.layers):
            model.attributes()  # one look for all the savings, which is possible only before the call is open
            self._read_ahead.follow_caches()
        work = lockstep.Work(partial(proceed, *call.args, **call.kwargs), arguments)
        if call.path or not self._offloaded.streams_weights:
            return request.run_unshared(model, work) if request else work.run()
        run = partial((request or self._solo).run, model, work)
        if settings.is_encoder and model.savings.reuse_results:
            return self.encoder_results.call(arguments, lambda: run()[0])
        # A worker without a request is `on_done`, which calls the model while other requests are under way.
        may_guess = model.savings.share_passes and not torch.is_grad_enabled() and (request or worker is None)
        if settings.is_denoiser and may_guess:
            return (request.passes(model) if request else self._passes).call(proceed, arguments)
        return run()[0]

    def _encode(self, call: Call, proceed: Proceed) -> Any:
        """The encoder computes after all, so the denoisers will have a new prompt."""
        self._offloaded.expect(self._read_ahead.paths, Need.ALWAYS)
        denoisers = [(each, each.layer_results) for each in self._neighbours() if each.layer_results is not None]
        for at, (router, layer_results) in enumerate(denoisers):
            is_planned = router._has_run or self._offloaded.session.device_budget is None  # "auto" waits for its call
            need = Need.ALWAYS if is_planned else Need.UNKNOWN
            router._offloaded.expect(router._read_ahead.paths, need)
            layer_results.expect_new_conditions(need)
            if is_planned and not at:
                router._offloaded.fill(router._read_ahead.paths)
        return proceed(*call.args, **call.kwargs)

    def _begins_last_step(self) -> bool:
        """After it, an encoder that has kept a result may not be called again."""
        if is_last := self.layer_results is not None and self.layer_results.is_last_step:
            for router in self._neighbours():
                if router.encoder_results.cache.nbytes:
                    router._offloaded.expect(router._read_ahead.paths, Need.UNKNOWN)
        return is_last

    def _guess(self, arguments: Arguments) -> None:
        if self.layer_results is not None:
            self.layer_results.guess(arguments)
        elif self._offloaded.settings.is_encoder:
            self.encoder_results.guess()

    def _neighbours(self) -> list["Router"]:
        return list(filter(None, map(Router.of, self._offloaded.session.models)))

    def _spare_bytes(self) -> int | None:
        spare = self._offloaded.session.spare_host_bytes()
        others = (each.encoder_results.claimed_bytes for each in self._neighbours() if each is not self)
        return None if spare is None else spare - sum(others)
