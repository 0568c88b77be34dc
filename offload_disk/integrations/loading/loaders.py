"""`low_memory_loading`: wraps the loaders of diffusers and transformers for as long as it is open."""

import functools
import operator
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from offload_disk.errors import Fallbacks
from offload_disk.integrations.internals import internals_of, on_untested_releases, replaced
from offload_disk.integrations.loading import copies
from offload_disk.integrations.loading.placement import loading_on_the_host
from offload_disk.integrations.loading.readers import mapped_reading
from offload_disk.integrations.loading.single_files import seam
from offload_disk.integrations.loading.storages import is_plain
from offload_disk.io import open_engine
from offload_disk.locks import fork_safe_lock
from offload_disk.plan import format_size
from offload_disk.store import Store, check_folder, default_folder

# Held for a whole load too: loaders change process-wide state, such as the default dtype, and so do we.
_lock = fork_safe_lock()
_open_folders: list[Path | None] = []
_wrappers = ExitStack()
_loading = False
_uncast: dict[torch.dtype, set[str]] = {}


@contextmanager
def low_memory_loading(offload_to_disk_path: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Keep the weights out of RAM in every `from_pretrained` and `from_single_file` called meanwhile, on any thread.

    The result is a plain model with the same bits. Weights that equal the checkpoint map it. Those that loading
    converts, rearranges or quantizes are written to `offload_to_disk_path` (by default the user's cache folder) and
    map that file, where the next load and `enable_group_offload` find them. It nests: the latest path given wins.

    A quantized single file stays as it is stored, and one that does not fit its model raises `OffloadError`.
    """
    folder = None if offload_to_disk_path is None else check_folder(offload_to_disk_path)
    with _lock:
        if not _open_folders:
            for owner, name, call in _loaders():
                _wrappers.enter_context(replaced(owner, name, _low_memory(vars(owner)[name].__func__, call)))
        _open_folders.append(folder)
    try:
        yield
    finally:
        with _lock:
            del _open_folders[max(i for i, other in enumerate(_open_folders) if other == folder)]
            if not _open_folders:
                _wrappers.close()


@contextmanager
def casts_left_out(dtype: torch.dtype) -> Iterator[set[str]]:
    """In one model's load under `low_memory_loading`, parameters that would be cast to `dtype` stay as they are stored.

    Yields their names. The caller must cast them; all else is as that load would have made it.
    """
    with _lock:
        try:
            yield _uncast.setdefault(dtype, set())
        finally:
            del _uncast[dtype]


def with_low_memory(loader: Callable[[], Any], label: str, may_map: bool = True) -> Any:
    """Run a loader, with its weights kept out of RAM if `low_memory_loading` is open."""
    global _loading
    with _lock:
        if _loading or not _open_folders:
            return loader()
        _loading = True
        try:
            return _load(loader, label, may_map)
        finally:
            _loading = False


@contextmanager
def reading() -> Iterator[None]:
    """Map checkpoints for a look at their tensors, while no load runs."""
    with _lock, mapped_reading():
        yield


def _loaders() -> list[tuple[type, str, Callable[..., Any]]]:
    """Every other loader of models and pipelines calls one of these for its weights. Each with what calls it."""
    from diffusers import ModelMixin

    with internals_of("diffusers"):
        from diffusers.loaders import FromOriginalModelMixin, FromSingleFileMixin
    from transformers import PreTrainedModel

    return [
        (ModelMixin, "from_pretrained", operator.call),
        (PreTrainedModel, "from_pretrained", operator.call),
        (FromOriginalModelMixin, "from_single_file", seam.load_model),
        (FromSingleFileMixin, "from_single_file", seam.load_pipeline),
    ]


def _low_memory(loader: Callable[..., Any], call: Callable[..., Any]) -> Any:
    @functools.wraps(loader)
    def load(cls: type, *args: Any, **kwargs: Any) -> Any:
        # diffusers maps a pickled checkpoint only if its path is a string.
        args = tuple(os.fspath(arg) if isinstance(arg, os.PathLike) else arg for arg in args)
        label = f"{args[0]} ({cls.__name__})" if args and isinstance(args[0], str) else cls.__name__
        return with_low_memory(lambda: call(loader, cls, *args, **kwargs), label, not kwargs.get("disable_mmap"))

    return classmethod(load)


def _load(loader: Callable[[], Any], label: str, may_map: bool) -> Any:
    folder = next((folder for folder in reversed(_open_folders) if folder is not None), None)
    fallbacks = Fallbacks()
    with (
        open_engine(path=folder or default_folder(), fallbacks=fallbacks) as engine,
        closing(Store(folder, label, engine, fallbacks)) as store,
        on_untested_releases(),
        mapped_reading(),
        loading_on_the_host(),
        copies.copies_on_disk(store) as made,
    ):
        loaded = loader()
        for dtype, names in _uncast.items():
            model = loaded[0] if isinstance(loaded, tuple) else loaded
            undone = made.undo_casts(model.parameters(), dtype)
            names.update(name for name, each in model.named_parameters(remove_duplicate=False) if each in undone)
    if (nbytes := _bytes_in_ram(loaded, may_map)) > copies.BATCH_BYTES:
        fallbacks.note(
            "loading",
            f"{format_size(nbytes)} of {label} was loaded into RAM, since it maps no file. "
            "Save the checkpoint as safetensors, and load it without `disable_mmap`.",
        )
    return loaded


def _bytes_in_ram(loaded: Any, may_map: bool) -> int:
    """What the readers copy out of a file looks just like a mapping, so only `may_map` tells them apart."""
    loaded = loaded[0] if isinstance(loaded, tuple) else loaded  # with `output_loading_info`
    parts = [loaded] if isinstance(loaded, torch.nn.Module) else getattr(loaded, "components", {}).values()
    weights = (weight for part in parts if isinstance(part, torch.nn.Module) for weight in part.parameters())
    storages = {weight.untyped_storage() for weight in weights if is_plain(weight)}
    return sum(storage.nbytes() for storage in storages if storage.resizable() or not may_map)
