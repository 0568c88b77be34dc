"""Swaps the contents of a tensor object, but only while no kernel of another thread can be using it.

A kernel runs without the GIL, on a tensor that its caller refers to. So a swap is safe while every reference to the
tensor lies in a container. The references are counted first, and the count is compared again atomically with the swap.
"""

import gc
import sys
import sysconfig
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import thread
from contextlib import contextmanager
from functools import partial
from itertools import chain, compress, filterfalse
from operator import call
from types import CellType, FrameType
from typing import Any

import torch

from offload_disk.threads import BackgroundThread
from offload_disk.torch_private import swap_implementations, tensor_use_count

_FEW = 16  # for more tensors, one pass over the whole heap is faster than `gc.get_referrers`
_LIBRARIES = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, "<frozen ")
_CALLERS_OF_ANYTHING = threading.Thread.run.__code__, thread._WorkItem.run.__code__


def others_may_compute() -> bool:
    """Whether another thread may be inside a function of torch."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    for each in threading.enumerate():
        if isinstance(each, BackgroundThread) and not each.uses_weights:
            frames.pop(each.ident or 0, None)
    return any(map(_may_call_torch, frames.values()))


def _may_call_torch(frame: FrameType) -> bool:
    code = frame.f_code
    return "torch" in frame.f_globals or not code.co_filename.startswith(_LIBRARIES) or code in _CALLERS_OF_ANYTHING


@contextmanager
def steady_counts() -> Iterator[None]:
    """Pause garbage collection. Between counting and swapping it would change the counts, and so prevent the swap."""
    enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if enabled:
            gc.enable()


def idle_counts(tensors: list[torch.Tensor], holders: Iterable[object] = ()) -> list[int | None]:
    """Each tensor's reference count, or None if another thread may be using it. Known `holders` can spare a search."""
    counts = list(map(sys.getrefcount, tensors))
    if not others_may_compute():
        return list(counts)
    # Subtract the reference of the counting, and torch's own while a view or a graph holds the tensor.
    stored = {id(each): count - 1 - (tensor_use_count(each) > 1) for each, count in zip(tensors, counts, strict=True)}
    found = _references({id(holder): holder for holder in (tensors, *holders)}.values(), stored)
    if unclear := [index for index in range(len(tensors)) if found[id(tensors[index])] != stored[id(tensors[index])]]:
        found |= _references(filter(_only_stores, _heap(tensors, unclear)), stored)  # keeps the greater counts
    return [count if found[key] == stored[key] else None for key, count in zip(map(id, tensors), counts, strict=True)]


def _references(holders: Iterable[object], wanted: dict[int, int]) -> Counter[int]:
    return Counter(filter(wanted.__contains__, map(id, chain.from_iterable(map(gc.get_referents, holders)))))


def _heap(tensors: list[torch.Tensor], indices: list[int]) -> list[object]:
    """At least the objects that refer to these tensors, but no tuples: another thread may still be filling one."""
    search = partial(gc.get_referrers, *(tensors[i] for i in indices)) if len(indices) <= _FEW else gc.get_objects
    found = list(filterfalse(tuple.__instancecheck__, chain.from_iterable(map(call, [search]))))
    # The whole heap includes this list, whose own references to the tensors must neither count nor last.
    others = [each for each in found if each is not found]
    found.clear()
    return others


def _only_stores(holder: Any) -> bool:
    """Whether code must take its own reference to use what `holder` holds. Calling a bound method takes none."""
    kind = type(holder)
    return issubclass(kind, dict | list | set | CellType) or kind.__module__ not in ("builtins", "functools")


def swap(tensors: list[torch.Tensor], index: int, count: int, new: torch.Tensor) -> bool:
    """Exchange the contents of `tensors[index]` and `new`, if the first still has `count` references."""
    pairs = (tensors[index], new), (new, tensors[index])
    steps: list[Callable[[], object]] = [partial(swap_implementations, *pairs[0])]
    steps += [partial(setattr, a, name, getattr(b, name)) for a, b in pairs for name in ("__class__", "__dict__")]
    return change(tensors, index, count + 2, steps)


def change(tensors: list[torch.Tensor], index: int, count: int, steps: Sequence[Callable[[], object]]) -> bool:
    """Run the steps, partials of C functions, atomically if the tensor has `count` references besides theirs."""
    own = sum(argument is tensors[index] for step in steps for argument in step.args)  # type: ignore[attr-defined]
    unchanged = map((count + own).__eq__, map(sys.getrefcount, map(tensors.__getitem__, [index])))
    try:  # no bytecode runs in here, so neither another thread nor a signal handler can come between
        return bool(deque(map(call, chain.from_iterable(compress([steps], unchanged)))))
    except RuntimeError:  # torch refuses while its C++ side has a weak reference
        return False
