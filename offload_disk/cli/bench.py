"""`offload-disk bench`: the flags of the benchmarks."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from offload_disk.bench.choices import BUDGET_PERCENTS, CACHES, FEWEST_TOKENS, MODES, TOKEN_LIMIT, parse_step_choices
from offload_disk.errors import ArgumentError

_Model = Annotated[
    Literal["flux", "flux-bf16", "unet", "pipeline"],
    typer.Option(help="A Flux transformer in fp32 or bf16, an SDXL-shaped UNet, or T5, a denoiser and a VAE."),
]
_Small = Annotated[bool, typer.Option("--small", help="A narrow model, for a quick look. Too small to meet targets.")]
_Device = Annotated[str, typer.Option(help="Where to compute: cpu, cuda, cuda:1, xpu.")]
_Repeats = Annotated[int, typer.Option(min=1, max=1000, help="Rounds. Each gives one sample of every case.")]
_Tokens = Annotated[int, typer.Option(min=1, max=TOKEN_LIMIT, help="Image tokens in a step.")]
_Folder = Annotated[
    Path | None,
    typer.Option(
        help="A folder on the drive to measure. The checkpoint stays there for the next run.",
        show_default="a temporary one in the cache folder",
    ),
]
_Peers = Annotated[bool, typer.Option(help="Also run the other offloaders that can run here.")]
_Json = Annotated[bool, typer.Option("--json", help="Print JSON, and move the tables to standard error.")]

app = typer.Typer(name="bench", add_completion=False, rich_markup_mode=None)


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
        CACHES
    ),
    repeats: _Repeats = 3,
    starts: Annotated[
        int, typer.Option(min=1, max=1000, help="Cold starts to time, of offload-disk and of diffusers.")
    ] = 1,
    folder: _Folder = None,
    as_json: _Json = False,
) -> None:
    """Time a step beside the peers and the disk's floor."""
    if context.invoked_subcommand:
        sources = map(context.get_parameter_source, context.params)
        if any(source and source.name == "COMMANDLINE" for source in sources):
            raise ArgumentError(f"Put the options after `{context.invoked_subcommand}`.")
        return
    choices = parse_step_choices(model, modes, cache, tokens)
    from offload_disk.bench.models import MODELS
    from offload_disk.bench.runs import Run
    from offload_disk.bench.steps import compare_steps

    copies = len(choices.modes & {"accelerate", "diffusers", "offload-disk-compressed"})
    Run(small, device, repeats, folder, as_json).measure("steps", MODELS[model], copies, compare_steps, choices, starts)


@app.command("budgets")
def bench_budgets(
    model: _Model = "flux",
    small: _Small = False,
    device: _Device = "cpu",
    percent: Annotated[
        list[int] | None,
        typer.Option(
            min=1,
            max=1000,
            help="A RAM budget, in percent of the model; repeatable. Above 100 it holds every weight.",
            show_default=", ".join(map(str, BUDGET_PERCENTS)),
        ),
    ] = None,
    tokens: _Tokens = FEWEST_TOKENS,
    repeats: _Repeats = 3,
    folder: _Folder = None,
    as_json: _Json = False,
) -> None:
    """Time a step within several RAM budgets, beside the predicted time."""
    from offload_disk.bench.budgets import compare_budgets
    from offload_disk.bench.models import MODELS
    from offload_disk.bench.runs import Run

    run = Run(small, device, repeats, folder, as_json)
    run.measure("budgets", MODELS[model], 0, compare_budgets, percent or BUDGET_PERCENTS, tokens)


@app.command("generation")
def bench_generation(
    real: Annotated[
        Literal["flux", "wan", "qwen-image"] | None,
        typer.Option(help="This architecture at its published size, as on 8 GB of VRAM and 16 GB of RAM."),
    ] = None,
    small: _Small = False,
    device: Annotated[str | None, typer.Option(help="Where to compute.", show_default="cpu; with --real, cuda")] = None,
    tokens: Annotated[
        int | None,
        typer.Option(min=1, max=TOKEN_LIMIT, help="Image tokens in a step.", show_default="1; with --real, its own"),
    ] = None,
    peers: _Peers = True,
    repeats: _Repeats = 3,
    folder: _Folder = None,
    as_json: _Json = False,
) -> None:
    """Time a whole generation from a cold start, beside the peers."""
    from offload_disk.bench.generations import compare_generations
    from offload_disk.bench.models import MODELS
    from offload_disk.bench.pictures import compare_real, real_model
    from offload_disk.bench.runs import Run

    run = Run(small, device or ("cuda" if real and not small else "cpu"), repeats, folder, as_json)
    if real:
        run.measure("real", real_model(real, small, run.device), int(peers), compare_real, tokens, peers)
    else:
        run.measure("generation", MODELS["qwen-image"], 2, compare_generations, tokens or 1, peers)


@app.command("pictures")
def bench_pictures(
    small: _Small = False,
    tokens: _Tokens = 16,
    peers: _Peers = True,
    repeats: _Repeats = 3,
    folder: _Folder = None,
    as_json: _Json = False,
) -> None:
    """Count and time four-step pictures on the CPU: the first, one for a new prompt, and one for a new seed."""
    from offload_disk.bench.pictures import NARROW_FLUX, compare_pictures
    from offload_disk.bench.runs import Run

    run = Run(small, "cpu", repeats, folder, as_json)
    run.measure("pictures", NARROW_FLUX, int(peers), compare_pictures, tokens, peers)


@app.command("savings")
def bench_savings(
    model: Annotated[Literal["qwen-image", "flux", "wan"], typer.Option(help="The denoiser's class.")] = "qwen-image",
    small: _Small = False,
    device: _Device = "cpu",
    tokens: _Tokens = 1,
    heavy_tokens: Annotated[
        int,
        typer.Option(
            min=0, max=TOKEN_LIMIT, help="Also time a compute-bound generation of so many tokens, and a resident one."
        ),
    ] = 0,
    repeats: _Repeats = 3,
    folder: _Folder = None,
    as_json: _Json = False,
) -> None:
    """Measure what reusing results and sharing reads save in a generation."""
    from offload_disk.bench.generations import compare_savings
    from offload_disk.bench.models import MODELS
    from offload_disk.bench.runs import Run

    run = Run(small, device, repeats, folder, as_json)
    run.measure("savings", MODELS[f"{model}-denoiser"], 1, compare_savings, tokens, heavy_tokens)


@app.command("accelerators")
def bench_accelerators(small: _Small = False, folder: _Folder = None, as_json: _Json = False) -> None:
    """Count a guided step's reads with compiled blocks, a step cache and a declared attention processor."""
    from offload_disk.bench.accelerators import MODEL, compare_accelerators
    from offload_disk.bench.runs import Run

    Run(small, "cpu", 1, folder, as_json).measure("accelerators", MODEL, 0, compare_accelerators)


@app.command("weights")
def bench_weights(
    small: _Small = False,
    device: _Device = "cpu",
    repeats: _Repeats = 3,
    folder: _Folder = None,
    as_json: _Json = False,
) -> None:
    """Measure spilling, updates, LoRA, load_state_dict and loading as bf16."""
    from offload_disk.bench.models import MODELS
    from offload_disk.bench.runs import Run
    from offload_disk.bench.weights import measure_weights

    Run(small, device, repeats, folder, as_json).measure("weights", MODELS["flux"], 2, measure_weights)


@app.command("activations")
def bench_activations(
    small: Annotated[bool, typer.Option("--small", help="One case of each kind, for a quick look.")] = False,
    repeats: _Repeats = 3,
    folder: _Folder = None,
    as_json: _Json = False,
) -> None:
    """Count the peaks of activations at real sizes, and run narrow models whole and in chunks."""
    from offload_disk.bench.activations import measure_activations
    from offload_disk.bench.runs import Run

    with Run(small, "cpu", repeats, folder, as_json).reporting("activations", "Activations") as (scratch, report):
        measure_activations(scratch, report, small, repeats)


@app.command("io")
def bench_io(
    folder: Annotated[
        Path | None, typer.Option(help="A folder on the drive to measure.", show_default="the cache folder")
    ] = None,
    size: Annotated[str, typer.Option(help="The size of the scratch file, which each case passes over once.")] = "1GiB",
    repeats: _Repeats = 3,
    gds: Annotated[bool, typer.Option("--gds", help="Also read into GPU memory with the gds engine.")] = False,
    as_json: _Json = False,
) -> None:
    """Compare the I/O engines and buffers. Also fio and DeepSpeed, where they are installed."""
    from offload_disk.bench.io import compare_engines
    from offload_disk.bench.runs import Run

    run = Run(False, "cpu", repeats, folder, as_json)
    with run.reporting("io", "A scratch file", portable=True) as (scratch, report):
        compare_engines(scratch, report, size, repeats, gds)
