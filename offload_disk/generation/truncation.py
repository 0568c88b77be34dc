"""Whether an output on the disk is whole. A copy that was interrupted or a power cut leaves one empty or cut short."""

from pathlib import Path
from typing import BinaryIO

_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"


def is_whole(file: Path) -> bool:
    """For the formats that a folder of outputs holds: PNG, MP4 and WAV. It reads a few bytes only."""
    reaches_its_end = {".png": _png_reaches, ".mp4": _mp4_reaches, ".wav": _wav_reaches}[file.suffix]
    try:
        with file.open("rb") as stream:
            return reaches_its_end(stream, file.stat().st_size)
    except OSError:
        return False


def _png_reaches(stream: BinaryIO, size: int) -> bool:
    stream.seek(max(0, size - len(_PNG_END)))
    return stream.read() == _PNG_END


def _wav_reaches(stream: BinaryIO, size: int) -> bool:
    header = stream.read(8)
    return header.startswith(b"RIFF") and 8 + int.from_bytes(header[4:], "little") <= size


def _mp4_reaches(stream: BinaryIO, size: int) -> bool:
    """The file is a series of boxes, each of which begins with its length and its kind. Decoders accept a cut one."""
    position, kinds = 0, set()
    while position < size:
        stream.seek(position)
        length, kind = int.from_bytes(stream.read(4)), stream.read(4)
        if length == 1:  # a length of 64 bits follows
            length = int.from_bytes(stream.read(8))
        if length < 8:
            return False
        position += length
        kinds.add(kind)
    return position == size and kinds >= {b"moov", b"mdat"}
