"""The flags that `run` and `plan` share, in groups. Each field of a group is one flag."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

Model = Annotated[str, typer.Argument(help="A hub id, a pipeline's folder or a single-file checkpoint.")]


def heading(title: str) -> Callable[..., Any]:
    """Makes flags that the help lists under `title`."""

    def option(help: str, metavar: str | None = None, *names: str, **more: Any) -> Any:
        return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=title, **more)

    return option


_input, _sampling, _output = map(heading, ("Generation", "Sampling", "Output"))
_model, _offload = map(heading, ("Model", "Offloading"))
_Several = list[str] | None
_Files = list[Path] | None


@dataclass(frozen=True)
class GenerationFlags:
    prompt: Annotated[_Several, _input("What to generate. Repeatable.", "TEXT", "--prompt", "-p")] = None
    prompts: Annotated[_Files, _input("A file with one prompt on each line. Repeatable.", "FILE")] = None
    negative_prompt: Annotated[_Several, _input("What to steer away from. Repeatable.", "TEXT")] = None
    image: Annotated[_Files, _input("An image to start from, edit or follow. Repeatable.", "FILE")] = None
    video: Annotated[_Files, _input("A video to start from or follow. Repeatable.", "FILE")] = None
    mask: Annotated[_Files, _input("White or erased where to paint anew. Repeatable.", "FILE")] = None
    guidance: Annotated[str | None, _input("The guidance scale, or several: 3,5.", "SCALES")] = None
    steps: Annotated[str | None, _input("Denoising steps, or several: 4,8.", "N")] = None
    size: Annotated[str | None, _input("In pixels, such as 832x480.", "WIDTHxHEIGHT")] = None
    frames: Annotated[int | None, _input("The length of a video.", "N", min=1)] = None
    count: Annotated[int | None, _input("Results of each generation, made as one batch.", "N", min=1)] = None
    seed: Annotated[str | None, _input("Seeds the noise: 7, random, 1,2,3 or 1-8. Default: 0.", "SEEDS")] = None
    together: Annotated[str, _input("Generations that share each read of the weights, or auto.", "N")] = "auto"
    args: Annotated[_Several, _input("Any other arguments of the pipeline. Repeatable.", "JSON")] = None
    vae_tiling: Annotated[bool, _input("Decode in tiles, which needs less memory.", None, "--vae-tiling")] = False
    literal_prompts: Annotated[
        bool, _input("Read (word:1.3) as text, and cut at CLIP's 77 tokens.", None, "--literal-prompts")
    ] = False
    like: Annotated[Path | None, _input("Take the prompt and settings from this output.", "FILE")] = None
    without: Annotated[_Several, _input("Flags that --like leaves out: lora,upscale. Repeatable.", "NAMES")] = None
    scheduler: Annotated[
        str | None, _sampling("A sampler, such as euler_a or 'DPM++ 2M Karras', or a class of diffusers.", "NAME")
    ] = None
    sigmas: Annotated[
        str | None, _sampling("karras, exponential, beta, simple, normal, or a list: 1,0.75,0.4.", "SCHEDULE")
    ] = None
    shift: Annotated[float | None, _sampling("A fixed shift, for a flow-matching model.", "NUMBER")] = None
    prediction: Annotated[str | None, _sampling("epsilon, v, v_zsnr or sample.", "KIND")] = None
    upscale: Annotated[float | None, _sampling("Enlarge the result by this, and denoise again.", "FACTOR")] = None
    upscale_strength: Annotated[float | None, _sampling("How much that changes, up to 1.", "NUMBER")] = None


@dataclass(frozen=True)
class OutputFlags:
    output: Annotated[
        str | None,  # a `Path` would lose the slash that marks a folder
        _output("A file or a folder. Default: a free name such as output.png, or outputs.", "PATH", "--output", "-o"),
    ] = None
    fps: Annotated[int | None, _output("Frames per second. Default: the pipeline's, else 16.", "N", min=1)] = None
    grid: Annotated[bool, _output("Save the results side by side in one file.", None, "--grid")] = False
    trace: Annotated[Path | None, _output("Write a timeline for ui.perfetto.dev.", "FILE")] = None


@dataclass(frozen=True)
class ModelFlags:
    variant: Annotated[str | None, _model("The checkpoint's variant, such as fp16.", "NAME")] = None
    revision: Annotated[str | None, _model("A branch, tag or commit on the hub.", "NAME")] = None
    dtype: Annotated[
        _Several, _model("bf16, fp16 or fp32. Repeatable, as in vae=fp32. Default: the checkpoint's.", "[NAME=]DTYPE")
    ] = None
    fp8: Annotated[bool, _model("Store and stream the denoiser in fp8.", None, "--fp8")] = False
    attention: Annotated[str | None, _model("An attention backend of diffusers: flash, sage, ...", "NAME")] = None
    cache: Annotated[str | None, _model("Skip similar steps: first-block:0.1 or taylorseer:3.", "NAME[:THRESHOLD]")] = (
        None
    )
    compile: Annotated[bool, _model("Compile the denoiser's blocks.", None, "--compile")] = False
    component: Annotated[
        _Several, _model("Replace or add a component, from a hub id, a folder or a file. Repeatable.", "NAME=SOURCE")
    ] = None
    denoiser: Annotated[_Several, _model("Take the denoiser from this single file.", "[NAME=]FILE")] = None
    config: Annotated[
        _Several, _model("The hub id or folder with a single file's configs. Repeatable.", "[NAME=]SOURCE")
    ] = None
    lora: Annotated[
        _Several, _model("A LoRA, with one scale or several: style:0.5,1. Repeatable.", "[NAME=]SOURCE[:SCALES]")
    ] = None
    ip_adapter: Annotated[_Several, _model("An IP-Adapter, which follows --image. Repeatable.", "FILE[:SCALE]")] = None
    textual_inversion: Annotated[_Several, _model("A learned token. Repeatable.", "[TOKEN=]SOURCE")] = None
    pipeline: Annotated[str | None, _model("Another pipeline class of diffusers.", "CLASS")] = None


@dataclass(frozen=True)
class OffloadFlags:
    """Named after the arguments of `enable_group_offload`, to which they go as they are."""

    device: Annotated[str | None, _offload("Where to compute. Default: the accelerator, else the CPU.", "NAME")] = None
    max_device_memory: Annotated[str, _offload("VRAM for weights: 6GB, 50% or auto.", "SIZE")] = "auto"
    max_host_memory: Annotated[str, _offload("RAM for weights: 8GB, 50% or auto.", "SIZE")] = "auto"
    max_activation_memory: Annotated[
        str, _offload("VRAM for a call's activations, beyond which it runs in chunks: 3GB, auto or none.", "SIZE")
    ] = "auto"
    offload_to_disk_path: Annotated[
        Path | None, _offload("Where converted weights are written. Default: the user's cache.", "FOLDER")
    ] = None
    offload_type: Annotated[str, _offload("block_level or leaf_level.", "TYPE")] = "block_level"
    num_blocks_per_group: Annotated[int | None, _offload("Blocks that are read together.", "N", min=1)] = None
    persistence_threshold: Annotated[
        str | None, _offload("Smaller blocks stay in VRAM. 0 streams everything.", "SIZE")
    ] = None
    exclude_modules: Annotated[_Several, _offload("Keep this component in VRAM. Repeatable.", "NAME")] = None
    stage_checkpoint: Annotated[
        bool | None, _offload("Copy the checkpoint to the spill folder. Default: if its drive is much slower.")
    ] = None
    io_backend: Annotated[str, _offload("auto, aio, threads or gds.", "ENGINE")] = "auto"
    reuse_results: Annotated[bool, _offload("Skip the weights of layers and encoders whose inputs repeat.")] = True
    share_passes: Annotated[
        bool | None, _offload("Run guidance passes on one read. Default: while a step waits for weights.")
    ] = None
    compress: Annotated[
        bool, _offload("Keep bf16 weights losslessly compressed. Writes a copy of them, once.", None, "--compress")
    ] = False

    @property
    def excluded(self) -> list[str]:
        return [name.strip() for names in self.exclude_modules or () for name in names.split(",")]

    def keywords(self) -> dict[str, Any]:
        """For `enable_group_offload`, all but the device."""
        keywords = dataclasses.asdict(self) | {"exclude_modules": self.excluded}
        keywords["share_passes"] = "auto" if self.share_passes is None else self.share_passes
        if self.max_activation_memory.strip().lower() == "none":
            keywords["max_activation_memory"] = None
        del keywords["device"]
        return keywords


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each parameter that is a group, and hand the command the group."""
    own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {each.name: each.annotation for each in own if dataclasses.is_dataclass(each.annotation)}
    flat = [
        flag.replace(kind=flag.KEYWORD_ONLY)
        for each in own
        for flag in (inspect.signature(each.annotation).parameters.values() if each.name in groups else [each])
    ]

    @functools.wraps(command)
    def flattened(**values: Any) -> None:
        filled = {
            name: group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        command(**values, **filled)

    flattened.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    flattened.__annotations__ = {flag.name: flag.annotation for flag in flat}
    return flattened
