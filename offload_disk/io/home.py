"""The folder that holds the default spill folder and the tuning profiles."""

import os
from pathlib import Path

import platformdirs


def home_folder() -> Path:
    """`$OFFLOAD_DISK_HOME`, else the user's cache folder. It may not exist yet."""
    chosen = os.environ.get("OFFLOAD_DISK_HOME")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("offload-disk", appauthor=False)
