"""Flags that have several values make a job of every combination."""

import math
from collections.abc import Collection, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import product, takewhile
from pathlib import Path
from typing import TypeVar

from offload_disk.cli import limits

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    """One call of the pipeline. None leaves a value to it."""

    number: int  # of the prompt, from 1
    prompt: str | None
    negative_prompt: str | None
    images: tuple[Path, ...]
    video: Path | None
    mask: Path | None
    lora_scales: tuple[float, ...]
    guidance: float | None
    seed: int


@dataclass(frozen=True)
class Sweep:
    prompts: Sequence[str]
    negative_prompts: Sequence[str]
    images: Sequence[Path]
    videos: Sequence[Path]
    masks: Sequence[Path]
    lora_scales: Sequence[Sequence[float]]  # for each LoRA
    guidances: Sequence[float]
    seeds: Sequence[int]
    results_per_job: int

    def check_size(self, takes_one_image: bool = False) -> None:
        """Refuse too many combinations without making them. Only the pipeline tells whether images count."""
        axes: list[Sized] = [self.prompts, self.negative_prompts, self.videos, self.masks, self.guidances, self.seeds]
        axes += [*self.lora_scales, self.images if takes_one_image else ()]
        limits.RESULTS.check(self.results_per_job * math.prod(len(axis) or 1 for axis in axes), "This run")

    def jobs(self, takes_one_image: bool) -> list[Job]:
        self.check_size(takes_one_image)
        images = [(image,) for image in self.images] if takes_one_image else [tuple(self.images)]
        combinations = product(
            _or_unset(self.negative_prompts),
            images or [()],
            _or_unset(self.videos),
            _or_unset(self.masks),
            product(*self.lora_scales),
            _or_unset(self.guidances),
            self.seeds,
        )
        prompts = enumerate(_or_unset(self.prompts), 1)
        return [Job(*prompt, *rest) for prompt, rest in product(prompts, dict.fromkeys(combinations))]


def labels_of(jobs: Sequence[Job]) -> dict[Job, dict[str, str]]:
    """What a sweep can vary, as text."""
    images = _short_names({image for job in jobs for image in job.images})
    videos = _short_names({job.video for job in jobs if job.video})
    masks = _short_names({job.mask for job in jobs if job.mask})
    return {
        job: {
            "prompt": job.prompt or "",
            "negative": job.negative_prompt or "",
            "image": " ".join(images[image] for image in job.images),
            "video": videos[job.video] if job.video else "",
            "mask": masks[job.mask] if job.mask else "",
            "lora": " ".join(f"{scale:g}" for scale in job.lora_scales),
            "guidance": "" if job.guidance is None else f"{job.guidance:g}",
            "seed": str(job.seed),
        }
        for job in jobs
    }


def varying(labels: Collection[Mapping[str, str]]) -> list[str]:
    """The names of the labels that differ."""
    return [name for name in next(iter(labels)) if len({each[name] for each in labels}) > 1]


def _short_names(files: Collection[Path]) -> dict[Path, str]:
    """Their stems, or if two have the same, their paths from the folder where they part."""
    if len({file.stem for file in files}) == len(files):
        return {file: file.stem for file in files}
    levels = zip(*(file.parent.parts for file in files), strict=False)
    shared = len(list(takewhile(lambda folders: len(set(folders)) == 1, levels)))
    return {file: "/".join(file.parts[shared:]) for file in files}


def _or_unset(values: Sequence[T]) -> Sequence[T | None]:
    return values if values else (None,)
