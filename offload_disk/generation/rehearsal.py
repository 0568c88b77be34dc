"""Try a run on a pipeline without weights, so that a mistake is refused before the first download or conversion."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from torch.nn.modules.module import register_module_forward_pre_hook

from offload_disk.api import dry_plan, resolve_device
from offload_disk.errors import ArgumentError, OffloadError
from offload_disk.generation.tasks import Task
from offload_disk.integrations.methods import intercepted
from offload_disk.plan import BudgetError
from offload_disk.recipes.loading import assemble
from offload_disk.recipes.recipe import Recipe
from offload_disk.recipes.skeletons import Skeleton, build_skeletons


class _Checked(BaseException):
    """Ends a trial call once the pipeline has seen its arguments."""


def empty_pipeline(recipe: Recipe, offload_options: dict[str, Any]) -> Any:
    """None if it cannot be made without weights. This also refuses a budget that is too small."""
    for part in recipe.parts:
        part.fetch_configs()
    with _ignoring_the_libraries():
        skeletons = build_skeletons(recipe)
        _check_budgets(skeletons, offload_options)
        if not recipe.pipeline.is_combined:  # making that would load the models of other repositories
            return assemble(recipe, {name: skeleton.module for name, skeleton in skeletons.items()})
    return None


def rehearse(task: Task, empty: Any) -> None:
    pipe = task.own_pipeline(empty)
    try_call = _refusal_of_blocks if task.calls.interface.is_modular else _refusal_of_check
    if (refusal := try_call(pipe, task.calls.keywords(task.job, pipe))) is not None:
        raise ArgumentError(f"{type(pipe).__name__} refuses these arguments: {refusal}")


@contextmanager
def _ignoring_the_libraries() -> Iterator[None]:
    """They may have trouble with empty models that they do not have with real ones. A missing package stays missing."""
    try:
        yield
    except OffloadError as error:
        if isinstance(error.__cause__, ImportError | None):
            raise


def _check_budgets(skeletons: Mapping[str, Skeleton], offload_options: dict[str, Any]) -> None:
    """What is not known is left out, so this errs towards letting a budget pass. Offloading checks it again."""
    models = {name: skeleton.module for name, skeleton in skeletons.items() if not skeleton.is_guessed}
    options: dict[str, Any] = offload_options | {"onload_device": str(resolve_device(offload_options["onload_device"]))}
    try:
        dry_plan(models, **options)
    except BudgetError as error:
        raise ArgumentError(f"{error} LoRAs and the files' padding can add to that.") from None


def _refusal_of_check(pipe: Any, keywords: dict[str, Any]) -> Exception | None:
    """Each classic pipeline passes its arguments to `check_inputs` in its own way."""
    if not hasattr(pipe, "check_inputs"):
        return None
    refusals: list[Exception] = []

    def check_and_stop(check: Any, /, *args: Any, **kwargs: Any) -> None:
        try:
            check(*args, **kwargs)
        except (ValueError, TypeError) as error:
            refusals.append(error)
        raise _Checked

    # Any other exception means that the pipeline has used its empty models before it checked anything.
    with intercepted(pipe, "check_inputs", check_and_stop), suppress(_Checked, Exception):
        pipe(**keywords)
    return next(iter(refusals), None)


def _refusal_of_blocks(pipe: Any, keywords: dict[str, Any]) -> Exception | None:
    """Each block checks its own inputs, so this runs those that come before the first model."""

    def stop(module: Any, inputs: Any) -> None:
        raise _Checked

    with register_module_forward_pre_hook(stop), suppress(_Checked, Exception):
        try:
            pipe(**keywords)
        except ValueError as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if frame.f_globals["__name__"].startswith("diffusers.modular_pipelines"):
                return error
    return None
