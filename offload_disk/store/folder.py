"""The spill folder: which files are ours, when they were used, who may write them, and which go when space is short.

Any number of processes may share a folder, and any may be killed. So there is no index to keep consistent: a spill
file is complete once it has its name, and the small record beside it is only ever a shortcut.
"""

import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from offload_disk.errors import ArgumentError, OffloadError
from offload_disk.io import home_folder
from offload_disk.io.file import advice_for
from offload_disk.io.platform.locks import is_in_use, mark_in_use, unmark
from offload_disk.io.scratch import check_writable
from offload_disk.store.intact import stated_checksum
from offload_disk.store.names import SPILL_NAME, SUFFIX, Provenance
from offload_disk.store.source import SourceFile, Version

UNKNOWN_MODEL = "(unknown)"

_LEFTOVER_NAME = re.compile(r"[0-9a-f]{16}(-[0-9a-f]{32}\.offload\.(partial|json)|\.offload\.lock)")
_KEY_LENGTH = 16
_MAX_RECORD_BYTES = 1 << 16
_MAX_HEADROOM = 1 << 30

_Copy = TypeVar("_Copy")


def default_folder() -> Path:
    return home_folder() / "spill"


def check_folder(path: str | os.PathLike[str]) -> Path:
    """`path` made absolute, as a folder that can be written. Folders that this creates are private."""
    try:
        folder = Path(os.path.expanduser(path)).absolute()
        for parent in [*reversed(folder.parents), folder]:
            if not parent.is_dir():
                parent.mkdir(mode=0o700, exist_ok=True)
        check_writable(folder)
    except (OSError, ValueError) as error:
        cause = "a file is in the way" if isinstance(error, FileExistsError) else getattr(error, "strerror", error)
        raise ArgumentError(
            f"Cannot use {os.fspath(path)} as the spill folder: {cause}. "
            + advice_for(error, "Set offload_to_disk_path to a folder that you can write.")
        ) from error
    return folder


@dataclass(frozen=True)
class SpillFile:
    path: Path
    model: str
    nbytes: int
    last_use: float  # seconds since the epoch


class SpillFolder:
    """Touches only files that bear the format's names, so the folder may hold anything else as well."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def files(self) -> list[SpillFile]:
        """Least recently used first."""
        files = []
        for path in self._matching(SPILL_NAME):
            with suppress(FileNotFoundError):  # another process may be cleaning too
                status = path.stat()
                last_use = _record_of(path).stat().st_mtime if _record_of(path).exists() else status.st_mtime
                model = _read_record(path).get("model")
                files.append(
                    SpillFile(path, model if isinstance(model, str) else UNKNOWN_MODEL, status.st_size, last_use)
                )
        return sorted(files, key=lambda file: file.last_use)

    def has_layout(self, key: str) -> bool:
        return any(path.name.startswith(key) for path in self._matching(SPILL_NAME))

    def in_use(self, path: Path) -> bool:
        return is_in_use(path) or self._being_written(path)

    def remove(self, path: Path) -> bool:
        """Remove a spill file unless it is in use. Returns whether it is gone."""
        if self.in_use(path):
            return False
        try:
            path.unlink(missing_ok=True)
            _record_of(path).unlink(missing_ok=True)
        except OSError:  # open elsewhere on Windows, or another user's
            return False
        return True

    def discard(self, path: Path) -> bool:
        """Like `remove`, for a file that this process no longer needs but may still have open."""
        try:
            source = SourceFile.held(Version.of(path.stat()))
        except OSError:
            source = None
        if source is None:
            return self.remove(path)
        unmark(source.file.fileno())
        try:
            return self.remove(path)
        finally:
            mark_in_use(source.file.fileno())

    def sweep(self) -> int:
        """Remove what killed writers left behind. Returns the bytes freed."""
        freed = 0
        for path in self._matching(_LEFTOVER_NAME):
            with suppress(OSError):
                if not self._being_written(path) and not path.with_suffix(".safetensors").exists():
                    nbytes = path.stat().st_size
                    if path.suffix != ".lock":  # looking at a lock has removed it already
                        path.unlink()
                        freed += nbytes
        return freed

    def make_room(self, nbytes: int) -> None:
        """Remove idle files, least recently used first, until `nbytes` fit with some headroom."""
        usage = shutil.disk_usage(self.path)
        wanted = nbytes + min(_MAX_HEADROOM, usage.total // 50)
        if usage.free >= wanted:
            return
        self.sweep()
        idle = [file for file in self.files() if not self.in_use(file.path)]
        if self._free() + sum(file.nbytes for file in idle) >= nbytes:  # or else removing them would gain nothing
            for file in idle:
                if self._free() >= wanted:
                    break
                self.remove(file.path)
        if (free := self._free()) < nbytes:
            raise OffloadError(
                f"The spill folder {self.path} has too little space: {nbytes:,} bytes are needed and {free:,} are "
                "free. Free some space, or set offload_to_disk_path to a folder on another drive."
            )

    @contextmanager
    def writing(self, key: str, *, wait: bool = True) -> Iterator[None]:
        """Be the only writer of files with this layout. Ranks that spill the same weights queue here."""
        path = self.path / f"{key}.offload.lock"
        lock = FileLock(path, mode=0o600, is_singleton=True)
        with lock.acquire(blocking=wait):
            outermost = lock.lock_counter == 1
            try:
                yield
            finally:
                if outermost:
                    with suppress(OSError):
                        path.unlink()

    def partial_path(self, key: str) -> Path:
        return self.path / f"{key}-{secrets.token_hex(16)}.offload.partial"

    def is_verified(self, source: SourceFile) -> bool:
        """Whether the file is in the very state in which it was last hashed."""
        return _read_record(source.path).get("verified") == _state(source)

    def note_verified(self, source: SourceFile, model: str) -> None:
        _update_record(source.path, model=model, verified=_state(source))

    def find_or_write(
        self,
        key: str,
        provenance: Provenance,
        open_copy: Callable[[str], _Copy | None],
        checksum: Callable[[], str],
        write: Callable[[], _Copy],
    ) -> _Copy:
        """The copy with this layout and provenance, which is written only if the folder has none with its content.

        `open_copy` opens the file with a given digest if that is intact. `checksum` hashes what `write` would write.
        """

        def noted(copy: _Copy, digest: str) -> _Copy:
            path = self.path / f"{key}-{digest}{SUFFIX}"
            _update_record(path, source=provenance.digest, source_without_ctime=provenance.without_ctime)
            return copy

        if (copy := open_copy(provenance.digest)) is not None:
            return noted(copy, provenance.digest)
        with self.writing(key):  # another rank may write it while this one waits
            for digest in chain([provenance.digest], self._equivalent_digests(key, provenance, cache(checksum))):
                if (copy := open_copy(digest)) is not None:
                    return noted(copy, digest)
            return noted(write(), provenance.digest)

    def note_use(self, path: Path) -> None:
        """The record carries the time, because touching the file itself would look like a change."""
        with suppress(OSError):
            os.utime(_record_of(path))

    def _equivalent_digests(self, key: str, provenance: Provenance, checksum: Callable[[], str]) -> Iterator[str]:
        """Of the files that were made before their sources' ctime changed, and still have the right content."""
        for path in self._matching(SPILL_NAME):
            record = _read_record(path) if path.name.startswith(key) else {}
            if record.get("source_without_ctime") == provenance.without_ctime and (
                record.get("source") == provenance.digest or stated_checksum(path) == checksum()
            ):
                yield path.name.removeprefix(f"{key}-").removesuffix(SUFFIX)

    def _being_written(self, path: Path) -> bool:
        key = path.name[:_KEY_LENGTH]
        if not (self.path / f"{key}.offload.lock").exists():
            return False
        try:
            with self.writing(key, wait=False):
                return False
        except (Timeout, OSError):
            return True

    def _free(self) -> int:
        return shutil.disk_usage(self.path).free

    def _matching(self, name: re.Pattern[str]) -> list[Path]:
        try:
            with os.scandir(self.path) as entries:
                ours = (entry for entry in entries if name.fullmatch(entry.name))
                return [self.path / entry.name for entry in ours if entry.is_file(follow_symlinks=False)]
        except FileNotFoundError:
            return []


def _record_of(path: Path) -> Path:
    return path.with_suffix(".json")


def _read_record(path: Path) -> dict[str, object]:
    try:
        with open(_record_of(path), "rb") as file:
            record = json.loads(file.read(_MAX_RECORD_BYTES))
    except (OSError, ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def _update_record(path: Path, **fields: object) -> None:
    def private(path: str, flags: int) -> int:
        return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), 0o600)

    if (old := _read_record(path)) != (new := old | fields):
        # A record that is lost or torn costs one more verification, or one more copy.
        with suppress(OSError), open(_record_of(path), "w", encoding="ascii", opener=private) as record:
            json.dump(new, record)


def _state(source: SourceFile) -> list[int]:
    """No write leaves this as it was: a tool can put the mtime back, but not the ctime."""
    status = source.file.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns, source.file.change_time()]
