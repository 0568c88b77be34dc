"""A pipeline's checkpoint: where its configs are, and which components they name."""

import importlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, snapshot_download

from offload_disk.cli.failures import explained
from offload_disk.cli.sources import INDEX, find, from_hub, hub_revision
from offload_disk.errors import ArgumentError, OffloadError
from offload_disk.store import read_header


@dataclass(frozen=True)
class Checkpoint:
    """A pipeline whose configs can be read. Its weights may be on the hub still."""

    index: dict[str, Any]  # model_index.json
    configs: str  # the folder or the hub id that holds it
    revision: str | None
    single_file: Path | None

    @property
    def components(self) -> dict[str, tuple[str, str]]:
        """The library and the class of each."""
        entries = {name: value for name, value in self.index.items() if isinstance(value, list) and len(value) == 2}
        return {name: (value[0], value[1]) for name, value in entries.items() if name[0] != "_" and value[0]}

    def download(self, variant: str | None, without: Iterable[str]) -> Path:
        """The folder with everything to load. `without` names components whose weights come from elsewhere."""
        from diffusers import DiffusionPipeline

        if os.path.isdir(self.configs):
            return Path(self.configs)
        with from_hub(self.configs):
            if self.single_file is not None:
                patterns = ["*.json", "*.txt", "*.model", "*.jinja"]
                return Path(snapshot_download(self.configs, revision=self.revision, allow_patterns=patterns))
            for component in without:
                hf_hub_download(self.configs, f"{component}/config.json", revision=self.revision)
            skipped = dict.fromkeys(without)
            return Path(DiffusionPipeline.download(self.configs, variant=variant, revision=self.revision, **skipped))


def find_checkpoint(model: str, config: str | None, revision: str | None) -> Checkpoint:
    found = find(model, revision, "MODEL")
    if isinstance(found, Path) and found.is_file():
        if config:
            return _read_index(find(config, None, "--config"), None, found)
        usual = _usual_config(found)
        try:
            return _read_index(find(usual, None, "--config"), None, found)
        except OffloadError as error:
            raise OffloadError(f"{error} diffusers looks there for the configs of {found}; see --config.") from error
    if config is not None:
        raise ArgumentError(f"--config is for a single-file checkpoint, and {model} has its own configs.")
    return _read_index(found, revision or hub_revision(model), None)


def denoisers(checkpoint: Checkpoint) -> list[str]:
    return sorted(name for name in checkpoint.components if "transformer" in name or "unet" in name)


def check_fp8(denoising: list[str]) -> None:
    if not denoising:
        raise ArgumentError("--fp8 is for a transformer or a UNet, and this pipeline has neither.")


def model_classes(checkpoint: Checkpoint) -> dict[str, Any]:
    """The class of each component that has weights, as far as the libraries know it by that name."""
    classes = {}
    for name in checkpoint.components:
        with suppress(OffloadError):  # older pipelines name processors that diffusers finds under their new names
            classes[name] = component_class(checkpoint, name)
    return {name: cls for name, cls in classes.items() if isinstance(cls, type) and issubclass(cls, torch.nn.Module)}


def component_class(checkpoint: Checkpoint, name: str) -> Any:
    library, class_name = checkpoint.components[name]
    module = library if library.partition(".")[0] in ("diffusers", "transformers") else f"diffusers.pipelines.{library}"
    with explained(f"Cannot find the class of {name}"):
        return getattr(importlib.import_module(module), class_name)


def subfolder_of(folder: Path, name: str) -> Path:
    """The oldest pipelines keep their one model at the top."""
    return folder / name if (folder / name).is_dir() else folder


def check_folders(folder: Path, components: Iterable[str]) -> None:
    """For a component without a folder diffusers looks at the top, and makes an empty tokenizer out of nothing."""
    missing = sorted(name for name in components if not (folder / name).is_dir())
    if missing and not any(folder.glob("*config.json")):
        raise OffloadError(f"{folder} has no folder for {', '.join(missing)}. Download or copy the whole pipeline.")


def _usual_config(file: Path) -> str:
    """The repository whose configs diffusers takes for a checkpoint with these names and shapes."""
    from diffusers.loaders.single_file_utils import fetch_diffusers_config, load_single_file_checkpoint

    with explained(f"Cannot tell which model {file} is. Name its configs with --config"):
        header = read_header(file) if file.suffix == ".safetensors" else {}
        shapes = {name: torch.empty(entry.shape, device="meta") for name, entry in header.items()}
        config = fetch_diffusers_config(shapes or load_single_file_checkpoint(str(file)))
    return str(config["pretrained_model_name_or_path"])


def _read_index(configs: Path | str, revision: str | None, single_file: Path | None) -> Checkpoint:
    if isinstance(configs, str):
        with from_hub(configs):
            path = Path(hf_hub_download(configs, INDEX, revision=revision))
    elif not (path := configs / INDEX).is_file():
        raise ArgumentError(f"{configs} has no {INDEX}. Name the folder of a whole diffusers pipeline.")
    with explained(f"Cannot read {path}"):
        index = json.loads(path.read_bytes())
    if not isinstance(index, dict) or not isinstance(index.get("_class_name"), str):
        raise OffloadError(f"{path} names no pipeline of diffusers. Code that comes with a model is never run.")
    return Checkpoint(index, str(configs), revision, single_file)
