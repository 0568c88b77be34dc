"""Tells local weights apart by samples of their content: the same under any spelling, and on any machine."""

import hashlib
from pathlib import Path

from offload_disk.cli.sources import WEIGHT_SUFFIXES

_SAMPLES = 16
_SAMPLE_BYTES = 16 << 10


def fingerprint(source: str | Path | None) -> str | None:
    """Of a file, or of the weights and configs in a folder and its subfolders. A hub id stands for itself."""
    if source is None or not (path := Path(source)).exists():
        return None if source is None else str(source)
    digest = hashlib.sha256()
    for file in [path] if path.is_file() else sorted([*path.glob("*"), *path.glob("*/*")]):
        if file == path or (file.name.endswith((*WEIGHT_SUFFIXES, "config.json")) and file.is_file()):
            size = file.stat().st_size
            digest.update(str(size).encode())
            with file.open("rb") as stream:
                for at in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                    stream.seek(at)
                    digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()
