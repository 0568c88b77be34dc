"""Makes written data a weight's new value, and collects the writes that were made through aliases."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from offload_disk.errors import OffloadError
from offload_disk.runtime.weights import spilling
from offload_disk.runtime.weights.aliases import Alias, State
from offload_disk.runtime.weights.table import Weight, WeightTable, bookkeeping
from offload_disk.runtime.weights.value import Value
from offload_disk.store import bytes_of
from offload_disk.store.copies import CPU, copy_of, normal_mode


@bookkeeping
def commit(weight: Weight, value: Value, must_fit: bool = True) -> None:
    """Give the weight a value that is in RAM. If the disk has no room, that raises if it `must_fit`, or else warns."""
    table, old = weight.table, weight.value
    if _is_stored(weight, value):
        table.aliases.end_exposure(weight)
        return
    try:
        table.assign({weight: value}, written=False)
        if table.spills:
            spilling.add_to_backlog(weight)
    except BaseException as error:
        if must_fit or not isinstance(error, OffloadError):
            table.assign({weight: old}, written=False)
            table.refusal = OffloadError(str(error)) if isinstance(error, OffloadError) else None
            raise
        spilling.note_unspilled(table, error)
    table.note_write(weight)


@bookkeeping
def commit_written(weight: Weight, tensor: torch.Tensor) -> None:
    """Keep a write that was made in an alias. If that was a resident, it no longer holds the old value."""
    table = weight.table
    table.fetcher.evict(weight.extent)
    with normal_mode():
        if weight.materialized is None:
            commit(weight, Value.of(copy_of(tensor)), must_fit=False)
        else:
            weight.materialized.copy_(tensor)
            table.note_write(weight)


@bookkeeping
def commit_together(table: WeightTable, values: Mapping[Weight, Value]) -> None:
    """Give the weights values that are in RAM, with one spill file for all."""
    changed = {weight: value for weight, value in values.items() if not _is_stored(weight, value)}
    for weight in values.keys() - changed.keys():
        table.aliases.end_exposure(weight)
    if table.spills:
        moves = spilling.save(table.store.spill, {value.extent: weight.name for weight, value in changed.items()})
        changed = {weight: value.moved_to(moves[value.extent]) for weight, value in changed.items()}
    table.assign(changed, written=True)
    table.stale_aliases.supersede(weight.name for weight in values)


@bookkeeping
def cast(weight: Weight, dtype: torch.dtype) -> Weight:
    """The weight after `.to(dtype)`. The cast is only recorded."""
    take_writes(table := weight.table, [weight])
    result = table.add(weight.name, weight.value.cast(dtype))
    table.share(weight, result, mutual=result)
    return result


@bookkeeping
def take_writes(table: WeightTable, weights: Iterable[Weight] | None = None) -> None:
    """Commit what was written through the kept and exposed aliases of these weights, or of all.

    A kept weight that nobody views any more loses its alias.
    """
    aliases, exposed = table.aliases, {}
    for weight in list(aliases if weights is None else weights):
        if (alias := aliases.get(weight)) is None or alias.state is State.BOUND:
            continue
        if alias.faulted:
            del aliases[weight]
        elif alias.state is State.EXPOSED:
            exposed[weight] = alias
        else:
            if alias.written:
                commit_written(weight, alias.tensor)
                aliases[weight] = replace(alias, version=alias.tensor._version)
            if not alias.viewed:
                del aliases[weight]
    if exposed:
        _take_raw_writes(table, exposed)


def take_recent_writes(table: WeightTable) -> None:
    """`take_writes` for the few weights that were kept last, so that their slots are free again at once."""
    if recent := table.aliases.recently_kept:
        take_writes(table, recent)
        for weight in [weight for weight in recent if weight.state is not State.KEPT]:
            recent.remove(weight)


def end_exposures(table: WeightTable) -> None:
    take_writes(table)
    table.aliases.end_exposures()


def _take_raw_writes(table: WeightTable, exposed: Mapping[Weight, Alias]) -> None:
    """A write through an address shows only in the bytes. The page tables tell which mappings were never written."""
    with normal_mode():
        mapped = {str(id(weight)): alias.tensor for weight, alias in exposed.items() if alias.tensor.device == CPU}
        clean = table.store.locate(mapped) if mapped else {}
        for weight, alias in exposed.items():
            if str(id(weight)) in clean:
                continue
            if not torch.equal(bytes_of(alias.tensor), bytes_of(table.read(weight.value, table.device))):
                commit_written(weight, alias.tensor)
                table.aliases[weight] = alias


def _is_stored(weight: Weight, new: Value) -> bool:
    """Whether the weight's file already holds the bytes of `new`, which is in RAM. Then there is nothing to write."""
    table, old = weight.table, weight.value
    if table.fetcher.streams is not None or table.device != CPU:  # only the CPU's kernels see the alignment offset
        new = replace(new, alignment_offset=old.alignment_offset)
    if old.in_memory or old.casts or new.casts or not new.in_memory or not old.has_layout_of(new):
        return False
    data = new.extent.memory()
    try:
        return data.is_cpu and table.store.equals(old.extent, data)
    except OffloadError:  # writing new weights must work even if the old file cannot be read
        return False
