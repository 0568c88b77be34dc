"""One model's weights: their values, and the counters that say when those have changed."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, TypeVar, cast

import torch

from offload_disk.errors import OffloadError
from offload_disk.runtime.lock import SessionLock
from offload_disk.runtime.transfer.fetcher import Fetcher
from offload_disk.runtime.weights.aliases import Aliases, State
from offload_disk.runtime.weights.stale_aliases import StaleAliases
from offload_disk.runtime.weights.value import Value
from offload_disk.store import Extent, Memory, Store, alignment_offset_of
from offload_disk.store.copies import CPU, move

_Function = TypeVar("_Function", bound=Callable[..., Any])
_numbers = itertools.count()


class Weight:
    """The counterpart of a storage: offloaded tensors that would share memory in the plain model share one weight."""

    __slots__ = ("__weakref__", "generation", "materialized", "name", "table", "value")

    def __init__(self, table: "WeightTable", name: str, value: Value) -> None:
        self.table = table
        self.name = name
        self.value = value
        self.materialized: torch.Tensor | None = None  # its memory, once it no longer streams
        self.generation = 0  # rises with each write; `value` also changes when the same bytes move

    @property
    def extent(self) -> Extent:
        return self.value.extent

    @property
    def lock(self) -> SessionLock:
        return self.table.lock

    @property
    def state(self) -> State:
        alias = self.table.aliases.get(self)
        return State.STORED if alias is None else alias.state

    @property
    def loaded(self) -> torch.Tensor | None:
        """While the weight is bound, kept or materialized, the tensor on the onload device that holds its value."""
        if self.materialized is not None:
            return self.materialized
        alias = self.table.aliases.get(self)
        return None if alias is None or alias.state is State.EXPOSED else alias.tensor


@dataclass
class Backlog:
    """Written values wait in RAM until there are `limit` bytes of them, so that many small writes make few files."""

    limit: int = 32 << 20
    weights: weakref.WeakSet[Weight] = field(default_factory=weakref.WeakSet)
    nbytes: int = 0  # an upper bound: a weight may have been written twice, or dropped


class WeightTable:
    def __init__(self, fetcher: Fetcher, store: Store) -> None:
        self.store = store
        self.device = fetcher.device
        self.number = next(_numbers)
        self.weights: weakref.WeakSet[Weight] = weakref.WeakSet()
        self.aliases: Aliases[Weight] = Aliases()
        self.stale_aliases = StaleAliases()
        self.spills = True  # False while RAM has room for every weight and no spill folder was named
        self.backlog = Backlog()
        self.by_row: frozenset[Extent] = frozenset()  # the embedding tables of which only rows are read
        self.generation = 0  # rises with every change that makes a prepared binding invalid
        self.moves = 0  # rises whenever a weight may no longer be where the plan expects it
        self.closed = False
        self.refusal: OffloadError | None = None  # why the last write was refused
        self.training_advice = ""  # why its unfrozen weights are still streamed
        self.join(fetcher)

    def join(self, fetcher: Fetcher) -> None:
        """Use this session's fetcher, lock and engine from now on."""
        self.fetcher, self.lock = fetcher, fetcher.lock
        self.counters, self.fallbacks = fetcher.counters, fetcher.fallbacks
        self.store.engine, self.store.fallbacks = fetcher.engine, fetcher.fallbacks
        self.note_change(moved=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Wait for the session lock. The table may join another session during the wait."""
        while True:
            with (lock := self.lock).take():
                if lock is self.lock:
                    yield
                    return

    def require_open(self, name: str) -> None:
        if self.closed:
            raise OffloadError(
                f"{name} was offloaded, and offloading has been closed. "
                "Load the model again; close(restore=True) is the way to keep its weights."
            )

    def close(self) -> None:
        self.closed = True
        for weight in self.weights:  # releases files and RAM, and keeps the layout
            weight.value = weight.value.moved_to(replace(weight.extent, source=Memory(torch.empty(0, device=CPU))))
        self.aliases, self.backlog, self.by_row = Aliases(), Backlog(), frozenset()
        self.store.close()

    def read(self, value: Value, device: torch.device) -> torch.Tensor:
        """A value in memory of its own. Casts run on the device where the plain model would have run them."""
        return move(value.finish(self.store.read(value.extent), self.device if value.casts else device), device)

    # Changes. The caller holds the session lock.

    def add(self, name: str, value: Value) -> Weight:
        self.weights.add(weight := Weight(self, name, value))
        return weight

    def assign(self, values: Mapping[Weight, Value], written: bool) -> None:
        """Give the weights these values: new contents if they were `written`, or else the same in another place."""
        if values:
            self.note_change(moved=True)
        for weight, value in values.items():
            weight.value = value
            if written:
                self.note_write(weight)

    def relocate(self, moves: Mapping[Extent, Extent], weights: Iterable[Weight] | None = None) -> None:
        """Point these weights, or all, at the new places of their bytes."""
        if moves:
            moving = (weight for weight in (self.weights if weights is None else weights) if weight.extent in moves)
            self.assign({weight: weight.value.moved_to(moves[weight.extent]) for weight in moving}, written=False)

    def materialize(self, weight: Weight, memory: torch.Tensor) -> None:
        """Stop streaming the weight. Its remaining offloaded tensors read and write `memory`, even after `close`."""
        if weight.materialized is None:
            weight.materialized = memory
            self.note_write(weight)
            self.note_change(moved=True)

    def share(self, weight: Weight, other: object, mutual: Weight | None = None) -> None:
        """While `other` lives, a `forward` gets a copy of the value's RAM, because it might write to it."""
        self.aliases.share(weight, other, mutual)
        self.note_change(moved=False)

    def note_write(self, weight: Weight) -> None:
        if weight.materialized is not None:
            weight.value = Value(Extent.of(weight.materialized), alignment_offset_of(weight.materialized))
        weight.generation += 1
        self.aliases.unshare(weight)
        self.aliases.end_exposure(weight)

    def note_change(self, moved: bool) -> None:
        """Invalidate the prepared bindings, and the plan too if a weight may have `moved`."""
        self.generation += 1
        self.moves += moved


def bookkeeping(function: _Function) -> _Function:
    """Runs a function of a table or a weight inside `SessionLock.change`. Its caller holds the session lock."""

    @wraps(function)
    def change(target: Weight | WeightTable, /, *args: Any, **kwargs: Any) -> Any:
        return target.lock.change(lambda: function(target, *args, **kwargs))

    return cast(_Function, change)
