"""Quantized weights stream in their packed form, with the bits of the plain quantized model."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import diffusers
import torch

import offload_disk
from offload_disk.bench.runner import Runner
from scripts.gpu_checks.bits import at_both_levels, compare, narrow_flux
from scripts.gpu_checks.trial import DISK, Skipped, Trial


def gguf(trial: Trial) -> None:
    _need("gguf")
    from gguf import GGMLQuantizationType, GGUFWriter, quantize

    setup, path = narrow_flux(trial)[0], trial.scratch / "flux.gguf"
    writer, q8 = GGUFWriter(path, "flux"), GGMLQuantizationType.Q8_0
    for name, weight in setup.model.load(setup.checkpoint, dtype=torch.float32)["transformer"].state_dict().items():
        if weight.ndim == 2:
            writer.add_tensor(name, quantize(weight.numpy(), q8), raw_dtype=q8)
        else:
            writer.add_tensor(name, weight.numpy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()

    def load(runner: Runner) -> None:
        config = diffusers.GGUFQuantizationConfig(compute_dtype=trial.dtype)
        runner.target = diffusers.FluxTransformer2DModel.from_single_file(
            str(path), config=str(setup.checkpoint / "transformer"), quantization_config=config, dtype=trial.dtype
        )

    at_both_levels(trial, load)


def torchao(trial: Trial) -> None:
    _need("torchao")
    from torchao.quantization import Int8WeightOnlyConfig

    at_both_levels(trial, partial(Runner.load, quantization_config=diffusers.TorchAoConfig(Int8WeightOnlyConfig())))


def quanto(trial: Trial) -> None:
    _need("optimum", "optimum.quanto")
    at_both_levels(trial, partial(Runner.load, quantization_config=diffusers.QuantoConfig(weights_dtype="int8")))


def nf4(trial: Trial) -> None:
    _bitsandbytes(trial, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=trial.dtype)


def int8(trial: Trial) -> None:
    _bitsandbytes(trial, load_in_8bit=True)


def _bitsandbytes(trial: Trial, **settings: Any) -> None:
    """As such models are published: quantized already. Loading one must leave the GPU empty."""
    _need("bitsandbytes")
    trial.need_gpu()  # diffusers insists on one
    (setup, job), config, there = narrow_flux(trial), diffusers.BitsAndBytesConfig(**settings), str(trial.device)
    saved = trial.scratch / "saved" / "transformer"
    setup.model.load(setup.checkpoint, quantization_config=config, device_map=there)[saved.name].save_pretrained(saved)

    def load(runner: Runner) -> None:
        if not runner.mode.offloads:
            return runner.load(device_map=there)
        with offload_disk.low_memory_loading(trial.scratch):
            runner.load()
        assert all(weight.is_cpu for weight in runner.target.parameters()), "loading put weights on the GPU"

    compare(trial, replace(setup, checkpoint=saved.parent), job, DISK, load=load)


def _need(*modules: str) -> None:
    """Name a package before its submodule."""
    if not all(map(find_spec, modules)):
        raise Skipped(f"{modules[-1]} is not installed")
