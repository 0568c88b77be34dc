"""The runtime's `Conventions`, for models of diffusers and transformers."""

import sys
from collections.abc import Callable, Hashable
from operator import attrgetter
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from torch import nn

from offload_disk.errors import ArgumentError
from offload_disk.integrations import adapters, quantizers
from offload_disk.integrations.internals import internals_of


class LibraryConventions:
    stored_name = staticmethod(adapters.unwrapped_name)
    adapters = staticmethod(adapters.adapter_weights)
    quantizer_tensors = staticmethod(quantizers.quantizer_tensors)
    knows = staticmethod(quantizers.is_quantized_class)

    def check(self, root: nn.Module) -> None:
        _check_hook_names()
        for module in root.modules():
            if rival := _rival(module):
                only_moves = type(vars(module).get("_hf_hook")).__name__ == "CpuOffload"
                advice = "Call the pipeline's remove_all_hooks()" if only_moves else "Load it anew"
                raise ArgumentError(
                    f"{type(root).__name__} is also placed by {rival}, and two cannot decide where its weights are. "
                    f"{advice}, and use one of them."
                )

    def label(self, root: nn.Module) -> str:
        source = _source(root)
        return f"{source} ({type(root).__name__})" if source else type(root).__name__

    def checkpoint_paths(self, root: nn.Module) -> list[Path]:
        source = _source(root)
        if not source:
            return []
        folders = [Path(source)] if Path(source).exists() else _cached_snapshots(source)
        # The name may be that of the pipeline, with the model in a subfolder.
        return [*folders, *(sub for folder in folders if folder.is_dir() for sub in folder.iterdir() if sub.is_dir())]

    def forward_places(self, module: nn.Module) -> list[tuple[dict[str, Any], str]]:
        """Inside diffusers' hooks, a block that a cache skips is not read, and removing a hook does not drop ours."""
        registry = vars(module).get("_diffusers_hook")
        links = registry._fn_refs if registry is not None else []
        places = [(vars(link), "forward" if link.original_forward is None else "original_forward") for link in links]
        below_accelerate = [(vars(module), "_old_forward")] if "_old_forward" in vars(module) else []
        return [*places, *below_accelerate, (vars(module), "forward")]

    def state_reader(self, root: nn.Module) -> Callable[[], Hashable]:
        read_adapters, top = adapters.state_reader(root), [root, *root.children()]
        return lambda: (read_adapters(), *map(_rival, top))


def _check_hook_names() -> None:
    """A module without hooks looks just like one whose hooks have a new name. So hook a spare module, and look."""
    if "diffusers.hooks" in sys.modules:
        with internals_of("diffusers"):
            from diffusers.hooks import HookRegistry, ModelHook
            from diffusers.hooks.group_offloading import _GROUP_OFFLOADING

            spare: Any = nn.Identity()
            HookRegistry.check_if_exists_or_initialize(spare).register_hook(ModelHook(), _GROUP_OFFLOADING)
            attrgetter("forward", "original_forward")(*spare._diffusers_hook._fn_refs)
            if not _rival(spare):
                raise AttributeError(f"its group offloading hook is called {_GROUP_OFFLOADING}")
    if "accelerate.hooks" in sys.modules:
        with internals_of("accelerate"):
            from accelerate import hooks

            attrgetter("_hf_hook")(hooks.add_hook_to_module(nn.Identity(), hooks.ModelHook()))


def _rival(module: nn.Module) -> str | None:
    attributes = vars(module)
    registry, hook = attributes.get("_diffusers_hook"), attributes.get("_hf_hook")
    if registry is not None and "group_offloading" in registry.hooks:
        return "diffusers' own group offloading"
    if hook is not None and not _is_components_managers(hook):
        return "accelerate (a device_map, enable_model_cpu_offload or enable_sequential_cpu_offload)"
    return None


def _is_components_managers(hook: object) -> bool:
    """That hook moves a model only with `to`, which for an offloaded one means `release`."""
    manager = sys.modules.get("diffusers.modular_pipelines.components_manager")
    return type(hook) is getattr(manager, "CustomOffloadHook", None)


def _source(root: nn.Module) -> str:
    source = getattr(getattr(root, "config", None), "_name_or_path", "")
    return str(source) if isinstance(source, str | Path) else ""


def _cached_snapshots(repository: str) -> list[Path]:
    try:
        files = [try_to_load_from_cache(repository, name) for name in ("config.json", "model_index.json")]
    except HFValidationError:
        return []
    return list({Path(file).parent for file in files if isinstance(file, str)})
