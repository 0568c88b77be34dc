"""Check a run against its model's configs, and deal its outputs out to the ranks."""

from collections.abc import Sequence
from dataclasses import replace

from offload_disk.cli.checks import checked_offload_options, checked_recipe
from offload_disk.cli.notices import without_loading_bars
from offload_disk.cli.options import GenerationFlags, OffloadFlags, OutputFlags
from offload_disk.cli.run.ranks import Ranks, join_ranks
from offload_disk.cli.run.work import generate
from offload_disk.errors import OffloadError
from offload_disk.generation import outputs
from offload_disk.generation.arguments import Calls
from offload_disk.generation.outputs import Output
from offload_disk.generation.request import Request
from offload_disk.recipes.paths import expanded


def launch(request: Request, generation: GenerationFlags, saving: OutputFlags, offloading: OffloadFlags) -> None:
    is_from_file = bool(generation.prompts)
    trace = saving.trace and expanded(saving.trace)
    if trace is not None:
        outputs.check_trace(trace)
    with join_ranks() as ranks:
        if "random" in (generation.seed or "").lower():
            request = replace(request, seeds=ranks.gather(request.seeds)[0])  # each rank has drawn its own
            if ranks.rank == 0:
                print(f"Seed {','.join(map(str, request.seeds))}")
        offload_options = checked_offload_options(offloading, ranks.own_device(offloading.device))
        with without_loading_bars():
            recipe = checked_recipe(request, offload_options)
            calls = Calls(recipe, request)
            if is_from_file or (len(calls.jobs) > 1 and not request.is_grid):
                wanted = outputs.in_folder(calls, saving.output, request.is_grid, is_from_file)
                wanted = _unfinished(wanted, calls.count, ranks)
            else:
                wanted = [outputs.in_file(calls, saving.output, request.is_grid)]
            outcomes = ranks.gather(generate(calls, wanted[ranks.rank :: ranks.count], offload_options, trace, ranks))

    if ranks.rank == 0:
        for rank, (summary, _) in enumerate(outcomes):
            if summary is not None:
                print(f"\nRank {rank}\n{summary}" if ranks.count > 1 else f"\n{summary}")
        if errors := [error for outcome in outcomes for error in outcome.errors]:
            jobs = sum(len(output.jobs) for output in wanted)
            raise OffloadError(f"{len(errors)} of {jobs} generations failed. {errors[0]}")


def _unfinished(wanted: Sequence[Output], count: int, ranks: Ranks) -> list[Output]:
    """The same list on every rank, also where each machine sees only its own outputs."""
    seen_here = {index for index, output in enumerate(wanted) if output.is_finished(count)}
    finished = set().union(*ranks.gather(seen_here))
    if finished and ranks.rank == 0:
        is_by_prompt = len({output.jobs[0].number for output in wanted}) == len(wanted)
        print(f"{len(finished)} of {len(wanted)} {'prompts' if is_by_prompt else 'outputs'} are finished already.")
    return [output for index, output in enumerate(wanted) if index not in finished]
