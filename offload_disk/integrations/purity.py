"""Whether a call runs only the libraries' own code, which keeps no state and does not count its calls."""

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import torch
from torch import nn

from offload_disk.errors import ArgumentError
from offload_disk.integrations import quantizers
from offload_disk.integrations.internals import internals_of
from offload_disk.integrations.step_caches import SEPARABLE_HOOKS, name_of

BOOKKEEPING = frozenset({"_diffusers_hook", "__annotations__", "__slotnames__"})
"""`cache_context` adds the first to any model, and a hook in it shows in `forward`. Python adds the others."""

_LIBRARIES = frozenset(
    {"accelerate", "bitsandbytes", "diffusers", "huggingface_hub", "optimum", "peft", "torch", "torchao"}
    | {"transformers", "typing_extensions", "offload_disk"}
    | {"einops", "flash_attn", "gguf", "kernels", "numpy", "safetensors", "scipy", "torchvision", "triton", "xformers"}
    | {"sageattention"}
)
_STATELESS_HOOKS = ("diffusers.hooks.layerwise_casting.LayerwiseCastingHook",)
_OWN_FORWARD_HOOKS = ("transformers.", "offload_disk.")  # transformers collects hidden states in a context variable
_DECLARED = "_offload_disk_stateless"

_Class = TypeVar("_Class", bound=type)


def stateless(cls: _Class) -> _Class:
    """Declare that a module or attention processor class of yours keeps no state between calls. Also a decorator.

    Its output must depend on its arguments, its attributes and its weights alone, and a call must leave no trace. Its
    calls may then be guessed, interleaved, repeated and split like the libraries' own. Subclasses are not covered.
    """
    if not isinstance(cls, type) or issubclass(cls, torch.Tensor) or "__call__" not in dir(cls):
        raise ArgumentError(f"stateless takes the class of a module or of an attention processor, not {cls!r}.")
    setattr(cls, _DECLARED, True)
    return cls


def _is_declared(cls: type) -> bool:
    return _DECLARED in vars(cls)


def foreign_code(root: nn.Module, caches: bool = False) -> str | None:
    """Names the first piece of code inside the model's `forward` that is not known to be stateless.

    With `caches`, the caller keeps the state of the separable step caches apart.
    """
    known_hooks = {*_STATELESS_HOOKS, *(SEPARABLE_HOOKS if caches else ())}
    modules = dict(root.named_modules())
    foreign_class = functools.cache(_foreign_class)
    if reason := _patched(nn.functional) or next(filter(None, map(foreign_class, map(type, modules.values()))), None):
        return reason
    for path, module in modules.items():
        where, attributes = path or "the model", vars(module)
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()] if path else []
        if not all(source.startswith(_OWN_FORWARD_HOOKS) for hook in hooks for source in _sources(hook)):
            return f"{where} has a forward hook"
        if (registry := attributes.get("_diffusers_hook")) is not None:
            for name, hook in registry.hooks.items():
                if name_of(hook) not in known_hooks:
                    return f"{where} has the hook {name}"
        if (name := foreign_tensor(module)) is not None:
            return f"the {name} of {where} is of a class that is not the libraries' own"
        for name, value in attributes.items():
            if callable(value) and not isinstance(value, type) and _is_foreign(value, foreign_class):
                return f"the {name} of {where} is not the libraries' own"
    return None


def is_pure_layer(module: nn.Module) -> bool:
    """Whether its `forward` maps one tensor to one, by its weights and settings alone, and does nothing else."""
    if not isinstance(module, nn.Linear) or module._modules or "weight" not in module._parameters:
        return False
    has_loose_tensor = any(isinstance(item, torch.Tensor) for item in vars(module).values())
    if has_loose_tensor or foreign_tensor(module) or not inspect.isbuiltin(nn.functional.linear):
        return False
    # By where the code is, since a wrapper takes the name of what it wraps.
    home = getattr(type(module).forward, "__globals__", {}).get("__name__", "")
    return home == "torch.nn.modules.linear" or quantizers.is_quantizer_module(home)


def foreign_tensor(module: nn.Module) -> str | None:
    """Names a weight of the module whose class could run code of its own in each operator."""
    tensors = module._parameters | module._buffers
    return next((name for name, tensor in tensors.items() if not _is_library(type(tensor).__module__)), None)


def stateful_argument(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """For the length of a call, diffusers writes a `scale` from the attention's keywords into the LoRA layers."""
    scales = [item["scale"] for item in (*args, *kwargs.values()) if isinstance(item, Mapping) and "scale" in item]
    if any(not isinstance(scale, int | float) or scale != 1 for scale in scales):
        return "a LoRA scale is passed with the call (set_adapters sets one that can be shared)"
    return None


def is_call_cache(value: Any) -> bool:
    """Whether it is one of the libraries' caches of keys and values, which belongs to one generation."""
    cls = type(value)
    return cls.__module__.startswith(("diffusers.", "transformers.")) and cls.__name__.endswith("Cache")


def process_state() -> Hashable:
    """`attention_backend` chooses the kernel for all models."""
    if (dispatch := sys.modules.get("diffusers.models.attention_dispatch")) is None:
        return None
    with internals_of("diffusers"):
        backend: Hashable = dispatch._AttentionBackendRegistry._active_backend
    return backend


def _foreign_class(cls: type) -> str | None:
    for base in () if _is_declared(cls) else cls.__mro__:
        if not _is_library(base.__module__):
            return f"{base.__name__} is not a class of the libraries"
        if reason := _patched(base):
            return reason
        computes = base is cls or issubclass(base, nn.Module)  # a mixin's file imports much else
        file = sys.modules.get(base.__module__) if computes and base.__module__ != "builtins" else None
        if file is not None and (reason := _patched(file)):
            return reason
    return None


def _patched(owner: type | ModuleType) -> str | None:
    for name, value in list(vars(owner).items()):
        is_compilers = isinstance(owner, ModuleType) and name.startswith(
            "__"
        )  # it keeps its graphs in the file's globals
        if callable(value) and not (is_compilers or isinstance(value, type) or all(map(_is_library, _sources(value)))):
            return f"{owner.__name__}.{name} has been patched"
    return None


def _is_foreign(value: Any, foreign_class: Callable[[type], str | None]) -> bool:
    if _is_declared(type(value)):
        return False
    is_object = not isinstance(value, FunctionType | MethodType | functools.partial)
    # A pipeline's own processors are there to collect attention maps.
    if is_object and (type(value).__module__.startswith("diffusers.pipelines.") or foreign_class(type(value))):
        return True
    return not all(map(_is_library, _sources(value)))


def _sources(function: Any) -> Iterator[str]:
    """The modules whose code a callable and all that it wraps are. `functools.wraps` disguises `__module__`."""
    if isinstance(function, MethodType):
        yield from _sources(function.__func__)
        return
    if isinstance(function, functools.partial):
        yield from _sources(function.func)
    elif isinstance(function, FunctionType):
        yield function.__globals__.get("__name__", "")
    else:
        yield type(function).__module__
    if not isinstance(function, nn.Module | torch.Tensor) and (inner := getattr(function, "__wrapped__", None)):
        yield from _sources(inner)


def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    is_standard = package in sys.stdlib_module_names and module != "unittest.mock"
    return package in _LIBRARIES or is_standard or package.startswith("namedtuple_")
