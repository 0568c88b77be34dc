"""A checkpoint's models on the meta device, with the dtypes that loading would give their weights."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from offload_disk.cli.checkpoints import (
    check_fp8,
    component_class,
    denoisers,
    find_checkpoint,
    model_classes,
    subfolder_of,
)
from offload_disk.cli.failures import explained
from offload_disk.cli.headers import Files, Stored, bytes_by_dtype
from offload_disk.cli.options import check_dtypes
from offload_disk.cli.sources import INDEX
from offload_disk.errors import ArgumentError
from offload_disk.store.header import DTYPE_CODES

_PACKED = ("U8", "I8", "I32", "F8_E4M3", "F8_E5M2")


@dataclass(frozen=True)
class Skeleton:
    module: torch.nn.Module
    dtype: torch.dtype  # to compute in
    files: list[str]
    spill_bytes: int | None  # None: there is no safetensors file to compare with
    quantized: bool  # by its config or its format. Loading decides its weights' sizes, and `module` only guesses.


def build_skeletons(
    files: Files, variant: str | None, dtypes: dict[str, torch.dtype], fp8: bool
) -> dict[str, Skeleton]:
    """By component. `dtypes` is by component too, with "default" for all others."""
    classes, denoising = _find_models(files.folder)
    files.check_variant(classes, variant)
    check_dtypes(dtypes, classes)
    if fp8:
        check_fp8(denoising)
    default = dtypes.get("default") or files.usual_dtype(classes, variant)

    skeletons = {}
    for name, cls in classes.items():
        dtype, folder, names = dtypes.get(name, default), subfolder_of(files.folder, name), files.names(name, variant)
        with explained(f"Cannot build {name} from its config in {folder}"):
            module = _build(cls, folder)
            quantized = bool(json.loads((folder / "config.json").read_bytes()).get("quantization_config"))
        stored = files.stored(names)
        _cast(module, dtype)
        if quantized:
            _pack(module, stored)
        spill = _converted_bytes(module, stored) if stored else None
        if fp8 and name in denoising:
            module.enable_layerwise_casting(torch.float8_e4m3fn)
            if spill is not None:
                spill += sum(weight.nbytes for _, weight in _weights(module) if weight.dtype == torch.float8_e4m3fn)
        is_gguf = name in files.apart and files.apart[name].suffix == ".gguf"
        skeletons[name] = Skeleton(module, dtype, names, spill, quantized or is_gguf)
    return skeletons


def _find_models(folder: Path) -> tuple[dict[str, Any], list[str]]:
    """The class of each component that is a model, and which of them denoise. A lone model is named "model"."""
    if (folder / INDEX).is_file():
        checkpoint = find_checkpoint(str(folder), None, None)
        # A model that this diffusers does not know must be an error, and not be left out of the plan.
        for name in checkpoint.components:
            if (folder / name / "config.json").is_file():
                component_class(checkpoint, name)
        return model_classes(checkpoint), denoisers(checkpoint)
    if not (folder / "config.json").is_file():
        raise ArgumentError(f"{folder} has no {INDEX} and no config.json. Name a pipeline or one of its models.")

    with explained(f"Cannot tell which model {folder / 'config.json'} describes"):
        config = json.loads((folder / "config.json").read_bytes())
        if "_class_name" in config:
            import diffusers

            return {"model": getattr(diffusers, config["_class_name"])}, ["model"]
        import transformers

        return {"model": getattr(transformers, config["architectures"][0])}, []


def _build(cls: Any, folder: Path) -> Any:
    if not hasattr(cls, "load_config"):
        with torch.device("meta"):
            return cls(cls.config_class.from_pretrained(folder))
    from accelerate import init_empty_weights

    # As diffusers does it: some of its constructors compute with the buffers that they make.
    with init_empty_weights():
        return cls.from_config(cls.load_config(folder)).to("meta")


def _weights(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The floating-point weights, a tied one once."""
    seen = set()
    for name, weight in module.state_dict(keep_vars=True).items():
        if weight.is_floating_point() and id(weight) not in seen:
            seen.add(id(weight))
            yield name, weight


def _cast(module: torch.nn.Module, dtype: torch.dtype) -> None:
    """Both libraries keep some layers in fp32. transformers has one list for fp16 alone, and one for bf16 too."""
    kept = set(getattr(module, "_keep_in_fp32_modules_strict", None) or ())
    if hasattr(module, "load_config") or dtype == torch.float16:
        kept.update(getattr(module, "_keep_in_fp32_modules", None) or ())
    for name, weight in _weights(module):
        weight.data = weight.data.to(dtype if kept.isdisjoint(name.split(".")) else torch.float32)


def _pack(module: torch.nn.Module, stored: dict[str, Stored]) -> None:
    """A quantized weight takes what is stored under its name, and under names made from it for scales and the like."""
    packed = {name for name, entry in stored.items() if entry.dtype in _PACKED}
    for name, weight in _weights(module):
        parent, _, leaf = name.rpartition(".")
        parts = [key for key in stored if key == name or key.startswith((f"{name}.", f"{parent}._{leaf}_"))]
        if not packed.isdisjoint(parts):
            nbytes = sum(stored[key].nbytes for key in parts)
            weight.requires_grad_(False).data = torch.empty(nbytes, dtype=torch.uint8, device="meta")


def _converted_bytes(module: torch.nn.Module, stored: dict[str, Stored]) -> int:
    # Loaders rename weights of older checkpoints. Such a weight is taken to be stored like most of the others.
    usual = Stored(*bytes_by_dtype(stored.values()).most_common(1)[0])
    return sum(w.nbytes for name, w in _weights(module) if stored.get(name, usual).dtype != DTYPE_CODES[w.dtype])
