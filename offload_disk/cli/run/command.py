"""The flags of `run`, and the checks that need no weights: first those that need no import of diffusers either."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from offload_disk.api import check_options, resolve_device
from offload_disk.cli import options
from offload_disk.cli.checkpoints import check_fp8, denoisers, find_checkpoint
from offload_disk.cli.options import model_option, offload_option
from offload_disk.cli.paths import expanded
from offload_disk.cli.run import arguments, outputs, pipelines
from offload_disk.cli.run.generation import Settings, generate
from offload_disk.cli.run.loras import parse_lora
from offload_disk.cli.run.outputs import Job
from offload_disk.cli.run.prompts import read_prompts
from offload_disk.cli.run.ranks import Ranks, join_ranks
from offload_disk.errors import ArgumentError, OffloadWarning
from offload_disk.store import check_folder


def _input(help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Generation", **more)


def _output(help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Output", **more)


def run(
    model: Annotated[str, typer.Argument(help="A hub id, a pipeline's folder or a single-file checkpoint.")],
    prompt: Annotated[str | None, _input("What to generate.", "--prompt", "-p", metavar="TEXT")] = None,
    prompts: Annotated[
        Path | None, _input("A file with one prompt on each line. A rerun skips finished outputs.", metavar="FILE")
    ] = None,
    negative_prompt: Annotated[str | None, _input("What to steer away from.", metavar="TEXT")] = None,
    image: Annotated[Path | None, _input("The image to start from.", metavar="FILE")] = None,
    guidance: Annotated[float | None, _input("The guidance scale.", metavar="SCALE")] = None,
    steps: Annotated[int | None, _input("Denoising steps.", metavar="N", min=1)] = None,
    size: Annotated[str | None, _input("In pixels, such as 832x480.", metavar="WIDTHxHEIGHT")] = None,
    frames: Annotated[int | None, _input("The length of a video.", metavar="N", min=1)] = None,
    count: Annotated[int | None, _input("Results for each prompt, made as one batch.", metavar="N", min=1)] = None,
    seed: Annotated[int, _input("Seeds the noise of each prompt.", metavar="N")] = 0,
    args: Annotated[str | None, _input("Any other arguments of the pipeline.", metavar="JSON")] = None,
    vae_tiling: Annotated[bool, _input("Decode in tiles, which needs less memory.", "--vae-tiling")] = False,
    output: Annotated[
        Path | None,
        _output("A file (output.png, output.mp4), or with --prompts a folder (outputs).", "--output", "-o"),
    ] = None,
    fps: Annotated[int | None, _output("Frames per second. Default: the pipeline's, else 16.", min=1)] = None,
    grid: Annotated[bool, _output("Save the results of one prompt side by side in one file.", "--grid")] = False,
    trace: Annotated[Path | None, _output("Write a timeline for ui.perfetto.dev.", metavar="FILE")] = None,
    variant: options.Variant = None,
    revision: options.Revision = None,
    dtype: options.Dtypes = None,
    fp8: options.Fp8 = False,
    lora: Annotated[
        list[str] | None, model_option("A LoRA's file or hub id. Repeatable.", metavar="[COMPONENT=]LORA[:SCALE]")
    ] = None,
    denoiser: Annotated[
        list[str] | None, model_option("Take the denoiser from this GGUF or single file.", metavar="[COMPONENT=]FILE")
    ] = None,
    config: options.Config = None,
    pipeline: Annotated[str | None, model_option("Another pipeline class of diffusers.", metavar="CLASS")] = None,
    device: options.Device = None,
    max_device_memory: options.DeviceMemory = "auto",
    max_host_memory: options.HostMemory = "auto",
    offload_to_disk_path: options.SpillFolder = None,
    offload_type: options.OffloadType = "block_level",
    num_blocks_per_group: options.BlocksPerGroup = None,
    persistence_threshold: options.PersistenceThreshold = None,
    exclude_modules: Annotated[
        list[str] | None, offload_option("Keep this component on the device. Repeatable.", metavar="COMPONENT")
    ] = None,
    stage_checkpoint: Annotated[
        bool | None, offload_option("Copy the checkpoint to the spill folder. Default: if its drive is much slower.")
    ] = None,
    io_backend: Annotated[str, offload_option("auto, aio, threads or gds.", metavar="ENGINE")] = "auto",
) -> None:
    """Generate images or videos with the weights streamed from disk."""
    if prompt is not None and prompts is not None:
        raise ArgumentError("Give either --prompt or --prompts.")
    if not 0 <= seed < 2**64:
        raise ArgumentError(f"--seed must be from 0 to {2**64 - 1}, not {seed}.")
    if guidance is not None and not math.isfinite(guidance):
        raise ArgumentError(f"--guidance {guidance}: give a number, such as 3.5.")
    excluded = [name.strip() for names in exclude_modules or () for name in names.split(",")]
    texts = None if prompts is None else read_prompts(prompts)
    request = arguments.Request(
        negative_prompt, image, guidance, steps, arguments.parse_pixels(size), frames, fps, count,
        arguments.parse_others(args),
    )  # fmt: skip
    dtypes = options.parse_dtypes(dtype)
    if trace is not None:
        outputs.check_trace(trace := expanded(trace))

    with join_ranks() as ranks:
        offload_options: dict[str, Any] = {
            "onload_device": ranks.own_device(device),
            "max_device_memory": max_device_memory,
            "max_host_memory": max_host_memory,
            "offload_to_disk_path": offload_to_disk_path and check_folder(offload_to_disk_path),
            "offload_type": offload_type,
            "num_blocks_per_group": num_blocks_per_group,
            "persistence_threshold": persistence_threshold,
            "exclude_modules": excluded,
            "stage_checkpoint": stage_checkpoint,
            "io_backend": io_backend,
        }
        check_options(**offload_options)
        if max_device_memory.lower() != "auto" and resolve_device(offload_options["onload_device"]).type == "cpu":
            message = "This run computes on the CPU, so --max-device-memory is not used. --max-host-memory limits RAM."
            warnings.warn(message, OffloadWarning, stacklevel=1)
        checkpoint = find_checkpoint(model, config, revision)
        for component in excluded:
            options.check_name(component, checkpoint.components, "--exclude-modules: the pipeline has no component")
        denoiser_files = pipelines.find_denoiser_files(denoiser or (), checkpoint)
        if fp8:
            check_fp8(denoisers(checkpoint))
        if fp8 and any(file.suffix == ".gguf" for file in denoiser_files.values()):
            raise ArgumentError("A GGUF denoiser is quantized already. Leave out --fp8.")
        loras = [parse_lora(text) for text in lora or ()]

        with _one_progress_bar():
            pipeline_class = pipelines.choose_class(checkpoint, pipeline, has_image=image is not None)
            call = arguments.make_call(pipeline_class, request, has_prompt=prompt is not None or texts is not None)
            recipe = pipelines.Recipe(checkpoint, pipeline_class, variant, dtypes, denoiser_files, loras)
            recipe.check()
            if texts is None:
                jobs = [outputs.single_job(prompt, output, call, grid)]
            else:
                decisive = [recipe.identity(), fp8, vae_tiling, seed]
                jobs = _unfinished(outputs.jobs_in_folder(texts, output, call, grid, decisive), ranks)
            settings = Settings(recipe, call, offload_options, seed, grid, fp8, vae_tiling, trace)
            summaries = ranks.gather(generate(settings, jobs[ranks.rank :: ranks.count], ranks))

    if ranks.rank == 0:
        for rank, summary in enumerate(summaries):
            if summary is not None:
                print(f"\nRank {rank}\n{summary}" if ranks.count > 1 else f"\n{summary}")


def _unfinished(jobs: Sequence[Job], ranks: Ranks) -> list[Job]:
    """The same list on every rank, also where each machine sees only its own outputs."""
    finished = set().union(*ranks.gather({index for index, job in enumerate(jobs) if job.is_finished()}))
    if finished and ranks.rank == 0:
        print(f"{len(finished)} of {len(jobs)} prompts are finished already.")
    return [job for index, job in enumerate(jobs) if index not in finished]


@contextmanager
def _one_progress_bar() -> Iterator[None]:
    """Loading takes a moment and would draw a bar for each component. Downloads and steps keep theirs."""
    from diffusers.utils import logging as diffusers_logging
    from transformers.utils import logging as transformers_logging

    was_shown = diffusers_logging.is_progress_bar_enabled()
    diffusers_logging.disable_progress_bar()
    hook = transformers_logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(hook)
        if was_shown:
            diffusers_logging.enable_progress_bar()
