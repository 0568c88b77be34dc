"""The one way for the layers above the runtime to take part in a call of a model, a block or a layer.

An interceptor is called with the `Call` and a function `proceed`, which takes the module's arguments and runs the rest.
It may call that function once, not at all, or several times. Interceptors nest by their `Stage`, and within a stage by
their `order`, with the lowest outermost. None runs while `torch.compile` traces the code around the call.
"""

from collections.abc import Callable, Collection, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

from torch import nn

Proceed = Callable[..., Any]


class Stage(IntEnum):
    OUTSIDE = 0  # only for a thread's outermost call, before it is opened: the plan may still change
    UNBOUND = 1  # the call is open and its inputs are on the device, but the module's weights have not been read
    BOUND = 2  # the module has its weights until the interceptor returns


class Call(NamedTuple):
    module: nn.Module
    path: str  # of the module in its model; empty for the model itself
    forward: Proceed  # the module's own, without the runtime's hook
    has_group: bool  # whether weights are brought in for this module
    args: Sequence[Any]
    kwargs: dict[str, Any]


Interceptor = Callable[[Call, Proceed], Any]


class Interception(NamedTuple):
    interceptor: Interceptor
    paths: Collection[str] | None  # these modules are hooked for it. None: every module that has a hook anyway.


def chained(interceptors: Sequence[Interceptor], target: tuple[Any, ...], last: Proceed) -> Proceed:
    """A function that runs the interceptors around `last`. `target` is the `Call` without its arguments."""
    for interceptor in reversed(interceptors):
        last = partial(_intercept, interceptor, target, last)
    return last


def _intercept(interceptor: Interceptor, target: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    return interceptor(Call._make((*target, args, kwargs)), proceed)
