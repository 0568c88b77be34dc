"""What decides a model's output besides its inputs and its weights: its attributes and its code."""

import sys
from collections import OrderedDict, deque
from collections.abc import Collection, Container, Hashable, Iterator, Mapping
from itertools import chain
from operator import is_
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from offload_disk.containers import ContainerSnapshot
from offload_disk.plan import all_modules
from offload_disk.runtime import Wrapper
from offload_disk.scheduling.values import SCALARS, is_plain_tensor
from offload_disk.torch_private import global_forward_hooks

_DEPTH = 3  # of containers and helper objects below a module: a processor's dict of lists, say
_OPAQUE = (nn.Module, torch.Tensor, Wrapper, type, ModuleType, FunctionType, MethodType)
_OWNED_BY_TORCH = frozenset(vars(nn.Module()))
_NOT_FOR_FORWARD = frozenset(name for name in _OWNED_BY_TORCH if "backward" in name or "state_dict" in name)
_CONTAINERS = frozenset({dict, OrderedDict, list, set})
_EMPTY: Mapping[Any, Any] = {}


class Attributes:
    """A snapshot of a model's modules, their helper objects, their classes and the functions in their files.

    Take it while no call is open. Two snapshots are of the same state if they have an equal `description`, and their
    `tensors` have the same contents.
    """

    def __init__(self, root: nn.Module, ignored: Collection[str]) -> None:
        """`ignored` names the attributes that libraries add without changing what a module computes."""
        self._ignored = _NOT_FOR_FORWARD.union(ignored)
        self._containers: list[Any] = []
        self._described: dict[int, Any] = {}
        self.tensors: list[torch.Tensor] = []
        modules = all_modules(root)
        self._classes: set[type] = set(map(type, modules))
        state = [self._describe(holder, _DEPTH + 1) for holder in (*map(vars, modules), *global_forward_hooks())]
        classes = {cls for kind in self._classes for cls in kind.__mro__ if cls is not object}
        self._containers += map(vars, classes)
        files = map(vars, {nn.functional, *filter(None, (sys.modules.get(cls.__module__) for cls in classes))})
        self._functions = [(file, k, v) for file in files for k, v in file.items() if callable(v) and k[:2] != "__"]
        code = {(id(cls), k, id(v)) for cls in classes for k, v in vars(cls).items() if k not in ignored}
        code |= {(id(file), name, id(function)) for file, name, function in self._functions}
        self._contents = ContainerSnapshot(self._containers)
        self.description = state, code

    def is_current(self) -> bool:
        """Whether every key and item is still the very same object. This takes far less time than a new snapshot."""
        if any(file.get(name) is not function for file, name, function in self._functions):
            return False
        return self._contents.is_current()

    def _describe(self, item: Any, depth: int) -> Any:
        if isinstance(item, SCALARS):
            return repr(item)
        if depth and type(item) in _CONTAINERS and not item:  # most are: each module has a dozen for its hooks
            self._containers.append(item)
            return _EMPTY
        if is_plain_tensor(item):
            self.tensors.append(item)
            return torch.Tensor
        is_container = isinstance(item, dict | list | set | tuple | deque)
        if not depth or not (is_container or (hasattr(item, "__dict__") and not isinstance(item, _OPAQUE))):
            return (id(item.__self__), id(item.__func__)) if isinstance(item, MethodType) else id(item)
        if not is_container:
            self._classes |= {type(item)} if callable(item) else set()
            return type(item), self._describe(vars(item), depth)
        if id(item) not in self._described:
            self._described[id(item)] = None  # for one that holds itself
            self._containers.append(item)
            holder = item if isinstance(item, dict) else dict(enumerate(item))
            self._described[id(item)] = {
                key: self._describe(value, depth - 1)
                for key, each in holder.items()
                if key not in self._ignored
                and (value := _without_hooks(holder, key) if callable(each) else each) is not None
            }
        return self._described[id(item)]


def _without_hooks(holder: Mapping[Any, Any], key: Any) -> Any:
    """The value without the runtime's wrappers. None for a method that merely repeats the class's."""
    value = holder.get(key)
    if isinstance(value, Wrapper):
        value = value.__wrapped__
        if isinstance(value, BuiltinMethodType):  # one of `object`'s, which is bound anew each time
            return None
    if not isinstance(value, MethodType) or value.__func__ is not getattr(type(value.__self__), str(key), None):
        return value
    return None if getattr(value.__self__, "_modules", None) is holder.get("_modules") else value


def settings_of(item: Any, depth: int = _DEPTH) -> Hashable:
    """The numbers, names and functions among a layer's or a weight's attributes, and in the objects that those hold."""
    if isinstance(item, list | tuple):
        attributes = dict(enumerate(item))
    else:
        attributes = item if isinstance(item, dict) else getattr(item, "__dict__", {})
    settings: list[Hashable] = [type(item)]
    for name, value in attributes.items():
        if value is None:
            continue
        if isinstance(value, (*SCALARS, type, FunctionType)):
            settings.append((name, value))
        elif depth and not str(name).startswith("_") and not isinstance(value, nn.Module | torch.Tensor):
            settings.append((name, settings_of(value, depth - 1)))
    return tuple(settings)


class StateWatch:
    """Finds out whether a model's own calls keep state on it, as an encoder does with its positions in `generate`.

    A call may fill an attribute once, as with a cache. Changing a number, or an attribute for a second time, is state.
    Calls that run side by side could undo each other's traces, so `check` must run before each switch between them.
    """

    def __init__(self, root: nn.Module, ignored: Container[str]) -> None:
        self.state: str | None = None  # the name of the first attribute that was found to be state
        self._root = root
        self._ignored = ignored
        self._filled: set[tuple[int, Any]] = set()
        self._scopes: dict[str, list[dict[Any, Any]]] = {"": []}
        self._before: dict[int, dict[Any, Any]] = {}

    def begin(self) -> None:
        """The model's calls are about to start, and what was changed until now was changed by others."""
        self._scopes = {}
        for path, module in self._root.named_modules():
            steps = path.split(".")  # a module belongs to the first list item above it, or else to the model
            block = next((".".join(steps[: at + 1]) for at, step in enumerate(steps) if step.isdecimal()), "")
            self._scopes.setdefault(block, []).extend(self._holders(module))
        self._before = {id(holder): holder.copy() for scope in self._scopes.values() for holder in scope}

    def check(self, block: str | None = None) -> None:
        """Look at this block and at all that lies outside the blocks, or without one at the whole model."""
        scopes = self._scopes.values() if block is None else (self._scopes[""], self._scopes.get(block, ()))
        for holder in chain.from_iterable(scopes):
            before = self._before[id(holder)]
            if len(holder) != len(before) or not all(map(is_, holder.values(), before.values())):
                self._before[id(holder)] = holder.copy()
                for key in holder.keys() | before.keys():
                    self._note(holder, key, _without_hooks(before, key), _without_hooks(holder, key))

    def _note(self, holder: dict[Any, Any], key: Any, old: Any, new: Any) -> None:
        is_equal = old is new or (isinstance(old, (*SCALARS, MethodType)) and type(old) is type(new) and old == new)
        if type(old) is type(new) is list:  # as after `self.freqs = [each.to(device) for each in self.freqs]`
            is_equal = list(map(id, old)) == list(map(id, new))
        if not is_equal and key not in self._ignored:
            if type(old) in (int, float) or (id(holder), key) in self._filled:
                self.state = self.state or str(key)
            self._filled.add((id(holder), key))

    def _holders(self, module: nn.Module) -> Iterator[dict[Any, Any]]:
        yield (attributes := vars(module))
        for name in attributes.keys() - _OWNED_BY_TORCH:
            if type(value := attributes[name]) is dict:
                yield value
            elif callable(value) and hasattr(value, "__dict__") and not isinstance(value, _OPAQUE):
                yield vars(value)
