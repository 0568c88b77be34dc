"""`offload-disk bench`: speed and memory on this machine, each figure beside its target."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Literal

import torch
import typer

from offload_disk.cli.bench import io, machine
from offload_disk.cli.bench.budgets import compare_budgets
from offload_disk.cli.bench.checkpoint import provide_checkpoint
from offload_disk.cli.bench.models import MODELS, Model
from offload_disk.cli.bench.modes import RESIDENT
from offload_disk.cli.bench.report import Report
from offload_disk.cli.bench.steps import FLOOR, MODES, OFFLOADING, compare_steps
from offload_disk.cli.bench.tokens import FEWEST, parse_loads
from offload_disk.cli.bench.weights import measure_weights
from offload_disk.cli.bench.worker import Setup
from offload_disk.errors import ArgumentError, OffloadError
from offload_disk.io import home_folder
from offload_disk.store import check_folder

_CACHES = ("cold", "warm")
_BUDGETS = (5, 25, 50, 60, 75, 110)

_Model = Annotated[
    Literal["flux", "unet", "pipeline"],
    typer.Option(help="A Flux transformer, an SDXL-shaped UNet, or a pipeline of T5, a denoiser and a VAE."),
]
_Small = Annotated[bool, typer.Option("--small", help="A narrow model, for a quick look. Too small to meet targets.")]
_Device = Annotated[str, typer.Option(help="Where to compute: cpu, cuda, cuda:1, xpu.")]
_Repeats = Annotated[int, typer.Option(min=1, help="Rounds. Each gives one sample of every case.")]
_Folder = Annotated[
    Path | None,
    typer.Option(
        help="A folder on the drive to measure. The checkpoint stays there for the next run.",
        show_default="a temporary one in the cache folder",
    ),
]
_Json = Annotated[bool, typer.Option("--json", help="Print JSON, and move the tables to standard error.")]

app = typer.Typer(name="bench", add_completion=False)


@app.callback(invoke_without_command=True)
def bench(
    context: typer.Context,
    model: _Model = "flux",
    small: _Small = False,
    device: _Device = "cpu",
    tokens: Annotated[
        list[str] | None,
        typer.Option(
            help="Image tokens in a step; repeatable. 2x means as many as make compute take twice as long as the disk.",
            show_default="8, 1x and 2.5x",
        ),
    ] = None,
    modes: Annotated[
        str, typer.Option(help=f"Any of {', '.join(MODES)}, with commas between them.", show_default="all")
    ] = ",".join(MODES),
    cache: Annotated[str, typer.Option(help="The state of the page cache: cold, warm, or cold,warm.")] = ",".join(
        _CACHES
    ),
    repeats: _Repeats = 3,
    starts: Annotated[int, typer.Option(min=1, help="Cold starts to time, of offload-disk and of diffusers.")] = 1,
    folder: _Folder = None,
    as_json: _Json = False,
) -> None:
    """Time a step beside diffusers, accelerate, resident weights and the disk's floor."""
    if context.invoked_subcommand:
        sources = map(context.get_parameter_source, context.params)
        if any(source and source.name == "COMMANDLINE" for source in sources):
            raise ArgumentError(f"Put the options after `{context.invoked_subcommand}`.")
        return
    chosen, caches = _choose("--modes", modes, MODES), _choose("--cache", cache, _CACHES)
    has_limits = {FLOOR, RESIDENT.name} <= chosen
    loads = parse_loads(tokens or ([str(FEWEST), "1x", "2.5x"] if has_limits else [str(FEWEST)]))
    if loads.multiples and not has_limits:
        raise ArgumentError(f"--tokens as a multiple of the floor needs {FLOOR} and {RESIDENT.name} among the --modes.")
    copies = sum(mode.is_peer and mode.name in chosen for mode in OFFLOADING)
    with _run("steps", MODELS[model](small), device, repeats, folder, copies, as_json) as (setup, report):
        compare_steps(setup, report, chosen, loads, caches, starts)


@app.command("budgets")
def bench_budgets(
    model: _Model = "flux",
    small: _Small = False,
    device: _Device = "cpu",
    percent: Annotated[
        list[int] | None,
        typer.Option(
            min=1,
            help="A RAM budget, in percent of the model; repeatable. Above 100 it holds every weight.",
            show_default=", ".join(map(str, _BUDGETS)),
        ),
    ] = None,
    tokens: Annotated[int, typer.Option(min=1, help="Image tokens in a step.")] = FEWEST,
    repeats: _Repeats = 3,
    folder: _Folder = None,
    as_json: _Json = False,
) -> None:
    """Time a step within several RAM budgets, beside the predicted time."""
    with _run("budgets", MODELS[model](small), device, repeats, folder, 0, as_json) as (setup, report):
        compare_budgets(setup, report, percent or _BUDGETS, setup.model.fit(tokens))


@app.command("weights")
def bench_weights(
    small: _Small = False,
    device: _Device = "cpu",
    repeats: _Repeats = 3,
    folder: _Folder = None,
    as_json: _Json = False,
) -> None:
    """Measure spilling, updates, LoRA, load_state_dict and loading as bf16."""
    with _run("weights", MODELS["flux"](small), device, repeats, folder, 2, as_json) as (setup, report):
        measure_weights(setup, report)


app.command()(io.io)


@contextmanager
def _run(
    benchmark: str, model: Model, device_name: str, repeats: int, folder: Path | None, copies: int, as_json: bool
) -> Iterator[tuple[Setup, Report]]:
    """Provide the checkpoint and a scratch folder with room for `copies` of it. Afterwards print the report."""
    if sys.platform != "linux":
        raise OffloadError("This benchmark needs Linux, to empty the page cache. `offload-disk bench io` runs here.")
    device = _parse_device(device_name)
    with ExitStack() as stack:
        parent = check_folder(folder or home_folder()).resolve()
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent, prefix="bench-")))
        checkpoint = provide_checkpoint(model, parent if folder else scratch, copies)
        setup = Setup(model, device, checkpoint, scratch, repeats)
        about = {"name": model.name, "small": model.small, "bytes": setup.model_bytes}
        report = Report(benchmark, about, machine.describe(scratch, device))
        yield setup, report
    report.show(stderr=as_json)
    if as_json:
        print(report.as_json())
    if report.same_bits is False:
        raise OffloadError("The offloaded model's output differs from the plain model's. Please report this.")


def _choose(option: str, value: str, known: Sequence[str]) -> set[str]:
    chosen = {name.strip() for name in value.split(",")}
    if unknown := chosen - set(known):
        raise ArgumentError(f"{option} takes any of {','.join(known)}, not {min(unknown)!r}.")
    return chosen


def _parse_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ArgumentError(f"--device takes a name such as cpu, cuda or cuda:1, not {name!r}.") from None
    if device.type != "cpu":
        present = torch.accelerator.current_accelerator(check_available=True)
        if present is None or present.type != device.type or (device.index or 0) >= torch.accelerator.device_count():
            raise ArgumentError(f"This machine has no device {name}. Use --device {present or 'cpu'}.")
    return device
