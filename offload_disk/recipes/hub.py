"""One commit of a repository on the hub: its files, their downloads, and what to say when the hub gives nothing."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TypeVar

import huggingface_hub as hub
from huggingface_hub import errors

from offload_disk.errors import ArgumentError, OffloadError, OffloadWarning
from offload_disk.recipes.failures import explained
from offload_disk.recipes.hub_cache import Snapshot, cached_snapshot, cached_snapshots, record_commit
from offload_disk.store import Entry, read_header

RETRY_SECONDS = (1.0, 2.0, 4.0, 8.0)

_T = TypeVar("_T")


class Repository:
    """While the hub is out of reach, it is the cached commit that has the most files below `wanted`."""

    def __init__(self, name: str, revision: str | None, wanted: PurePosixPath) -> None:
        self.name, self._revision = name, revision or "main"
        self.outage: str | None = None  # why the cache is used instead of the hub
        with _from_hub(name):
            cached = cached_snapshots(name, self._revision)
            try:
                info = _retried(
                    lambda: hub.model_info(name, revision=revision, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT),
                    RETRY_SECONDS[:1] if cached else RETRY_SECONDS,
                )
            except Exception as error:  # the HTTP client has many ways of saying that it is offline
                if not cached:
                    raise
                self.outage = _refusal(error) or "the hub no longer offers it."
                snapshot = self._most_complete(cached, wanted)
                self.commit, self.files = snapshot.commit, snapshot.files
            else:
                self.commit, self.files = str(info.sha), [file.rfilename for file in info.siblings or ()]
                record_commit(name, self._revision, self.commit, cached)

    def download(self, files: list[str]) -> list[Path]:
        """Downloads on the calling thread, where Ctrl-C ends it at once and the client removes its partial file.

        The client retries by itself, and fetches a large file over several connections.
        """
        paths = []
        for file in files:
            with _from_hub(f"{self.name}/{file}"):
                paths.append(Path(hub.hf_hub_download(self.name, file, revision=self.commit)))
        with _from_hub(self.name):
            if self.outage is None and self._replaces_cached_commit():
                # Only a download by the branch's name points the cache's branch at this commit.
                hub.hf_hub_download(self.name, files[0], revision=self._revision)
        return paths

    def header(self, file: str) -> dict[str, Entry]:
        if (path := self.at_hand(file)) is not None:
            return read_header(path)
        with _from_hub(f"the header of {self.name}/{file}"):
            metadata = _retried(
                lambda: hub.parse_safetensors_file_metadata(
                    self.name, file, revision=self.commit, timeout=hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
                ),
                RETRY_SECONDS,
            )
        return {
            key: Entry(info.dtype, tuple(info.shape), info.data_offsets[0], info.data_offsets[1] - info.data_offsets[0])
            for key, info in metadata.tensors.items()
        }

    def at_hand(self, file: str) -> Path | None:
        path = hub.try_to_load_from_cache(self.name, file, revision=self.commit)
        return Path(path) if isinstance(path, str) else None

    def _most_complete(self, cached: list[Snapshot], wanted: PurePosixPath) -> Snapshot:
        snapshot = max(cached, key=lambda each: each.count_below(wanted))  # the newest among equals
        if snapshot is not cached[0]:
            warnings.warn(
                f"Using the earlier commit {snapshot.commit[:7]} of {self.name}: the cache has less of commit "
                f"{cached[0].commit[:7]}, and {self.outage}",
                OffloadWarning,
                stacklevel=1,
            )
        return snapshot

    def _replaces_cached_commit(self) -> bool:
        """Whether other programs that run offline would now be served as well by this commit as by the one they get."""
        if (theirs := cached_snapshot(self.name, self._revision)) is None:
            return True
        ours = cached_snapshot(self.name, self.commit)
        if ours is None or ours.commit == theirs.commit:
            return False
        return set(theirs.files) & set(self.files) <= set(ours.files)


def _retried(request: Callable[[], _T], pauses: Sequence[float]) -> _T:
    """The client retries its downloads, but no other request."""
    for seconds in pauses:
        try:
            return request()
        except Exception as error:
            status = _status(error)
            if not (_is_timeout(error) or status == 429 or status >= 500):
                raise
        time.sleep(seconds)
    return request()


@contextmanager
def _from_hub(name: str) -> Iterator[None]:
    with explained(f"Cannot get {name} from the hub"):
        try:
            yield
        except errors.GatedRepoError:
            raise OffloadError(f"{name} is gated. Accept its terms on the hub, then run `hf auth login`.") from None
        except errors.RepositoryNotFoundError:
            raise ArgumentError(f"{name} is neither here nor on the hub. If private, run `hf auth login`.") from None
        except errors.RevisionNotFoundError:
            raise ArgumentError(f"{name} has no such revision on the hub.") from None
        except Exception as error:
            if (reason := _refusal(error)) is None:
                raise
            raise OffloadError(f"{name} is neither here nor in the cache, and {reason}") from None


def _refusal(error: Exception) -> str | None:
    """Why the hub gave nothing, as the end of a sentence."""
    status = _status(error)
    if status in (401, 403):
        return f"the hub denies access ({status}). Check that your token may read it: `hf auth whoami`."
    if status == 429:
        return "the hub limits your requests (429). Wait some minutes, or run `hf auth login`."
    if status:
        return f"the hub has a fault of its own ({status}). Try again later." if status >= 500 else None
    if _is_timeout(error):
        return "the hub does not answer in time. Try again; finished files are kept."
    is_offline = isinstance(error, errors.LocalEntryNotFoundError | ConnectionError) or hasattr(error, "request")
    return "the hub cannot be reached." if is_offline else None


def _status(error: Exception) -> int:
    """The hub's HTTP status, or 0. A download wraps the answer in an error that says only "not in the cache"."""
    answers = (each for each in (error, error.__cause__) if isinstance(each, errors.HfHubHTTPError))
    return next((answer.response.status_code for answer in answers), 0)


def _is_timeout(error: Exception) -> bool:
    """Goes by the class's name, because releases of the client are built on different HTTP libraries."""
    return any(type(each).__name__.endswith("Timeout") for each in (error, error.__cause__))
