"""Arguments of a pipeline that take images, a video or sound are given files. This reads them in its own terms."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map

from offload_disk.errors import ArgumentError
from offload_disk.generation.media import Clip, Reading, read_clip
from offload_disk.generation.pictures import resized
from offload_disk.generation.request import Job
from offload_disk.recipes.failures import check_name
from offload_disk.recipes.fingerprints import fingerprint
from offload_disk.recipes.interfaces import Input, Medium, medium_of
from offload_disk.recipes.paths import expanded

# The fields in which a record, such as a reference or a condition, holds each medium.
_FIELDS = {Medium.IMAGE: ("image", "frames"), Medium.VIDEO: ("frames", "video"), Medium.SOUND: ("audio",)}


class Inputs:
    """The files of a run, each read and hashed once."""

    def __init__(self, keeps_alpha: bool = False) -> None:
        """`keeps_alpha` is for a model that takes RGBA."""
        self._keeps_alpha = keeps_alpha
        self._clips: dict[tuple[Path, Medium | None, Reading], Clip] = {}
        self._fingerprints: dict[Path, str] = {}

    @property
    def paths(self) -> list[Path]:
        return list(dict.fromkeys(path for path, _, _ in self._clips))

    def read(
        self,
        path: Path,
        wanted: Medium | None,
        is_mask: bool = False,
        size: tuple[int, int] | None = None,
        length: int | None = None,
    ) -> Clip:
        key = path, wanted, Reading(is_mask, self._keeps_alpha, size, length)
        if key not in self._clips:
            self._clips[key] = read_clip(*key)
        return self._clips[key]

    def fingerprint(self, path: Path) -> str:
        if path not in self._fingerprints:
            self._fingerprints[path] = fingerprint([expanded(path)])
        return self._fingerprints[path]

    def from_json(self, name: str, described: Input, value: Any) -> Any:
        """`value` with its files read. Sound stays a `Sound`, as only the loaded pipeline knows its rate."""
        records = [
            cls for base in described.types if dataclasses.is_dataclass(base) for cls in (*base.__subclasses__(), base)
        ]
        return tree_map(partial(self._from_item, name, records), value, is_leaf=lambda each: isinstance(each, dict))

    def _from_item(self, name: str, records: list[Any], value: Any) -> Any:
        if records and isinstance(value, str | dict):
            return self._record(name, records, {"file": value} if isinstance(value, str) else value)
        if (medium := medium_of(name)) is None or not isinstance(value, str):
            return value
        is_mask = "mask" in name
        clip = self.read(Path(value), None if is_mask and medium is Medium.IMAGE else medium, is_mask)
        if medium is Medium.SOUND:
            return clip.sound
        return clip.frames if Medium.VIDEO in (medium, clip.medium) else clip.frames[0]

    def _record(self, name: str, classes: list[Any], given: dict[str, Any]) -> Any:
        if not isinstance(given.get("file"), str):
            raise ArgumentError(f"""--args: each of {name!r} is a file's name, or as in {{"file": "a.png"}}.""")
        clip = self.read(Path(given["file"]), None)
        audio = None if clip.sound is None else torch.from_numpy(clip.sound.samples)
        known = {"fps": clip.fps, "audio": audio, "sample_rate": clip.sound and clip.sound.rate}
        content = {Medium.IMAGE: clip.frames and clip.frames[0], Medium.VIDEO: clip.frames, Medium.SOUND: audio}
        settings = {key: value for key, value in given.items() if key != "file"}
        for holder in _FIELDS[clip.medium]:
            for cls in classes:
                fields = {field.name: field for field in dataclasses.fields(cls)}
                needed = {key for key, field in fields.items() if field.default is dataclasses.MISSING}
                if holder in fields and needed <= {holder, *settings}:
                    for key in settings:
                        check_name(key, fields, f"--args: {cls.__name__} has no")
                    filled = {key: value for key, value in known.items() if key in fields and value is not None}
                    return cls(**filled | {holder: content[clip.medium]} | settings)
        raise ArgumentError(f"--args: {name!r} cannot take {given['file']}, which is {clip.medium.value}.")


@dataclass(frozen=True)
class MediaArguments:
    """How one pipeline takes a job's images, video and mask. None leaves a file as it is."""

    inputs: Inputs
    names: Mapping[str, str]  # of the arguments, by setting
    video_size: tuple[int, int] | None  # also of a video's mask
    image_size: tuple[int, int] | None
    mask_size: tuple[int, int] | None  # of an image's mask
    length: int | None  # of a video
    last_image: str | None  # the argument for the second of two images

    def video(self, path: Path) -> Clip:
        return self.inputs.read(path, Medium.VIDEO, size=self.video_size, length=self.length)

    def keywords(self, job: Job, fitted_size: tuple[int, int] | None = None) -> dict[str, Any]:
        """`fitted_size` is the result's, where the video's proportions have decided it. Not every pipeline resizes."""
        keywords: dict[str, Any] = {}
        if job.video is not None:
            video = [resized(frame, fitted_size) for frame in self.video(job.video).frames]
            keywords[self.names["video"]] = video
            if job.mask is not None:
                frames = self.inputs.read(job.mask, None, True, self.video_size, len(video)).frames
                mask = [resized(frame, fitted_size) for frame in frames]
                keywords[self.names["mask"]] = mask * len(video) if len(mask) == 1 else mask
        elif job.mask is not None:
            keywords[self.names["mask"]] = self.inputs.read(job.mask, None, True, self.mask_size, 1).frames[0]
        if job.images:
            images = [self.inputs.read(path, Medium.IMAGE, size=self.image_size).frames[0] for path in job.images]
            if len(images) == 2 and self.last_image:
                keywords[self.last_image] = images.pop()
            name = self.names["image"]
            keywords[name] = images if len(images) > 1 or name.endswith("images") else images[0]
        return keywords
