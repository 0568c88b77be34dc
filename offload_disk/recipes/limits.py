"""Refuse a component's files that would take the libraries minutes or gigabytes to read, or to build a model from."""

import json
import re

from offload_disk.errors import OffloadError
from offload_disk.recipes.sources import File, read_json
from offload_disk.torch_private import tree_leaves

MAX_VOCABULARY_BYTES = 200_000_000
_MAX_COUNTS = {r"(layers|blocks|depths?|layers_per_block)$": 1_000, r"num_train_timesteps$": 1_000_000}


def check_config(file: File) -> None:
    def check_counts(settings: dict[str, object]) -> None:
        for name, value in settings.items():
            for pattern, limit in _MAX_COUNTS.items():
                counts = tree_leaves(value) if re.search(pattern, name) else ()
                if any(isinstance(count, int) and count > limit for count in counts):
                    raise OffloadError(f"{file} sets {name} above the limit of {limit:,}.")

    read_json(file.folder, file.name)  # for the limits of any JSON file
    json.loads(file.fetch().read_bytes(), object_hook=check_counts)


def check_vocabulary(file: File) -> None:
    if (size := file.fetch().stat().st_size) > MAX_VOCABULARY_BYTES:
        raise OffloadError(f"{file} has {size:,} bytes, and the limit is {MAX_VOCABULARY_BYTES:,}.")
