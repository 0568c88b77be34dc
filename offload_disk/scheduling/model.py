"""What all the savings ask of one model: whether its calls may be guessed, skipped or interleaved."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import nn

from offload_disk.plan import compiled_blocks
from offload_disk.runtime import OffloadedModel, Proceed
from offload_disk.scheduling.attributes import Attributes, StateWatch, settings_of
from offload_disk.scheduling.fingerprints import Fingerprint
from offload_disk.scheduling.modes import Modes
from offload_disk.scheduling.values import Arguments, as_call, is_plain
from offload_disk.torch_private import any_mode, global_forward_hooks

INTERCEPTED = "a function or dispatch mode is active, which sees one thread's operators"
FOR_ANY_SIZE = "offload_disk_for_any_size"
"""An attribute of a function that was compiled with `dynamic=True`. Others choose a graph by the sizes met before."""

CacheStates = dict[Any, Any]

_known: ContextVar[Mapping[int, Fingerprint]] = ContextVar("known")


@dataclass(frozen=True)
class Savings:
    reuse_results: bool = True
    share_passes: bool | Literal["auto"] = "auto"
    schedules: Callable[[], Sequence[torch.Tensor]] = tuple  # the timesteps of the schedulers that may drive the model


class StepCaches(Protocol):
    """A model's step caches, and false if it has none. `integrations/step_caches.py` explains each method."""

    skippable: frozenset[str]

    def settings(self) -> Hashable: ...

    def context(self) -> dict[str, Any]: ...

    def swap(self, states: CacheStates) -> CacheStates: ...

    def fork(self, context: Mapping[str, Any]) -> CacheStates: ...

    def adopt(self, before: CacheStates, after: CacheStates) -> bool: ...


class Libraries(Protocol):
    """What must be known of the libraries that built a model. `integrations/libraries.py` gathers it."""

    BOOKKEEPING: frozenset[str]

    def is_pure_layer(self, module: nn.Module) -> bool: ...

    def likely_results(self, model: nn.Module, steps: int, arguments: Arguments) -> dict[str, int]: ...

    def foreign_code(self, root: nn.Module, caches: bool) -> str | None: ...

    def step_caches(self, root: nn.Module) -> StepCaches: ...

    def stateful_argument(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None: ...

    def is_call_cache(self, value: Any) -> bool: ...

    def process_state(self) -> Hashable: ...


class SharedModel:
    def __init__(self, offloaded: OffloadedModel, savings: Savings, libraries: Libraries) -> None:
        self.offloaded = offloaded
        self.savings = savings
        self.libraries = libraries
        self.name = offloaded.settings.name
        self.watch = StateWatch(offloaded.module, libraries.BOOKKEEPING)
        self.why_apart = ""  # the passes of a step did not share a read, when they last did not
        self.most_together = 1  # of the requests that have shared one
        self.caches = libraries.step_caches(offloaded.module)  # as of the last look at its attributes
        self._depends_on_order = False
        self._attributes: Attributes | None = None
        self._foreign_code: str | None = None

    def fingerprint(self, look: bool = True) -> Fingerprint:
        """Of its attributes, its code and its weights. No call may be open."""
        attributes, version = self.attributes(look), self.offloaded.version()
        assert version is not None
        options = list(map(settings_of, self.offloaded.wrapper_tensors()))
        settings = self.libraries.process_state(), self.caches.settings(), options
        context: Any = attributes.description, version.stored, settings
        fingerprint = Fingerprint([*version.in_memory, *attributes.tensors], context)
        vars(fingerprint)["attributes"] = attributes  # the description names objects by `id`, so they must live on
        return fingerprint

    def modes(self) -> Modes:
        return Modes.now(self.offloaded.device, self.offloaded.streams)

    def why_not_pure(self, look: bool = True) -> str | None:
        """Why a call in its present state must be neither guessed, skipped nor repeated."""
        self.attributes(look)
        return self._foreign_code or (self.watch.state and f"it keeps {self.watch.state} from one call to the next")

    def why_not_interleaved(self) -> str | None:
        """The model's own forward hooks run outside its calls, but may keep state from one to the next."""
        root = self.offloaded.module
        if root._forward_hooks or root._forward_pre_hooks:
            return "it has a forward hook"
        reason = self.why_not_on_threads() or self.why_not_pure()
        return reason or ("its blocks are compiled for the sizes that come first" if self._depends_on_order else None)

    def why_not_on_threads(self) -> str | None:
        if self.offloaded.streams is not None and torch.backends.cudnn.benchmark:
            return "with cudnn.benchmark each thread chooses its own kernels"
        return None

    def why_not_this_call(self, arguments: Arguments, is_real: bool = False) -> str | None:
        """Why this thread's call must run as it is, whatever the model's code. A real call may write to a cache."""
        if torch.is_grad_enabled():
            return "gradients are recorded"
        if any_mode():
            return INTERCEPTED
        for name, value in arguments.items():
            if not is_plain(value) and not (is_real and self.libraries.is_call_cache(value)):
                return f"its argument {name} is not made of plain tensors and numbers"
        return self.libraries.stateful_argument(*as_call(arguments))

    def release(self) -> None:
        self._attributes = None

    def attributes(self, look: bool = True) -> Attributes:
        """The same object while nothing changes. No `look` is needed if no other code has run since the last.

        While a call is open its bound weights would look like changes, so the snapshot from before it stays.
        """
        if self._attributes is None or (look and not self.offloaded.is_running and not self._attributes.is_current()):
            old, self._attributes = self._attributes, Attributes(self.offloaded.module, self.libraries.BOOKKEEPING)
            if old is None or old.description != self._attributes.description:
                self.caches = self.libraries.step_caches(self.offloaded.module)
                self._foreign_code = self._find_foreign_code()
        return self._attributes

    def _find_foreign_code(self) -> str | None:
        if any(global_forward_hooks()):
            return "a forward hook is registered for all modules"
        root, self._depends_on_order = self.offloaded.module, False
        blocks = set(compiled_blocks(root))
        for module in root.modules():
            function: Any = module if "_orig_mod" in module._modules else module._compiled_call_impl
            if function is not None:
                if module not in blocks:
                    return "it is compiled"
                function = inspect.unwrap(function, stop=lambda each: hasattr(each, "get_compiler_config"))
                config: Any = getattr(function, "get_compiler_config", dict)()
                if config and config.get("triton.cudagraphs"):
                    return "its blocks are CUDA graphs, which write over their last results"
                self._depends_on_order |= not hasattr(function, FOR_ANY_SIZE)
            if module.training and getattr(module, "track_running_stats", False):
                return "it is in training mode, and updates its statistics"
        return self.libraries.foreign_code(root, self.offloaded.settings.is_denoiser)


def call_with(proceed: Proceed, arguments: Arguments, fingerprints: Mapping[int | str, Fingerprint]) -> Any:
    """Run the call. Inside it `fingerprint_of` knows these arguments, and so need not wait for the device again."""
    args, kwargs = as_call(arguments)
    token = _known.set({id(arguments[name]): fingerprint for name, fingerprint in fingerprints.items()})
    try:
        return proceed(*args, **kwargs)
    finally:
        _known.reset(token)


def fingerprint_of(argument: Any) -> Fingerprint:
    return _known.get({}).get(id(argument)) or Fingerprint(argument)
