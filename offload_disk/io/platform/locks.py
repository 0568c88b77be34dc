"""Marks a file as in use for other processes. The mark goes with the last descriptor or mapping, even on kill -9.

Without flock there is no mark. Windows refuses to remove an open file anyway, and elsewhere a removed file stays
readable for those who hold it, so a missing mark costs a later run some writing and nothing else.
"""

from contextlib import suppress
from pathlib import Path


def mark_in_use(descriptor: int) -> None:
    with suppress(ImportError, OSError):
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_SH)


def unmark(descriptor: int) -> None:
    with suppress(ImportError, OSError):
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_UN)


def is_in_use(path: Path) -> bool:
    """Whether any descriptor, in this process or another, carries the mark."""
    try:
        import fcntl

        with open(path, "r+b", buffering=0) as file:  # NFS grants an exclusive lock to writers only
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (ImportError, OSError):
        pass
    return False
