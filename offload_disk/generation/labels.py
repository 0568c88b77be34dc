"""What tells the jobs of a sweep apart, for the names of files and the captions of a grid."""

from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from pathlib import Path

from offload_disk.generation.request import Job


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
            "steps": str(job.steps or ""),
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
