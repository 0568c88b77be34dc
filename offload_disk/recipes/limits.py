"""Refuse config files that would take the libraries minutes or gigabytes to read, or to build a model from."""

import json
import re
from pathlib import Path

from offload_disk.errors import OffloadError
from offload_disk.recipes.failures import explained
from offload_disk.runtime.torch_private import tree_leaves

MAX_CONFIG_BYTES = 16_000_000  # also of an index, which for the largest models lists 100,000 tensors
MAX_VOCABULARY_BYTES = 200_000_000
_MAX_COUNTS = {r"(layers|blocks|depths?|layers_per_block)$": 1_000, r"num_train_timesteps$": 1_000_000}


def check_size(path: Path, limit: int = MAX_CONFIG_BYTES) -> None:
    if (size := path.stat().st_size) > limit:
        raise OffloadError(f"{path} has {size:,} bytes, and the limit for such a file is {limit:,}.")


def check_small_file(path: Path) -> None:
    """Any file of a component but its weights."""
    if not path.name.endswith("config.json"):
        return check_size(path, MAX_VOCABULARY_BYTES)
    check_size(path)

    def check_counts(settings: dict[str, object]) -> None:
        for name, value in settings.items():
            for pattern, limit in _MAX_COUNTS.items():
                counts = tree_leaves(value) if re.search(pattern, name) else ()
                if any(isinstance(count, int) and count > limit for count in counts):
                    raise OffloadError(f"{path} sets {name} above the limit of {limit:,}.")

    with explained(f"Cannot read {path}"):
        json.loads(path.read_bytes(), object_hook=check_counts)
