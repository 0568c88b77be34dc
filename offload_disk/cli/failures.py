"""The libraries raise anything from `KeyError` to their own classes. The command says what it was doing instead."""

from collections.abc import Iterator
from contextlib import contextmanager

from offload_disk.errors import OffloadError

_MOST_CHARACTERS = 600  # a state dict that does not fit lists every one of its weights


@contextmanager
def explained(what: str, kind: type[OffloadError] = OffloadError) -> Iterator[None]:
    try:
        yield
    except OffloadError:
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, OSError | ValueError) else f"{type(error).__name__}: {error}"
        if len(cause) > _MOST_CHARACTERS:
            cause = f"{cause[:_MOST_CHARACTERS]}..."
        raise kind(f"{what}: {cause}") from error
