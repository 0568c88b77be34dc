"""Takes what a prediction has left out of the caches that belong to a model's code and not to its objects.

A real call would find tensors without values there, and a cache that is keyed by `self` would keep every skeleton.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import CellType, FunctionType
from typing import Any

from torch import nn

from offload_disk.activations.fakes import FakeTensor
from offload_disk.activations.trees import tensors_in

_CachedFunction = type(cache(len))


@contextmanager
def cleaning_global_caches(model: nn.Module) -> Iterator[None]:
    """Looks at the cached functions and the dicts of the files that define the model's classes."""
    classes = {base for cls in {type(module) for module in model.modules()} for base in cls.__mro__}
    files = {cls.__module__ for cls in classes if cls.__module__.partition(".")[0] not in ("torch", "builtins")}
    owners = *classes, *(sys.modules[name] for name in files if name in sys.modules)
    members = [value for owner in owners for value in list(vars(owner).values())]
    functions = [(function, function.cache_info().misses) for member in members for function in _cached_in(member)]
    dicts = [(member, set(member)) for member in members if type(member) is dict]
    try:
        yield
    finally:
        for function, misses in functions:
            if function.cache_info().misses != misses:
                function.cache_clear()
        for entries, keys in dicts:
            for key in entries.keys() - keys:
                if any(isinstance(tensor, FakeTensor) for tensor in tensors_in(entries.get(key))):
                    del entries[key]


def _cached_in(member: Any) -> list[Any]:
    """diffusers and transformers wrap `lru_cache` in a function that passes it by while compiling."""
    if type(member) in (staticmethod, classmethod):
        member = member.__func__
    cells: tuple[CellType, ...] = (member.__closure__ or ()) if type(member) is FunctionType else ()
    return [each for each in (member, *gc.get_referents(*cells)) if type(each) is _CachedFunction]
