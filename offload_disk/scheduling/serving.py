"""Runs the next request of a queue: alone, or as the first of a batch that shares its reads."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from offload_disk.errors import OffloadError
from offload_disk.runtime import OffloadedModel, lock_all
from offload_disk.scheduling.batch import Batch, explain, outcome_of
from offload_disk.scheduling.batch_size import Together
from offload_disk.scheduling.lockstep import Stopped, current_worker, stop_signal
from offload_disk.scheduling.model import INTERCEPTED, SharedModel
from offload_disk.scheduling.requests import Request, RequestQueue
from offload_disk.scheduling.routing import Router


def serve_next(queue: RequestQueue, offloaded: Sequence[OffloadedModel], together: Together) -> None:
    """Returns when no request is running. The queue must have one.

    The last requests hear of their outcomes only once the setting is undone and the global generators are restored:
    whoever waits for them may change either at once.
    """
    last: list[tuple[Request, Any]] = []
    try:
        with lock_all(model.lock for model in offloaded), ExitStack() as setting:
            last = _run(queue, offloaded, together, setting)
    finally:
        for request, outcome in last:
            request.finish(outcome)


def _run(
    queue: RequestQueue, offloaded: Sequence[OffloadedModel], together: Together, setting: ExitStack
) -> list[tuple[Request, Any]]:
    first = queue.peek()
    assert first is not None
    routers = (Router.of(model) for model in offloaded if model.settings.is_denoiser or model.settings.is_encoder)
    models = [router.model for router in routers if router is not None]
    try:
        setting.enter_context(first.apply_setting())
    except Exception as error:
        return [(queue.take(), error)]
    if _would_gain(models, together) and (queue.is_open or len(queue) > 1):
        if current_worker() is not None or any(model.is_running for model in offloaded):
            raise OffloadError("The model is running. You can call run_many only between calls.")
        if (reason := first.why_alone if first.why_alone is not None else _why_alone(models, first)) is None:
            queue.bring_forward(first.setting)
            return Batch(models, queue, first.setting, together).run()
        if reason and len(queue) > 1:
            explain(models[0], reason)
    return [(first, _run_alone(queue.take()))]


def _would_gain(models: Sequence[SharedModel], together: Together) -> bool:
    denoisers = [model for model in models if model.offloaded.settings.is_denoiser and together == "auto"]
    return together != 1 and any(model.offloaded.streams_weights for model in denoisers or models)


def _why_alone(models: Sequence[SharedModel], request: Request) -> str | None:
    """A denoiser's foreign code may keep state from one step to the next."""
    for model in models:
        if model.offloaded.settings.is_denoiser and (reason := model.why_not_interleaved()):
            return f"{model.name} cannot be shared: {reason}"
    return INTERCEPTED if request.modes.intercepted else None


def _run_alone(request: Request) -> Any:
    token = stop_signal.set(request.stop)
    try:
        return request.run(False)
    except (Exception, Stopped) as error:
        if isinstance(error, Stopped) and not request.stop.is_set():  # an enclosing request is being stopped
            raise
        return outcome_of(error)
    finally:
        stop_signal.reset(token)
