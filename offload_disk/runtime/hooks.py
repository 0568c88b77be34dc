"""Wrappers around the methods of one module object. A copy or a pickle of the module leaves them behind."""

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback

from offload_disk.runtime.binding import Site

if TYPE_CHECKING:
    from offload_disk.runtime.component import Component

Slot = tuple[dict[str, Any], str]
COMPILED_CALL = "_compiled_call_impl"
_NOT_TRACEABLE = (
    "offload_disk loads weights between blocks, so an offloaded model cannot be one graph. "
    "Compile its blocks with compile_repeated_blocks(fullgraph=True), or the model without fullgraph."
)


class Wrapper:
    """Takes the place of `module.<name>`. It has no `__dict__`, which `functools.wraps` would copy."""

    __slots__ = ("_inner", "component", "module", "name")

    def __init__(self, component: "Component", module: nn.Module, name: str) -> None:
        self.component: Component | None = component  # None once removed
        self.module = module
        self.name = name
        self._inner: Callable[..., Any] | None = None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        if self._inner is not None:
            return self._inner
        # Looked up at each call, since people patch `forward` on the class.
        method: Callable[..., Any] = getattr(type(self.module), self.name).__get__(self.module)
        return method

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__", "__annotations__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __reduce__(self) -> Any:
        if self._inner is None:
            return getattr, (self.module, self.name)
        return operator.getitem, ((self._inner,), 0)

    def install(self, slot: Slot) -> None:
        holder, key = slot
        inner = holder.get(key)
        is_class_method = getattr(inner, "__func__", None) is getattr(type(self.module), self.name, self)
        self._inner = None if is_class_method and getattr(inner, "__self__", None) is self.module else inner
        holder[key] = self

    def remove(self, slots: Sequence[Slot]) -> None:
        """Step out of the chain. Under a wrapper that we cannot reach, stay and only pass calls on."""
        self.component = None
        for holder, key in slots:
            if holder.get(key) is self:
                if self._inner is None and holder is vars(self.module):
                    del holder[key]
                else:
                    holder[key] = self.__wrapped__


class MethodHook(Wrapper):
    """Calls `function(component, wrapped method, *args, **kwargs)`."""

    __slots__ = ("_function",)

    def __init__(self, component: "Component", name: str, function: Callable[..., Any]) -> None:
        super().__init__(component, component.module, name)
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.component is None:
            return self.__wrapped__(*args, **kwargs)
        return self._function(self.component, self.__wrapped__, *args, **kwargs)


class ForwardHook(Wrapper):
    """Brings in a site's weights around `forward`. At an `entry`, it also notices changes to the model."""

    __slots__ = ("entry", "path", "site")

    def __init__(self, component: "Component", module: nn.Module, name: str) -> None:
        super().__init__(component, module, name)
        self.path = ""
        self.site: Site | None = None
        self.entry = False

    def remove(self, slots: Sequence[Slot]) -> None:
        self.site = None
        super().remove(slots)

    # The compiler skips this frame and all that the `_` functions call, and compiles the wrapped `forward`.
    @torch.compiler.disable(recursive=False, reason=_NOT_TRACEABLE)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        component = self.component
        if component is None:
            return self.__wrapped__(*args, **kwargs)
        schedule = component.keeper.schedule
        with schedule.lock:
            depth = len(schedule.calls.frames)
            try:
                forward, args, kwargs = _enter(self, component, args, kwargs, bool(get_eval_frame_callback()))
                result = forward(*args, **kwargs)
                _leave(schedule, depth, None)
            except BaseException as error:
                _leave(schedule, depth, error)
                raise
        return result


@torch.compiler.disable
def _enter(hook: ForwardHook, component: "Component", args: Any, kwargs: Any, compiling: bool) -> Any:
    return component.keeper.schedule.calls.enter(hook, component, args, kwargs, compiling)


@torch.compiler.disable
def _leave(schedule: Any, depth: int, error: BaseException | None) -> None:
    schedule.calls.leave(depth, error)
