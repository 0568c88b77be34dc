"""Quantized weights stream in their packed form, with the bits of the plain quantized model."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import diffusers
import torch

import offload_disk
from scripts.gpu_checks.bits import at_both_levels, compare, load_flux, narrow_flux
from scripts.gpu_checks.trial import Skipped, Trial


def gguf(trial: Trial) -> None:
    _need("gguf")
    from gguf import GGMLQuantizationType, GGUFWriter, quantize

    folder, path = narrow_flux(trial).checkpoint / "transformer", trial.scratch / "flux.gguf"
    writer, q8 = GGUFWriter(path, "flux"), GGMLQuantizationType.Q8_0
    for name, weight in load_flux(trial, dtype=torch.float32).state_dict().items():
        if weight.ndim == 2:
            writer.add_tensor(name, quantize(weight.numpy(), q8), raw_dtype=q8)
        else:
            writer.add_tensor(name, weight.numpy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()

    def load() -> Any:
        config = diffusers.GGUFQuantizationConfig(compute_dtype=trial.dtype)
        return diffusers.FluxTransformer2DModel.from_single_file(
            str(path), config=str(folder), quantization_config=config, dtype=trial.dtype
        )

    at_both_levels(trial, load)


def torchao(trial: Trial) -> None:
    _need("torchao")
    from torchao.quantization import Int8WeightOnlyConfig

    config = diffusers.TorchAoConfig(Int8WeightOnlyConfig())
    at_both_levels(trial, partial(load_flux, trial, quantization_config=config))


def quanto(trial: Trial) -> None:
    _need("optimum", "optimum.quanto")
    config = diffusers.QuantoConfig(weights_dtype="int8")
    at_both_levels(trial, partial(load_flux, trial, quantization_config=config))


def nf4(trial: Trial) -> None:
    _bitsandbytes(trial, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=trial.dtype)


def int8(trial: Trial) -> None:
    _bitsandbytes(trial, load_in_8bit=True)


def _bitsandbytes(trial: Trial, **settings: Any) -> None:
    """As such models are published: quantized already. Loading one must leave the GPU empty."""
    _need("bitsandbytes")
    trial.need_gpu()  # diffusers insists on one
    saved, config, there = trial.scratch / "saved", diffusers.BitsAndBytesConfig(**settings), str(trial.device)
    load_flux(trial, quantization_config=config, device_map=there).save_pretrained(saved)

    def load() -> Any:
        with offload_disk.low_memory_loading(trial.scratch):
            model = diffusers.FluxTransformer2DModel.from_pretrained(saved, dtype=trial.dtype)
        assert all(weight.is_cpu for weight in model.parameters()), "loading put weights on the GPU"
        return model

    plain = diffusers.FluxTransformer2DModel.from_pretrained(saved, dtype=trial.dtype, device_map=there)
    compare(trial, load, {"block_level": {}}, plain)


def _need(*modules: str) -> None:
    """Name a package before its submodule."""
    if not all(map(find_spec, modules)):
        raise Skipped(f"{modules[-1]} is not installed")
