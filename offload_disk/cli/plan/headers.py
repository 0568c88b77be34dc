"""What a checkpoint's configs and safetensors headers say. No weight is read or downloaded."""

from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import huggingface_hub as hub
from huggingface_hub.utils import disable_progress_bars

from offload_disk.cli.sources import WEIGHT_SUFFIXES, find, from_hub, hub_revision
from offload_disk.errors import ArgumentError
from offload_disk.store import read_header

_CONFIGS = ["model_index.json", "config.json", "*/config.json"]
_REQUESTS_AT_ONCE = 8


class Stored(NamedTuple):
    """One weight in a file."""

    dtype: str  # safetensors' code, such as "BF16"
    nbytes: int


@dataclass(frozen=True)
class Files:
    """A checkpoint whose configs are in `folder`. Its weights are there too, or on the hub."""

    folder: Path
    weight_files: list[str]  # relative to `folder`
    read: Callable[[str], dict[str, Stored]]

    def names(self, subfolder: str, variant: str | None) -> list[str]:
        """The files that loading would choose: the variant's where there are any, else the plain ones."""
        inside = [path for path in map(PurePosixPath, self.weight_files) if path.parent == PurePosixPath(subfolder)]
        # A single-file copy of the whole pipeline often lies beside the parts.
        parts = [path for path in inside if path.name.startswith(("diffusion_pytorch_model", "model"))]
        chosen = [path for path in parts if variant and _variant_of(path) == variant]
        return [str(path) for path in chosen or [path for path in parts if _variant_of(path) is None]]

    def variants(self) -> set[str]:
        return {variant for name in self.weight_files if (variant := _variant_of(PurePosixPath(name)))}

    def stored(self, names: Iterable[str]) -> dict[str, Stored]:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return {weight: entry for header in pool.map(self.read, names) for weight, entry in header.items()}


def find_files(model: str, revision: str | None) -> Files:
    # Checked first, because looking for a single file on the hub downloads it.
    names_a_file = model.partition("?")[0].endswith(WEIGHT_SUFFIXES) and not Path(model).expanduser().is_dir()
    found = None if names_a_file else find(model, revision, "MODEL")
    if isinstance(found, str):
        return _on_hub(found, revision or hub_revision(model))
    if found is None or not found.is_dir():
        raise ArgumentError(f"{model} is a single file. A plan needs configs: name its pipeline's folder or hub id.")
    return Files(found, _listed(found), lambda name: _read_local(found / name))


def bytes_by_dtype(stored: Iterable[Stored]) -> Counter[str]:
    total: Counter[str] = Counter()
    for dtype, nbytes in stored:
        total[dtype] += nbytes
    return total


def _on_hub(repo: str, revision: str | None) -> Files:
    with from_hub(repo), disable_progress_bars():
        folder = Path(hub.snapshot_download(repo, revision=revision, allow_patterns=_CONFIGS))
        commit = folder.name
        try:
            names = hub.list_repo_files(repo, revision=commit)
        except Exception:  # offline, in any of the ways that the HTTP client has of saying so
            if not (names := _listed(folder)):
                raise

    def read(name: str) -> dict[str, Stored]:
        if (folder / name).is_file():
            return _read_local(folder / name)
        with from_hub(f"the header of {repo}/{name}"):
            tensors = hub.parse_safetensors_file_metadata(repo, name, revision=commit).tensors
        return {key: Stored(info.dtype, info.data_offsets[1] - info.data_offsets[0]) for key, info in tensors.items()}

    return Files(folder, [name for name in names if name.endswith(".safetensors")], read)


def _listed(folder: Path) -> list[str]:
    paths = [*folder.glob("*.safetensors"), *folder.glob("*/*.safetensors")]
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _read_local(path: Path) -> dict[str, Stored]:
    return {name: Stored(entry.dtype, entry.length) for name, entry in read_header(path).items()}


def _variant_of(path: PurePosixPath) -> str | None:
    """From `model.fp16.safetensors`, `model.fp16-00001-of-00002.safetensors` or the older order of the two."""
    return path.stem.partition(".")[2].partition("-0")[0] or None
