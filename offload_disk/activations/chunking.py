"""Attaches the chunking of activations to an offloaded model."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import nn

from offload_disk.activations import autoencoders
from offload_disk.activations.budget import ActivationBudget, Libraries
from offload_disk.activations.choosing import Method
from offload_disk.activations.fakes import ACCELERATOR, HOST
from offload_disk.activations.shared_context import uncompiled
from offload_disk.activations.tokens.calls import blocks_of
from offload_disk.activations.tokens.deferral import Deferral, current
from offload_disk.activations.tokens.prediction import method_for
from offload_disk.activations.tokens.sweeps import Chunks
from offload_disk.plan import PlacedGroup, Plan
from offload_disk.runtime import Budget, Call, OffloadedModel, Proceed, Stage

_BEFORE_SCHEDULING, _INSIDE_SCHEDULING = -10, 10

_chosen: ContextVar[tuple[nn.Module, Chunks] | None] = ContextVar("chosen", default=None)
"""The module that this thread is about to call in chunks."""


class Chunking:
    """The runtime's `Extension` for one model. A new one replaces the model's last."""

    def __init__(self, offloaded: OffloadedModel, budget: Budget, libraries: Libraries) -> None:
        self.budget = ActivationBudget(offloaded, budget, libraries)
        self._offloaded, self._libraries = offloaded, libraries
        self._device = HOST if offloaded.streams is None else ACCELERATOR
        self._is_hooked = False
        paths = () if budget is None or autoencoders.entry_points(offloaded.module) else None
        offloaded.intercept(Stage.OUTSIDE, _BEFORE_SCHEDULING, self._before_routing, paths)
        offloaded.intercept(Stage.OUTSIDE, _INSIDE_SCHEDULING, self._outermost, paths)
        autoencoders.MethodsInStrips(offloaded, None if budget is None else self.budget, self._device)
        offloaded.extend(self)

    @staticmethod
    def of(offloaded: OffloadedModel) -> "Chunking | None":
        return offloaded.extensions.get(Chunking)

    def plan_changed(self, plan: Plan, groups: list[PlacedGroup]) -> None:
        """A block that is read in parts keeps a copy of each part until it has been computed."""
        inside = {path: 0 for path, _ in blocks_of(self._offloaded.module)}
        for group in (placed.group for placed in groups if not placed.group.reused):
            block = group.members[0].module.rpartition(".")[0]
            while block and block not in inside:
                block = block.rpartition(".")[0]
            if block:
                inside[block] += group.nbytes
        self.budget.copied_weights = max(inside.values(), default=0)

    def released(self) -> None:
        """The next call finds other memory free."""
        self.budget.forget()

    def compiled(self) -> None:
        pass

    def _method(self, call: Call) -> Method | None:
        """None while gradients are recorded."""
        if torch.is_grad_enabled() and any(each.requires_grad for each in call.module.parameters()):
            return None
        return method_for(call.module, self._device)

    def _before_routing(self, call: Call, proceed: Proceed) -> Any:
        if self._offloaded.settings.is_denoiser and (method := self._method(call)):
            self.budget.choice(call.path, method, call.args, call.kwargs)
        return proceed(*call.args, **call.kwargs)

    def _outermost(self, call: Call, proceed: Proceed) -> Any:
        if (method := self._method(call)) is None:
            return proceed(*call.args, **call.kwargs)
        return self.budget.call(call.path, method, partial(self._run, call, proceed), call.args, call.kwargs)

    def _run(self, call: Call, proceed: Proceed, chunks: Chunks | None, args: Sequence[Any], kwargs: Any) -> Any:
        if chunks is None:
            return proceed(*args, **kwargs)
        self._hook_blocks(is_predictable=not self.budget.last[call.path].why_unknown)
        token = _chosen.set((call.module, chunks))
        try:
            with uncompiled, self._libraries.attention_backends:
                return proceed(*args, **kwargs)
        finally:
            _chosen.reset(token)

    def _hook_blocks(self, is_predictable: bool) -> None:
        """Only now, so that a model whose calls all fit runs through none of these."""
        if self._is_hooked:
            return
        self._is_hooked, model, intercept = True, self._offloaded.module, self._offloaded.intercept
        intercept(Stage.BOUND, _INSIDE_SCHEDULING, self._while_bound)
        intercept(
            Stage.BOUND, _INSIDE_SCHEDULING + 1, partial(_through, Deferral.run_block), dict(blocks_of(model)).keys()
        )
        # A prediction that succeeds shows that no processor hands its tensors to a kernel outside torch.
        foreign = {path for path, module in model.named_modules() if self._libraries.has_foreign_processor(module)}
        intercept(
            Stage.BOUND,
            _INSIDE_SCHEDULING + 2,
            partial(_through, Deferral.run_whole),
            () if is_predictable else foreign,
        )

    def _while_bound(self, call: Call, proceed: Proceed) -> Any:
        if (chosen := _chosen.get()) and chosen[0] is call.module and current.get() is None:
            return Deferral(chosen[1], self._count).run(proceed, call.args, call.kwargs)
        return _through(Deferral.run_layer, call, proceed) if call.has_group else proceed(*call.args, **call.kwargs)

    def _count(self) -> None:
        self._offloaded.counters.chunked_calls += 1


def _through(method: Any, call: Call, proceed: Proceed) -> Any:
    deferral = current.get()
    return method(deferral, proceed, call.args, call.kwargs) if deferral else proceed(*call.args, **call.kwargs)
