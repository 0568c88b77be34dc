"""Recognize a download that went wrong, where a loader would fail obscurely or not at all."""

from pathlib import Path
from typing import BinaryIO

from offload_disk.errors import OffloadError
from offload_disk.store import read_header

_WRONG_DOWNLOADS = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull`, or use `hf download`",
    b"<!doctype html": "a web page, not the file itself. Download it again, logged in if the site asks for that",
}
_PAGE = 4096
_CHUNK = 1 << 20
_ELEMENT = 8  # the last value that is not zero may end in zero bytes
_OFTEN_ZERO = ("BOOL", "I32", "I64")  # masks and indices


def check_file(path: Path) -> None:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(32).lower()
        for mark, meaning in _WRONG_DOWNLOADS.items():
            if start.startswith(mark):
                raise OffloadError(f"{path} is {meaning}.")
        if path.suffix not in (".safetensors", ".sft", ".gguf"):
            return
        zeros = _trailing_zeros(file, size, most=size // 4)
    if zeros >= _PAGE and (zeros >= size // 4 or _is_cut_at(path, size - zeros, size)):
        raise OffloadError(f"{path} ends in zeros where weights should be: its download is unfinished. Get it again.")


def _trailing_zeros(file: BinaryIO, size: int, most: int) -> int:
    zeros, step = 0, _PAGE
    while zeros < most:
        step = min(step, size - zeros)
        file.seek(size - zeros - step)
        if rest := file.read(step).rstrip(b"\0"):
            return zeros + step - len(rest)
        zeros, step = zeros + step, _CHUNK
    return zeros


def _is_cut_at(path: Path, end: int, size: int) -> bool:
    """Weights may be zero too, but by whole tensors or rows. A download stops anywhere."""
    if path.suffix == ".gguf":
        return size - end > size // 64
    for entry in read_header(path).values():
        if entry.offset < end < entry.offset + entry.length and entry.dtype not in _OFTEN_ZERO:
            row = entry.length // entry.shape[0] if len(entry.shape) > 1 else entry.length
            return (entry.offset - end) % row >= _ELEMENT
    return False
