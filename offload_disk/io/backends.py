"""Choose an engine and its settings."""

import dataclasses
import os
import sys

from offload_disk.errors import ArgumentError, Fallbacks, OffloadError
from offload_disk.io.aio import AioEngine
from offload_disk.io.engine import Engine
from offload_disk.io.gds import GdsEngine
from offload_disk.io.profile import load_profile
from offload_disk.io.threads import ThreadsEngine

ENGINES: dict[str, type[Engine]] = {"aio": AioEngine, "threads": ThreadsEngine, "gds": GdsEngine}


def open_engine(
    backend: str = "auto",
    *,
    path: str | os.PathLike[str] | None = None,
    fallbacks: Fallbacks | None = None,
    request_bytes: int | None = None,
    queue_depth: int | None = None,
    workers: int | None = None,
) -> Engine:
    """Start an engine.

    Args:
        backend: "aio", "threads" or "gds", which raise `OffloadError` if they cannot run. "auto" is `aio`, else
            `threads` with a warning.
        path: A file or folder on the drive to be used. If `offload-disk tune` has run there, its findings apply.
        request_bytes: The most that one system call moves; a multiple of 4096.
        queue_depth: How many such calls `aio` keeps in flight.
        workers: The number of threads.
    """
    if backend not in ("auto", *ENGINES):
        raise ArgumentError(f"The I/O backend must be one of auto, {', '.join(ENGINES)}; not {backend!r}.")
    fallbacks = fallbacks or Fallbacks()
    profile = None if path is None else load_profile(path, fallbacks)
    given = {"request_bytes": request_bytes, "queue_depth": queue_depth, "workers": workers}

    def start(name: str) -> Engine:
        kind = ENGINES[name]
        settings = profile.settings.get(name, kind.defaults) if profile else kind.defaults
        return kind(dataclasses.replace(settings, **{k: v for k, v in given.items() if v is not None}), fallbacks)

    if backend != "auto":
        return start(backend)
    # Outside Linux `threads` is no fallback: there is nothing faster to be had.
    if sys.platform == "linux" and not (profile and profile.backend == "threads"):
        try:
            return start("aio")
        except ArgumentError:
            raise
        except OffloadError as error:
            fallbacks.note("aio", f"{error} Using the slower threads engine.")
    return start("threads")
