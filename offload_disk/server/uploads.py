"""Uploaded pictures, as files that `generation` can read."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from starlette.datastructures import UploadFile

from offload_disk.errors import ArgumentError

_FORMATS = ("PNG", "JPEG", "WEBP")  # some others can name further files and addresses, or are read by other programs
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
_UNSAFE = re.compile(r"[^\w .()-]|^(?=(con|prn|aux|nul|com\d|lpt\d)\b)", re.IGNORECASE)  # the names of Windows' devices
_LONGEST_NAME = 60


class Upload(NamedTuple):
    file: Path
    size: tuple[int, int]


def store(upload: UploadFile, folder: str) -> Upload:
    """It keeps its name where that is safe, since a result's metadata has it. Only the header is decoded."""
    name = _UNSAFE.sub("_", re.split(r"[/\\]", upload.filename or "")[-1][-_LONGEST_NAME:]) or "upload"
    try:
        with Image.open(upload.file, formats=_FORMATS) as image:
            size, kind = image.size, str(image.format).lower()
    except Image.DecompressionBombError:
        raise ArgumentError(f"{name} has too many pixels.") from None
    except (OSError, ValueError):
        raise ArgumentError(f"{name} is not a PNG, JPEG or WebP picture.") from None
    # The suffix decides which library reads the file.
    file = Path(tempfile.mkdtemp(dir=folder), name if Path(name).suffix.lower() in _SUFFIXES else f"{name}.{kind}")
    upload.file.seek(0)
    with file.open("xb") as copy:
        shutil.copyfileobj(upload.file, copy)
    return Upload(file, size)
