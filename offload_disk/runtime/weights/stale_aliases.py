"""Detects writes to stale aliases: tensors that share a weight's memory in the plain model, but not once offloaded."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from offload_disk.errors import OffloadError
from offload_disk.torch_private import DisableTorchFunctionSubclass, detach_undispatched, set_data


class _Record(NamedTuple):
    successor: weakref.ref[Any]
    memory: weakref.ref[torch.UntypedStorage]
    counter: torch.Tensor  # has no memory, but shares its version with the tensor and its views
    version: int

    @property
    def written(self) -> bool:
        return self.counter._version != self.version


class StaleAliases:
    def __init__(self) -> None:
        self._records: dict[str, list[_Record]] = {}  # by weight name

    def add(self, name: str, tensor: torch.Tensor, successor: object) -> None:
        """Watch `tensor` for as long as `successor` lives, which its writes would have reached in the plain model."""
        with DisableTorchFunctionSubclass():
            if tensor.is_inference():
                return
            with torch.inference_mode(False):
                counter = detach_undispatched(tensor)  # a wrapper tensor has a version of its own
                set_data(counter, counter.new_empty(0))
            memory = weakref.ref(tensor.untyped_storage())
        self._records.setdefault(name, []).append(_Record(weakref.ref(successor), memory, counter, counter._version))

    def supersede(self, names: Iterable[str]) -> None:
        """Ignore the writes so far. These weights were overwritten whole, so the plain model has lost them too."""
        for name in filter(self._records.__contains__, names):
            self._records[name] = [record._replace(version=record.counter._version) for record in self._records[name]]

    def check(self, is_replaced: Callable[[object], bool]) -> None:
        """Raise once for each tensor that was written, unless the model no longer has its successor."""
        written = []
        for name, records in list(self._records.items()):
            live = [(record, successor) for record in records if (successor := record.successor()) is not None]
            if any(record.written and not is_replaced(successor) for record, successor in live):
                written.append(name)
                live = []
            self._records[name] = [record for record, _ in live if not record.written and record.memory() is not None]
            if not self._records[name]:
                del self._records[name]
        if written:
            raise OffloadError(
                f"{written[0]} was written through a tensor that no longer shares its memory: a view from before "
                "it was offloaded, a tensor that was assigned to it, or a packed entry of a state_dict. Repeat the "
                "write on the parameter itself."
            )
