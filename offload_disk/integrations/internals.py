"""The one way to reach a private name of diffusers, transformers, peft or accelerate.

Their versions have no upper bound, so any such name may have moved. That must be an error that says so, and never an
`AttributeError` from deep inside, or a patch that goes unused.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from offload_disk.errors import OffloadError
from offload_disk.integrations.tested import TESTED, is_newer


def release_of(library: str) -> str:
    return f"{library} {import_module(library).__version__}"


def changed(library: str, cause: object, advice: str = "") -> OffloadError:
    return OffloadError(
        f"{release_of(library)} has changed what offload-disk relies on ({cause}). Update offload-disk, or install "
        f"the release that it was tested with: `pip install {library}=={TESTED[library]}`. {advice}".rstrip()
    )


@contextmanager
def internals_of(library: str, advice: str = "") -> Iterator[None]:
    """Put it around the imports and look-ups alone: a fault in other code would be blamed on the library."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise changed(library, error, advice) from error


@contextmanager
def on_untested_releases() -> Iterator[None]:
    """Put it around a load. A name may still be there and take or return something else, which shows only in use."""
    try:
        yield
    except (AttributeError, TypeError) as error:
        for library in "diffusers", "transformers":
            if is_newer(library, import_module(library).__version__):
                raise changed(library, f"it seems so from {error!r}") from error
        raise


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of a library's class or module for a while."""
    module = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
    with internals_of(module.partition(".")[0]):
        getattr(owner, name)
    original = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if original is None:
            delattr(owner, name)  # it was inherited
        else:
            setattr(owner, name, original)
