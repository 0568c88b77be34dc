"""Checkpoints of seeded random weights, written a tensor at a time so that they never need the model in RAM."""

import json
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import xxhash

from offload_disk.bench import machine
from offload_disk.bench.models import Blueprint, Model
from offload_disk.bench.report import progress
from offload_disk.errors import OffloadError
from offload_disk.plan import format_size

_SHARD_BYTES = 2**30
_SHIFT = 64  # elements between the starts of two weights in the pool of noise
_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16"}


def provide_checkpoint(model: Model, folder: Path, copies: int = 0, hollow: bool = False) -> Path:
    """The model's checkpoint in `folder`, written if it is missing. There must be room for `copies` more of it.

    The data of a `hollow` one is a hole, which takes no space.
    """
    checkpoint = folder / f"{model.name}-{xxhash.xxh32_hexdigest(repr((model.components, hollow)).encode())}"
    if checkpoint.is_dir():
        _check_space(folder, copies * machine.size_of(checkpoint))
        return checkpoint
    modules = [component.build_empty() for component in model.components]
    if not hollow:
        nbytes = sum(weight.nbytes for module in modules for weight in module.parameters())
        _check_space(folder, (1 + copies) * nbytes)
        progress(f"writing a checkpoint of {format_size(nbytes)} to {checkpoint}")
    # Renamed once it is whole, so that an interrupted run leaves nothing for the next one to trust.
    with tempfile.TemporaryDirectory(dir=folder, prefix="unfinished-") as temporary:
        unfinished = Path(temporary, checkpoint.name)
        for component, module in zip(model.components, modules, strict=True):
            _write(component, module, unfinished / component.name, hollow)
        machine.sync(machine.files_in(unfinished))
        unfinished.rename(checkpoint)
    return checkpoint


def _check_space(folder: Path, nbytes: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < nbytes:
        raise OffloadError(
            f"The benchmark needs {format_size(nbytes)} in {folder}, which has {format_size(free)} free. "
            "Choose another --folder, or --small."
        )


def _write(component: Blueprint, module: Any, folder: Path, hollow: bool) -> None:
    """Each weight is another window on one pool of noise, so a model of any size takes little time."""
    (module.config.save_pretrained if component.of_transformers else module.save_config)(folder)
    stem, weights = "model" if component.of_transformers else "diffusion_pytorch_model", dict(module.named_parameters())
    shards, total = dict[str, list[str]](), 0
    for name, weight in weights.items():
        shards.setdefault(f"{stem}-{total // _SHARD_BYTES:05}.safetensors", []).append(name)
        total += weight.nbytes
    index = {"metadata": {"total_size": total}, "weight_map": {name: file for file in shards for name in shards[file]}}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index))

    starts = {name: _SHIFT * number for number, name in enumerate(weights)}
    size = 0 if hollow else max(starts[name] + weight.numel() for name, weight in weights.items())
    pool = torch.randn(size, dtype=component.dtype, generator=torch.Generator().manual_seed(0))
    for file_name, names in shards.items():
        header, end = dict[str, object](__metadata__={"format": "pt"}), 0
        for name in sorted(names):
            offsets = [end, end := end + weights[name].nbytes]
            header[name] = {"dtype": _DTYPES[pool.dtype], "shape": weights[name].shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with open(folder / file_name, "wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for name in () if hollow else sorted(names):
                file.write(_scaled(pool[starts[name] :], name, weights[name]).view(torch.uint8).numpy().data)
            file.truncate(8 + len(text) + end)


def _scaled(noise: torch.Tensor, name: str, like: torch.Tensor) -> torch.Tensor:
    """As widely spread as torch's own initial weights. Activations then stay clear of overflow and slow denormals."""
    is_scale = name.endswith("gamma") or (like.ndim == 1 and name.endswith("weight"))
    spread = 0.06 if is_scale or like.ndim == 1 else (3 * math.prod(like.shape[1:])) ** -0.5
    return noise[: like.numel()].mul(spread).add_(is_scale)
