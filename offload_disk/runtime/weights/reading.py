"""Gives a weight's value to any thread at any time, without ever waiting for the session lock."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch

from offload_disk.runtime.weights import commits
from offload_disk.runtime.weights.aliases import State
from offload_disk.runtime.weights.spilling import SMALL
from offload_disk.runtime.weights.table import Weight, WeightTable
from offload_disk.runtime.weights.value import Value
from offload_disk.store import Memory, SourceFile
from offload_disk.store.copies import CPU, copy_of, move, normal_mode


def copy(weight: Weight, device: torch.device | None = None) -> torch.Tensor:
    """The value in memory of its own, on the onload device unless another is named."""
    table = weight.table
    with _current(weight) as (_, value, loaded), normal_mode():
        if loaded is None:
            return table.read(value, device or table.device)
        return move(copy_of(loaded), device or table.device)


@contextmanager
def lend(weight: Weight) -> Iterator[torch.Tensor]:
    """Yields the value on the onload device. It may be read only within the block."""
    table, fetcher = weight.table, weight.table.fetcher
    with _current(weight) as (locked, value, loaded), ExitStack() as loan:
        if loaded is not None:
            yield loaded
            return
        # A cast shares its resident with the original weight, which may have been written through an alias.
        may_peek = locked and not (table.aliases and table.aliases.is_shared(weight))
        stored = fetcher.peek(value.extent) if may_peek else None
        if stored is None and locked and fetcher.is_worth_learning(small=value.nbytes <= SMALL):
            stored = loan.enter_context(fetcher.borrow(read_key(weight), value.extent))
        with normal_mode():
            if stored is None:
                table.counters.stand_in_reads += 1
                stored = table.store.read(value.extent)
            base = value.finish(stored, table.device)
        yield base
        del base, stored


def read_key(weight: Weight) -> Hashable:
    """The key, in the order of uses, of a read of the weight outside its `forward`."""
    return weight.table.number, weight.name, "read"


def reloader(key: Hashable, weight: Weight) -> Callable[[], torch.Tensor]:
    """A function that loads the weight's present value again during backward, as the use named `key`."""
    return partial(_reload, weight.table, key, weight.name, weight.value)


def is_read_by_row(weight: Weight) -> bool:
    return weight.extent in weight.table.by_row and weight.state is State.STORED


def rows(weight: Weight, numbers: Sequence[int]) -> torch.Tensor:
    table, value = weight.table, weight.value
    table.require_open(weight.name)
    with normal_mode():
        return replace(value, alignment_offset=0).finish(table.store.read_rows(value.extent, numbers), table.device)


def mapped(weight: Weight) -> torch.Tensor:
    """The value on the CPU, to be read only. A file backs it where that is possible."""
    with _current(weight) as (_, value, loaded), normal_mode():
        if loaded is not None or value.casts:
            return duplicate(weight.table, copy(weight, CPU))
        if isinstance(source := value.extent.source, Memory):
            return value.extent.view(source.data, value.extent.offset)
        store = weight.table.store
        return store.map(store.originals.uncompressed(value.extent))


def duplicate(table: WeightTable, tensor: torch.Tensor) -> torch.Tensor:
    """A copy of a CPU tensor that takes no anonymous memory unless it is small."""
    in_file = table.spills and not table.closed and tensor.nbytes >= SMALL
    return table.store.map_copy(tensor) if in_file else tensor.clone()


@contextmanager
def _current(weight: Weight) -> Iterator[tuple[bool, Value, torch.Tensor | None]]:
    """Yields whether this thread holds the lock, the weight's value, and any tensor to read instead of that."""
    table = weight.table
    with table.lock.if_free() as locked:
        if locked and weight.state in (State.KEPT, State.EXPOSED):
            commits.take_writes(table, [weight])
        loaded = weight.loaded if locked else _unstored_write(weight)
        value = weight.value
        if weight.materialized is None:
            table.require_open(weight.name)  # checked after taking the value, which closing empties
        else:
            loaded = weight.materialized
        if loaded is not None:
            _check_file(value)
        yield locked, value, loaded
        if loaded is not None:
            _check_file(value)


def _unstored_write(weight: Weight) -> torch.Tensor | None:
    """A copy of the alias, if that may be newer than the value. Its slot can be refilled at any moment."""
    aliases = weight.table.aliases
    alias = aliases.get(weight)
    if alias is None or not (alias.written or alias.state is State.EXPOSED):
        return None
    with normal_mode():
        copied = copy_of(alias.tensor)
    # If the alias has ended meanwhile, its write is stored by now.
    return copied if aliases.get(weight) is alias else None


def _check_file(value: Value) -> None:
    """Raise if the value's file has changed. A loaded weight may be a mapping, which would show the new bytes."""
    if isinstance(source := value.extent.source, SourceFile):
        source.check()


def _reload(table: WeightTable, key: Hashable, name: str, value: Value) -> torch.Tensor:
    fetcher = table.fetcher
    with fetcher.lock.if_free() as locked, normal_mode():
        table.require_open(name)
        if locked and (stored := fetcher.peek(value.extent)) is not None:
            return value.finish(stored, table.device)
        if not (locked and fetcher.carries(key, value.extent)):
            return table.read(value, table.device)
        with fetcher.borrow(key, value.extent) as stored:
            return value.finish(stored.detach(), table.device)
