"""Find an adapter's file and map it, with the settings that some trainers keep outside the tensors."""

import json
import math
import os
import pickle
import re
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import torch
from huggingface_hub import hf_hub_download, model_info
from huggingface_hub.errors import RemoteEntryNotFoundError
from torch import Tensor

from offload_disk.adapters.keys import DENOISER, UNNAMED, Entry
from offload_disk.errors import ArgumentError, OffloadWarning
from offload_disk.integrations.loading.loaders import reading

Source = str | os.PathLike[str] | Mapping[str, Tensor]

PEFT_CONFIG = "adapter_config.json"
USUAL_STEMS = ("pytorch_lora_weights", "adapter_model")
_SAFETENSORS = (".safetensors", ".sft")
_TRAINING_STATE = ("scheduler", "optimizer", "checkpoint")
_ON_THE_HUB = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w-]*(?:\.(?!safetensors$|sft$|bin$|pt$)[\w-]+)*)(?:/(?P<file>.+))?"
)


@dataclass(frozen=True)
class AdapterFile:
    label: str
    tensors: Mapping[str, Tensor] = field(repr=False)
    header: Mapping[str, str] = field(default_factory=dict, repr=False)
    configs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, repr=False)  # peft's, by part

    def factor(self, entry: Entry, rank: int | None) -> float:
        """What the trainer multiplies the entry's product by. A LoKr of two whole matrices has no rank."""
        if "alpha" in entry.tensors:
            return (float(entry.tensors["alpha"]) or rank) / rank if rank else 1.0
        config = self.configs.get(entry.part) or self.configs.get(UNNAMED, {})
        alpha = _for_layer(config.get("alpha_pattern"), entry.layer, config.get("lora_alpha", config.get("alpha")))
        rank = rank or _for_layer(config.get("rank_pattern"), entry.layer, config.get("r"))
        if alpha is None or not rank:
            return 1.0
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def read_adapter(source: Source, label: str | None = None) -> AdapterFile:
    """The tensors are views of the mapped file, so that they can stream from there."""
    if isinstance(source, Mapping):
        return _checked(AdapterFile(label or "state dict", source))
    label = label or os.fspath(source)
    try:
        path = _local_file(os.fspath(source))
        if path.suffix in _SAFETENSORS:
            with reading(), safetensors.safe_open(path, "pt") as opened:
                tensors, header = {key: opened.get_tensor(key) for key in opened.keys()}, opened.metadata() or {}  # noqa: SIM118
        else:
            tensors, header = torch.load(path, map_location="cpu", weights_only=True), {}
        return _checked(AdapterFile(label, tensors.get("state_dict", tensors), header, _configs(path, header)))
    except ArgumentError:
        raise
    except pickle.UnpicklingError:  # torch would advise loading it in a way that runs its code
        raise ArgumentError(f"Cannot read the LoRA {label}: it is no .safetensors, nor a pickle of tensors.") from None
    except Exception as error:  # the hub, safetensors and pickle each have their own
        raise ArgumentError(f"Cannot read the LoRA {label}: {str(error)[:300] or type(error).__name__}") from error


def choose_file(names: Collection[str], source: str, usual_stems: Collection[str] = USUAL_STEMS) -> str:
    """The file of a folder or a repository that diffusers would take."""
    for suffix in (*_SAFETENSORS, ".bin", ".pt"):
        fitting = sorted(name for name in names if name.endswith(suffix))
        fitting = [name for name in fitting if not any(word in name for word in _TRAINING_STATE)]
        if fitting := [name for name in fitting if name.removesuffix(suffix).endswith(tuple(usual_stems))] or fitting:
            if len(fitting) > 1:
                message = f"{source} has {len(fitting)} files. {fitting[0]} is used; add /FILE to name another."
                warnings.warn(message, OffloadWarning, stacklevel=1)
            return fitting[0]
    raise ArgumentError(f"{source} holds no weights. Name the file.")


def config_beside(name: str) -> str | None:
    """peft writes its alphas into a file of their own."""
    folder, slash, file = name.rpartition("/")
    return folder + slash + PEFT_CONFIG if file.startswith("adapter_model.") else None


def _local_file(source: str) -> Path:
    path = Path(source).expanduser()
    if source and path.exists():
        return path / choose_file(os.listdir(path), source) if path.is_dir() else path
    found = _ON_THE_HUB.fullmatch(source)
    if found is None or Path(path.parts[0]).exists():  # a mistyped path is not sent to the hub
        raise ArgumentError(f"{source!r} is no file or folder. An adapter on the hub is written OWNER/NAME[/FILE].")
    repository = found["repository"]
    name = found["file"] or choose_file([each.rfilename for each in model_info(repository).siblings or ()], source)
    if config := config_beside(name):
        with suppress(RemoteEntryNotFoundError):
            hf_hub_download(repository, config)
    return Path(hf_hub_download(repository, name))


def _configs(path: Path, header: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    configs: dict[str, dict[str, Any]] = {}
    for key, value in json.loads(header.get("lora_adapter_metadata", "{}")).items():
        part, _, setting = key.rpartition(".")
        configs.setdefault(DENOISER if part in ("unet", "transformer") else part, {})[setting] = value
    if not configs and (name := config_beside(path.name)) and path.with_name(name).exists():
        configs[UNNAMED] = json.loads(path.with_name(name).read_bytes())
    for config in configs.values():
        if re.match("pissa|olora|corda|lora_ga|astra", str(start := config.get("init_lora_weights"))):
            raise ValueError(f"it was trained on weights that {start} changed. Have peft save it as a plain LoRA.")
    return configs


def _checked(file: AdapterFile) -> AdapterFile:
    for key, tensor in file.tensors.items():
        is_number = isinstance(key, str) and key.endswith(".alpha") and isinstance(tensor, int | float)
        if not (is_number or (isinstance(key, str) and isinstance(tensor, Tensor))):
            raise ArgumentError(f"Cannot read the LoRA {file.label}: its {key!r} is no tensor.")
    return file


def _for_layer(patterns: Mapping[str, Any] | None, layer: str, default: Any) -> Any:
    """peft's patterns are regular expressions for the end of a layer's name, and most often the whole name."""
    patterns = patterns or {}
    if (exact := patterns.get(layer, patterns.get(f"^{layer}"))) is not None:
        return exact
    # transformers has dropped `text_model.` from some names, and files are older or newer than that.
    names = layer, layer.removeprefix("text_model.")
    fitting = (key for key in patterns for name in names if re.fullmatch(rf"(.*\.)?({key})", name))
    return patterns.get(next(fitting, ""), default)
