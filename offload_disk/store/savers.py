"""Makes torch's and safetensors' savers check what they read through a mapping of the store.

They take a tensor's address and read it later, where no tensor subclass sees it. Other memory passes through untouched.
`torch.save` empties its target before it reads a tensor, so it is also kept from opening a file that holds weights.
"""

import gc
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial, wraps
from multiprocessing.context import get_spawning_popen
from typing import Any

import safetensors.torch
import torch

from offload_disk.atomic import atomic_write
from offload_disk.errors import OffloadError
from offload_disk.store import OwnMapping, SourceFile, checked, mapping_at, own_mappings
from offload_disk.torch_private import FILE_OPENERS, STORAGE_SHARERS, STORAGE_WRITERS

_Saver = Callable[..., Any]
_Sources = Callable[[], Iterable[object]]


def check_savers(sources: _Sources) -> Callable[[], None]:
    """Wrap the savers in the whole process. `sources` lists where weights are read from. Returns the undo function."""
    savers: list[tuple[Any, str, Callable[[_Saver], _Saver]]] = [
        *((owner, name, _writing_copies) for owner, name in STORAGE_WRITERS),
        *((owner, name, _sharing) for owner, name in STORAGE_SHARERS),
        *((owner, name, partial(_sparing, sources)) for owner, name in FILE_OPENERS),
        (safetensors.torch, "serialize", _serializing),
        (safetensors.torch, "serialize_file", _serializing_to_file),
    ]
    with ExitStack() as undo:
        for owner, name, wrap in savers:
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, wraps(saver := getattr(owner, name))(wrap(saver)))
        return undo.pop_all().close


def reduce(tensor: torch.Tensor, protocol: Any) -> Any:
    """Pickle a temporary tensor, which nothing else keeps alive."""
    if (starting := get_spawning_popen()) is not None:
        # Its shared memory is passed by a descriptor, which must stay open until the process has started.
        weakref.finalize(starting, id, tensor.untyped_storage()).atexit = False
    return tensor.__reduce_ex__(protocol)


def _sparing(sources: _Sources, open_file: _Saver) -> _Saver:
    def is_in_use(path: Any) -> bool:
        files = {*sources(), *(mapping.source for mapping in own_mappings())}
        status = os.stat(path)  # which also finds the file behind a link
        return any(isinstance(file, SourceFile) and os.path.samestat(status, file.file.stat()) for file in files)

    def checked_open(target: Any, *mode: str) -> Any:
        writes = mode != ("rb",) and isinstance(target, str | os.PathLike)
        if writes and os.path.isfile(target) and is_in_use(target):
            gc.collect()  # the model may have been dropped
            if is_in_use(target):
                raise OffloadError(
                    f"torch.save would destroy {target}, because weights are still read from it. Save under another "
                    "name and then rename that file, save as safetensors, or offload with stage_checkpoint=True."
                )
        return open_file(target, *mode)

    return checked_open


def _writing_copies(write: _Saver) -> _Saver:
    """Write a checked copy of each storage. The check comes first, so a file whose save failed does not load."""

    def copy(argument: Any) -> Any:
        if not isinstance(argument, torch.UntypedStorage) or (mapping := _mapping_of(argument)) is None:
            return argument
        with checked([mapping]):
            return argument.clone()

    return lambda *args, **kwargs: write(*map(copy, args), **kwargs)


def _sharing(share: _Saver) -> _Saver:
    def checked_share(storage: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        with checked([_mapping_of(storage)]):
            return share(storage, *args, **kwargs)

    return checked_share


def _mapping_of(storage: torch.UntypedStorage) -> OwnMapping | None:
    return mapping_at(storage.data_ptr()) if storage.device.type == "cpu" else None


def _mappings_of(tensors: Mapping[str, Any]) -> list[OwnMapping]:
    return [mapping for tensor in tensors.values() if (mapping := mapping_at(tensor.data_ptr))]


def _serializing(serialize: _Saver) -> _Saver:
    def checked_serialize(tensors: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        with checked(_mappings_of(tensors)):
            return serialize(tensors, *args, **kwargs)

    return checked_serialize


def _serializing_to_file(serialize: _Saver) -> _Saver:
    """The file gets its name only after the check, so a failed save leaves an earlier one as it was."""

    def checked_serialize(tensors: Mapping[str, Any], filename: Any, *args: Any, **kwargs: Any) -> None:
        if not (mappings := _mappings_of(tensors)):
            return serialize(tensors, filename, *args, **kwargs)
        with atomic_write(filename) as temporary, checked(mappings):
            try:
                serialize(tensors, temporary, *args, **kwargs)
            except safetensors.SafetensorError as error:
                if "Bad address" in str(error):  # the kernel hit the bad page, which raises no signal
                    for guard in (mapping.guard for mapping in mappings if mapping.guard):
                        guard.populate()
                raise

    return checked_serialize
