"""Decode a video or an animated image frame by frame, as a player shows it, at a constant rate."""

import statistics
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageSequence

from offload_disk.generation import hdr
from offload_disk.generation.pictures import as_shown

_FRAMES_FOR_RATE = 100  # an animation's rate is taken from its first frames
_UNTAGGED = 2  # FFmpeg's AVCOL_SPC_UNSPECIFIED


class Video(NamedTuple):
    frames: Iterator[Image.Image]  # decoded on demand; a frame that is held is yielded several times
    fps: float | None = None
    stated_length: int = 0  # in frames, as far as the header tells it
    start: float = 0.0  # of the first frame, in seconds on the container's clock


def decode_animation(image: Image.Image) -> Video:
    def frames() -> Iterator[Image.Image]:
        # An APNG may begin with a picture that only viewers without animation show.
        return islice(ImageSequence.Iterator(image), 1 if image.info.get("default_image") else 0, None)

    if not getattr(image, "is_animated", False) or image.format == "MPO":  # a camera's JPEG may hold a preview too
        return Video(iter([as_shown(image)]))
    durations = [_seconds_of(frame) for frame in islice(frames(), _FRAMES_FOR_RATE)]
    if not (usual := statistics.median_low(durations)):
        return Video(map(as_shown, frames()))
    # Durations are rounded, so 30 fps is stored as 30, 40, 30 ms. A much longer one is a pause.
    fps = round(1 / statistics.fmean(each for each in durations if usual / 1.51 < each < usual * 1.51), 3)

    def timed() -> Iterator[tuple[Image.Image, float]]:
        end = 0.0
        for frame in frames():
            end += _seconds_of(frame)
            yield as_shown(frame), end

    return Video(_at_constant_rate(timed(), fps), fps)


def decode_stream(container: Any, stream: Any) -> Video:
    """`stream` is a video stream of the PyAV `container`."""
    decoded = container.decode(stream)
    if (first := next(decoded, None)) is None:
        return Video(iter(()))
    # The guess is a rate on which all timestamps lie. For irregular ones it can be far above the real rate.
    guessed, average = stream.guessed_rate, stream.average_rate
    fps = float(guessed if guessed and guessed <= max(60, average or 0) else average or guessed or 25)
    start = first.time or 0.0
    matrix = first.side_data.get("DISPLAYMATRIX")
    flips = _transpositions(np.frombuffer(bytes(matrix), np.int32)) if matrix else []
    size = round(first.width * (stream.sample_aspect_ratio or 1)), first.height

    def timed() -> Iterator[tuple[Image.Image, float]]:
        frame, begin = first, 0.0
        for following in chain(decoded, [None]):
            if following is None or following.time is None:
                end = begin + (float(frame.duration * frame.time_base) if frame.duration and frame.time else 1 / fps)
            else:
                end = following.time - start
            image = _in_rgb(frame, size, stream.codec_context.color_trc)
            for flip in flips:
                image = image.transpose(flip)
            yield image, end
            frame, begin = following, end

    seconds = stream.duration * stream.time_base if stream.duration else (container.duration or 0) / 1e6
    return Video(_at_constant_rate(timed(), fps), fps, int(seconds * fps), start)


def _at_constant_rate(timed: Iterable[tuple[Image.Image, float]], fps: float) -> Iterator[Image.Image]:
    """`timed` has each picture with the second at which it ends. A frame is the picture shown at its middle."""
    count = 0
    for image, end in timed:
        repeats = max(round(end * fps) - count, 0 if count else 1)
        yield from repeat(image, repeats)
        count += repeats


def _seconds_of(frame: Image.Image) -> float:
    frame.load()  # a WebP tells the duration only then
    milliseconds: float = frame.info.get("duration") or 0
    return 0.1 if frame.format == "GIF" and milliseconds <= 10 else milliseconds / 1000  # as browsers play a GIF


def _in_rgb(frame: Any, size: tuple[int, int], transfer: int) -> Image.Image:
    if transfer in (hdr.PQ, hdr.HLG):
        return Image.fromarray(hdr.tone_mapped(frame.reformat(*size, "rgb48le").to_ndarray(), transfer))
    # Players take untagged HD for BT.709, where FFmpeg would take BT.601.
    is_hd = frame.width >= 1280 or frame.height > 576
    matrix = "ITU709" if frame.colorspace == _UNTAGGED and is_hd else None
    kind = "rgba" if any(component.is_alpha for component in frame.format.components) else "rgb24"
    return Image.fromarray(frame.reformat(*size, kind, src_colorspace=matrix).to_ndarray())


def _transpositions(matrix: np.ndarray) -> list[Image.Transpose]:
    """The quarter turns and mirrorings of a display matrix, which maps (x, y) to (ax + cy, bx + dy)."""
    a, b, _, c, d = matrix[:5]
    swaps = abs(b) > abs(a)
    needed = {
        Image.Transpose.TRANSPOSE: swaps,
        Image.Transpose.FLIP_LEFT_RIGHT: (c if swaps else a) < 0,
        Image.Transpose.FLIP_TOP_BOTTOM: (b if swaps else d) < 0,
    }
    return [flip for flip, is_needed in needed.items() if is_needed]
