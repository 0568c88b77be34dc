"""Name the output files, and write each whole or not at all."""

import hashlib
import json
import math
import os
import re
import tempfile
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from offload_disk.cli.failures import explained
from offload_disk.cli.paths import expanded
from offload_disk.cli.run.arguments import Call
from offload_disk.errors import ArgumentError, OffloadError

Frames = list[Image.Image]
"""One result. A still image has one frame."""

_CODECS = {".mp4": "libx264", ".mkv": "libx264", ".mov": "libx264", ".webm": "libvpx-vp9"}
_VIDEO_SUFFIXES = (*_CODECS, ".gif", ".webp")
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")


@dataclass(frozen=True)
class Job:
    """One call of the pipeline."""

    prompt: str | None
    files: tuple[Path, ...]

    def is_finished(self) -> bool:
        return all(file.is_file() for file in self.files)


def single_job(prompt: str | None, output: Path | None, call: Call, grid: bool) -> Job:
    suffixes = _VIDEO_SUFFIXES if call.fps else _IMAGE_SUFFIXES
    output = expanded(output or f"output{suffixes[0]}")
    if output.is_dir() or output.suffix.lower() not in suffixes:
        kind = "a video" if call.fps else "an image"
        raise ArgumentError(f"--output {output}: the result is {kind}, so name a file ending in {', '.join(suffixes)}.")
    _check_writable(output.parent)
    return Job(prompt, _files(output, call, grid))


def jobs_in_folder(prompts: Sequence[str], folder: Path | None, call: Call, grid: bool, settings: Any) -> list[Job]:
    """A name ends in a digest of the prompt and `settings`, so that a rerun never takes another run's file for done."""
    folder = expanded(folder or "outputs")
    if folder.suffix.lower() in (*_VIDEO_SUFFIXES, *_IMAGE_SUFFIXES) and not folder.is_dir():
        raise ArgumentError(f"--output {folder}: with --prompts, name a folder.")
    _check_writable(folder)
    suffix = _VIDEO_SUFFIXES[0] if call.fps else _IMAGE_SUFFIXES[0]
    shared = json.dumps([settings, call.keywords, call.fps], sort_keys=True, default=_describe)
    jobs = []
    for number, prompt in enumerate(prompts, 1):
        # ASCII, which every file system and terminal takes.
        letters = unicodedata.normalize("NFKD", prompt.lower()).encode("ascii", "ignore").decode()
        words = "-".join(re.findall(r"\w+", letters))[:40].rstrip("-")
        digest = hashlib.sha256(f"{shared}{prompt}".encode()).hexdigest()[:8]
        name = "-".join(filter(None, (f"{number:04}", words, digest)))
        jobs.append(Job(prompt, _files(folder / f"{name}{suffix}", call, grid)))
    return jobs


def save(results: Sequence[Frames], job: Job, fps: int | None, grid: bool) -> None:
    if grid:
        results = [[_grid(frames) for frames in zip(*results, strict=True)]]
    files = job.files
    if len(results) != len(files):
        # Some pipelines ignore the count, or return layers. No result is dropped for that.
        files = _numbered(files[0], len(results)) if len(results) > len(files) else files[: len(results)]
    for frames, file in zip(results, files, strict=True):
        partial = file.with_name(f".{os.getpid()}-partial{file.suffix}")
        try:
            with explained(f"Cannot write {file}"):
                _write(frames, partial, fps)
                partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
        print(f"Saved {file}")


def check_trace(file: Path) -> None:
    if file.is_dir():
        raise ArgumentError(f"--trace {file}: name a file, such as trace.json.")
    _check_writable(file.parent)


def _check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "It is a file" if isinstance(error, FileExistsError) else error.strerror
        raise OffloadError(f"Cannot write in {folder}: {cause}. Choose another folder.") from None


def _files(file: Path, call: Call, grid: bool) -> tuple[Path, ...]:
    return (file,) if grid or call.count == 1 else _numbered(file, call.count)


def _numbered(file: Path, count: int) -> tuple[Path, ...]:
    return tuple(file.with_stem(f"{file.stem}-{number:0{len(str(count))}}") for number in range(1, count + 1))


def _describe(value: Any) -> str:
    return (
        f"{value.size}{hashlib.sha256(value.tobytes()).hexdigest()}" if isinstance(value, Image.Image) else str(value)
    )


def _grid(images: Sequence[Image.Image]) -> Image.Image:
    columns = math.ceil(math.sqrt(len(images)))
    width, height = images[0].size
    grid = Image.new(images[0].mode, (columns * width, math.ceil(len(images) / columns) * height))
    for index, image in enumerate(images):
        grid.paste(image, (index % columns * width, index // columns * height))
    return grid


def _write(frames: Frames, file: Path, fps: int | None) -> None:
    if fps is None:
        frames[0].save(file, quality=95)
    elif (codec := _CODECS.get(file.suffix.lower())) is None:
        frames[0].save(file, save_all=True, append_images=frames[1:], duration=1000 / fps, loop=0)
    else:
        import imageio.v2 as imageio

        # The default block size of 16 would rescale any other size.
        options: dict[str, Any] = {"format": "FFMPEG", "fps": fps, "codec": codec, "quality": 8, "macro_block_size": 2}
        imageio.mimwrite(file, [np.asarray(frame.convert("RGB")) for frame in frames], **options)
