"""A pipeline's index: its class, and the class and the place of each of its components."""

import importlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from offload_disk.errors import ArgumentError, OffloadError
from offload_disk.integrations.loading import single_file_shapes
from offload_disk.recipes.failures import explained
from offload_disk.recipes.folders import Folder
from offload_disk.recipes.sources import INDEXES, File, find, find_folder, lacks, read_json


class Listed(NamedTuple):
    """A component as an index lists it."""

    library: str
    class_name: str
    elsewhere: dict[str, Any]  # a modular index's `pretrained_model_name_or_path`, `subfolder`, `revision`, `variant`


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder  # with the index
    index: dict[str, Any]  # empty for a lone model
    single_file: File | None

    def __str__(self) -> str:
        return str(self.single_file or self.folder)

    @property
    def components(self) -> dict[str, Listed]:
        listed = {name: _listed(value) for name, value in self.index.items() if name[:1] != "_"}
        return {name: entry for name, entry in listed.items() if entry is not None}

    @property
    def settings(self) -> dict[str, Any]:
        """What the index holds besides components."""
        return {name: value for name, value in self.index.items() if not _is_component(value)}

    def place_of(self, name: str) -> File | Folder:
        """A copy of a modular checkpoint has the index of the original, so its own folders come first."""
        elsewhere = self.components[name].elsewhere
        subfolder = elsewhere.get("subfolder") or ""
        source = elsewhere.get("pretrained_model_name_or_path") or elsewhere.get("repo")
        if (own := self.folder.below(subfolder or name)).names:
            return own
        if source:
            found = find(source, f"The index's place for {name}", elsewhere.get("revision"))
            return found if isinstance(found, File) else found.below(subfolder)
        if any(file.endswith("config.json") for file in self.folder.names):  # the oldest pipelines have no subfolders
            return self.folder
        raise OffloadError(lacks(self.folder, f"folder for {name}", "Download or copy the whole pipeline."))


def find_checkpoint(model: str, config: str | None, revision: str | None, may_download: bool) -> Checkpoint:
    found = find(model, "MODEL", revision)
    if not isinstance(found, File):
        if config is not None:
            raise ArgumentError(f"--config is for a single-file checkpoint, and {model} has its own configs.")
        return Checkpoint(found, _read_index(found), None)
    check_at_hand(found, may_download)
    folder = find_folder(config, "--config") if config else usual_configs(found, "--config")
    if not (index := _read_index(folder)):
        raise ArgumentError(lacks(folder, INDEXES[0], "Name the folder of a whole diffusers pipeline."))
    return Checkpoint(folder, index, found)


def check_at_hand(file: File, may_download: bool) -> None:
    if not (may_download or file.is_at_hand):
        raise ArgumentError(f"{file} is not on this machine, and a plan downloads no weights. Use `hf download`.")


def usual_configs(file: File, flag: str) -> Folder:
    """The repository whose configs diffusers takes for a checkpoint with these names and shapes."""
    from diffusers.loaders.single_file_utils import fetch_diffusers_config

    with explained(f"Cannot tell which model {file} is. Name its configs with {flag}"):
        usual = fetch_diffusers_config(single_file_shapes(file.fetch()))
    try:
        return find_folder(usual["pretrained_model_name_or_path"], flag)
    except OffloadError as error:
        raise OffloadError(f"{error} diffusers looks there for the configs of {file}; see {flag}.") from error


def find_class(library: str, name: str) -> Any:
    """None if the libraries have no such class. Code that comes with a model is never imported."""
    is_library = library.partition(".")[0] in ("diffusers", "transformers")
    for module in [library] if is_library else [f"diffusers.pipelines.{at}{library}" for at in ("", "deprecated.")]:
        try:
            return getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError):
            continue
    return None


def _read_index(folder: Folder) -> dict[str, Any]:
    """Of two indexes the classic one, unless only the modular one names a class that diffusers has."""
    indexes = []
    for name in filter(folder.names.__contains__, INDEXES):
        indexes.append(read_json(folder, name))
        class_name = indexes[-1].get("_class_name")
        is_fitting = name == INDEXES[1] or "Modular" not in str(class_name)
        if isinstance(class_name, str) and is_fitting and find_class("diffusers", class_name):
            return indexes[-1]
    if indexes and not isinstance(indexes[0].get("_class_name"), str):
        raise OffloadError(f"{folder} names no pipeline of diffusers. Code that comes with a model is never run.")
    return indexes[0] if indexes else {}


def _is_component(value: Any) -> bool:
    return (
        isinstance(value, list)
        and (len(value) == 2 or (len(value) == 3 and isinstance(value[2], dict)))
        and all(part is None or isinstance(part, str) for part in value[:2])
    )


def _listed(value: Any) -> Listed | None:
    if not _is_component(value):
        return None
    elsewhere = value[2] if len(value) == 3 else {}
    library, class_name = value[:2]
    if library is None and (elsewhere.get("pretrained_model_name_or_path") or elsewhere.get("repo")):
        library, class_name = elsewhere.get("type_hint") or (None, None)  # it was not loaded when the index was saved
    return Listed(library, class_name, elsewhere) if library and class_name else None
