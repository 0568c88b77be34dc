"""The flags that `run` and `plan` share. They are named after the arguments of `enable_group_offload`."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from offload_disk.errors import ArgumentError


def model_option(help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Model", **more)


def offload_option(help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Offloading", **more)


Variant = Annotated[str | None, model_option("The checkpoint's variant, such as fp16.", metavar="NAME")]
Revision = Annotated[str | None, model_option("A branch, tag or commit on the hub.", metavar="NAME")]
Dtypes = Annotated[
    list[str] | None,
    model_option(
        "bf16, fp16 or fp32. Repeat it for single components, as in vae=fp32. Default: the checkpoint's.",
        metavar="[COMPONENT=]DTYPE",
    ),
]
Fp8 = Annotated[bool, model_option("Store and stream the denoiser in fp8.", "--fp8")]
Config = Annotated[
    str | None, model_option("The hub id or folder with the configs of a single file.", metavar="PIPELINE")
]
Device = Annotated[
    str | None, offload_option("Where to compute. Default: the accelerator, else the CPU.", metavar="NAME")
]
DeviceMemory = Annotated[str, offload_option("VRAM for weights: 6GB, 50% or auto.", metavar="SIZE")]
HostMemory = Annotated[str, offload_option("RAM for weights: 8GB, 50% or auto.", metavar="SIZE")]
OffloadType = Annotated[str, offload_option("block_level or leaf_level.", metavar="TYPE")]
BlocksPerGroup = Annotated[int | None, offload_option("Blocks that travel together.", metavar="N", min=1)]
PersistenceThreshold = Annotated[
    str | None, offload_option("Smaller groups stay on the device. 0 streams everything.", metavar="SIZE")
]
SpillFolder = Annotated[
    Path | None, offload_option("Where changed weights are spilled. Default: the user's cache.", metavar="FOLDER")
]

_MOST_LISTED = 20
_DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "f16", "float16", "half"), torch.float16),
    **dict.fromkeys(("fp32", "f32", "float32", "float"), torch.float32),
}


def parse_dtypes(values: Sequence[str] | None) -> dict[str, torch.dtype]:
    """Each `--dtype` by its component. As in diffusers, "default" stands for all others."""
    dtypes = {}
    for value in (part for text in values or () for part in text.split(",")):
        component, _, name = value.rpartition("=")
        dtype = _DTYPES.get(name.strip().lower().removeprefix("torch."))
        if dtype is None:
            raise ArgumentError(f"--dtype {value}: use bf16, fp16 or fp32.")
        dtypes[component.strip() or "default"] = dtype
    return dtypes


def check_dtypes(dtypes: Collection[str], models: Collection[str]) -> None:
    for component in dtypes:
        check_name(component, {"default", *models}, "--dtype: the pipeline has no model")


def check_name(name: str, known: Collection[str], problem: str) -> None:
    """Refuse a name that is not known, and suggest the nearest. `problem` is the message up to the name."""
    if name not in known:
        nearest = get_close_matches(name, known, n=1, cutoff=0 if len(known) > _MOST_LISTED else 0.6)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else f"There are: {', '.join(sorted(known)) or 'none'}."
        raise ArgumentError(f"{problem} {name!r}. {hint}")
