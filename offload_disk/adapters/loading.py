"""Decide which model gets each part of a file, and attach all of it or nothing."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from itertools import count
from pathlib import PurePath
from typing import Any

import torch
from torch import nn

from offload_disk.adapters.conversion import converted
from offload_disk.adapters.files import AdapterFile, Source, read_adapter
from offload_disk.adapters.keys import DENOISER, UNNAMED, Entry, entries_of
from offload_disk.adapters.matching import Match, match
from offload_disk.adapters.originals import likely_model
from offload_disk.adapters.places import Places
from offload_disk.adapters.scales import check_scale, scales_of, turn_on
from offload_disk.errors import ArgumentError, OffloadError, OffloadWarning
from offload_disk.integrations.pipelines import models_of
from offload_disk.runtime.tensors.offloaded_tensor import OffloadedTensor

_NAMES_SHOWN = 3
_MAIN = (DENOISER, UNNAMED)


def load_adapter(
    target: Any, source: Source, *, name: str | None = None, scale: float = 1.0, component: str | None = None
) -> str:
    """Load a LoRA, LoCon, DoRA, LoHa, LoKr or a file of whole differences, and turn it on beside those that are on.

    `target` is a pipeline or a model, offloaded or not. `source` is a file, a folder, `OWNER/NAME[/FILE]` on the hub,
    or a state dict. With `component`, only that one is adapted. Returns the adapter's name, for `set_adapters`.

    Every tensor is applied, or an `OffloadError` names some that do not fit, and the target is as it was. A part for
    a component that the pipeline lacks only warns.
    """
    check_scale(scale)
    if not isinstance(target, nn.Module) and not hasattr(target, "components"):
        raise ArgumentError(f"load_adapter takes a pipeline or a model, not {type(target).__name__}.")
    file = read_adapter(source)
    taken = {known for model in models_of(target).values() for known in getattr(model, "peft_config", ())}
    if name is None:
        stem = "adapter" if isinstance(source, Mapping) else _name_after(source)
        name = next(free for n in count(1) if _is_free(free := stem if n == 1 else f"{stem}_{n}", taken))
    elif not _is_free(name, taken):
        raise ArgumentError(f"An adapter cannot be called {name!r}: the name is taken, is empty, or has a dot.")
    apply_adapter(target, file, name, scale, component)
    return name


def apply_adapter(
    target: Any, file: AdapterFile, name: str, scale: float, component: str | None, spared: Collection[str] = ()
) -> list[str]:
    """Returns the components that were adapted. The `spared` experts are left alone."""
    require_peft()
    from offload_disk.adapters.layers import attach

    models = _models(target, component)
    with torch.inference_mode(False), torch.no_grad(), _widened_for_control(target, file):
        matches, unused = _matches(target, models, _with_stated_alpha(file, models), component, spared)
        for each, found in matches.items():
            found.compute_gains()
            _move(models[each], found)
        for message in unused:
            warnings.warn(message, OffloadWarning, stacklevel=3)
    for each, model in models.items():
        others = scales_of(model)
        if each in matches:
            attach(model, name, matches[each].updates)
        turn_on(model, name, scale, beside=others)
    # `set_adapters` passes over a component that diffusers has no LoRAs for, such as FLUX's T5.
    if hasattr(target, "_lora_loadable_modules") and (more := matches.keys() - set(target._lora_loadable_modules)):
        target._lora_loadable_modules = [*target._lora_loadable_modules, *sorted(more)]
    return list(matches)


def require_peft() -> None:
    if find_spec("peft") is None:
        raise OffloadError("LoRAs need peft. Install it with `pip install 'offload-disk[lora]'`.")


def denoisers_among(components: Collection[str]) -> list[str]:
    """Several are experts, such as those of Wan 2.2, which take the same adapters."""
    usual = [name for name in components if re.fullmatch(r"(unet|transformer)(_\d+)?", name)]
    return usual or [name for name in components if name.startswith("transformer")]


def _models(target: Any, component: str | None) -> dict[str, nn.Module]:
    models = models_of(target)
    if isinstance(target, nn.Module):
        return {component or ("text_encoder" if _is_encoder(models[""]) else "transformer"): models[""]}
    if component is not None and component not in models:
        raise ArgumentError(f"The pipeline has no model called {component!r}. It has: {', '.join(models)}.")
    return models


def _matches(
    target: Any, models: Mapping[str, nn.Module], file: AdapterFile, component: str | None, spared: Collection[str]
) -> tuple[dict[str, Match], list[str]]:
    """What each component gets, and a warning for each part that none gets."""
    slots = list(getattr(target, "components", models))
    parts: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries_of(file.tensors, slots):
        parts[entry.part].append(entry)
    if DENOISER in parts and UNNAMED in parts:
        parts[DENOISER] += parts.pop(UNNAMED)
    if not any(entry.keys.keys() - {"value", "unknown"} for entries in parts.values() for entry in entries):
        shown = f"Its keys, such as {_listed(list(file.tensors))}, are of no known kind" if parts else "It is empty"
        raise OffloadError(f"{file.label} is no LoRA or other adapter. {shown}.")

    matches: dict[str, Match] = {}
    unused = []
    for part, entries in parts.items():
        if part in _MAIN:
            homes = [name for name in denoisers_among(models) if name not in parts and name not in spared]
            if part == UNNAMED and (component is not None or isinstance(target, nn.Module)):
                homes = [component or next(iter(models))]
        elif part in slots:
            homes = [part] if part in models else []
        else:
            taken = (*parts, *matches, "text_encoder" if part.startswith("text_encoder") else "")
            homes = _likeliest_encoder(entries, {name: model for name, model in models.items() if name not in taken})
        if not homes and component is None:
            unused.append(
                f"The {part or DENOISER} weights of the LoRA {file.label} are not used: there is no such model."
            )
        for home in (home for home in homes if component in (None, home)):
            matches |= _match_part(target, models, home, file, entries, may_convert=part in _MAIN)
    if not any(found.updates for found in matches.values()):
        raise OffloadError(f"The LoRA {file.label} has no weights for {component or 'this model'}.")
    if keys := list(dict.fromkeys(key for found in matches.values() for key in found.unneeded)):
        unused.append(f"The LoRA {file.label} has weights for parts that this model does without: {_listed(keys)}.")
    return matches, unused


def _match_part(
    target: Any, models: Mapping[str, nn.Module], home: str, file: AdapterFile, entries: list[Entry], may_convert: bool
) -> dict[str, Match]:
    """A converter may find that some of the entries are for another component, such as LTX-2's connectors."""

    def matched(file: AdapterFile, entries: Sequence[Entry], home: str) -> Match:
        return match(file, entries, models[home], Places(models[home], _is_encoder(models[home])))

    if (found := matched(file, entries, home)).fits:
        return {home: found}
    if may_convert and found.unknown and (renamed := converted(file, entries, target, models[home])):
        by_home: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries_of(renamed.tensors, models):
            by_home[entry.part if entry.part in models else home].append(entry)
        matches = {name: matched(renamed, each, name) for name, each in by_home.items()}
        if all(each.fits for each in matches.values()):
            return matches
    faults = [f"It has no layer for {_listed(found.unknown)}."] if found.unknown else []
    faults += [f"{_listed(found.misfits, '; ')}."] if found.misfits else []
    if model := likely_model(file.tensors, file.header):
        faults.append(f"The file seems to be for {model}.")
    verdict = "is for another model than" if len(found.unknown) > len(found.updates) else "does not fit"
    whose = f"{home} ({type(models[home]).__name__})"
    raise OffloadError(f"The LoRA {file.label} {verdict} this {whose}. {' '.join(faults)}")


def _likeliest_encoder(entries: Sequence[Entry], models: Mapping[str, nn.Module]) -> list[str]:
    """Trainers number encoders in their own ways, or name them by their kind: kohya calls FLUX's T5 the third."""
    encoders = {name: Places(model, is_encoder=True) for name, model in models.items() if "text_encoder" in name}
    known = {name: sum(bool(places.find(entry.layer)) for entry in entries) for name, places in encoders.items()}
    return [max(known, key=known.__getitem__)] if any(known.values()) else []


def _with_stated_alpha(file: AdapterFile, models: Mapping[str, nn.Module]) -> AdapterFile:
    """The trainers of MiniMax-H3 write one alpha into the header."""
    stated = file.header.get("alpha", "")
    is_h3 = any("H3" in type(model).__name__ for model in models.values())
    if is_h3 and not file.configs and re.fullmatch(r"\d+(\.\d*)?", stated):
        return replace(file, configs={UNNAMED: {"lora_alpha": float(stated)}})
    return file


@contextmanager
def _widened_for_control(target: Any, file: AdapterFile) -> Iterator[None]:
    """FLUX's Control LoRAs give the model a second image as input, whose weights are zero without the adapter."""
    model = getattr(target, "transformer", None) if re.match("FluxControl(?!Net)", type(target).__name__) else None
    downs = [] if model is None else [e for e in entries_of(file.tensors) if re.fullmatch("img_in|x_embedder", e.layer)]
    widths = [entry.tensors["down"].shape[-1] for entry in downs if "down" in entry.tensors]
    if model is None or widths != [2 * model.config.in_channels]:
        yield
        return
    old, (weight,) = model.x_embedder, Places(model, is_encoder=False).find("x_embedder")
    wide = nn.Linear(widths[0], old.out_features, device="meta").train(model.training)
    wide.weight = nn.Parameter(nn.functional.pad(weight.values(), (0, old.in_features)).to(old.bias.dtype))
    wide.bias = old.bias
    if old is not weight.module:
        raise OffloadError(f"Load the Control LoRA {file.label} before other adapters of the x_embedder.")
    model.x_embedder = wide
    try:
        yield
    except BaseException:
        model.x_embedder = old
        raise
    model.register_to_config(in_channels=widths[0], out_channels=model.out_channels)


def _move(model: nn.Module, found: Match) -> None:
    """An offloaded model places new weights itself, and needs them to be views of their file still."""
    tensors = (part for weight in model.parameters() for part in (weight, *vars(weight).values()))
    if not any(isinstance(tensor, OffloadedTensor) for tensor in tensors):
        for place, update in found.updates.items():
            update.to(place.parameter.device)


def _is_encoder(model: nn.Module) -> bool:
    return any(cls.__module__.startswith("transformers.") for cls in type(model).__mro__)


def _name_after(source: Any) -> str:
    return re.sub(r"[^\w-]", "_", re.sub(r"\.(safetensors|sft|bin|pt)$", "", PurePath(source).name))


def _is_free(name: object, taken: Collection[str]) -> bool:
    """The name becomes an attribute of a module."""
    return isinstance(name, str) and bool(name) and not ("." in name or name in taken or hasattr(nn.ModuleDict(), name))


def _listed(names: Sequence[str], separator: str = ", ") -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return separator.join(name[:200] for name in names[:_NAMES_SHOWN]) + more
