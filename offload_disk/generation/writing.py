"""Write a clip with its metadata, in the format that the file's suffix names, whole or not at all."""

import struct
import warnings
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, TiffTags

from offload_disk.atomic import atomic_write
from offload_disk.errors import OffloadError, OffloadWarning
from offload_disk.generation.media import Clip
from offload_disk.generation.pictures import flattened
from offload_disk.generation.sounds import Sound
from offload_disk.recipes.failures import explained
from offload_disk.recipes.interfaces import Medium

_H264 = ("libx264", {"crf": "10"})
# FFmpeg's names for the container, the video's codec with its options, and the sound's codec.
CONTAINERS: dict[str, tuple[str, Any, str]] = {
    ".mp4": ("mp4", _H264, "aac"),
    ".mkv": ("matroska", _H264, "aac"),
    ".mov": ("mov", _H264, "aac"),
    ".webm": ("webm", ("libvpx-vp9", {"crf": "20", "b": "0"}), "libopus"),
    ".wav": ("wav", None, "pcm_s16le"),
    ".flac": ("flac", None, "flac"),
}
SUFFIXES = {  # the usual one first
    Medium.IMAGE: (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    Medium.VIDEO: (".mp4", ".mkv", ".mov", ".webm", ".gif", ".webp"),
    Medium.SOUND: (".wav", ".flac"),
}
MOST_IN_EXIF = 64_000  # bytes: a JPEG's EXIF block ends at 64 KiB
_FASTEST_GIF = 50  # frames per second. Browsers show a shorter frame for a tenth of a second.
# FFmpeg's numbers for the BT.709 matrix and primaries, the sRGB transfer function, and limited range.
_COLOUR_TAGS = {"colorspace": 1, "color_primaries": 1, "color_trc": 13, "color_range": 1}


def write(clip: Clip, file: Path, parameters: str) -> None:
    if clip.sound is not None and not clip.sound.samples.size and not clip.frames:
        raise OffloadError(f"Cannot write {file}: the sound has no length.")
    suffix = file.suffix.lower()
    parameters = parameters.encode(errors="replace").decode()  # a file's name may be no valid text
    with explained(f"Cannot write {file}"), atomic_write(file) as temporary:
        (_write_container if suffix in CONTAINERS else _write_pictures)(clip, temporary, suffix, parameters)
    if suffix == ".gif" and (clip.fps or 0) > _FASTEST_GIF:
        message = f"{file} has lost frames, since a GIF plays at most {_FASTEST_GIF} a second. An .mp4 would keep them."
        warnings.warn(message, OffloadWarning, stacklevel=1)
    if clip.sound is not None and suffix not in CONTAINERS:
        warnings.warn(f"{file} has lost its sound. An .mp4 would keep it.", OffloadWarning, stacklevel=1)


def _write_pictures(clip: Clip, file: Path, suffix: str, parameters: str) -> None:
    first, options = clip.frames[0], dict[str, Any](quality=95)
    if clip.fps is not None:
        (first, *rest), durations = _timed(clip.frames, clip.fps, is_gif=suffix == ".gif")
        options = {"save_all": True, "append_images": rest, "duration": durations if rest else durations[0], "loop": 0}
    if suffix == ".png":
        options["pnginfo"] = PngImagePlugin.PngInfo()
        options["pnginfo"].add_text("parameters", parameters)
    elif suffix in (".jpg", ".jpeg", ".webp"):
        options["exif"] = _exif(parameters)
    elif suffix == ".gif":
        options["comment"] = parameters.encode()
    elif suffix in (".tif", ".tiff"):
        options = {"description": parameters.encode()}
    (flattened(first) if suffix in (".jpg", ".jpeg", ".bmp") and first.mode == "RGBA" else first).save(file, **options)


def _timed(frames: list[Image.Image], fps: float, is_gif: bool) -> tuple[list[Image.Image], list[int]]:
    """The frames to write and their milliseconds. Rounding each frame's start keeps the errors from adding up."""
    if is_gif and fps > _FASTEST_GIF:
        length = max(1, round(len(frames) * _FASTEST_GIF / fps))
        frames, fps = [frames[index * len(frames) // length] for index in range(length)], _FASTEST_GIF
    unit = 10 if is_gif else 1
    starts = [round(index * 1000 / fps / unit) * unit for index in range(len(frames) + 1)]
    return frames, [end - start for start, end in pairwise(starts)]


def _exif(parameters: str) -> bytes:
    """An EXIF block with only a UserComment. Pillow would give that the type BYTE, and readers expect UNDEFINED."""
    if len(parameters.encode("utf-16-be")) > MOST_IN_EXIF:  # the settings on the last line go before the prompts
        prompts, _, settings = parameters.rpartition("\n")
        settings = _shortened(f"\n{settings}", MOST_IN_EXIF // 2)
        parameters = _shortened(prompts, MOST_IN_EXIF - len(settings.encode("utf-16-be"))) + settings
    comment = b"UNICODE\0" + parameters.encode("utf-16-be")
    header = struct.pack(">2sHI", b"MM", 42, 8)
    directory = struct.Struct(">HHHIII")  # one entry (tag, type, count, offset of its value), and no next directory
    outer = directory.pack(1, ExifTags.IFD.Exif, TiffTags.LONG, 1, len(header) + directory.size, 0)
    offset = len(header) + 2 * directory.size
    inner = directory.pack(1, ExifTags.Base.UserComment, TiffTags.UNDEFINED, len(comment), offset, 0)
    return b"Exif\0\0" + header + outer + inner + comment


def _shortened(text: str, nbytes: int) -> str:
    return text.encode("utf-16-be")[:nbytes].decode("utf-16-be", errors="ignore")


def _write_container(clip: Clip, file: Path, suffix: str, parameters: str) -> None:
    import av

    kind, video_codec, sound_codec = CONTAINERS[suffix]
    # As an open file, since FFmpeg takes a name with a colon for a protocol.
    with file.open("w+b") as stream, av.open(stream, "w", format=kind) as container:
        container.metadata["comment"] = parameters
        video = _add_video(container, clip, *video_codec) if clip.frames else None
        if clip.sound is not None:
            audio = _add_sound(container, clip.sound, sound_codec)
            limited = Sound(np.clip(clip.sound.samples, -1, 1), clip.sound.rate)
            container.mux([*audio.encode(limited.as_frame()), *audio.encode()])
        if video is not None:
            for frame in clip.frames:
                rgb = av.VideoFrame.from_image(flattened(frame))
                yuv = rgb.reformat(
                    video.width, video.height, "yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
                )
                container.mux(video.encode(yuv))
            container.mux(video.encode())


def _add_video(container: Any, clip: Clip, codec: str, options: dict[str, str]) -> Any:
    stream = container.add_stream(codec, Fraction(clip.fps or 1).limit_denominator(1001), options)
    stream.width, stream.height = (side + side % 2 for side in clip.frames[0].size)  # players want even sides
    stream.pix_fmt = "yuv420p"
    for name, value in _COLOUR_TAGS.items():  # without them a player guesses from the size
        setattr(stream.codec_context, name, value)
    return stream


def _add_sound(container: Any, sound: Sound, codec: str) -> Any:
    import av

    rates = av.Codec(codec, "w").audio_rates or [sound.rate]
    rate = min((rate for rate in rates if rate >= sound.rate), default=max(rates))
    return container.add_stream(codec, rate, layout=sound.as_frame().layout.name)
