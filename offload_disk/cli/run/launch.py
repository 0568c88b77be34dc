"""Check a run against its model's configs, and deal its outputs out to the ranks."""

import warnings
from collections.abc import Sequence
from typing import Any

from offload_disk.api import check_options, resolve_device
from offload_disk.cli.notices import warn_of_missing_bf16, without_loading_bars
from offload_disk.cli.options import OffloadFlags, OutputFlags
from offload_disk.cli.request import Request
from offload_disk.cli.run import outputs
from offload_disk.cli.run.arguments import Calls
from offload_disk.cli.run.generation import Settings, generate
from offload_disk.cli.run.outputs import Output
from offload_disk.cli.run.ranks import Ranks, join_ranks
from offload_disk.errors import OffloadError, OffloadWarning
from offload_disk.recipes.failures import check_name
from offload_disk.recipes.paths import expanded
from offload_disk.recipes.recipe import resolve
from offload_disk.store import check_folder


def launch(request: Request, saving: OutputFlags, offloading: OffloadFlags) -> None:
    trace = saving.trace and expanded(saving.trace)
    if trace is not None:
        outputs.check_trace(trace)
    with join_ranks() as ranks:
        offload_options = _offload_options(offloading, ranks)
        with without_loading_bars():
            recipe = resolve(request.choices)
            device = resolve_device(offload_options["onload_device"])
            warn_of_missing_bf16(device, [recipe.dtype_of(part.name) for part in recipe.models])
            components = {*recipe.checkpoint.components, *(part.name for part in recipe.parts)}
            for name in offloading.excluded:
                check_name(name, components, "--exclude-modules: the pipeline has no component")
            calls = Calls(recipe, request)
            if request.is_from_file or (len(calls.jobs) > 1 and not saving.grid):
                wanted = _unfinished(outputs.in_folder(calls, saving.output, saving.grid), calls.count, ranks)
            else:
                wanted = [outputs.in_file(calls, saving.output, saving.grid)]
            settings = Settings(calls, offload_options, trace)
            outcomes = ranks.gather(generate(settings, wanted[ranks.rank :: ranks.count], ranks))

    if ranks.rank == 0:
        for rank, (summary, _) in enumerate(outcomes):
            if summary is not None:
                print(f"\nRank {rank}\n{summary}" if ranks.count > 1 else f"\n{summary}")
        if errors := [error for outcome in outcomes for error in outcome.errors]:
            jobs = sum(len(output.jobs) for output in wanted)
            raise OffloadError(f"{len(errors)} of {jobs} generations failed. {errors[0]}")


def _offload_options(flags: OffloadFlags, ranks: Ranks) -> dict[str, Any]:
    options = flags.keywords() | {
        "onload_device": ranks.own_device(flags.device),
        "offload_to_disk_path": flags.offload_to_disk_path and check_folder(flags.offload_to_disk_path),
    }
    check_options(**options)
    if flags.max_device_memory.lower() != "auto" and resolve_device(options["onload_device"]).type == "cpu":
        message = "This run computes on the CPU, so --max-device-memory is not used. --max-host-memory limits RAM."
        warnings.warn(message, OffloadWarning, stacklevel=1)
    return options


def _unfinished(wanted: Sequence[Output], count: int, ranks: Ranks) -> list[Output]:
    """The same list on every rank, also where each machine sees only its own outputs."""
    seen_here = {index for index, output in enumerate(wanted) if output.is_finished(count)}
    finished = set().union(*ranks.gather(seen_here))
    if finished and ranks.rank == 0:
        is_by_prompt = len({output.jobs[0].number for output in wanted}) == len(wanted)
        print(f"{len(finished)} of {len(wanted)} {'prompts' if is_by_prompt else 'outputs'} are finished already.")
    return [output for index, output in enumerate(wanted) if index not in finished]
