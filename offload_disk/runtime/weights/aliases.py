"""Records the memory outside the store through which a weight can be read or written."""

from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeVar
from weakref import WeakKeyDictionary, WeakSet, ref

import torch

from offload_disk.runtime.transfer.ring import Views
from offload_disk.store import mapping_of
from offload_disk.store.copies import normal_mode

_RECENT = 64
"""A view that outlives its `forward` usually dies within the next few. This many are checked between two groups."""

_Weight = TypeVar("_Weight", bound=Hashable)


# The storages of kept views in RAM. A view may outlive its alias and its model.
_kept: WeakKeyDictionary[torch.UntypedStorage, tuple[ref[Views], int]] = WeakKeyDictionary()


def kept_storages() -> list[torch.UntypedStorage]:
    """The weights in RAM, of any model, that someone has kept a view of."""
    storages = []
    for storage in (reference() for reference in _kept.keyrefs()):
        if storage is not None:
            views, index = _kept[storage][0](), _kept[storage][1]
            if views is None or views.holders(index):
                storages.append(storage)
    return storages


class State(Enum):
    STORED = auto()  # it has no alias
    BOUND = auto()  # a running `forward` has it. A write raises the tensor's version.
    KEPT = auto()  # likewise, but through a view that outlived its `forward` and cannot be redirected
    EXPOSED = auto()  # someone took its address. A write shows only in the bytes.


@dataclass(frozen=True, slots=True)
class Alias:
    state: State
    tensor: torch.Tensor
    version: int  # the version at which the tensor equalled the weight's value
    views: Views | None = None  # if it is kept: `tensor` holds the view at `index`, and so its slot
    index: int = 0

    @property
    def written(self) -> bool:
        return self.tensor._version != self.version

    @property
    def faulted(self) -> bool:
        """Whether it is mapped and a page failed to read, so that it has zeros there. That reader got an error."""
        mapping = mapping_of(self.tensor)
        return mapping is not None and mapping.faulted

    @property
    def viewed(self) -> bool:
        """Whether anyone but this record still has a kept weight's memory."""
        return self.views is not None and self.views.holders(self.index) > 1


class Aliases(dict[_Weight, Alias]):
    """Each weight's alias, if it has one. Snapshots and casts *share* the RAM of a value, and never write to it."""

    def __init__(self) -> None:
        self.recently_kept: deque[_Weight] = deque(maxlen=_RECENT)
        self._addresses: list[torch.Tensor] = []  # exposed memory, which stays allocated until the model's next call
        self._sharers: WeakKeyDictionary[_Weight, WeakSet[object]] = WeakKeyDictionary()

    def keep(self, weight: _Weight, views: Views, index: int) -> None:
        """Someone still views a weight whose `forward` has ended. Writes to either must show in the other."""
        with normal_mode():
            tensor = views.tensors[index].detach()
        self[weight] = Alias(State.KEPT, tensor, tensor._version, views, index)
        self.recently_kept.append(weight)
        if tensor.is_cpu:
            _kept[tensor.untyped_storage()] = ref(views), index

    def expose(self, weight: _Weight, tensor: torch.Tensor) -> None:
        self[weight] = Alias(State.EXPOSED, tensor, 0)
        self._addresses.append(tensor)

    def remove(self, aliases: Mapping[_Weight, Alias]) -> None:
        for weight, alias in aliases.items():
            if self.get(weight) is alias:
                del self[weight]

    def end_exposure(self, weight: _Weight) -> None:
        """The address stays valid, but a write to it no longer reaches the weight."""
        if weight in self and self[weight].state is State.EXPOSED:
            del self[weight]

    def end_exposures(self) -> None:
        for weight in list(self):
            self.end_exposure(weight)
        self._addresses.clear()

    def share(self, weight: _Weight, other: object, mutual: _Weight | None = None) -> None:
        """Record that `other` relies on the bytes of the weight's value while it lives, and so does `mutual`."""
        sharers = self._sharers.setdefault(weight, WeakSet([weight]))
        sharers.add(other)
        if mutual is not None:
            self._sharers[mutual] = sharers

    def unshare(self, weight: _Weight) -> None:
        self._sharers.pop(weight, None)

    def is_shared(self, weight: _Weight) -> bool:
        return bool(self._sharers) and len(self._sharers.get(weight, ())) > 1
