"""Images, videos and sound, and reading them from files."""

import warnings
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from PIL import Image

from offload_disk.errors import ArgumentError, OffloadWarning
from offload_disk.generation import pictures
from offload_disk.generation.sounds import Sound, decode_sound
from offload_disk.generation.videos import Video, decode_animation, decode_stream
from offload_disk.recipes.failures import explained
from offload_disk.recipes.interfaces import Medium
from offload_disk.recipes.paths import expanded

MAX_IMAGE_PIXELS = 150_000_000  # also of one frame
MAX_VIDEO_FRAMES = 10_000
MAX_VIDEO_PIXELS = 1_100_000_000  # in all frames that are kept, which take 4 bytes a pixel


@dataclass(frozen=True)
class Clip:
    """An input or a result. A still image has one frame, and sound alone has none."""

    frames: list[Image.Image]
    fps: float | None = None
    sound: Sound | None = None

    @property
    def medium(self) -> Medium:
        return Medium.SOUND if not self.frames else Medium.VIDEO if len(self.frames) > 1 else Medium.IMAGE


@dataclass(frozen=True)
class Reading:
    """The form in which the pictures of a file are wanted."""

    is_mask: bool = False
    keeps_alpha: bool = False  # RGBA in place of RGB; never for a mask
    size: tuple[int, int] | None = None
    length: int | None = None  # in frames; later ones are not decoded


def read_clip(path: Path, wanted: Medium | None, reading: Reading | None = None) -> Clip:
    """`wanted` is None where any medium will do."""
    file, reading = expanded(path), reading or Reading()
    noun = {Medium.IMAGE: "the image", Medium.VIDEO: "the video", Medium.SOUND: "the sound", None: "the file"}[wanted]
    with explained(f"Cannot read {noun} {path}", ArgumentError):
        if wanted is Medium.IMAGE or (wanted is not Medium.SOUND and _is_image(file)):
            clip = _read_image(file, reading, only_first=wanted is Medium.IMAGE)
        else:
            clip = _read_container(file, reading, with_frames=wanted is not Medium.SOUND)
    if not clip.frames and (clip.sound is None or wanted is Medium.VIDEO or reading.is_mask):
        raise ArgumentError(f"{path} has no {'sound' if wanted is Medium.SOUND else 'pictures'}.")
    return clip


def _is_image(file: Path) -> bool:
    return Image.registered_extensions().get(file.suffix.lower()) not in (None, "MPEG")


def _read_image(file: Path, reading: Reading, only_first: bool) -> Clip:
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        try:
            image = Image.open(file)
        except Image.DecompressionBombError:  # Pillow's own limit is a little above ours
            raise ValueError(f"it has more than the limit of {MAX_IMAGE_PIXELS:,} pixels.") from None
    with image:
        _check_picture(*image.size)
        video = Video(iter([pictures.as_shown(image)])) if only_first else decode_animation(image)
        return Clip(_kept_frames(video, reading, file), video.fps)


def _read_container(file: Path, reading: Reading, with_frames: bool) -> Clip:
    import av

    frames: list[Image.Image] = []
    video = Video(iter(()))
    # As an open file, since FFmpeg takes a name with a colon for a protocol.
    with file.open("rb") as opened:
        with av.open(opened, "r") as container:
            streams = [each for each in container.streams.video if not each.disposition & each.disposition.attached_pic]
            if with_frames and streams:
                _check_picture(streams[0].width * float(streams[0].sample_aspect_ratio or 1), streams[0].height)
                video = decode_stream(container, streams[0])
                frames = _kept_frames(video, reading, file)
        opened.seek(0)
        with av.open(opened, "r") as container:
            seconds = len(frames) / video.fps if video.fps and len(frames) == reading.length else None
            sound = decode_sound(container, video.start if frames else None, seconds)
    return Clip(frames, video.fps, sound)


def _kept_frames(video: Video, reading: Reading, file: Path) -> list[Image.Image]:
    frames: list[Image.Image] = []
    expected = min(video.stated_length, reading.length or video.stated_length)
    previous, from_hole = None, False
    for frame in islice(video.frames, reading.length):
        width, height = reading.size or frame.size
        _check_video(max(expected, len(frames) + 1), width, height)
        if reading.is_mask and frame.mode == "RGBA" and not from_hole:
            from_hole = pictures.has_hole(frame)
        frames.append(frames[-1] if frame is previous else _converted(frame, reading, from_hole))
        previous = frame
    if from_hole:
        message = f"The mask {file.name} has a transparent part, so that part is painted anew, whatever its colours."
        warnings.warn(message, OffloadWarning, stacklevel=1)
    return frames


def _converted(frame: Image.Image, reading: Reading, from_hole: bool) -> Image.Image:
    if reading.is_mask:
        frame = pictures.as_mask(frame, from_hole)
    else:
        frame = pictures.without_hidden_colours(frame) if reading.keeps_alpha else pictures.flattened(frame)
    return pictures.resized(frame, reading.size)


def _check_picture(width: float, height: float) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise ValueError(f"it has more than the limit of {MAX_IMAGE_PIXELS:,} pixels.")


def _check_video(length: int, width: int, height: int) -> None:
    if length > (limit := max(1, min(MAX_VIDEO_FRAMES, MAX_VIDEO_PIXELS // (width * height)))):
        remedy = "Cut it, or for --video give --frames or a smaller --size"
        raise ValueError(f"it is longer than the limit of {limit:,} frames at {width}x{height}. {remedy}.")
