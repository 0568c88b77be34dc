"""Paths as they are typed."""

import os
from pathlib import Path


def expanded(path: str | Path) -> Path:
    """As in a shell, `~name` stays as it is if there is no such user. `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))


def short_name(source: str) -> str:
    """A source as metadata has it. Pictures are passed on, so the folders of this machine stay out of them."""
    path = expanded(source)
    return os.path.basename(os.path.abspath(path)) if path.exists() else source
