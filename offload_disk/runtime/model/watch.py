"""Tells cheaply whether modules or tensors were added, removed, replaced or compiled."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, repeat
from typing import Any

from torch import nn

from offload_disk.runtime.settings import Conventions

COMPILED_CALL = "_compiled_call_impl"
"""The attribute in which `Module.compile` keeps its function."""


class Watch:
    def __init__(self, root: nn.Module, conventions: Conventions) -> None:
        self._root, self._children = root, dict(root._modules)
        modules = list(root.modules())
        self._attributes = [vars(module) for module in modules]
        self._holders: list[dict[str, Any]] = [module._buffers for module in modules if module._buffers]
        self._holders += chain.from_iterable((module._modules, module._parameters) for module in modules)
        self._read_state = conventions.state_reader(root)
        self._objects, self._library_state = self._look(), self._read_state()

    def changed(self) -> bool:
        return self.holds_other_objects() or self._read_state() != self._library_state

    def holds_other_objects(self) -> bool:
        """Like `changed`, but without the libraries' state, such as their hooks."""
        return self._look() != self._objects

    def keep_state_of(self, earlier: "Watch") -> None:
        """Go on reporting a change of the libraries' state that `earlier` would have reported."""
        self._library_state = earlier._library_state

    def structure(self) -> list[Any]:
        """A key for all that decides the groups and hooks, apart from the weights."""
        return [*map(id, self._attributes), *self._compiled()]

    @contextmanager
    def without_temporary_wrappers(self) -> Iterator[None]:
        """In the block, the model has the children that it has between calls.

        cache-dit replaces a model's lists of blocks with one module that holds them and the model, and puts them back
        after the call. The weights are the same, so that must not cause a new plan.
        """
        children = self._root._modules
        swapped = dict(children) if self._is_wrapped() else {}
        try:
            children.update(self._children if swapped else {})
            yield
        finally:
            children.update(swapped)

    def _is_wrapped(self) -> bool:
        """Whether new children have the weights of the old ones, and lead back to the model."""
        root, children, old = self._root, self._root._modules, self._children
        new = [child for name, child in children.items() if child is not None and child is not old.get(name)]
        if children.keys() != old.keys() or not any(root in child.modules() for child in new):
            return False
        return self._owners(children) == self._owners(old)

    def _owners(self, children: dict[str, nn.Module | None]) -> set[int]:
        seen = {self._root}
        found = (each for child in children.values() if child is not None for _, each in child.named_modules(seen))
        return {id(module) for module in found if module._parameters or module._buffers}

    def _compiled(self) -> Iterator[int]:
        return map(id, map(dict.get, self._attributes, repeat(COMPILED_CALL)))

    def _look(self) -> Any:
        held = chain.from_iterable(map(dict.values, self._holders))
        return list(map(id, held)), list(self._compiled())
