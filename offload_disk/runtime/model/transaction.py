"""Makes a change to many weights all or nothing."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from offload_disk.errors import OffloadError
from offload_disk.runtime.tensors.offloaded_tensor import OffloadedTensor


@contextmanager
def all_or_nothing(tensors: Iterable[tuple[torch.Tensor, bool]]) -> Iterator[None]:
    """If the store refuses the block's change, or Ctrl-C ends it, give each tensor its old value back.

    Each tensor comes with whether the block writes it in place. The caller holds the session lock.
    """
    saved = [
        _SavedOffloaded(tensor, written) if isinstance(tensor, OffloadedTensor) else _SavedPlain(tensor, written)
        for tensor, written in tensors
    ]
    try:
        yield
    except (OffloadError, KeyboardInterrupt):
        for each in saved:
            each.restore()
        raise


class _SavedPlain:
    def __init__(self, tensor: torch.Tensor, written: bool) -> None:
        self._tensor = tensor
        self._data = tensor.data
        self._copy = tensor.detach().clone() if written else None

    def restore(self) -> None:
        self._tensor.data = self._data if self._copy is None else self._data.copy_(self._copy)


class _SavedOffloaded:
    """Refers weakly to the weight, so that the files of replaced values can be deleted. They stay open for reading."""

    def __init__(self, offloaded: OffloadedTensor, written: bool) -> None:
        weight = offloaded._weight
        self._offloaded, self._layout, self._weight = offloaded, offloaded._meta(), weakref.ref(weight)
        self._table, self._name, self._value = weight.table, weight.name, weight.value
        self._copy = weight.loaded.clone() if written and weight.loaded is not None else None

    def restore(self) -> None:
        weight = self._weight() or self._table.add(self._name, self._value)
        if weight.value is not self._value:
            self._table.assign({weight: self._value}, written=True)
        if self._copy is not None and weight.loaded is not None:
            weight.loaded.copy_(self._copy)
        self._offloaded.point_to(weight, self._layout)
