"""Moves the same values to other places: from RAM and from checkpoints into spill files, and between those."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch

from offload_disk.errors import OffloadError
from offload_disk.io import trim_heap
from offload_disk.runtime.counters import profiled
from offload_disk.runtime.weights.table import Backlog, Weight, WeightTable, bookkeeping
from offload_disk.runtime.weights.value import Value
from offload_disk.store import Extent, Original

SMALL = 1 << 20
_LEAST_BACKLOG = 32 << 20
_FILES_PER_REWRITE = 24  # each file holds descriptors
_MOST_STAGING = 64 << 20
_BUDGET_SHARES = 16  # the backlog and the write staging may each take one share, on top of the plan

_Source = TypeVar("_Source", Extent, Original)


def configure(table: WeightTable, spills: bool, nbytes: int, host_budget: int | None) -> None:
    """Size the write buffers for a model of `nbytes`. The new plan takes over the values in the old backlog."""
    backlog, staging = max(_LEAST_BACKLOG, nbytes // _FILES_PER_REWRITE), _MOST_STAGING
    if host_budget is not None:
        share = max(host_budget // _BUDGET_SHARES, SMALL)
        backlog, staging = min(backlog, share), min(staging, share)
    table.spills, table.backlog, table.store.staging_bytes = spills, Backlog(backlog), staging


def add_to_backlog(weight: Weight) -> None:
    """Raises if the disk has no room for the backlog with this weight's new value."""
    table, backlog = weight.table, weight.table.backlog
    nbytes = backlog.nbytes + weight.extent.length
    backlog.weights.add(weight)
    if nbytes >= backlog.limit:
        nbytes = sum(each.extent.length for each in backlog.weights if each.value.in_memory)
    if nbytes < backlog.limit:
        table.store.check_space(nbytes)
        backlog.nbytes = nbytes
        return
    spill(table, sorted(backlog.weights, key=lambda each: each.name))
    table.backlog = Backlog(backlog.limit)
    reclaim(table)


@bookkeeping
def spill(table: WeightTable, weights: Iterable[Weight]) -> None:
    """Move the values that are in RAM to one spill file, all or none."""
    table.relocate(save(table.store.spill, _names(weight for weight in weights if weight.value.in_memory)))


@bookkeeping
def stage(table: WeightTable, weights: Iterable[Weight], force: bool) -> None:
    """Copy values out of their checkpoint: all if `force`, or else those on a slow drive."""
    table.relocate(save(table.store.stage, _names(weight for weight in weights if not weight.value.in_memory), force))


@bookkeeping
def store_casts(table: WeightTable, weights: Iterable[Weight]) -> None:
    """Carry out the casts that lose bits, so that the narrow bytes are streamed."""
    batches: dict[tuple[torch.dtype, ...], list[Weight]] = {}
    for weight in weights:
        if weight.value.lossy_casts:
            batches.setdefault(weight.value.lossy_casts, []).append(weight)
    for casts, batch in batches.items():
        in_ram = {} if table.spills else _names(weight for weight in batch if weight.value.in_memory)
        moves = {extent: Value.of(table.read(Value(extent, 0, casts), table.device)).extent for extent in in_ram}
        moves |= save(table.store.convert, _names(w for w in batch if w.extent not in in_ram), casts, table.device)
        table.assign({weight: weight.value.stored_as(moves[weight.extent]) for weight in batch}, written=False)


def compressible(table: WeightTable, weights: Iterable[Weight]) -> list[Weight]:
    originals = table.store.originals
    return [weight for weight in weights if originals.is_worth_trying(weight.value.original)]


@bookkeeping
def compress(table: WeightTable, weights: Iterable[Weight]) -> None:
    """Move the values that shrink to one compressed file, in which their lossy casts are carried out too."""
    originals = {weight: weight.value.original for weight in compressible(table, weights)}
    moves = save(table.store.compress, {original: weight.name for weight, original in originals.items()}, table.device)
    table.assign({w: w.value.stored_as(moves[each]) for w, each in originals.items() if each in moves}, written=False)


def leave_damaged_copies(table: WeightTable) -> None:
    """Point the weights whose compressed file has changed at their checkpoint. The next plan compresses them again."""
    store = table.store
    if damaged := store.originals.take_damaged():
        for weight in table.weights:
            if original := damaged.get(weight.extent):
                value = replace(weight.value, extent=original.extent, casts=(*original.casts, *weight.value.casts))
                table.assign({weight: value}, written=False)
        message = f"The compressed copy of {store.model} has changed. If it is damaged, it is written again."
        table.fallbacks.note("damage", message)


@bookkeeping
def reclaim(table: WeightTable) -> None:
    """Free the disk space of superseded values. A failure only warns, because the new values are safe by now."""
    try:
        table.relocate(table.store.reclaim([weight.extent for weight in table.weights if not weight.value.in_memory]))
    except OffloadError as error:
        table.fallbacks.note("reclaim", f"Superseded spill data could not be reclaimed. {error}")


def note_unspilled(table: WeightTable, error: OffloadError) -> None:
    table.fallbacks.note("spill", f"Changed weights stay in RAM, outside the plan. {error}")


def save(method: Callable[..., dict[str, Extent]], names: Mapping[_Source, str], *args: Any) -> dict[_Source, Extent]:
    """Call a method of the store that writes a file, with a distinct name for each source. Returns the new extents."""
    sources: dict[str, _Source] = {}
    for source, name in names.items():
        while name in sources:
            name += "'"
        sources[name] = source
    if not sources:
        return {}
    saved = profiled("spill", method, sources, *args)
    trim_heap()
    return {sources[name]: extent for name, extent in saved.items()}


def _names(weights: Iterable[Weight]) -> dict[Extent, str]:
    return {weight.extent: weight.name for weight in weights}
