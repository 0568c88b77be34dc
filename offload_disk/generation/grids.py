"""Several results side by side, each under a label that says how it differs."""

import math
import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from offload_disk.generation.labels import labels_of, varying
from offload_disk.generation.media import Clip
from offload_disk.generation.request import Job

_MOST_LINES = 3  # of one label


def make_grid(cells: Sequence[tuple[Job, Clip]]) -> Clip:
    """A shorter video holds its last frame."""
    jobs, clips = zip(*cells, strict=True)
    by_job = labels_of(jobs)
    labels = [by_job[job] for job in jobs]
    names = varying(labels)
    width, height = (max(clip.frames[0].size[axis] for clip in clips) for axis in (0, 1))
    captions = _captions(labels, names, width) if names else []
    band = captions[0].height if captions else 0
    columns = _columns(labels, names)
    size = columns * width, math.ceil(len(cells) / columns) * (band + height)
    frames = [Image.new(clips[0].frames[0].mode, size) for _ in range(max(len(clip.frames) for clip in clips))]
    for index, clip in enumerate(clips):
        left, top = index % columns * width, index // columns * (band + height)
        for time, frame in enumerate(frames):
            if captions:
                frame.paste(captions[index], (left, top))
            frame.paste(clip.frames[min(time, len(clip.frames) - 1)], (left, top + band))
    return Clip(frames, clips[0].fps, clips[0].sound if len(clips) == 1 else None)


def _columns(labels: Sequence[dict[str, str]], names: Sequence[str]) -> int:
    """Where two things vary, the last runs along a row. Otherwise the grid is about square."""
    if len(names) < 2:
        return math.ceil(math.sqrt(len(labels)))
    rows = {tuple(each[name] for name in names[:-1]) for each in labels}
    return math.ceil(len(labels) / len(rows))


def _captions(labels: Sequence[dict[str, str]], names: Sequence[str], width: int) -> list[Image.Image]:
    size = max(10, width // 32)
    font, pitch, letters = ImageFont.load_default(size), 2 * math.ceil(0.65 * size), max(8, int(1.7 * width / size))
    texts = [[each[name] if name == "prompt" else f"{name} {each[name]}" for name in names] for each in labels]
    wrapped = [
        [line for text in each for line in textwrap.wrap(text, letters, max_lines=_MOST_LINES, placeholder="...")]
        for each in texts
    ]
    captions = [Image.new("RGB", (width, pitch * max(map(len, wrapped))), "white") for _ in labels]
    for caption, lines in zip(captions, wrapped, strict=True):
        for number, line in enumerate(lines):
            ImageDraw.Draw(caption).text((size // 4, number * pitch), line, "black", font)
    return captions
