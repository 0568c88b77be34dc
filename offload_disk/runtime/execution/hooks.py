"""Wrappers around the methods of a model's modules. A copy or a pickle of a module does not include them."""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence, Set
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import nn

from offload_disk.plan import compiled_blocks, has_forward, modules_by_path
from offload_disk.runtime.execution.binding import GroupMember
from offload_disk.runtime.execution.calls import Executor, Target
from offload_disk.runtime.execution.interception import Interception, Stage
from offload_disk.runtime.model import methods
from offload_disk.runtime.model.component import Component
from offload_disk.runtime.model.state_dict import state_dict
from offload_disk.runtime.model.watch import COMPILED_CALL
from offload_disk.torch_private import compiler_callback

Place = tuple[dict[str, Any], str]
_METHODS: dict[str, Callable[..., Any]] = {
    "_apply": methods.apply,
    "state_dict": state_dict,
    "load_state_dict": methods.load_state_dict,
    "_replicate_for_data_parallel": methods.replicate,
}
_NOT_TRACEABLE = (
    "offload_disk loads weights between blocks, so an offloaded model cannot be one graph. "
    "Compile its blocks with compile_repeated_blocks(fullgraph=True), or the model without fullgraph."
)


class _Hookable(NamedTuple):
    """A model's modules as the last plan found them."""

    members: Sequence[GroupMember] = ()
    modules: Mapping[str, nn.Module] = {}
    graphs: Sequence[nn.Module] = ()  # the compiled blocks
    in_graphs: Set[int] = frozenset()  # the `id` of each module inside them


class Hooks:
    """All the hooks of one component. Through them the model keeps the component, its session and `owner` alive."""

    def __init__(self, component: Component, executor: Executor, owner: Any) -> None:
        self.component = component
        self.executor = executor
        self.owner = owner
        self.transfers_weights = False  # whether each call reads or copies some weights
        self._hookable = _Hookable()
        self._interceptions: dict[tuple[Stage, int], Interception] = {}  # outermost first
        self._methods: list[MethodHook] = []
        self._intercepted_methods: dict[str, InterceptedMethod] = {}
        self._forwards: dict[int, ForwardHook] = {}
        self._reducers: dict[int, MethodHook] = {}  # the `__reduce_ex__` hook of each hooked module

    @staticmethod
    def of(module: nn.Module) -> "Hooks | None":
        hook = vars(module).get("_apply")
        return hook.hooks if isinstance(hook, MethodHook) and hook.module is module else None

    def intercept(self, stage: Stage, order: int, interception: Interception) -> None:
        self._interceptions = dict(sorted((self._interceptions | {(stage, order): interception}).items()))
        self._update_hooks()

    def intercept_method(self, name: str, interceptor: Callable[..., Any] | None) -> None:
        if (earlier := self._intercepted_methods.pop(name, None)) is not None:
            earlier.remove(self._places(earlier))
        if interceptor is not None:
            hook = self._intercepted_methods[name] = InterceptedMethod(self, self.component.module, name, interceptor)
            hook.install(self._places(hook)[0])

    def apply_plan(self, members: Sequence[GroupMember]) -> None:
        """Hook these group members, the modules through which the model is entered, and those that are intercepted."""
        root, transport = self.component.module, self.executor.prefetcher.transport
        resident, reused = transport.resident_tier, self.component.reused.layers
        self.transfers_weights = any(each.group.tier is not resident and each.path not in reused for each in members)
        graphs = compiled_blocks(root)
        in_graphs = {id(inner) for block in graphs for child in block.children() for inner in child.modules()}
        with self.component.without_temporary_wrappers():
            self._hookable = _Hookable(members, modules_by_path(root), graphs, in_graphs)
        self._update_hooks()

    def _update_hooks(self) -> None:
        root, (members, modules, graphs, in_graphs) = self.component.module, self._hookable
        compiled = {id(block) for block in graphs if vars(block).get(COMPILED_CALL)}
        wanted: dict[int, tuple[str, GroupMember | None]] = {id(modules[m.path]): (m.path, m) for m in members}
        # A model is also entered through methods such as `decode`, which call its children.
        entries = {path: module for path, module in modules.items() if "." not in path and has_forward(module)}
        intercepted = {path for each in self._interceptions.values() for path in each.paths or () if path in modules}
        intercepted |= {path for path, module in modules.items() if id(module) in compiled} if compiled else set()
        for path in (*entries, *(path for path in intercepted if id(modules[path]) not in in_graphs)):
            wanted.setdefault(id(modules[path]), (path, None))
        for key, hook in list(self._forwards.items()):
            outdated = key in compiled and vars(hook.module)[COMPILED_CALL] is not hook
            if key not in wanted or outdated or (key not in compiled and hook.name == COMPILED_CALL):
                self._forwards.pop(key).remove(self._places(hook))
        for key, (path, member) in wanted.items():
            if key not in self._forwards:
                # A compiled block is hooked from outside, so that the compiler does not trace the hook.
                hook = self._forwards[key] = ForwardHook(
                    self, modules[path], COMPILED_CALL if key in compiled else "forward"
                )
                hook.install(self._places(hook)[0])
            holds_graph = any(id(part) in compiled for part in (modules[path], *modules[path]._modules.values()))
            is_compiled = holds_graph or "_orig_mod" in modules[path]._modules
            chains: tuple[list[Any], ...] = [], [], []
            for (stage, _), (interceptor, paths) in self._interceptions.items():
                if paths is None or path in paths:
                    chains[stage].append(interceptor)
            self._forwards[key].target = Target(self.component, path, member, path in entries, is_compiled, chains)
        if not self._methods:
            self._methods = [self._hook_method(root, name, function) for name, function in _METHODS.items()]
        hooked = {id(root): root} | {key: hook.module for key, hook in self._forwards.items()}
        for key in self._reducers.keys() - hooked.keys():
            (reducer := self._reducers.pop(key)).remove(self._places(reducer))
        for key in hooked.keys() - self._reducers.keys():
            self._reducers[key] = self._hook_method(hooked[key], "__reduce_ex__", _reduce_without_hooks)

    def close(self, remove: bool) -> None:
        """Unless they are removed, the hooks stay in place to refuse later calls."""
        self._hookable, self._interceptions, self.transfers_weights = _Hookable(), {}, False
        for hook in self._forwards.values():
            hook.target = hook.target._replace(member=None, interceptors=((), (), ()))
        if remove:
            intercepted = self._intercepted_methods.values()
            for wrapper in (*self._forwards.values(), *self._methods, *intercepted, *self._reducers.values()):
                wrapper.remove(self._places(wrapper))

    def _hook_method(self, module: nn.Module, name: str, function: Callable[..., Any]) -> "MethodHook":
        hook = MethodHook(self, module, name, function)
        hook.install(self._places(hook)[0])
        return hook

    def _places(self, hook: "Wrapper") -> list[Place]:
        if hook.name == "forward":
            return self.component.conventions.forward_places(hook.module)
        return [(vars(hook.module), hook.name)]


def _reduce_without_hooks(component: Component, session: object, method: Callable[..., Any], protocol: int) -> Any:
    """Leave the hooks out of a module's state. In a `copy.copy` they would run the original module."""
    reduced = method(protocol)
    if len(reduced) < 3 or not isinstance(reduced[2], dict):
        return reduced
    state = {key: item for key, item in reduced[2].items() if not (isinstance(item, Wrapper) and item.is_alone(key))}
    return *reduced[:2], state, *reduced[3:]


class Wrapper:
    """Takes the place of `module.<name>`. It has no `__dict__`, which `functools.wraps` would copy."""

    __slots__ = ("_inner", "hooks", "module", "name")

    def __init__(self, hooks: Hooks, module: nn.Module, name: str) -> None:
        self.hooks: Hooks | None = hooks  # None once removed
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

    @property
    def __self__(self) -> nn.Module:
        return self.module

    @property
    def __func__(self) -> Callable[..., Any]:
        """For libraries that wrap a method's function and bind the result. Bound to a copy, it skips the hook."""
        inner = self.__wrapped__.__func__  # type: ignore[attr-defined]

        def function(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs) if module is self.module else inner(module, *args, **kwargs)  # type: ignore[operator]

        # No `__wrapped__`: accelerate binds the innermost function that it finds, which would drop this hook.
        function.__name__, function.__signature__ = self.name, inspect.signature(inner)  # type: ignore[attr-defined]
        return function

    def __getattr__(self, name: str) -> Any:
        if name == "__get__":  # cache-dit binds the method again when it puts it back
            return lambda module, owner=None: self if module is self.module else self.__func__.__get__(module)
        if name in ("__name__", "__qualname__", "__code__", "__annotations__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __reduce__(self) -> Any:
        if self._inner is None:
            return getattr, (self.module, self.name)
        return operator.getitem, ((self._inner,), 0)

    def is_alone(self, key: str) -> bool:
        """Whether this is installed as `key` and wraps nothing but the method of the class."""
        return self._inner is None and key == self.name

    def install(self, place: Place) -> None:
        holder, key = place
        inner = holder.get(key)
        is_class_method = getattr(inner, "__func__", None) is getattr(type(self.module), self.name, self)
        self._inner = None if is_class_method and getattr(inner, "__self__", None) is self.module else inner
        holder[key] = self

    def remove(self, places: Sequence[Place]) -> None:
        """Leave the chain of wrappers. If an unknown wrapper holds this one, it stays and only passes calls on."""
        self.hooks = None
        for holder, key in places:
            if holder.get(key) is self:
                if self._inner is None and holder is vars(self.module):
                    del holder[key]
                else:
                    holder[key] = self.__wrapped__


class MethodHook(Wrapper):
    """Calls `function(component, session, wrapped method, *args, **kwargs)`."""

    __slots__ = ("_function",)

    def __init__(self, hooks: Hooks, module: nn.Module, name: str, function: Callable[..., Any]) -> None:
        super().__init__(hooks, module, name)
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (hooks := self.hooks) is None:
            return self.__wrapped__(*args, **kwargs)
        return self._function(hooks.component, hooks.executor.session, self.__wrapped__, *args, **kwargs)


class InterceptedMethod(MethodHook):
    """Calls `function(wrapped method, *args, **kwargs)`."""

    __slots__ = ()

    @torch.compiler.disable(recursive=False, reason=_NOT_TRACEABLE)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.hooks is None:
            return self.__wrapped__(*args, **kwargs)
        return self._function(self.__wrapped__, *args, **kwargs)


class ForwardHook(Wrapper):
    """Has the executor bind its target's weights around `forward`."""

    __slots__ = ("target",)
    target: Target

    def remove(self, places: Sequence[Place]) -> None:
        self.target = self.target._replace(member=None, interceptors=((), (), ()))
        super().remove(places)

    # The compiler skips these two frames and all that their three steps call, and compiles the wrapped `forward`.
    @torch.compiler.disable(recursive=False, reason=_NOT_TRACEABLE)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(Stage.OUTSIDE, *args, **kwargs)

    @torch.compiler.disable(recursive=False, reason=_NOT_TRACEABLE)
    def run(self, stage: Stage, /, *args: Any, **kwargs: Any) -> Any:
        """Continue a call whose earlier stages are done."""
        compiling = bool(compiler_callback())
        take, enter, leave = _HIDDEN_FROM_COMPILER if compiling else _STEPS
        while (hooks := self.hooks) is not None:
            executor = hooks.executor
            with take(executor):
                if executor is not hooks.executor:  # the model joined another session meanwhile
                    continue
                calls = executor.lock.calls
                call = calls.get(get_ident())
                if stage is Stage.OUTSIDE and call is None and not compiling and (outside := executor.outside(self)):
                    return outside(*args, **kwargs)
                depth = len(call.frames) if call else 0
                try:
                    forward, args, kwargs = enter(executor, self, stage, args, kwargs, compiling)
                    result = forward(*args, **kwargs)
                    leave(executor, depth, None)
                except BaseException as error:
                    leave(executor, depth, error)
                    raise
                return result
        return self.__wrapped__(*args, **kwargs)


_STEPS = Executor.take_lock, Executor.enter, Executor.leave
_HIDDEN_FROM_COMPILER = tuple(map(torch.compiler.disable, _STEPS))
