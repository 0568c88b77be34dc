"""One model of diffusers or transformers from a single file and a config: loaded, or empty for a plan."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from offload_disk.integrations.internals import internals_of, on_untested_releases
from offload_disk.integrations.loading.loaders import reading, with_low_memory
from offload_disk.integrations.loading.single_files.diffusers_names import match_diffusers
from offload_disk.integrations.loading.single_files.filling import fill
from offload_disk.integrations.loading.single_files.sampling import scheduler_for
from offload_disk.integrations.loading.single_files.seam import filling_encoders, read_file
from offload_disk.integrations.loading.single_files.tracing import SingleFile
from offload_disk.integrations.loading.single_files.transformers_names import match_transformers
from offload_disk.integrations.loading.state_dicts import StateDict
from offload_disk.integrations.quantized.weight import QuantizedWeight
from offload_disk.store import CPU_ALIGNMENT


@dataclass(frozen=True)
class EmptyComponent:
    module: nn.Module  # on the meta device; each weight's `nbytes` is what it takes once loaded
    spill_bytes: int  # of the weights that loading cannot leave in the file
    quantized: bool


def load_component(cls: Any, file: Path, config_folder: Path, dtype: torch.dtype) -> nn.Module:
    """The model in eval mode. Inside `low_memory_loading` its weights stay out of RAM."""
    return with_low_memory(lambda: _build(cls, read_file(file), config_folder, dtype), f"{file} ({cls.__name__})")


def empty_component(cls: Any, file: Path, config_folder: Path, dtype: torch.dtype) -> EmptyComponent:
    """What `load_component` would give, or raise. No weight is read."""
    with reading():
        full = read_file(file)
        header = StateDict({}, full.stored.metadata)
        empty = SingleFile(file, {name: _emptied(tensor) for name, tensor in full.tensors.items()}, header)
        module = _build(cls, empty, config_folder, dtype)
    weights = module.state_dict(keep_vars=True).values()
    in_file = {part.untyped_storage() for tensor in empty.tensors.values() for part in _parts(tensor)}
    copies = {id(part): part for weight in weights for part in _parts(weight) if part.untyped_storage() not in in_file}
    spill_bytes = sum(part.nbytes for part in copies.values())
    return EmptyComponent(module.to("meta"), spill_bytes, any(isinstance(w, QuantizedWeight) for w in weights))


def single_file_shapes(file: Path) -> dict[str, Tensor]:
    """Tensors on the meta device with the unpacked shapes, by which diffusers tells which model a file holds."""
    with reading():
        return {name: torch.empty(tensor.shape, device="meta") for name, tensor in read_file(file).tensors.items()}


def scheduler_for_file(file: Path, scheduler: Any) -> Any:
    """`scheduler`, changed as far as a denoiser's file says otherwise."""
    with reading():
        return scheduler_for(read_file(file), scheduler)


def _build(cls: Any, file: SingleFile, config_folder: Path, dtype: torch.dtype) -> nn.Module:
    build = _diffusers_model if hasattr(cls, "load_config") else _transformers_model
    with on_untested_releases():
        return build(cls, file, str(config_folder), dtype)


def _diffusers_model(cls: Any, file: SingleFile, config_folder: str, dtype: torch.dtype) -> nn.Module:
    from accelerate import init_empty_weights

    with init_empty_weights():
        model = cls.from_config(cls.load_config(config_folder))
    fill(model, match_diffusers(model, file, {}), dtype, cls._keep_in_fp32_modules)
    return model


def _transformers_model(cls: Any, file: SingleFile, config_folder: str, dtype: torch.dtype) -> nn.Module:
    from accelerate import init_empty_weights

    with internals_of("diffusers"):
        from diffusers.loaders.single_file_utils import (
            create_diffusers_clip_model_from_ldm,
            is_clip_model_in_single_file,
        )

    if is_clip_model_in_single_file(cls, file.tensors):
        with filling_encoders():
            return create_diffusers_clip_model_from_ldm(cls, file.traced(), config=config_folder, torch_dtype=dtype)
    with init_empty_weights():
        model = cls._from_config(cls.config_class.from_pretrained(config_folder), dtype=dtype)
    model.tie_weights()
    fill(model, match_transformers(model, file), dtype, model._get_dtype_plan(dtype))
    return model


def _parts(tensor: Tensor) -> list[Tensor]:
    return list(tensor.parts.values()) if isinstance(tensor, QuantizedWeight) else [tensor]


def _emptied(tensor: Tensor) -> Tensor:
    """On the meta device, with its alignment in the file as its storage offset."""
    if isinstance(tensor, QuantizedWeight):
        return QuantizedWeight.of(tensor.format, {name: _emptied(part) for name, part in tensor.parts.items()})
    offset = tensor.data_ptr() % CPU_ALIGNMENT // tensor.dtype.itemsize
    return torch.empty(offset + tensor.numel(), dtype=tensor.dtype, device="meta")[offset:].view(tensor.shape)
