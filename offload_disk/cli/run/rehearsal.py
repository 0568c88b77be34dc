"""Try a run on a pipeline without weights, so that a mistake is refused before the first conversion."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from offload_disk.api import dry_plan, resolve_device
from offload_disk.cli.headers import Files
from offload_disk.cli.run.decoding import check_tiling
from offload_disk.cli.run.pipelines import Recipe
from offload_disk.cli.skeletons import Skeleton, build_skeletons
from offload_disk.errors import ArgumentError
from offload_disk.plan import BudgetError


class _Checked(Exception):
    """Ends a trial call once the pipeline has seen its arguments."""


def rehearse(
    recipe: Recipe, files: Files, keywords: dict[str, Any], offload_options: dict[str, Any], vae_tiling: bool
) -> None:
    try:
        # Without fp8, which a run turns on only after offloading.
        skeletons = build_skeletons(files, recipe.variant, recipe.dtypes, fp8=False)
        skeletons = {name: skeleton for name, skeleton in skeletons.items() if name in recipe.expected}
        pipe = recipe.pipeline_class.from_pretrained(files.folder, **{n: s.module for n, s in skeletons.items()})
    except Exception:  # this serves early errors only: the real load either works or reports what is wrong
        return
    if vae_tiling:
        check_tiling(pipe)
    _check_budgets(skeletons, offload_options)
    _check_inputs(pipe, keywords)


def _check_budgets(skeletons: Mapping[str, Skeleton], offload_options: dict[str, Any]) -> None:
    """What is not known is left out, so this errs towards letting a budget pass. Offloading checks it again."""
    models = {name: skeleton.module for name, skeleton in skeletons.items() if not skeleton.quantized}
    try:
        dry_plan(models, **offload_options | {"onload_device": str(resolve_device(offload_options["onload_device"]))})
    except BudgetError as error:
        raise ArgumentError(f"{error} LoRAs and the files' padding can add to that.") from None


def _check_inputs(pipe: Any, keywords: dict[str, Any]) -> None:
    """Have the pipeline refuse now what it would refuse after loading. Each passes `check_inputs` its own way."""
    check = getattr(pipe, "check_inputs", None)
    if check is None:
        return
    refusals = []

    def check_and_stop(*args: Any, **kwargs: Any) -> None:
        try:
            check(*args, **kwargs)
        except (ValueError, TypeError) as error:
            refusals.append(error)
        raise _Checked

    pipe.check_inputs = check_and_stop
    with suppress(Exception):  # `_Checked`, or the pipeline has used its empty models before it checked anything
        pipe(**keywords)
    if refusals:
        raise ArgumentError(f"{type(pipe).__name__} refuses these arguments: {refusals[0]}")
