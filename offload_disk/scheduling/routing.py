"""Attaches the savings to a model, and decides for each outermost call which of them apply."""

from functools import partial
from typing import Any

import torch

from offload_disk.plan import PlacedGroup, Plan
from offload_disk.runtime import Call, OffloadedModel, Proceed, Stage
from offload_disk.scheduling import lockstep
from offload_disk.scheduling.encoders import EncoderResults
from offload_disk.scheduling.layers import LayerResults
from offload_disk.scheduling.model import Libraries, Savings, SharedModel
from offload_disk.scheduling.passes import Passes, Solo, Work
from offload_disk.scheduling.values import arguments_of


class Router:
    """The runtime's `Extension` for one model. A new one replaces the model's last."""

    def __init__(self, offloaded: OffloadedModel, savings: Savings, libraries: Libraries) -> None:
        self.model = SharedModel(offloaded, savings, libraries)
        self.encoder_results = EncoderResults(self.model, self._spare_bytes)
        self.layer_results = LayerResults(self.model) if offloaded.settings.is_denoiser else None
        self._offloaded = offloaded
        self._solo = Solo()
        self._passes = Passes(self.model, self._solo)
        offloaded.intercept(Stage.OUTSIDE, 0, self._route)
        offloaded.intercept(Stage.UNBOUND, 0, lockstep.before_binding)
        offloaded.intercept(Stage.BOUND, 0, lockstep.while_bound)
        offloaded.extend(self)

    @staticmethod
    def of(offloaded: OffloadedModel) -> "Router | None":
        return offloaded.extensions.get(Router)

    def plan_changed(self, plan: Plan, groups: list[PlacedGroup]) -> None:
        self.encoder_results.trim()
        if self.layer_results is not None:
            self.layer_results.plan_changed(plan, groups)

    def compiled(self) -> None:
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
        if not settings.is_denoiser:
            for router in self._neighbours():
                router._passes.end_generation() if settings.is_encoder else router._passes.end_step()
        elif self.layer_results is not None and self.layer_results.checks_later:
            model.why_not_pure()  # it can look at the model only before the call is open
        request, arguments = worker and worker.request, arguments_of(call.args, call.kwargs)
        work = Work(partial(proceed, *call.args, **call.kwargs), arguments)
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

    def _neighbours(self) -> list["Router"]:
        return list(filter(None, map(Router.of, self._offloaded.session.models)))

    def _spare_bytes(self) -> int | None:
        spare = self._offloaded.session.spare_host_bytes()
        return None if spare is None else spare - sum(each.encoder_results.cache.nbytes for each in self._neighbours())
