"""`offload-disk bench`: the flags of the benchmarks."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from offload_disk.bench.choices import BUDGET_PERCENTS, CACHES, MODES
from offload_disk.bench.tokens import FEWEST, TOKEN_LIMIT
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
    """Time a step beside diffusers, accelerate and the disk's floor."""
    if context.invoked_subcommand:
        sources = map(context.get_parameter_source, context.params)
        if any(source and source.name == "COMMANDLINE" for source in sources):
            raise ArgumentError(f"Put the options after `{context.invoked_subcommand}`.")
        return
    from offload_disk.bench.runs import Run

    Run(model, small, device, repeats, folder, as_json).steps(tokens, modes, cache, starts)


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
    tokens: _Tokens = FEWEST,
    repeats: _Repeats = 3,
    folder: _Folder = None,
    as_json: _Json = False,
) -> None:
    """Time a step within several RAM budgets, beside the predicted time."""
    from offload_disk.bench.runs import Run

    Run(model, small, device, repeats, folder, as_json).budgets(percent or BUDGET_PERCENTS, tokens)


@app.command("generation")
def bench_generation(
    small: _Small = False,
    device: _Device = "cpu",
    tokens: _Tokens = 1,
    peers: Annotated[bool, typer.Option(help="Also run diffusers' and accelerate's disk offloading.")] = True,
    repeats: _Repeats = 3,
    folder: _Folder = None,
    as_json: _Json = False,
) -> None:
    """Time a whole guided generation from a cold start, beside the peers."""
    from offload_disk.bench.runs import Run

    Run("qwen-image", small, device, repeats, folder, as_json).generation(tokens, peers)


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
    from offload_disk.bench.runs import Run

    Run(f"{model}-denoiser", small, device, repeats, folder, as_json).savings(tokens, heavy_tokens)


@app.command("weights")
def bench_weights(
    small: _Small = False,
    device: _Device = "cpu",
    repeats: _Repeats = 3,
    folder: _Folder = None,
    as_json: _Json = False,
) -> None:
    """Measure spilling, updates, LoRA, load_state_dict and loading as bf16."""
    from offload_disk.bench.runs import Run

    Run("flux", small, device, repeats, folder, as_json).weights()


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

    compare_engines(folder, size, repeats, gds, as_json)
