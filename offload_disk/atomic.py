"""Write a file whole or not at all."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty temporary file beside `path`, with the same suffix, that replaces `path` when the block ends.

    If the block raises, the temporary file is removed and `path` stays as it was. The result has the permissions that
    `open(path, "w")` would leave, and its content is on the drive before it gets its name. Raises `OSError`.
    """
    path = Path(path)
    # The name is random because processes in two containers can share both a folder and a process id.
    temporary = path.with_name(f".{secrets.token_hex(8)}-partial{path.suffix}")
    temporary.touch(exist_ok=False)
    try:
        mode = stat.S_IMODE((path if path.is_file() else temporary).stat().st_mode)
        yield temporary
        with temporary.open("r+b") as stream:
            os.fsync(stream.fileno())
        # Some writers, such as safetensors, replace the file with a private one. FAT and some shares refuse chmod.
        with contextlib.suppress(OSError):
            temporary.chmod(mode)
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut. Windows and some file systems cannot sync a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
