"""`offload-disk plan`, as far as it needs no heavy import."""

import json
import math
from typing import Annotated

import typer

from offload_disk.cli import options
from offload_disk.cli.options import GenerationFlags, ModelFlags, OffloadFlags, OutputFlags, with_flag_groups
from offload_disk.cli.request import read_request
from offload_disk.errors import ArgumentError

_timing = options.heading("Step time")


@with_flag_groups
def plan(
    model: Annotated[str, typer.Argument(help="A hub id, the folder of a pipeline or a model, or a single file.")],
    *,
    compute_seconds: Annotated[
        float | None, _timing("A step with all weights resident. Gives a prediction.", "SECONDS", min=0)
    ] = None,
    disk_speed: Annotated[str | None, _timing("Such as 3GB/s. Default: as tuned, else measured.", "SPEED")] = None,
    bus_speed: Annotated[str, _timing("From RAM to the device.", "SPEED")] = "12GB/s",
    card: Annotated[
        str | None, options.heading("Activations")("Say whether the job fits a card with so much VRAM: 8GB.", "SIZE")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every group.")] = False,
    loading: ModelFlags,
    offloading: OffloadFlags,
    generation: GenerationFlags,
    saving: OutputFlags,
) -> None:
    """Show where the weights would rest, what a step would cost and whether the activations fit.

    It loads no weights, and takes every flag of run.
    """
    if compute_seconds is not None and not math.isfinite(compute_seconds):
        raise ArgumentError(f"--compute-seconds {compute_seconds}: give a number of seconds.")
    request = read_request(model, generation, saving, loading, assume_prompt=True)

    from offload_disk.cli.plan.planning import make_report

    report = make_report(request, offloading, disk_speed, bus_speed, compute_seconds, card)
    print(json.dumps(report.as_json(), indent=2) if as_json else report)
