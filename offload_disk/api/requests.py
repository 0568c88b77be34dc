"""Turns calls of a pipeline into the scheduler's requests, each with state of its own."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from offload_disk.adapters import saved_scales
from offload_disk.errors import ArgumentError, OffloadError
from offload_disk.integrations.chunking import has_step_cache
from offload_disk.integrations.pipelines import (
    copy_for_a_call,
    driven_by,
    models_of,
    reset_step_caches,
    role_of,
    why_not_copied,
)
from offload_disk.integrations.progress import one_bar
from offload_disk.integrations.purity import foreign_code, is_call_cache
from offload_disk.runtime import OffloadedModel, Role
from offload_disk.runtime.lock import lock_all
from offload_disk.scheduling import Request, RequestQueue, Together, serve_next
from offload_disk.scheduling.lockstep import current_worker
from offload_disk.scheduling.modes import Modes
from offload_disk.scheduling.values import copied, flatten

Task = Callable[[Any], Any]
"""Takes the pipeline, or a copy of its own while it runs beside others. It may be started more than once."""
OnDone = Callable[[int, Any], None]
"""Gets a call's index, and its result or its exception."""


class CallsFailedError(OffloadError):
    """`results` has each call's result, or its exception."""

    def __init__(self, results: list[Any]) -> None:
        failed = [index for index, result in enumerate(results) if isinstance(result, Exception)]
        first = results[failed[0]]
        super().__init__(
            f"{len(failed)} of {len(results)} calls failed, and this error's `results` has the outcome of each. "
            f"calls[{failed[0]}] raised {type(first).__name__}: {first}"
        )
        self.results = results
        self.__cause__ = first

    def __reduce__(self) -> Any:
        return type(self), (self.results,)


def run_many(target: Any, calls: Iterable[Any], together: Together, on_done: OnDone | None) -> list[Any]:
    check_together(together)
    if isinstance(calls, Mapping | str) or not isinstance(calls, Iterable):
        raise ArgumentError(f"run_many takes a list with a dict of keywords for each call, not {type(calls).__name__}.")
    calls = list(calls)
    for index, call in enumerate(calls):
        check_call(call, f"calls[{index}]")
    results: list[Any] = [None] * len(calls)

    def note(index: int, outcome: Any) -> None:
        results[index] = outcome
        if on_done is not None:
            on_done(index, outcome)

    uses = Counter(key for call in calls for key in stateful_arguments(call))
    for_all = why_all_alone(target)
    reasons = [why_alone(call, together, uses.__getitem__) or for_all for call in calls]
    with one_bar(target, len(calls)):
        _serve(target, list(zip(map(task_of, calls), reasons, strict=True)), together, note, seeded=False)
    if on_done is None and any(isinstance(result, Exception) for result in results):
        raise CallsFailedError(results)
    return results


def run_tasks(target: Any, tasks: Sequence[Task], together: Together, on_done: OnDone, seeded: bool = False) -> None:
    """`run_many` for the package's own code. Tasks that are `seeded` begin by seeding torch's global generators."""
    reason = why_all_alone(target)
    _serve(target, [(task, reason) for task in tasks], together, on_done, seeded)


def _serve(
    target: Any, tasks: Sequence[tuple[Task, str | None]], together: Together, on_done: OnDone, seeded: bool
) -> None:
    queue, models = RequestQueue(is_open=False), offloaded_models(target)
    modes = Modes.now(models[0].device, models[0].streams) if models else Modes.now(torch.device("cpu"), None)
    for index, (task, reason) in enumerate(tasks):
        queue.put(Request(partial(start, target, task), partial(on_done, index), modes, reason, seeded))
    with lock_all(model.session.lock for model in models):
        while queue:
            serve_next(queue, models, together)


def offloaded_models(target: Any) -> list[OffloadedModel]:
    models = filter(None, map(OffloadedModel.of, models_of(target).values()))
    return [model for model in dict.fromkeys(models) if not model.closed]


def check_together(together: Any) -> None:
    if together != "auto" and (type(together) is not int or together < 1):
        raise ArgumentError(f'together must be "auto" or a number of calls from 1 up, not {together!r}.')


def check_call(call: Any, name: str) -> None:
    if not isinstance(call, Mapping):
        raise ArgumentError(f'{name} must be a dict of keywords, such as {{"prompt": ...}}, not {call!r}.')


def stateful_arguments(call: Mapping[str, Any]) -> set[int]:
    """The `id` of each generator and cache. Calls that have one in common depend on their order."""
    return {id(leaf) for leaf in flatten(dict(call))[0] if isinstance(leaf, torch.Generator) or is_call_cache(leaf)}


def has_callbacks(call: Mapping[str, Any]) -> bool:
    return any(map(callable, flatten(dict(call))[0]))


def why_alone(call: Mapping[str, Any], together: Together, uses: Callable[[int], int]) -> str | None:
    """`uses` tells how many calls have each of the `stateful_arguments`."""
    if any(uses(key) > 1 for key in stateful_arguments(call)):
        return "two of them have the same generator or cache"
    if together == "auto" and has_callbacks(call):
        return "they have callbacks (give together a number if those keep no state from call to call)"
    return None


def why_all_alone(target: Any) -> str | None:
    """The scheduler sees only offloaded models, so what the others keep from step to step is not kept apart."""
    for name, model in models_of(target).items():
        if OffloadedModel.of(model) is not None:
            continue
        if has_step_cache(model):
            return f"{name} has a step cache and is not offloaded"
        if role_of(model, name) is Role.DENOISER and (reason := foreign_code(model)):
            return f"{name} may keep state: {reason}"
    return why_not_copied(target)


def task_of(call: Mapping[str, Any]) -> Task:
    """Pipelines write to the dicts and lists among their arguments, so each start beside others gets copies."""
    call, states = dict(call), dict[torch.Generator, torch.Tensor]()  # as they were when the call was first started

    def run(target: Any) -> Any:
        for generator in filter(_is_own_generator, flatten(call)[0]):
            generator.set_state(states.setdefault(generator, generator.get_state()))
        has_scale = any(isinstance(value, Mapping) and "scale" in value for value in call.values())
        with _scales_kept_on_failure(target) if has_scale else nullcontext():
            return target(**(call if current_worker() is None else copied(call)))

    return run


def _is_own_generator(item: Any) -> bool:
    """The global generators, which `torch.manual_seed` returns, are rewound by the scheduler."""
    if not isinstance(item, torch.Generator) or item is torch.default_generator:
        return False
    return all(item is not each for each in getattr(torch.get_device_module(item.device), "default_generators", ()))


@contextmanager
def _scales_kept_on_failure(target: Any) -> Iterator[None]:
    """`encode_prompt` multiplies the encoders' LoRA layers by the call's `scale`, and divides only if it finishes."""
    restore = saved_scales(target)
    try:
        yield
    except BaseException:
        restore()
        raise


def start(target: Any, task: Task, on_a_copy: bool) -> Any:
    own = copy_for_a_call(target) if on_a_copy else target
    vae = models_of(target).get("vae")
    dtype = getattr(vae, "dtype", None)
    try:
        reset_step_caches(target)  # so each request starts with an empty one, alone as beside others
        with driven_by(own):
            return task(own)
    except BaseException:
        reset_step_caches(target)  # which a pipeline does only when it finishes
        if vae is not None and dtype is not None and vae.dtype != dtype:  # SDXL widens it for the length of a decode
            vae.to(dtype=dtype)
        raise
