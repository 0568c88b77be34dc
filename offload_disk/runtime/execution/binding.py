"""Puts loaded weights in place of a module's offloaded tensors for one `forward`, and removes them afterwards.

A binding is prepared once for each place in the ring, and then reused. Before each use it checks that the module still
holds the same offloaded tensors, and that their table has not changed. Calls with gradients, compilation, casts or
changed weights prepare a new binding each time.
"""

import sys
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter, is_, setitem
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from offload_disk.runtime.tensors.backward import SavingReferences, as_used, forget_autocast_copies
from offload_disk.runtime.tensors.bound import UNWATCHED
from offload_disk.runtime.tensors.escaped import turn_into_stand_ins
from offload_disk.runtime.tensors.stand_in import StandIn
from offload_disk.runtime.torch_private import DisableTorchFunctionSubclass, make_subclass
from offload_disk.runtime.transfer.load import Load
from offload_disk.runtime.transfer.ring import Discount, Views
from offload_disk.runtime.weights import commits
from offload_disk.runtime.weights.aliases import Alias, State
from offload_disk.runtime.weights.memory import copy_of, plain_mode
from offload_disk.runtime.weights.reading import reloader
from offload_disk.runtime.weights.table import Weight, WeightTable
from offload_disk.store import Extent

_flags = attrgetter("_version", "requires_grad")
_address = torch.Tensor.data_ptr


class Entry(NamedTuple):
    """`holder[key]` is bound to the tensor at `index` of the group, as an instance of `cls`."""

    holder: dict[str, Any]
    key: str
    extent: Extent
    index: int  # type: ignore[assignment]
    cls: type[torch.Tensor]


@dataclass(frozen=True, eq=False)
class Site:
    """One module of a transfer group, and the weights that its `forward` needs."""

    key: Hashable  # identifies it in the order of uses
    path: str
    load: Load
    entries: Sequence[Entry]
    # A binding keeps the model alive, so it is cached here and not in the views, which the transport's threads can
    # reach.
    prepared: "WeakKeyDictionary[Views, Binding]" = field(default_factory=WeakKeyDictionary)


def binding_for(site: Site, table: WeightTable, views: Views, compiled: bool) -> "Binding":
    ordinary = not compiled and not torch.is_grad_enabled()
    binding = site.prepared.get(views) if ordinary else None
    if binding is None or not binding.is_current():
        binding = Binding(site, table, views, compiled)
        if ordinary and binding.make_reusable(views):
            site.prepared[views] = binding
    return binding


class Binding:
    """The lists are parallel: `_tensors[i]` takes the place of `_offloaded[i]` at `_holders[i][_keys[i]]`."""

    def __init__(self, site: Site, table: WeightTable, views: Views, compiled: bool) -> None:
        """If the module is `compiled`, it gets torch's own tensor classes, because the compiler knows only those."""
        self._table, self._key = table, site.key
        self._holders: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._stand_ins: list[StandIn] = []
        self._tensors: list[torch.Tensor] = []
        self._aliases: dict[Weight, Alias] = {}  # for the weights that were not bound already
        self._places: dict[Weight, tuple[Views | None, int]] = {}  # where each lies; None means the transfer's views
        self._indices: list[int] = []  # of the tensors that are the transfer's views, unchanged
        self._discount: Discount | None = None  # set while it is reusable
        self._entry_count = len(site.entries)
        with DisableTorchFunctionSubclass():
            for entry in site.entries:
                stand_in = entry.holder.get(entry.key)
                if isinstance(stand_in, StandIn) and stand_in._table is table:
                    self._add(entry, stand_in, views, compiled)
            self._stamp = self._take_stamp()
        self._attributes = list(map(vars, self._stand_ins))
        self._generation = table.generation

    def _add(self, entry: Entry, stand_in: StandIn, views: Views, compiled: bool) -> None:
        weight, recording = stand_in._weight, torch.is_grad_enabled()
        if weight.state is not State.STORED:
            commits.take_writes(self._table, [weight])
            self._table.aliases.end_exposure(weight)
        if weight in self._aliases:
            base = self._aliases[weight].tensor
        elif (loaded := weight.loaded) is not None:
            base = loaded
        else:
            base = _finish(weight, views.tensors[entry.index] if weight.extent is entry.extent else None)
            self._places[weight] = (None, entry.index) if base is views.tensors[entry.index] else (Views([base]), 0)
            self._aliases[weight] = Alias(State.BOUND, base, base._version)
        # A quantizer's backward keeps views of its weight. So it keeps the offloaded tensor, which reads the slot.
        if recording and not compiled and entry.cls not in UNWATCHED:
            return
        if base is views.tensors[entry.index] and weight in self._aliases and stand_in._whole:
            self._indices.append(entry.index)
        cls = UNWATCHED.get(entry.cls, entry.cls) if compiled else entry.cls
        if recording:
            tensor = as_used(stand_in, stand_in.view_of(base), cls)
        else:
            tensor = make_subclass(cls, stand_in.view_of(base), stand_in.requires_grad)
        tensor.__dict__ = stand_in.__dict__
        self._holders.append(entry.holder)
        self._keys.append(entry.key)
        self._stand_ins.append(stand_in)
        self._tensors.append(tensor)

    def make_reusable(self, views: Views) -> bool:
        """Mark it as reusable if every weight is used in place, where the transfer put it. Returns whether it is."""
        if len(self._indices) == self._entry_count:
            self._discount = views.discount(self._indices)
        return self._discount is not None

    def is_current(self) -> bool:
        return (
            self._discount is not None
            and self._generation == self._table.generation
            and self._modules_hold(self._stand_ins)
            and all(map(is_, map(vars, self._stand_ins), self._attributes))  # `swap_tensors` exchanges these
            and self._aliases.keys().isdisjoint(self._table.aliases.keys())
        )

    def install(self) -> None:
        self._table.aliases.update(self._aliases)
        deque(map(setitem, self._holders, self._keys, self._tensors), 0)

    def save_references(self) -> SavingReferences:
        """A context in which autograd saves references to the weights, so that a graph does not hold their slot."""
        saving = SavingReferences()
        for weight, alias in self._aliases.items():
            saving.add(alias.tensor, reloader(self._key, weight))
        return saving

    def put_back(self) -> None:
        """Put the offloaded tensors back without touching the loaded memory."""
        if self._modules_hold(self._tensors):
            deque(map(setitem, self._holders, self._keys, self._stand_ins), 0)
            return
        for index, (holder, key) in enumerate(zip(self._holders, self._keys, strict=False)):
            if index < len(self._tensors) and holder.get(key) is self._tensors[index]:
                holder[key] = self._stand_ins[index]

    def abandon(self) -> None:
        self.put_back()
        self._table.aliases.remove(self._aliases)

    def remove(self, views: Views, in_doubt: bool) -> None:
        """Put the offloaded tensors back and store what `forward` wrote. Safe to call again after an interrupt.

        A weight that someone still views keeps an alias, unless an error has left its bytes `in_doubt`.
        """
        self.put_back()
        forget_autocast_copies()
        with DisableTorchFunctionSubclass():
            stamp = self._take_stamp()
            if self._discount is not None and stamp == self._stamp and not views.held():
                self._table.aliases.remove(self._aliases)
                return
            self._discount = None
            self._store_changes(stamp)
            turn_into_stand_ins(self._tensors, self._stand_ins)
        self._table.aliases.remove(self._aliases)
        self._tensors, self._aliases = [], {}
        for weight, (own, index) in self._places.items():
            if not in_doubt and (own or views).holders(index):
                self._table.aliases.keep(weight, own or views, index)
        self._places = {}

    def _modules_hold(self, tensors: Sequence[torch.Tensor]) -> bool:
        return len(tensors) == len(self._keys) and all(map(is_, map(dict.get, self._holders, self._keys), tensors))

    def _take_stamp(self) -> tuple[list[Any], list[int], list[int]]:
        """The result changes if a tensor is written, frozen, given other data or referenced from elsewhere."""
        tensors = self._tensors
        return list(map(_flags, tensors)), list(map(_address, tensors)), list(map(sys.getrefcount, tensors))

    def _store_changes(self, stamp: tuple[list[Any], list[int], list[int]]) -> None:
        stored: set[int] = set()
        installed = {stand_in._weight for stand_in in self._stand_ins}
        for index, tensor in enumerate(self._tensors):
            stand_in, (version, requires_grad) = self._stand_ins[index], stamp[0][index]
            written, moved = version != self._stamp[0][index][0], stamp[1][index] != self._stamp[1][index]
            if (written or moved) and id(stand_in) not in stored:
                stored.add(id(stand_in))
                _store(stand_in, tensor, written, moved)
            if requires_grad != self._stamp[0][index][1]:
                stand_in.requires_grad_(requires_grad)
                self._table.note_change(moved=False)
        for weight, alias in self._aliases.items():  # written through an offloaded tensor that stayed in place
            if alias.written and weight not in installed:
                commits.commit_written(weight, alias.tensor)


def _finish(weight: Weight, stored: torch.Tensor | None) -> torch.Tensor:
    """The weight's value on the onload device. `stored` is what the transfer brought, unless that is out of date."""
    table, value = weight.table, weight.value
    with plain_mode():
        if stored is None:
            table.note_change(moved=True)
            return table.read(value, table.device)
        base = value.finish(stored, table.device)
        shared = base is stored and base.is_cpu and value.in_memory and table.aliases.is_shared(weight)
        return copy_of(base) if shared else base


def _store(stand_in: StandIn, tensor: torch.Tensor, written: bool, moved: bool) -> None:
    weight, casts = stand_in._weight, getattr(tensor, "casts", ())
    table, base = weight.table, weight.loaded
    if casts and not written and stand_in._whole:
        for dtype in casts:
            weight = commits.cast(weight, dtype)
    elif moved or base is None or (tensor.shape, tensor.dtype) != (stand_in.shape, stand_in.dtype):
        commits.commit_written(weight := table.add(weight.name, weight.value), tensor)
    else:
        commits.commit_written(weight, base)
    if weight is not stand_in._weight:
        stand_in.point_to(weight)
