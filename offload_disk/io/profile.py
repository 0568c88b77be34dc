"""What `offload-disk tune` found out about one drive, kept as JSON under the drive's key."""

import dataclasses
import json
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offload_disk.atomic import atomic_write
from offload_disk.errors import Fallbacks
from offload_disk.io.home import home_folder
from offload_disk.io.platform.drives import drive_of
from offload_disk.io.settings import EngineSettings

FORMAT_VERSION = 1
_MAX_BYTES = 1 << 16


@dataclass(frozen=True)
class Profile:
    backend: str  # the faster engine; "auto" if only one could be measured
    settings: dict[str, EngineSettings]  # by engine
    read_speed: float  # bytes per second
    write_speed: float


def profile_path(path: str | os.PathLike[str]) -> Path:
    """Where the profile of the drive that holds `path` is, or would be."""
    return home_folder() / "profiles" / f"{drive_of(path).key}.json"


def first_tuned(paths: Iterable[Path | None]) -> Path | None:
    """The first of these that lies on a drive with a profile."""
    return next((path for path in paths if path is not None and os.path.exists(profile_path(path))), None)


def load_profile(path: str | os.PathLike[str], fallbacks: Fallbacks) -> Profile | None:
    """The profile of the drive that holds `path`. One that cannot be used is noted and ignored."""
    saved = profile_path(path)
    try:
        with saved.open("rb") as stream:
            return _parse(json.loads(stream.read(_MAX_BYTES)))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError) as error:
        fallbacks.note(
            "profile",
            f"Ignoring the tuning profile {saved} ({type(error).__name__}: {error}). "
            "Delete it, or run `offload-disk tune` again.",
        )
        return None


def save_profile(path: str | os.PathLike[str], profile: Profile) -> Path:
    saved = profile_path(path)
    saved.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic_write(saved) as temporary:
        temporary.write_text(json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(profile)}, indent=2))
    return saved


def _parse(record: Any) -> Profile:
    if record["format_version"] != FORMAT_VERSION:
        raise ValueError(f"its format version is {record['format_version']!r}, and this release reads {FORMAT_VERSION}")
    settings = {
        name: EngineSettings(values["request_bytes"], values["queue_depth"], values["workers"])
        for name, values in record["settings"].items()
    }
    speeds = float(record["read_speed"]), float(record["write_speed"])
    if record["backend"] not in ("aio", "threads", "auto") or not all(0 < speed < math.inf for speed in speeds):
        raise ValueError("its backend or its speeds make no sense")
    return Profile(record["backend"], settings, *speeds)
