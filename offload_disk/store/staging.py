"""Decides which checkpoint files are worth copying to the spill folder's drive."""

from collections.abc import Iterable
from pathlib import Path

from offload_disk.errors import OffloadError
from offload_disk.io import drive_of, read_speed
from offload_disk.store.source import SourceFile

MUCH_FASTER = 3.0
MIN_BYTES = 32 << 20  # a smaller file measures the drive's latency, not its speed


def on_slower_drives(files: Iterable[SourceFile], folder: Path) -> set[SourceFile]:
    """Measures nothing in the usual case, in which all lie on one drive. `folder` need not exist yet."""
    slow: set[SourceFile] = set()
    try:
        home = drive_of(folder)
        if home.kind == "memory":  # a copy there would put the whole model in RAM
            return slow
        by_drive: dict[str, list[SourceFile]] = {}
        for file in files:
            by_drive.setdefault(drive_of(file.path).key, []).append(file)
        by_drive.pop(home.key, None)
        for neighbours in by_drive.values():
            largest = max(neighbours, key=lambda file: file.version.size)
            if largest.version.size >= MIN_BYTES and read_speed(folder) >= MUCH_FASTER * read_speed(largest.path):
                slow.update(neighbours)
    except (OSError, OffloadError):
        pass  # a drive that cannot be measured is not known to be slow
    return slow
