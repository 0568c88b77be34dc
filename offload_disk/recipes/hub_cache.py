"""What the hub's cache holds of one branch, for runs that cannot reach the hub.

The cache remembers one commit for each branch, and points at a new one as soon as a single file of it is downloaded.
The earlier commit, which may be the only complete one, is then on the disk but cannot be found. So the commits that a
branch has had are recorded in the folder that the hub's client sets aside for other libraries.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub import errors

from offload_disk.atomic import atomic_write


@dataclass(frozen=True)
class Snapshot:
    commit: str
    files: list[str]  # those that are in the cache

    def count_below(self, path: PurePosixPath) -> int:
        return sum(PurePosixPath(file).is_relative_to(path) for file in self.files)


def cached_snapshot(repository: str, revision: str) -> Snapshot | None:
    try:
        folder = Path(hub.snapshot_download(repository, revision=revision, local_files_only=True, allow_patterns=[]))
    except errors.LocalEntryNotFoundError:
        return None
    return Snapshot(folder.name, [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()])


def cached_snapshots(repository: str, revision: str) -> list[Snapshot]:
    """The snapshots of the commits that this revision is known to have had, newest first."""
    try:
        commits = re.findall(r"[0-9a-f]{40}", _history_path(repository, revision).read_text(errors="replace"))
    except OSError:
        commits = []
    # Another program may have followed the branch since the history was written.
    if (current := cached_snapshot(repository, revision)) and current.commit not in commits:
        commits.insert(0, current.commit)
    return [snapshot for commit in commits if (snapshot := cached_snapshot(repository, commit))]


def record_commit(repository: str, revision: str, commit: str, known: list[Snapshot]) -> None:
    """Record that the revision is now at `commit`. `known` is what `cached_snapshots` returned."""
    commits = dict.fromkeys([commit, *(snapshot.commit for snapshot in known)])
    with suppress(OSError), atomic_write(_history_path(repository, revision)) as temporary:  # it may be read-only
        temporary.write_text("\n".join(commits))


def _history_path(repository: str, revision: str) -> Path:
    folder = hub.cached_assets_path("offload-disk", repository, "commits", assets_dir=hub.constants.HF_ASSETS_CACHE)
    return folder / f"{quote(revision, safe='')}.txt"
