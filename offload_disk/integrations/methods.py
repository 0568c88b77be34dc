"""Observe the calls of a method of a library's object, for the length of a `with` block."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Interceptor = Callable[..., Any]
"""Is called with the bound method and then the call's arguments. Its result is the call's."""


@contextmanager
def intercepted(owner: Any, name: str, interceptor: Interceptor) -> Iterator[None]:
    """Through an attribute of the instance, so it goes around any wrapper that the instance has already."""
    attributes, method = vars(owner), getattr(owner, name)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = functools.update_wrapper(functools.partial(interceptor, method), method, updated=())
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(previous)


@contextmanager
def intercepted_by_subclass(owner: Any, name: str, interceptor: Interceptor) -> Iterator[None]:
    """For `__call__`, which Python looks up on the class, and for an object that the pipeline may copy.

    The calls of a copy go to that copy, and are not intercepted.
    """
    cls = type(owner)
    function = getattr(cls, name)

    @functools.wraps(function)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = function.__get__(self)
        return interceptor(bound, *args, **kwargs) if self is owner else bound(*args, **kwargs)

    owner.__class__ = type(cls.__name__, (cls,), {name: method, "__module__": cls.__module__})
    try:
        yield
    finally:
        owner.__class__ = cls
