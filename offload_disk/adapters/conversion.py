"""diffusers' own key conversion, for the families and the layouts that have no table here."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from offload_disk.adapters.files import AdapterFile
from offload_disk.adapters.keys import Entry
from offload_disk.integrations.internals import internals_of
from offload_disk.integrations.loading.single_files.tracing import SingleFile, sources_of, value_of
from offload_disk.integrations.loading.state_dicts import StateDict

_MIXIN = "LoraLoaderMixin"


def converted(file: AdapterFile, entries: Sequence[Entry], target: Any, model: Any) -> AdapterFile | None:
    """The entries under diffusers' names. None if the converter fails, or leaves out a tensor, as many do."""
    loader = target if hasattr(target, "lora_state_dict") else _loader_for(model)
    stored = {key: entry.tensors[role] for entry in entries for role, key in entry.keys.items() if role != "alpha"}
    if loader is None:
        return None
    logger = logging.getLogger("diffusers.loaders.lora_conversion_utils")
    logger.addFilter(_hide)  # it lists every key that it leaves out, and the refusal names a few
    try:
        given = SingleFile(None, stored, StateDict(stored)).traced()
        for entry in entries:
            if "down" in entry.keys:
                # Converters disagree on alphas, so they are given none that matters.
                rank = len(entry.tensors["down"])
                if (factor := file.factor(entry, rank)) != 1:
                    given[entry.keys["down"]] = given[entry.keys["down"]] * factor
                if "alpha" in entry.keys:
                    given[entry.keys["alpha"]] = torch.tensor(float(rank))
            elif "alpha" in entry.keys:
                return None
        result = loader.lora_state_dict(given)
        tensors = dict(result[0] if isinstance(result, tuple) else result)
    except Exception:  # converters raise anything for keys that they do not know
        return None
    finally:
        logger.removeFilter(_hide)
    if {source.name for source in sources_of(tensors)} != stored.keys():
        return None
    return replace(file, tensors={key: value_of(tensor) for key, tensor in tensors.items()}, configs={})


def _hide(record: logging.LogRecord) -> bool:
    return False


def _loader_for(model: Any) -> Any:
    """The mixin of the pipelines that take this model, which is named after it."""
    with internals_of("diffusers"):
        from diffusers.loaders import lora_pipeline

    names = [name for name in vars(lora_pipeline) if name.endswith(_MIXIN) and name != _MIXIN]
    names = [name for name in names if type(model).__name__.startswith(name.removesuffix(_MIXIN))]
    return getattr(lora_pipeline, max(names, key=len)) if names else None
