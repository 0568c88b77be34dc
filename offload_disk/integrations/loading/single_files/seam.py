"""Take over the reading and the placing of weights inside diffusers' `from_single_file`, which does the rest."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from offload_disk.errors import OffloadError
from offload_disk.integrations.internals import changed, internals_of, replaced
from offload_disk.integrations.loading.single_files.diffusers_names import match_diffusers
from offload_disk.integrations.loading.single_files.filling import fill
from offload_disk.integrations.loading.single_files.matching import listed
from offload_disk.integrations.loading.single_files.recognition import recognize
from offload_disk.integrations.loading.single_files.sampling import scheduler_for
from offload_disk.integrations.loading.single_files.tracing import SAFETENSORS_SUFFIXES, SingleFile, sources_of
from offload_disk.integrations.loading.single_files.transformers_names import match_converted
from offload_disk.integrations.loading.state_dicts import StateDict
from offload_disk.integrations.quantized import formats, low_bit
from offload_disk.integrations.quantized.weight import QuantizedWeight
from offload_disk.store import read_header

_CHOICES_OF_SAMPLING = ("scheduler", "scheduler_type", "prediction_type", "unet", "transformer")
_READING = ("force_download", "proxies", "token", "cache_dir", "local_files_only", "revision", "disable_mmap")
_READ_BY_QUANTIZER = {
    "gguf": (formats.Gguf,),
    "bfl": (formats.Scaled, formats.Nvfp4),
    "comfy": (formats.Scaled, formats.RotatedInt8, formats.TiledNvfp4, formats.Mxfp8, *low_bit.LowBit.__subclasses__()),
}


class _Configured(Exception):
    """Ends diffusers' loader as soon as it has found the model's config."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config


def load_model(loader: Callable[..., Any], cls: Any, source: Any = None, **options: Any) -> Any:
    """`loader` is diffusers' `from_single_file` for models. With a `quantization_config` it also does the loading."""
    from accelerate import dispatch_model, init_empty_weights

    with internals_of("diffusers"):
        from diffusers.loaders.single_file_utils import SingleFileComponentError

    for keyword in ("pretrained_model_link_or_path_or_dict", "pretrained_model_link_or_path"):
        source = options.pop(keyword, source)
    quantization = options.get("quantization_config")
    method = None if quantization is None else quantization.quant_method.value
    file = _file_of(source, method, options)
    config = _config_for(loader, cls, file, options)
    with init_empty_weights():
        model = cls.from_config(config)
    if method is not None:
        _check_scales_are_read(file, method)
    if method is None or method in _READ_BY_QUANTIZER:  # other quantizers have layouts of their own
        found = match_diffusers(model, file, options)
        if not found.weights:
            raise SingleFileComponentError(f"{file} has no weights of a {cls.__name__}.")
        found.check(model)
    if method is not None:
        return loader(cls, StateDict(file.stored, file.stored.metadata), **options)
    dtype = options.get("dtype") or options.get("torch_dtype")
    fill(model, found, dtype if isinstance(dtype, torch.dtype) else None, cls._keep_in_fp32_modules)
    return dispatch_model(model, {"": torch.device(options.get("device") or "cpu")})


def _file_of(source: Any, method: str | None, options: Mapping[str, Any]) -> SingleFile:
    """`source` is a path, a link to the hub, a state dict, or the traced tensors of a file that a pipeline has read."""
    if not isinstance(source, dict):
        with internals_of("diffusers"):
            from diffusers.loaders.single_file_utils import load_single_file_checkpoint

        with _reading_traced():
            source = load_single_file_checkpoint(source, **{key: options[key] for key in _READING if key in options})
    traced = next(sources_of(dict(source)), None)
    return recognize(source, None, method == "bfl") if traced is None else traced.file


def _config_for(loader: Callable[..., Any], cls: type, file: SingleFile, options: Mapping[str, Any]) -> dict[str, Any]:
    """What diffusers makes of the file and the caller's options: the config that it passes to `from_config`."""

    def from_config(_: type, config: dict[str, Any]) -> None:
        raise _Configured(config)

    subclass = type(cls.__name__, (cls,), {"from_config": classmethod(from_config)})
    try:
        loader(subclass, file.traced(), **{**options, "quantization_config": None})
    except _Configured as configured:
        return configured.config
    raise changed("diffusers", "from_single_file no longer calls from_config")


def load_pipeline(loader: Callable[..., Any], cls: type, *args: Any, **options: Any) -> Any:
    """`loader` is diffusers' `from_single_file` for pipelines, which calls the one for models."""
    with _reading_traced() as files, filling_encoders():
        pipe = loader(cls, *args, **options)
    if not files:
        raise changed("diffusers", "from_single_file no longer reads with load_state_dict")
    if options.keys().isdisjoint(_CHOICES_OF_SAMPLING) and getattr(pipe, "scheduler", None) is not None:
        pipe.register_modules(scheduler=scheduler_for(files[0], pipe.scheduler))
    return pipe


@contextmanager
def filling_encoders() -> Iterator[None]:
    """For diffusers' functions that pick a CLIP or a T5 out of a whole checkpoint's traced tensors."""
    with internals_of("diffusers"):
        from diffusers.loaders import single_file_utils

    def place(model: Any, tensors: Mapping[str, Tensor], dtype: torch.dtype | None) -> None:
        fill(model, match_converted(model, next(sources_of(tensors)).file, tensors), dtype)

    with replaced(single_file_utils, "load_model_dict_into_meta", place):
        yield


def read_file(path: str | os.PathLike[str], disable_mmap: bool = False) -> SingleFile:
    """diffusers' own reader would hide why a file is damaged, after reading all of it into RAM as text."""
    with internals_of("diffusers"):
        from diffusers.models.model_loading_utils import load_gguf_checkpoint, load_state_dict

    path = Path(path)
    try:
        if path.suffix in SAFETENSORS_SUFFIXES:  # diffusers would take an .sft file for a pickle
            read_header(path)
            with safetensors.safe_open(path, "pt", backend="pread" if disable_mmap else "mmap") as opened:
                stored = StateDict(opened.get_tensors(), opened.metadata())
        else:
            stored = load_gguf_checkpoint(path) if path.suffix == ".gguf" else load_state_dict(str(path), disable_mmap)
    except ImportError as error:
        raise OffloadError(f"Reading {path} needs `pip install gguf`.") from error
    except (ValueError, IndexError, safetensors.SafetensorError) as error:
        raise OffloadError(f"Cannot read {path}: {error}. Download or save it again.") from error
    file = recognize(stored, path)
    if not file.tensors:
        raise OffloadError(f"{file} has no tensors.")
    return file


@contextmanager
def _reading_traced() -> Iterator[list[SingleFile]]:
    """Yields the files that diffusers has read so far."""
    with internals_of("diffusers"):
        from diffusers.loaders import single_file_utils

    files = []

    def read_traced(path: str, disable_mmap: bool = False) -> StateDict:
        files.append(file := read_file(path, disable_mmap))
        return StateDict(file.traced(), file.stored.metadata)

    with replaced(single_file_utils, "load_state_dict", read_traced):
        yield files


def _check_scales_are_read(file: SingleFile, method: str) -> None:
    read = (formats.Format, low_bit.ShiftedBias, *_READ_BY_QUANTIZER.get(method, ()))
    packed = {name: tensor for name, tensor in file.tensors.items() if isinstance(tensor, QuantizedWeight)}
    if unread := [name for name, weight in packed.items() if type(weight.format) not in read]:
        raise OffloadError(
            f"{file} is quantized already, and the {method} quantizer would misread {listed(unread)}. "
            "Load it without a `quantization_config`."
        )
