"""Keeps the finished cells of a grid on the disk until the grid is saved, so that a rerun can go on from them."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageSequence

from offload_disk.atomic import atomic_write
from offload_disk.errors import OffloadError, OffloadWarning
from offload_disk.generation.media import Clip
from offload_disk.generation.metadata import Result
from offload_disk.generation.parameters import format_parameters, parse_parameters
from offload_disk.generation.request import Job
from offload_disk.generation.writing import write

_CELL = re.compile(r"cell-(?P<job>\d+)-(?P<position>\d+)of(?P<batch>\d+)\.(png|tiff|mp4)")
_TIFF_DESCRIPTION = 270


@dataclass(frozen=True)
class KeptCells:
    """A cell is an ordinary output with its settings. A video's frames are also kept losslessly, as a TIFF's pages."""

    folder: Path  # named by a digest of all that decides the grid
    jobs: tuple[Job, ...]

    def keep(self, results: Sequence[Result]) -> None:
        """`results` are those of one job. A failure only warns, since they are still in memory for this run's grid."""
        number = self.jobs.index(results[0].job) + 1
        try:
            self.folder.mkdir(exist_ok=True)
            for position, result in enumerate(results, 1):
                _write_cell(result, self._stem(number, position, len(results)))
        except (OffloadError, OSError) as error:
            warnings.warn(f"A finished cell of the grid is kept in memory only: {error}", OffloadWarning, stacklevel=1)

    def load(self) -> dict[Job, list[Result]]:
        """The results of the jobs whose cells are all there and can be read."""
        batches = {int(match["job"]): int(match["batch"]) for match in self._matches()}
        loaded = {}
        for number, job in enumerate(self.jobs, 1):
            if size := batches.get(number):
                with suppress(Exception):  # Pillow has many errors for a damaged file, whose job then runs again
                    loaded[job] = [_read_cell(job, self._stem(number, at, size)) for at in range(1, size + 1)]
        return loaded

    def remove(self) -> None:
        """Files that the user has put in the folder stay."""
        with suppress(OSError):
            for match in self._matches():
                (self.folder / match[0]).unlink(missing_ok=True)
            self.folder.rmdir()

    def _stem(self, number: int, position: int, batch_size: int) -> Path:
        return self.folder / f"cell-{number:04}-{position}of{batch_size}"

    def _matches(self) -> list[re.Match[str]]:
        return [match for file in self.folder.glob("cell-*") if (match := _CELL.fullmatch(file.name))]


def _write_cell(result: Result, stem: Path) -> None:
    clip, parameters = result.clip, format_parameters(result.settings)
    write(clip, stem.with_suffix(".png" if clip.fps is None else ".mp4"), parameters)
    if clip.fps is not None:
        first, *later = clip.frames
        description = parameters.encode(errors="replace")
        with atomic_write(stem.with_suffix(".tiff")) as temporary:
            first.save(temporary, save_all=True, append_images=later, description=description)


def _read_cell(job: Job, stem: Path) -> Result:
    if (file := stem.with_suffix(".png")).exists():
        with Image.open(file) as image:
            return Result(job, Clip([image.copy()]), parse_parameters(image.info["parameters"]))
    with Image.open(stem.with_suffix(".tiff")) as pages:
        # Pillow decodes the tags of a TIFF as Latin-1.
        settings = parse_parameters(pages.getexif()[_TIFF_DESCRIPTION].encode("latin-1").decode())
        frames = [page.copy() for page in ImageSequence.Iterator(pages)]
    if len(frames) != int(settings["Frames"]):
        raise ValueError("frames are missing")
    return Result(job, Clip(frames, float(settings["FPS"])), settings)
