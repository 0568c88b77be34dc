"""One component of a pipeline: its class, its configs, and the files of its weights."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from offload_disk.errors import ArgumentError, OffloadError
from offload_disk.recipes.checkpoint import find_class
from offload_disk.recipes.failures import check_name
from offload_disk.recipes.folders import Folder, read_headers
from offload_disk.recipes.limits import check_config, check_vocabulary
from offload_disk.recipes.sources import INDEXES, File, lacks, read_json
from offload_disk.store import Entry

CONFIG = "config.json"
_SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
# A single-file copy of the whole pipeline often lies beside the parts.
_STEMS = ("diffusion_pytorch_model", "model", "pytorch_model")
_FORMATS = ("safetensors", "bin")


@dataclass(frozen=True)
class Part:
    name: str
    cls: Any  # None: a processor that the libraries know under a newer name
    folder: Folder  # with its configs, and its weights unless `file` has them
    file: File | None = None
    variant: str | None = None  # the one that is asked for. A part that lacks it takes its plain weights.
    is_own: bool = True  # as opposed to one that the user has put in

    @property
    def is_model(self) -> bool:
        return is_model(self.cls)

    @property
    def is_denoiser(self) -> bool:
        return is_denoiser(self.name)

    @cached_property
    def config(self) -> dict[str, Any]:
        self._check_configs()
        check_config(File(self.folder, CONFIG))
        return read_json(self.folder, CONFIG)

    @cached_property
    def variants(self) -> set[str | None]:
        """Of the weights in `folder`."""
        return set() if self.file or not self.is_model else {_variant_of(name) for name in self._weight_names}

    @property
    def chosen_variant(self) -> str | None:
        return self.variant if self.variant in self.variants else None

    @cached_property
    def weight_files(self) -> list[str]:
        """The files in `folder` that loading would open, the index of shards included."""
        if self.file or not self.is_model:
            return []
        names = sorted(name for name in self._weight_names if _variant_of(name) == self.chosen_variant)
        for kind in _FORMATS:
            of_kind = [name for name in names if kind in name.split(".")]
            indexes = [name for name in of_kind if name.endswith(".json")]
            whole = [name for name in of_kind if name not in indexes and "-of-" not in name]
            # diffusers looks for an index first, and transformers for one file.
            if indexes and (not whole or hasattr(self.cls, "load_config")):
                return [indexes[0], *self._shards(indexes[0])]
            if whole:
                return whole[:1]
            if of_kind:
                raise OffloadError(f"{self.folder} has shards of {self.name} but not their index.json. Get it too.")
        return []

    @cached_property
    def stored(self) -> dict[str, Entry]:
        """What its safetensors files hold."""
        folder, names = (self.file.folder, [self.file.name]) if self.file else (self.folder, self.weight_files)
        headers = read_headers(folder, [name for name in names if name.endswith((".safetensors", ".sft"))])
        return {key: entry for header in headers for key, entry in header.items()}

    def fetch_configs(self) -> Path:
        self._check_configs()
        folder = self.folder.fetch(self._small_files)
        for name in self._small_files:
            check = check_config if name.endswith("config.json") else check_vocabulary
            check(File(self.folder, name))
        return folder

    def fetch_weights(self) -> Path:
        if self.file is not None:
            return self.file.fetch()
        if not self.weight_files:
            raise OffloadError(lacks(self.folder, f"weights of {self.name}", "Download or copy the whole pipeline."))
        return self.folder.fetch(self.weight_files)

    def identity(self) -> list[Any]:
        files = [*self._small_files, *self.weight_files]
        return [self.name, self.folder.identity(files), self.file and self.file.identity()]

    @property
    def _weight_names(self) -> list[str]:
        return [name for name in self.folder.names if _is_weight_name(name)]

    @property
    def _small_files(self) -> list[str]:
        names = (name for name in self.folder.names if name.endswith(_SMALL_SUFFIXES) and name[0] != ".")
        return [name for name in names if not _is_weight_name(name) and name not in INDEXES]

    def _check_configs(self) -> None:
        if CONFIG not in self.folder.names and (self.is_model or not self._small_files):
            what = CONFIG if self.is_model else "files"
            raise OffloadError(lacks(self.folder, f"{what} for {self.name}", "Download or copy the whole folder."))

    def _shards(self, index: str) -> list[str]:
        shards = sorted(set(read_json(self.folder, index).get("weight_map", {}).values()))
        if missing := [shard for shard in shards if shard not in self.folder.names]:
            raise OffloadError(lacks(self.folder, f"{', '.join(missing)}, which {index} names", "Download the rest."))
        return shards


def is_model(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, torch.nn.Module)


def is_denoiser(name: str) -> bool:
    return "transformer" in name or "unet" in name


def described_class(folder: Folder, declared: Sequence[Any]) -> Any:
    """The class for the configs in `folder`, where a pipeline has `declared` some. None if nothing tells.

    A pipeline takes a part of a transformers model, such as T5's encoder, so there its own choice stands.
    """
    name = next(
        (name for name in (CONFIG, "scheduler_config.json", "guider_config.json") if name in folder.names), None
    )
    config = read_json(folder, name) if name else {}
    if isinstance(config.get("_class_name"), str):
        named = next((cls for cls in declared if cls.__name__ == config["_class_name"]), None)
        return named or find_class("diffusers", config["_class_name"])
    concrete = (cls for cls in declared if not is_model(cls) or getattr(cls, "config_class", True) is not None)
    return next(concrete, None) or find_class("transformers", next(iter(config.get("architectures") or ()), ""))


def check_variants(parts: Collection[Part], variant: str | None) -> None:
    models = [part for part in parts if part.is_model]
    if variant is not None and models and all(part.file for part in models):
        raise ArgumentError("--variant chooses among the files of a folder, and this checkpoint is a single file.")
    if variant is not None and any(part.variants for part in models):
        known = {name for part in models for name in part.variants if name}
        check_name(variant, known, "--variant: the checkpoint has no variant")
    for part in models:
        if part.variants and part.variants.isdisjoint({part.variant, None}):
            flags = " or ".join(f"--variant {name}" for name in sorted(map(str, part.variants)))
            raise ArgumentError(f"The weights of {part.name} are there as a variant only. Use {flags}.")


def _is_weight_name(name: str) -> bool:
    stem, *rest = name.split(".")
    is_index = "index" in rest and rest[-1] == "json"
    return stem.partition("-0")[0] in _STEMS and bool(rest) and (rest[-1] in _FORMATS or is_index)


def _variant_of(name: str) -> str | None:
    """From `model.fp16.safetensors`, `model.fp16-00001-of-00002.safetensors`, their older orders and their indexes."""
    words = [word for word in name.split(".")[1:] if word not in (*_FORMATS, "index", "json")]
    return words[0].partition("-0")[0] if words else None
