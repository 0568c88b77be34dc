"""What a checkpoint's configs and safetensors headers say. No weight is read or downloaded."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import huggingface_hub as hub
import torch
from huggingface_hub.utils import disable_progress_bars

from offload_disk.cli.checkpoints import Checkpoint, find_checkpoint, subfolder_of
from offload_disk.cli.options import check_name
from offload_disk.cli.paths import expanded
from offload_disk.cli.sources import INDEX, WEIGHT_SUFFIXES, find, from_hub, hub_revision
from offload_disk.errors import ArgumentError, OffloadError
from offload_disk.store import read_header

_CONFIGS = [INDEX, "config.json", "*/config.json"]
_SUFFIXES = (".safetensors", ".bin")
# A single-file copy of the whole pipeline often lies beside the parts.
_PART_NAMES = ("diffusion_pytorch_model", "model", "pytorch_model")
_COMPUTED_IN = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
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
    apart: Mapping[str, Path] = field(default_factory=dict)  # the components that come from a single file

    def names(self, component: str, variant: str | None) -> list[str]:
        """The safetensors files that loading would choose: the variant's where there are any, else the plain ones."""
        if component in self.apart:
            chosen = [str(self.apart[component].absolute())]
        else:
            parts = self._parts(component)
            chosen = parts.get(variant) or parts.get(None, [])
        return [name for name in chosen if name.endswith(".safetensors")]

    def check_variant(self, components: Iterable[str], variant: str | None) -> None:
        parts = {name: self._parts(name) for name in components if name not in self.apart}
        if variant is not None and self.apart and not parts:
            raise ArgumentError("--variant chooses among the files of a folder, and this checkpoint is a single file.")
        if variant is not None and any(parts.values()):
            known = {name for variants in parts.values() for name in variants if name}
            check_name(variant, known, "--variant: the checkpoint has no variant")
        for component, variants in parts.items():
            if variants and variants.keys().isdisjoint({variant, None}):
                flags = " or ".join(f"--variant {name}" for name in variants)
                raise ArgumentError(f"The weights of {component} are there as a variant only. Use {flags}.")

    def check_weights(self, components: Iterable[str]) -> None:
        for name in sorted(set(components) - self.apart.keys()):
            folder = subfolder_of(self.folder, name)
            if not any(file.suffix in WEIGHT_SUFFIXES and file.is_file() for file in folder.iterdir()):
                raise OffloadError(f"{folder} has no weights of {name}. Download or copy the whole pipeline.")

    def stored(self, names: Iterable[str]) -> dict[str, Stored]:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return {weight: entry for header in pool.map(self.read, names) for weight, entry in header.items()}

    def usual_dtype(self, components: Iterable[str], variant: str | None) -> torch.dtype:
        """The dtype to compute in that converts the fewest bytes."""
        totals = dict.fromkeys(_COMPUTED_IN.values(), 0)
        for names in {tuple(self.names(component, variant)) for component in components}:
            for code, nbytes in bytes_by_dtype(self.stored(names).values()).items():
                if dtype := torch.bfloat16 if code.startswith("F8") else _COMPUTED_IN.get(code):
                    totals[dtype] += nbytes
        return max(totals, key=totals.__getitem__)

    def _parts(self, component: str) -> dict[str | None, list[str]]:
        """The component's weight files by their variant."""
        parts: dict[str | None, list[str]] = {}
        for path in map(PurePosixPath, self.weight_files):
            if self.folder / path.parent == subfolder_of(self.folder, component) and path.name.startswith(_PART_NAMES):
                parts.setdefault(_variant_of(path), []).append(str(path))
        return parts


def find_files(model: str, config: str | None, revision: str | None) -> Files:
    # Checked first, because looking for a single file on the hub downloads it.
    path = expanded(model)
    is_at_hand = path.is_dir() or (path.is_file() and path.suffix == ".safetensors")
    if model.partition("?")[0].endswith(WEIGHT_SUFFIXES) and not is_at_hand:
        raise ArgumentError(f"{model} is no safetensors file on this machine. Name its pipeline's folder or hub id.")
    found = find(model, revision, "MODEL")
    if config is not None or (isinstance(found, Path) and found.is_file()):
        checkpoint = find_checkpoint(model, config, revision)
        return local_files(checkpoint, checkpoint.download(None, without=()), {})
    return _on_hub(found, revision or hub_revision(model)) if isinstance(found, str) else _in_folder(found, {})


def local_files(checkpoint: Checkpoint, folder: Path, apart: Mapping[str, Path]) -> Files:
    """Of a checkpoint that is downloaded to `folder`. `apart` are the files that replace some of its components."""
    whole = dict.fromkeys(checkpoint.components, checkpoint.single_file) if checkpoint.single_file else {}
    return _in_folder(folder, {**whole, **apart})


def bytes_by_dtype(stored: Iterable[Stored]) -> Counter[str]:
    total: Counter[str] = Counter()
    for dtype, nbytes in stored:
        total[dtype] += nbytes
    return total


def _in_folder(folder: Path, apart: Mapping[str, Path]) -> Files:
    return Files(folder, _listed(folder), cache(lambda name: _read_local(folder / name)), apart)


def _on_hub(repo: str, revision: str | None) -> Files:
    with from_hub(repo), disable_progress_bars():
        folder = Path(hub.snapshot_download(repo, revision=revision, allow_patterns=_CONFIGS))
        commit = folder.name
        try:
            names = hub.list_repo_files(repo, revision=commit)
        except Exception:  # offline, in any of the ways that the HTTP client has of saying so
            if not (names := _listed(folder)):
                raise

    @cache
    def read(name: str) -> dict[str, Stored]:
        if (folder / name).is_file():
            return _read_local(folder / name)
        with from_hub(f"the header of {repo}/{name}"):
            tensors = hub.parse_safetensors_file_metadata(repo, name, revision=commit).tensors
        return {key: Stored(info.dtype, info.data_offsets[1] - info.data_offsets[0]) for key, info in tensors.items()}

    return Files(folder, [name for name in names if name.endswith(_SUFFIXES)], read)


def _listed(folder: Path) -> list[str]:
    paths = [path for path in (*folder.glob("*"), *folder.glob("*/*")) if path.suffix in _SUFFIXES]
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _read_local(path: Path) -> dict[str, Stored]:
    return {name: Stored(entry.dtype, entry.length) for name, entry in read_header(path).items()}


def _variant_of(path: PurePosixPath) -> str | None:
    """From `model.fp16.safetensors`, `model.fp16-00001-of-00002.safetensors` or the older order of the two."""
    return path.stem.partition(".")[2].partition("-0")[0] or None
