"""Which files a run makes, from which jobs."""

import hashlib
import json
import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path

from offload_disk.errors import ArgumentError, OffloadError, OffloadWarning
from offload_disk.generation import limits
from offload_disk.generation.arguments import Calls
from offload_disk.generation.cells import KeptCells
from offload_disk.generation.grids import make_grid
from offload_disk.generation.labels import labels_of, varying
from offload_disk.generation.metadata import Result
from offload_disk.generation.names import batch_files, free_files
from offload_disk.generation.parameters import format_parameters, settings_of_grid
from offload_disk.generation.request import Job
from offload_disk.generation.truncation import is_whole
from offload_disk.generation.writing import SUFFIXES, write
from offload_disk.io.scratch import check_writable
from offload_disk.recipes.interfaces import Medium
from offload_disk.recipes.paths import expanded


@dataclass(frozen=True)
class Output:
    """The files of one job, or the grid of several."""

    jobs: tuple[Job, ...]
    file: Path  # the results of a batch add their numbers to its name
    is_grid: bool
    cells: KeptCells | None  # for a grid of several jobs
    takes_free_name: bool = False  # otherwise it replaces what has its name

    def files(self, count: int) -> list[Path]:
        """Its files, if each job makes `count` results."""
        return batch_files(self.file, 1 if self.is_grid else count)

    def is_finished(self, count: int) -> bool:
        return all(map(is_whole, self.files(count)))

    def save(self, results: Sequence[Result]) -> list[Path]:
        """Returns the files that it has written."""
        if self.is_grid:
            grid = make_grid([(result.job, result.clip) for result in results])
            if grid.sound is None and any(result.clip.sound is not None for result in results):
                warnings.warn(
                    "A grid has no sound. Without --grid each video keeps its own.", OffloadWarning, stacklevel=1
                )
            saved = [(grid, settings_of_grid([result.settings for result in results]))]
        else:
            saved = [(result.clip, dict(result.settings)) for result in results]
        # The results are counted here, since some pipelines ignore --count or return layers.
        with (
            free_files(self.file, len(saved)) if self.takes_free_name else nullcontext(self.files(len(saved))) as files
        ):
            for (clip, settings), file in zip(saved, files, strict=True):
                write(clip, file, format_parameters(settings))
        if self.cells is not None:
            self.cells.remove()
        return files


def save_in(folder: Path, results: Sequence[Result], suffix: str | None = None) -> list[Path]:
    """Save the results of one job under the next free name. Threads and processes may do so at once."""
    clip = results[0].clip
    medium = Medium.SOUND if not clip.frames else Medium.IMAGE if clip.fps is None else Medium.VIDEO
    make_folder(folder)
    file = folder / f"output{suffix or SUFFIXES[medium][0]}"
    return Output((results[0].job,), file, is_grid=False, cells=None, takes_free_name=True).save(results)


def in_file(calls: Calls, named: str | None, grid: bool) -> Output:
    """Only a file that the user has named is replaced. In a folder, the result takes the next free name."""
    _check_grid(calls, grid, len(calls.jobs))
    suffixes, path = SUFFIXES[calls.medium], expanded(named or ".")
    is_folder = path.is_dir() or not path.suffix or str(named).endswith(("/", os.sep))
    if not is_folder and path.suffix.lower() not in suffixes:
        kind, endings = calls.medium.value, ", ".join(suffixes)
        raise ArgumentError(f"--output {path}: the result is {kind}, so name a folder, or a file ending in {endings}.")
    file = path / f"output{suffixes[0]}" if is_folder else path
    make_folder(file.parent)
    cells = None
    if len(calls.jobs) > 1:
        cells = _kept_cells(calls.jobs, file.parent, _digest(calls, _model_identity(calls), calls.jobs))
    output = Output(tuple(calls.jobs), file, grid, cells, takes_free_name=is_folder)
    inputs = [expanded(each) for each in calls.inputs.paths]
    for each in () if is_folder else output.files(calls.count):
        if each != file and each.exists() and any(map(each.samefile, inputs)):
            raise ArgumentError(f"The result would overwrite the input {each}. Name another file with --output.")
    return output


def in_folder(calls: Calls, named: str | None, grid: bool, is_from_file: bool) -> list[Output]:
    """A name ends in a digest of all that decides the result, so that a rerun never takes another's file for done."""
    _check_grid(calls, grid, max(Counter(job.number for job in calls.jobs).values()))
    folder = expanded(named or "outputs")
    if folder.suffix.lower() in chain(*SUFFIXES.values()) and not folder.is_dir():
        remedy = "name a folder" if is_from_file else "name a folder, or add --grid"
        raise ArgumentError(f"--output {folder}: for several generations, {remedy}.")
    make_folder(folder)
    groups = [tuple(jobs) for _, jobs in groupby(calls.jobs, lambda job: job.number if grid else job)]
    by_job = labels_of(calls.jobs)
    shown = [] if grid else [name for name in varying(by_job.values()) if name != "prompt"]
    model, suffix = _model_identity(calls), SUFFIXES[calls.medium][0]
    outputs = []
    for jobs in groups:
        labels, number, digest = by_job[jobs[0]], f"{jobs[0].number:04}", _digest(calls, model, jobs)
        words = [_words(labels["prompt"], 40), *(f"{name}-{_words(labels[name], 20, '.')}" for name in shown)]
        name = "-".join(filter(None, (number, *words, digest)))
        cells = _kept_cells(jobs, folder, f"{number}-{digest}") if len(jobs) > 1 else None
        outputs.append(Output(jobs, folder / f"{name}{suffix}", grid, cells))
    return outputs


def check_trace(file: Path) -> None:
    if file.is_dir():
        raise ArgumentError(f"--trace {file}: name a file, such as trace.json.")
    make_folder(file.parent)


def _check_grid(calls: Calls, grid: bool, jobs: int) -> None:
    if grid:
        if calls.medium is Medium.SOUND:
            raise ArgumentError(f"{calls.interface} makes sound, so it takes no --grid.")
        limits.GRID_CELLS.check(jobs * calls.count, "The grid")


def _model_identity(calls: Calls) -> str:
    """The first time, this reads every local file of the model."""
    classes = [part.cls and part.cls.__name__ for part in calls.recipe.parts]
    return json.dumps([calls.recipe.identity(), classes], sort_keys=True, default=str)


def _digest(calls: Calls, model_identity: str, jobs: Sequence[Job]) -> str:
    identity = json.dumps([calls.identity(job) for job in jobs], sort_keys=True, default=str)
    return hashlib.sha256(f"{model_identity}{identity}".encode()).hexdigest()[:8]


def _kept_cells(jobs: Sequence[Job], folder: Path, name: str) -> KeptCells:
    return KeptCells(folder / f"unfinished-grid-{name}", tuple(jobs))


def _words(text: str, most: int, also: str = "") -> str:
    """In ASCII, which every file system and terminal takes."""
    letters = unicodedata.normalize("NFKD", text.lower()).encode("ascii", "ignore").decode()
    return "-".join(re.findall(rf"[\w{also}]+", letters))[:most].rstrip("-")


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        check_writable(folder)
    except OSError as error:
        cause = "It is a file" if isinstance(error, FileExistsError) else error.strerror
        raise OffloadError(f"Cannot write in {folder}: {cause}. Choose another folder.") from None
