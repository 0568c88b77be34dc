"""Find the file or the folder that a user's text names."""

import json
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from offload_disk.errors import ArgumentError
from offload_disk.recipes.failures import explained
from offload_disk.recipes.folders import Folder, HubFolder, LocalFolder
from offload_disk.recipes.hub import Repository
from offload_disk.recipes.paths import expanded

INDEXES = ("model_index.json", "modular_model_index.json")
WEIGHT_SUFFIXES = (".safetensors", ".sft", ".gguf", ".ckpt", ".bin", ".pt", ".pth")
MAX_JSON_BYTES = 32_000_000
MAX_JSON_DEPTH = 64
_HUB_NAME = re.compile(
    r"(?P<site>https?://(?:huggingface\.co|hf\.co)/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:/(?:blob|resolve|tree)/(?P<revision>refs/pr/\d+|[^/?]+))?(?:/(?P<path>[^?]+?))?/?(?:\?.*)?"
)


@dataclass(frozen=True)
class File:
    folder: Folder
    name: str

    def __str__(self) -> str:
        return self.name if str(self.folder) == "." else f"{self.folder}/{self.name}"

    @property
    def is_at_hand(self) -> bool:
        return not isinstance(self.folder, HubFolder) or self.folder.is_at_hand(self.name)

    def fetch(self) -> Path:
        return self.folder.fetch([self.name]) / self.name

    def identity(self) -> str:
        return self.folder.identity([self.name])


def find(text: str, flag: str, revision: str | None = None) -> File | Folder:
    path = expanded(text)
    if text and path.exists():
        return _file_or_folder(LocalFolder(path.parent), path.name) if path.is_file() else LocalFolder(path)
    match = _HUB_NAME.fullmatch(text)
    # Neither a mistyped path nor the name of a private folder is sent to the hub.
    if match is None or Path(path.parts[0]).exists() or match["repo"].endswith(WEIGHT_SUFFIXES):
        raise ArgumentError(f"{flag}: {text!r} is no file or folder. A model on the hub is written OWNER/NAME.")
    inside = PurePosixPath(unquote(match["path"] or "") if match["site"] else match["path"] or "")
    revision = revision or (match["revision"] and unquote(match["revision"]))
    wanted = inside.parent if inside.suffix == ".json" else inside  # an index or a config stands for its folder
    top = HubFolder(Repository(match["repo"], revision, wanted), PurePosixPath())
    if match["path"] is None:
        return top
    if inside.name in (parent := top.below(str(inside.parent))).names:
        return _file_or_folder(parent, inside.name)
    if not top.below(str(inside)).names:
        raise ArgumentError(f"{flag}: {lacks(top, str(inside))}")
    return top.below(str(inside))


def find_folder(text: str, flag: str, revision: str | None = None) -> Folder:
    """A config file stands for its folder."""
    found = find(text, flag, revision)
    if isinstance(found, File) and not found.name.endswith("config.json"):
        raise ArgumentError(f"{flag} {text}: name a folder or a hub id.")
    return found.folder if isinstance(found, File) else found


def lacks(folder: Folder, what: str, advice: str = "") -> str:
    """The sentences that say that a folder lacks something. During an outage it may be only the cache that does."""
    if isinstance(folder, HubFolder) and folder.repository.outage:
        return f"The cached copy of {folder} has no {what}, and {folder.repository.outage}"
    return f"{folder} has no {what}. {advice}".rstrip()


def read_json(folder: Folder, name: str) -> dict[str, Any]:
    path = File(folder, name).fetch()
    with explained(f"Cannot read {path}"):
        if (size := path.stat().st_size) > MAX_JSON_BYTES:
            raise ValueError(f"it has {size:,} bytes, and the limit is {MAX_JSON_BYTES:,}.")
        try:
            content = json.loads(path.read_bytes())
            is_too_deep = _depth(content) > MAX_JSON_DEPTH
        except RecursionError:
            is_too_deep = True
        if is_too_deep:
            raise ValueError(f"it is nested deeper than the limit of {MAX_JSON_DEPTH} levels.")
        if not isinstance(content, dict):
            raise ValueError("it is no JSON object.")
    return content


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _file_or_folder(folder: Folder, name: str) -> File | Folder:
    return folder if name in INDEXES else File(folder, name)
