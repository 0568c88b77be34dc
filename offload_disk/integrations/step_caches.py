"""The state of diffusers' step caches, so that each request and each guessed pass can have its own.

A cache's hooks share *managers*. Each manager holds the pipeline's present `cache_context`, and one state for each name
of a context, such as "cond" and "uncond".
"""

import copy
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import nn

from offload_disk.integrations.internals import internals_of
from offload_disk.scheduling.attributes import settings_of
from offload_disk.scheduling.values import flatten

_HEAD = "diffusers.hooks.first_block_cache.FBCHeadBlockHook"
SEPARABLE_HOOKS = frozenset(
    {_HEAD, "diffusers.hooks.first_block_cache.FBCBlockHook", "diffusers.hooks.taylorseer_cache.TaylorSeerCacheHook"}
    | {"diffusers.hooks.mag_cache.MagCacheHeadHook", "diffusers.hooks.mag_cache.MagCacheBlockHook"}
)
"""These keep all their state in their managers, and write to no tensor that they keep."""

States = dict[Any, tuple[Any, dict[str, Any]]]
"""Each manager's context, and its states by name."""


def name_of(hook: object) -> str:
    return f"{type(hook).__module__}.{type(hook).__name__}"


class StepCaches:
    """Those of one model's separable hooks. It is false if there are none."""

    def __init__(self, root: nn.Module) -> None:
        with internals_of("diffusers"):
            registries = ((path, vars(module).get("_diffusers_hook")) for path, module in root.named_modules())
            hooks = [(path, hook) for path, registry in registries if registry for hook in registry.hooks.values()]
            self._hooks = [(path, hook) for path, hook in hooks if name_of(hook) in SEPARABLE_HOOKS]
            self._managers = list(dict.fromkeys(hook.state_manager for _, hook in self._hooks))
            self._now()
        self.skippable = frozenset(path for path, hook in self._hooks if name_of(hook) != _HEAD)

    def __bool__(self) -> bool:
        return bool(self._managers)

    def settings(self) -> Hashable:
        return tuple((id(hook), settings_of(vars(hook) | {"fn_ref": None})) for _, hook in self._hooks)

    def context(self) -> dict[str, Any]:
        """The fields of the present context."""
        return dict(vars(context)) if self._managers and (context := self._managers[0]._context) else {}

    def swap(self, states: States) -> States:
        """Put these states in force, or empty ones for a manager that has none. Returns those that were."""
        before = self._now()
        for manager in self._managers:
            manager._context, manager._state_cache = states.get(manager) or (None, {})
        return before

    def fork(self, context: Mapping[str, Any]) -> States:
        """Copies of the present states, with the same tensors, under a context with these fields."""
        if not self._managers:
            return {}
        from diffusers.hooks.hooks import CacheContext

        own = CacheContext(**context) if context else None
        return {each: (own, {name: _copy(one) for name, one in each._state_cache.items()}) for each in self._managers}

    def adopt(self, before: States, after: States) -> bool:
        """Advance the present context's states to `after`, if they are as `before`. Returns whether they were."""
        for manager, (context, states) in self._now().items():
            if context is None or manager not in before or context.name != getattr(before[manager][0], "name", None):
                return False
            if not _is_same(states.get(context.name), before[manager][1].get(context.name)):
                return False
        for manager, (context, states) in self._now().items():
            if context.name in after[manager][1]:
                states[context.name] = after[manager][1][context.name]
        return True

    def _now(self) -> States:
        return {manager: (manager._context, manager._state_cache) for manager in self._managers}


def _copy(state: Any) -> Any:
    leaves, structure = flatten(vars(state))
    vars(own := copy.copy(state)).update(structure.unflatten(leaves))
    return own


def _is_same(one: Any, other: Any) -> bool:
    (leaves, structure), (others, other_structure) = (flatten(each and vars(each)) for each in (one, other))
    pairs = zip(leaves, others, strict=False)
    return structure == other_structure and all(
        a is b or (not isinstance(a, torch.Tensor) and type(a) is type(b) and a == b) for a, b in pairs
    )
