"""What happens around each hooked `forward`."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple, Protocol

import torch

from offload_disk.errors import OffloadError
from offload_disk.runtime.counters import Counters, Track, profiled
from offload_disk.runtime.execution.binding import Binding, GroupMember, binding_for
from offload_disk.runtime.execution.inputs import moved
from offload_disk.runtime.execution.interception import Interceptor, Proceed, Stage, chained
from offload_disk.runtime.lock import SessionLock
from offload_disk.runtime.model.component import Component
from offload_disk.runtime.model.methods import Planner
from offload_disk.runtime.tensors.backward import SavingReferences
from offload_disk.runtime.transfer.group import Transfer
from offload_disk.runtime.transfer.prefetcher import Prefetcher
from offload_disk.runtime.transfer.ring import Views
from offload_disk.runtime.weights import commits
from offload_disk.torch_private import backward_uses_threads, in_backward, set_backward_uses_threads

_TRIES = 2
"""Ctrl-C or a full disk can stop the end of a frame. After this many tries the frame's writes are given up."""


class Target(NamedTuple):
    """What one forward hook acts on. `member` is None if no weights are brought in for the module."""

    component: Component
    path: str
    member: GroupMember | None
    is_entry: bool  # users call it, so changes to the model are looked for here
    is_compiled: bool
    interceptors: Sequence[Sequence[Interceptor]]  # for each stage


class Hook(Protocol):
    module: torch.nn.Module
    target: Target  # a new plan replaces it

    @property
    def __wrapped__(self) -> Callable[..., Any]: ...

    def run(self, stage: Stage, /, *args: Any, **kwargs: Any) -> Any: ...


class CallWatcher(Planner, Protocol):
    """What the executor needs of the session."""

    def check_usable(self, component: Component) -> None: ...

    def before_call(self, component: Component, path: str, inputs: Any) -> None:
        """Called before an outermost call, while no other is running. The plan may change here."""

    def note_compiled(self, component: Component) -> None: ...

    def after_call(self, error: BaseException | None) -> None:
        """Called when the last running call has ended."""


@dataclass(slots=True, eq=False)
class Frame:
    """One hooked `forward` that is running."""

    component: Component
    member: GroupMember | None
    transfer: Transfer | None = None
    bound: tuple[Binding, Views] | None = None
    saving: SavingReferences | None = None
    started: Any = None  # when it started, if a timeline is being recorded
    tries: int = 0


@dataclass(slots=True, eq=False)
class Call:
    """One thread's open frames in the session's models, outermost first."""

    frames: list[Frame] = field(default_factory=list)
    backward_threads: bool | None = None  # autograd's multithreading setting, to restore at the end


class Executor:
    """Runs the calls of one session. All frames of one module share its transfer and its binding, across threads."""

    def __init__(self, prefetcher: Prefetcher, lock: SessionLock, counters: Counters, session: CallWatcher) -> None:
        self.prefetcher = prefetcher
        self.lock = lock
        self._counters = counters
        self.session = session
        self.next_inputs: Any = None  # of all the calls that are about to share a read

    def take_lock(self) -> Any:
        return self.lock.take()

    def outside(self, hook: Hook) -> Proceed | None:
        """What to call for a thread's outermost call, if that is intercepted."""
        if not hook.target.interceptors[Stage.OUTSIDE] or in_backward():
            return None
        return _intercepted(hook, Stage.OUTSIDE, partial(hook.run, Stage.UNBOUND))

    def enter(self, hook: Hook, stage: Stage, args: Any, kwargs: Any, compiling: bool) -> Any:
        """Get ready for a hooked `forward`. Returns what to call, and its arguments. `leave` must follow."""
        call, component = self.lock.calls.get(get_ident()), hook.target.component
        if opens := call is None or not any(frame.component is component for frame in call.frames):
            if compiling:
                self.session.note_compiled(component)
            args, kwargs = self._enter_component(hook.target, args, kwargs)
        if stage is not Stage.BOUND and not compiling and hook.target.interceptors[Stage.UNBOUND]:
            if opens:  # a frame without weights keeps the plan as it is
                self.lock.change(self._begin, hook.target._replace(member=None), compiling)
            return _intercepted(hook, Stage.UNBOUND, partial(hook.run, Stage.BOUND)), args, kwargs
        counters = self._counters
        start, waited = time.perf_counter(), counters.wait_seconds
        self.lock.change(profiled, "bind", self._begin, hook.target, compiling)
        counters.hook_seconds += time.perf_counter() - start - (counters.wait_seconds - waited)
        return hook.__wrapped__ if compiling else _intercepted(hook, Stage.BOUND, hook.__wrapped__), args, kwargs

    def leave(self, depth: int, error: BaseException | None) -> None:
        """End this thread's frames above `depth`."""
        start, call = time.perf_counter(), self.lock.calls.get(get_ident())
        in_doubt = isinstance(error, OffloadError | torch.OutOfMemoryError) if error else False
        try:
            while call is not None and len(call.frames) > depth:
                self.lock.change(profiled, "unbind", self._end, call, in_doubt)
        except BaseException as failure:  # a frame that stayed open would make the model look busy for ever
            self.leave(depth, failure)
            raise
        if not depth:
            self._end_call(call, error)
        self._counters.hook_seconds += time.perf_counter() - start

    def abandon(self) -> None:
        """Put the offloaded tensors back without touching a slot. A forked child does not have the slots."""
        while self.lock.calls:
            for frame in reversed(self.lock.calls.popitem()[1].frames):
                if frame.bound is not None:
                    frame.bound[0].abandon()

    def _enter_component(self, target: Target, args: Any, kwargs: Any) -> Any:
        component = target.component
        self.session.check_usable(component)
        if not in_backward():
            start = time.perf_counter()
            if target.is_entry and not self._is_open(component):  # bound weights would look like changes
                self.lock.change(component.look_for_changes)
            self._counters.hook_seconds += time.perf_counter() - start
            if not self.lock.calls:
                inputs, self.next_inputs = self.next_inputs or (args, kwargs), None
                self.session.before_call(component, target.path, inputs)
        device, excluded = component.table.device, component.settings.exclude_kwargs
        kwargs = {key: item if key in excluded else moved(item, device) for key, item in kwargs.items()}
        return moved(args, device), kwargs

    def _is_open(self, component: Component) -> bool:
        return any(frame.component is component for call in self.lock.calls.values() for frame in call.frames)

    def _begin(self, target: Target, compiling: bool) -> None:
        calls, member, table = self.lock.calls, target.member, target.component.table
        recording = torch.is_grad_enabled()
        if (call := calls.get(get_ident())) is None:
            call = calls[get_ident()] = Call()
            if recording:  # a backward inside this call would run on an autograd thread, which lacks the lock
                call.backward_threads = backward_uses_threads()
                set_backward_uses_threads(False)
        call.frames.append(frame := Frame(target.component, member))
        if member is None:
            return
        if compiling := compiling or target.is_compiled:
            _refuse_freezing()
        commits.take_recent_writes(table)
        if (sharer := self._other_frame_of(frame)) is not None and sharer.bound is not None:
            binding, _ = frame.bound = sharer.bound
        else:
            frame.transfer, views = self.prefetcher.acquire(member.key, member.group)
            binding, _ = frame.bound = binding_for(member, table, views, compiling), views
            binding.install()
        if recording and SavingReferences.needed():
            frame.saving = binding.save_references()
            frame.saving.__enter__()
        if sharer is None and self._counters.timeline is not None:
            frame.started = self.prefetcher.transport.now()
        self._counters.binds += 1

    def _end(self, call: Call, in_doubt: bool) -> None:
        """End the innermost frame. Each step is done only once, so this can be called again after an error."""
        frame = call.frames[-1]
        frame.tries += 1
        if frame.saving is not None:
            frame.saving.end()
        if frame.bound is not None and (other := self._other_frame_of(frame)) is not None:
            if frame.transfer is not None:
                other.transfer, other.started, frame.transfer = frame.transfer, frame.started, None
        elif frame.bound is not None:
            binding, views = frame.bound
            binding.remove(views, in_doubt) if frame.tries <= _TRIES else binding.abandon()
            del binding, views
        frame.bound = None
        transfer, frame.transfer = frame.transfer, None
        if transfer is not None:
            commits.take_recent_writes(frame.component.table)
            if frame.started:
                ended = self.prefetcher.transport.now()
                self._counters.add_span(Track.COMPUTE, transfer.group.name, frame.started, ended)
            self.prefetcher.release(transfer)
        call.frames.pop()

    def _other_frame_of(self, frame: Frame) -> Frame | None:
        """Another frame that has the same module's weights bound, if there is one."""
        for call in self.lock.calls.values():
            for other in call.frames:
                if other.member is frame.member and other is not frame and other.bound is not None:
                    return other
        return None

    def _end_call(self, call: Call | None, error: BaseException | None) -> None:
        if call is not None:
            if call.backward_threads is not None:
                set_backward_uses_threads(call.backward_threads)
            del self.lock.calls[get_ident()]
        if not self.lock.calls:
            self.session.after_call(error)


def _intercepted(hook: Hook, stage: Stage, last: Proceed) -> Proceed:
    target = hook.target
    call = hook.module, target.path, hook.__wrapped__, target.member is not None
    return chained(target.interceptors[stage], call, last)


def _refuse_freezing() -> None:
    config = sys.modules.get("torch._inductor.config")
    if config is not None and config.freezing:
        raise OffloadError("Inductor's freezing would bake one block's weights into all. Turn it off to offload.")
