"""Turn what the user calls a model or a file into a path, downloading it if it is on the hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import errors, hf_hub_download

from offload_disk.cli.failures import explained
from offload_disk.cli.paths import expanded
from offload_disk.errors import ArgumentError, OffloadError

INDEX = "model_index.json"
WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".ckpt", ".bin", ".pt", ".pth")
_HUB_NAME = re.compile(
    r"(?:https?://(?:huggingface\.co|hf\.co)/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:/(?:blob|resolve|tree)/(?P<revision>[^/]+))?(?:/(?P<file>[^?]+))?/?(?:\?.*)?"
)


def find(name: str, revision: str | None, flag: str) -> Path | str:
    """A path that exists, or the id of a repository. A single file on the hub is downloaded."""
    path = expanded(name)
    if name and path.exists():
        return path.parent if path.name == INDEX else path
    match = _HUB_NAME.fullmatch(name)
    # Neither a mistyped path nor the name of a private folder is sent to the hub.
    if match is None or Path(path.parts[0]).exists() or match["repo"].endswith(WEIGHT_SUFFIXES):
        raise ArgumentError(f"{flag}: {name!r} is no file or folder. A model on the hub is written OWNER/NAME.")
    if match["file"] is None:
        return match["repo"]
    with from_hub(name):
        return Path(hf_hub_download(match["repo"], match["file"], revision=revision or match["revision"]))


def hub_revision(name: str) -> str | None:
    match = _HUB_NAME.fullmatch(name)
    return match["revision"] if match else None


@contextmanager
def from_hub(name: str) -> Iterator[None]:
    with explained(f"Cannot get {name} from the hub"):
        try:
            yield
        except errors.GatedRepoError:
            raise OffloadError(f"{name} is gated. Accept its terms on the hub, then run `hf auth login`.") from None
        except errors.RepositoryNotFoundError:
            raise ArgumentError(f"{name} is neither here nor on the hub. If private, run `hf auth login`.") from None
        except errors.RevisionNotFoundError:
            raise ArgumentError(f"{name} has no such revision on the hub.") from None
        except errors.LocalEntryNotFoundError:
            raise OffloadError(f"{name} is neither here nor in the cache, and the hub cannot be reached.") from None
