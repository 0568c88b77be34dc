"""Read the settings back from an output. Anyone may have written the file, so this follows nothing that it names."""

import json
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image

from offload_disk.errors import ArgumentError
from offload_disk.generation.parameters import NEGATIVE_PROMPT, PROMPT, parse_parameters
from offload_disk.generation.writing import CONTAINERS, MOST_IN_EXIF
from offload_disk.recipes.failures import explained
from offload_disk.recipes.paths import expanded


class StoredSettings(NamedTuple):
    settings: dict[str, str]  # in a grid, one that varies has its values with commas between them
    prompts: list[str]
    negative_prompts: list[str]
    is_grid: bool


def read_settings(path: Path) -> StoredSettings:
    with explained(f"Cannot read the settings in {path}", ArgumentError):
        file = expanded(path)
        text, size = _from_container(file) if file.suffix.lower() in CONTAINERS else _from_picture(file)
        settings = parse_parameters(text) if "Software: offload-disk" in text else {}
        if settings.get("Software") != "offload-disk":
            raise ValueError("offload-disk did not write it, or a program has removed them.")
        varying = json.loads(settings.get("Grid", "{}"))
        # The first version did not mark its grids, and put each of their prompts on a line.
        cell = [int(side) for side in settings.get("Size", "0x0").split(",")[0].split("x")]
        is_larger = any(0 < 2 * own <= whole for own, whole in zip(cell, size, strict=True))
        is_unmarked_grid = is_larger and "Grid" not in settings
        texts = {name: [settings[name]] if name in settings else [] for name in (PROMPT, NEGATIVE_PROMPT)}
        for name, each in texts.items():
            texts[name] = each[0].split("\n") if each and is_unmarked_grid else list(map(str, varying.get(name, each)))
        return StoredSettings(settings, texts[PROMPT], texts[NEGATIVE_PROMPT], "Grid" in settings or is_unmarked_grid)


def _from_picture(file: Path) -> tuple[str, tuple[int, int]]:
    with Image.open(file, formats=("PNG", "JPEG", "WEBP", "GIF", "TIFF")) as image:
        if image.format == "PNG":
            text = image.info.get("parameters", "")
        elif image.format == "GIF":
            text = image.info.get("comment", b"").decode()
        elif image.format == "TIFF":  # Pillow decodes its tags as Latin-1
            text = image.getexif().get(ExifTags.Base.ImageDescription, "").encode("latin-1").decode()
        else:
            comment = image.getexif().get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.UserComment, b"")
            if len(comment) >= MOST_IN_EXIF:
                raise ValueError("its prompts were cut, since they were too long for this format.")
            text = comment.removeprefix(b"UNICODE\0").decode("utf-16-be", errors="replace")
        return str(text), image.size


def _from_container(file: Path) -> tuple[str, tuple[int, int]]:
    import av

    # With the format named, FFmpeg cannot take the file for a playlist of other files or addresses.
    with file.open("rb") as opened, av.open(opened, "r", format=CONTAINERS[file.suffix.lower()][0]) as container:
        text = next((value for name, value in container.metadata.items() if name.lower() == "comment"), "")
        return text, next(((stream.width, stream.height) for stream in container.streams.video), (0, 0))
