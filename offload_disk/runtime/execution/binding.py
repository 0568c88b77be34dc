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
from offload_disk.runtime.tensors.escaped import swap_for_offloaded
from offload_disk.runtime.tensors.offloaded_tensor import OffloadedTensor
from offload_disk.runtime.transfer.group import TransferGroup
from offload_disk.runtime.transfer.ring import OwnReferences, Views
from offload_disk.runtime.weights import commits
from offload_disk.runtime.weights.aliases import Alias, State
from offload_disk.runtime.weights.reading import reloader
from offload_disk.runtime.weights.table import Weight, WeightTable
from offload_disk.store import Extent
from offload_disk.store.copies import copy_of, normal_mode
from offload_disk.torch_private import DisableTorchFunction, make_subclass

_flags = attrgetter("_version", "requires_grad")
_address = torch.Tensor.data_ptr
_Fingerprint = tuple[list[tuple[int, bool]], list[int], list[int]]
"""Each bound tensor's version and `requires_grad`, its address, and its reference count."""


class Entry(NamedTuple):
    """`holder[key]` is bound to the tensor at `index` of the group, as an instance of `cls`."""

    holder: dict[str, Any]
    key: str
    extent: Extent
    index: int  # type: ignore[assignment]
    cls: type[torch.Tensor]


@dataclass(frozen=True, eq=False)
class GroupMember:
    """One module of a transfer group, and the weights that its `forward` needs."""

    key: Hashable  # identifies it in the order of uses
    path: str
    group: TransferGroup
    entries: Sequence[Entry]
    # A binding keeps the model alive, so it is cached here and not in the views, which the transport's threads can
    # reach.
    prepared: "WeakKeyDictionary[Views, Binding]" = field(default_factory=WeakKeyDictionary)


def binding_for(member: GroupMember, table: WeightTable, views: Views, compiled: bool) -> "Binding":
    ordinary = not compiled and not torch.is_grad_enabled()
    binding = member.prepared.get(views) if ordinary else None
    if binding is None or not binding.is_current():
        binding = Binding(member, table, views, compiled)
        if ordinary and binding.make_reusable(views):
            member.prepared[views] = binding
    return binding


class Binding:
    """The lists are parallel: `_tensors[i]` takes the place of `_offloaded[i]` at `_holders[i][_keys[i]]`."""

    def __init__(self, member: GroupMember, table: WeightTable, views: Views, compiled: bool) -> None:
        """If the module is `compiled`, it gets torch's own tensor classes, because the compiler knows only those."""
        self._table, self._key = table, member.key
        self._holders: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._offloaded: list[OffloadedTensor] = []
        self._tensors: list[torch.Tensor] = []
        self._aliases: dict[Weight, Alias] = {}  # for the weights that were not bound already
        self._places: dict[Weight, tuple[Views | None, int]] = {}  # where each lies; None means the transfer's views
        self._indices: list[int] = []  # of the tensors that are the transfer's views, unchanged
        self._own_references: OwnReferences | None = None  # set while it is reusable
        self._entry_count = len(member.entries)
        with DisableTorchFunction():
            for entry in member.entries:
                offloaded = entry.holder.get(entry.key)
                if isinstance(offloaded, OffloadedTensor) and offloaded._table is table:
                    self._add(entry, offloaded, views, compiled)
            self._fingerprint = self._take_fingerprint()
        self._attributes = list(map(vars, self._offloaded))
        self._generation = table.generation

    def _add(self, entry: Entry, offloaded: OffloadedTensor, views: Views, compiled: bool) -> None:
        weight, recording = offloaded._weight, torch.is_grad_enabled()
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
        if base is views.tensors[entry.index] and weight in self._aliases and offloaded._whole:
            self._indices.append(entry.index)
        cls = UNWATCHED.get(entry.cls, entry.cls) if compiled else entry.cls
        if recording:
            tensor = as_used(offloaded, offloaded.view_of(base), cls)
        else:
            tensor = make_subclass(cls, offloaded.view_of(base), offloaded.requires_grad)
        tensor.__dict__ = offloaded.__dict__
        self._holders.append(entry.holder)
        self._keys.append(entry.key)
        self._offloaded.append(offloaded)
        self._tensors.append(tensor)

    def make_reusable(self, views: Views) -> bool:
        """Mark it as reusable if every weight is used in place, where the transfer put it. Returns whether it is."""
        if len(self._indices) == self._entry_count:
            self._own_references = views.own_references(self._indices)
        return self._own_references is not None

    def is_current(self) -> bool:
        return (
            self._own_references is not None
            and self._generation == self._table.generation
            and self._modules_hold(self._offloaded)
            and all(map(is_, map(vars, self._offloaded), self._attributes))  # `swap_tensors` exchanges these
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
            deque(map(setitem, self._holders, self._keys, self._offloaded), 0)
            return
        for index, (holder, key) in enumerate(zip(self._holders, self._keys, strict=False)):
            if index < len(self._tensors) and holder.get(key) is self._tensors[index]:
                holder[key] = self._offloaded[index]

    def abandon(self) -> None:
        self.put_back()
        self._table.aliases.remove(self._aliases)

    def remove(self, views: Views, in_doubt: bool) -> None:
        """Put the offloaded tensors back and store what `forward` wrote. Safe to call again after an interrupt.

        A weight that someone still views keeps an alias, unless an error has left its bytes `in_doubt`.
        """
        self.put_back()
        forget_autocast_copies()
        with DisableTorchFunction():
            fingerprint = self._take_fingerprint()
            if self._own_references is not None and fingerprint == self._fingerprint and not views.held():
                self._table.aliases.remove(self._aliases)
                return
            self._own_references = None
            self._store_changes(fingerprint)
            swap_for_offloaded(self._tensors, self._offloaded)
        self._table.aliases.remove(self._aliases)
        self._tensors, self._aliases = [], {}
        for weight, (own, index) in self._places.items():
            if not in_doubt and (own or views).holders(index):
                self._table.aliases.keep(weight, own or views, index)
        self._places = {}

    def _modules_hold(self, tensors: Sequence[torch.Tensor]) -> bool:
        return len(tensors) == len(self._keys) and all(map(is_, map(dict.get, self._holders, self._keys), tensors))

    def _take_fingerprint(self) -> _Fingerprint:
        """The result changes if a tensor is written, frozen, given other data or referenced from elsewhere."""
        tensors = self._tensors
        return list(map(_flags, tensors)), list(map(_address, tensors)), list(map(sys.getrefcount, tensors))

    def _store_changes(self, fingerprint: _Fingerprint) -> None:
        stored: set[int] = set()
        installed = {offloaded._weight for offloaded in self._offloaded}
        (flags, addresses, _), (old_flags, old_addresses, _) = fingerprint, self._fingerprint
        for index, tensor in enumerate(self._tensors):
            offloaded, (version, requires_grad) = self._offloaded[index], flags[index]
            written, moved = version != old_flags[index][0], addresses[index] != old_addresses[index]
            if (written or moved) and id(offloaded) not in stored:
                stored.add(id(offloaded))
                _store(offloaded, tensor, written, moved)
            if requires_grad != old_flags[index][1]:
                offloaded.requires_grad_(requires_grad)
                self._table.note_change(moved=False)
        for weight, alias in self._aliases.items():  # written through an offloaded tensor that stayed in place
            if alias.written and weight not in installed:
                commits.commit_written(weight, alias.tensor)


def _finish(weight: Weight, stored: torch.Tensor | None) -> torch.Tensor:
    """The weight's value on the onload device. `stored` is what the transfer brought, unless that is out of date."""
    table, value = weight.table, weight.value
    with normal_mode():
        if stored is None:
            table.note_change(moved=True)
            return table.read(value, table.device)
        base = value.finish(stored, table.device)
        shared = base is stored and base.is_cpu and value.in_memory and table.aliases.is_shared(weight)
        return copy_of(base) if shared else base


def _store(offloaded: OffloadedTensor, tensor: torch.Tensor, written: bool, moved: bool) -> None:
    weight, casts = offloaded._weight, getattr(tensor, "casts", ())
    table, base = weight.table, weight.loaded
    if casts and not written and offloaded._whole:
        for dtype in casts:
            weight = commits.cast(weight, dtype)
    elif moved or base is None or (tensor.shape, tensor.dtype) != (offloaded.shape, offloaded.dtype):
        commits.commit_written(weight := table.add(weight.name, weight.value), tensor)
    else:
        commits.commit_written(weight, base)
    if weight is not offloaded._weight:
        offloaded.point_to(weight)
