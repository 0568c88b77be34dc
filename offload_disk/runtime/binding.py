"""Puts loaded weights in place of their stand-ins for the length of one `forward`, and takes them away again.

This is the hot path. It trusts nothing that the plan knew: it looks at what the module holds now, and a weight
that has changed since is fetched the slow way.
"""

import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._C import DisableTorchFunctionSubclass

from offload_disk.runtime.backward import SavingReferences, as_used, forget_autocast_copies
from offload_disk.runtime.bound import UNWATCHED, BoundBuffer, stand_down
from offload_disk.runtime.kept import KeptWeights
from offload_disk.runtime.route import Load
from offload_disk.runtime.slots import Views
from offload_disk.runtime.stand_in import StandIn
from offload_disk.runtime.value import Cell, copy_at, plain_mode
from offload_disk.store import Extent, phase_of

_make = torch.Tensor._make_subclass


class Entry(NamedTuple):
    """`holder[key]` stands for the tensor at `index` of the load, and is bound as a `cls`."""

    holder: dict[str, Any]
    key: str
    extent: Extent
    index: int  # type: ignore[assignment]
    cls: type[torch.Tensor]


@dataclass(frozen=True)
class Site:
    """What one module's `forward` needs."""

    key: Hashable
    load: Load
    entries: Sequence[Entry]
    norms: Sequence[nn.Module]  # in training, their kernels update the statistics without raising a version


class Binding:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._cells: list[tuple[Cell, Views, int]] = []  # those that it bound, and where
        self._bound: list[tuple[dict[str, Any], str, StandIn, torch.Tensor, int, int]] = []
        self._saving: SavingReferences | None = None

    def bind(self, loaded: Views, on_device: bool, compiled: bool) -> None:
        """The compiler gets torch's own classes, which it knows."""
        cells, bound, recording = self._cells, self._bound, torch.is_grad_enabled()
        with DisableTorchFunctionSubclass():
            for holder, key, extent, index, cls in self._site.entries:
                stand_in = holder.get(key)
                if not isinstance(stand_in, StandIn):
                    continue
                cell = stand_in._cell
                base = cell.bound
                if base is None:
                    value, views = cell.value, loaded
                    shared = cell.sharers is not None and len(cell.sharers) > 1 and value.in_memory
                    if shared or not (value.extent is extent and value.as_stored and on_device):
                        stored = loaded.tensors[index]
                        if (base := _bring(cell, stored if value.extent is extent else None, shared)) is not stored:
                            views, index = Views([base]), 0
                    cells.append((cell, views, index))
                    base = cell.bound = views.tensors[index]
                if not stand_in._whole:
                    base = stand_in.view_of(base)
                if compiled:
                    cls = UNWATCHED.get(cls, cls)
                if recording:
                    tensor = as_used(stand_in, cell.name, base, cls)
                else:
                    tensor = _make(cls, base, stand_in.requires_grad)
                tensor.__dict__ = stand_in.__dict__
                bound.append((holder, key, stand_in, tensor, tensor._version, tensor.data_ptr()))
                # A quantizer's backward keeps views of its weight, so it is left the stand-in, which serves the slot.
                if compiled or not recording or cls in UNWATCHED:
                    holder[key] = tensor
        if recording and SavingReferences.needed():
            saving = self._saving = SavingReferences()
            for cell, views, index in cells:
                saving.add(views.tensors[index], cell.keeper.reloader(self._site.key, cell))
            saving.__enter__()

    def unbind(self, kept: KeptWeights | None) -> None:
        """Put the stand-ins back and store what `forward` wrote. Safe to call again after an interrupt.

        The weights that someone still views go to `kept`.
        """
        cells = self._cells
        self._let_go()
        forget_autocast_copies()
        if kept is not None:
            for cell, views, index in cells:
                if views.holders(index):
                    kept.add(cell, views, index)

    def _let_go(self) -> None:
        if self._saving is not None:
            self._saving.end()
        for norm in self._site.norms:
            if norm.training:
                torch.autograd.graph.increment_version(
                    [b for b in norm._buffers.values() if isinstance(b, BoundBuffer)]
                )
        bound = self._bound
        with DisableTorchFunctionSubclass():
            self._take_back()
            for entry in bound:
                if sys.getrefcount(entry[3]) > 2:  # someone besides the entry and this call has kept the tensor
                    stand_down(entry[3], entry[2])

    def _take_back(self) -> None:
        changed = [
            (stand_in, tensor, stand_in._cell.bound, tensor._version != version, tensor.data_ptr() != address)
            for _, _, stand_in, tensor, version, address in self._bound
            if tensor._version != version or tensor.data_ptr() != address
        ]
        self.restore()
        for change in {id(change[0]): change for change in changed}.values():
            _store(*change)

    def restore(self) -> None:
        """Put the stand-ins back without touching the loaded memory."""
        for holder, key, stand_in, tensor, _, _ in self._bound:
            if holder.get(key) is tensor:
                holder[key] = stand_in
        for cell, _, _ in self._cells:
            cell.bound = None
        self._bound, self._cells = [], []


def _bring(cell: Cell, stored: torch.Tensor | None, shared: bool) -> torch.Tensor:
    if stored is None:
        cell.keeper.touched = True
        return cell.keeper.copy(cell)
    with plain_mode():
        base = cell.value.arrive(stored, cell.keeper.device)
        return copy_at(base, phase_of(base)) if shared and base is stored and base.is_cpu else base


def _store(stand_in: StandIn, tensor: torch.Tensor, base: torch.Tensor | None, written: bool, moved: bool) -> None:
    cell, casts = stand_in._cell, getattr(tensor, "casts", ())
    with plain_mode():
        if casts and not written:
            for dtype in casts:
                stand_in.data = stand_in.data.to(dtype)
            return
        if moved or base is None or (tensor.shape, tensor.dtype) != (stand_in.shape, stand_in.dtype):
            cell, base = Cell(cell.keeper, cell.name, cell.value), tensor
        cell.keeper.commit_written(cell, base)
        if cell is not stand_in._cell:
            stand_in.data = StandIn.of(cell)
