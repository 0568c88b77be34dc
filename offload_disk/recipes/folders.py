"""A folder of a checkpoint, on this machine or on the hub. Files on the hub are downloaded only when asked for."""

import threading
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Protocol

from offload_disk.recipes.damage import check_file
from offload_disk.recipes.fingerprints import fingerprint
from offload_disk.recipes.hub import Repository
from offload_disk.store import Entry, read_header

_REQUESTS_AT_ONCE = 8


class Folder(Protocol):
    @property
    def names(self) -> Collection[str]:
        """Of the files right in it. A folder that does not exist has none."""

    def below(self, name: str) -> "Folder": ...

    def fetch(self, names: Collection[str]) -> Path:
        """The folder on this machine that holds these files, of which there is at least one."""

    def header(self, name: str) -> dict[str, Entry]:
        """Of a safetensors file, which this does not download."""

    def identity(self, names: Collection[str]) -> str:
        """Differs if one of these files does."""


@dataclass(frozen=True)
class LocalFolder:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @cached_property
    def names(self) -> Collection[str]:
        return {file.name for file in self.path.iterdir() if file.is_file()} if self.path.is_dir() else set()

    def below(self, name: str) -> Folder:
        return LocalFolder(self.path / name)

    def fetch(self, names: Collection[str]) -> Path:
        for name in names:
            check_file(self.path / name)
        return self.path

    def header(self, name: str) -> dict[str, Entry]:
        return read_header(self.fetch([name]) / name)

    def identity(self, names: Collection[str]) -> str:
        return fingerprint(self.path / name for name in sorted(names))


@dataclass(frozen=True)
class HubFolder:
    repository: Repository
    path: PurePosixPath

    def __str__(self) -> str:
        return str(self.repository.name / self.path)

    @cached_property
    def names(self) -> Collection[str]:
        return {file.name for file in map(PurePosixPath, self.repository.files) if file.parent == self.path}

    def below(self, name: str) -> "HubFolder":
        return HubFolder(self.repository, self.path / name)

    def fetch(self, names: Collection[str]) -> Path:
        paths = self.repository.download([str(self.path / name) for name in sorted(names)])
        return LocalFolder(paths[0].parent).fetch(names)

    def header(self, name: str) -> dict[str, Entry]:
        return self.repository.header(str(self.path / name))

    def identity(self, names: Collection[str]) -> str:
        return f"{self}@{self.repository.commit}:{sorted(names)}"

    def is_at_hand(self, name: str) -> bool:
        return self.repository.at_hand(str(self.path / name)) is not None


def read_headers(folder: Folder, names: Collection[str]) -> list[dict[str, Entry]]:
    """On daemon threads. After Ctrl-C, an executor would keep the process alive until each stalled request gave up."""
    reads = [(name, Future[dict[str, Entry]]()) for name in names]

    def read_from(first: int) -> None:
        for name, future in reads[first::_REQUESTS_AT_ONCE]:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(folder.header(name))
                except BaseException as error:
                    future.set_exception(error)

    try:
        for first in range(min(len(reads), _REQUESTS_AT_ONCE)):
            threading.Thread(target=read_from, args=(first,), daemon=True).start()
        return [future.result() for _, future in reads]
    finally:
        for _, future in reads:
            future.cancel()
