"""`--like`: the flags that would make an earlier output again, under those that the user has typed.

The file may come from anyone. So its text only fills in settings, which are then checked like typed ones. Whatever
would be opened or downloaded has to be named by the user.
"""

import json
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, fields, replace
from typing import Any, NamedTuple

from torch.utils._pytree import tree_leaves

from offload_disk.cli import spellings
from offload_disk.cli.options import GenerationFlags, ModelFlags, OutputFlags
from offload_disk.errors import ArgumentError, OffloadWarning
from offload_disk.generation.parameters import parse_list
from offload_disk.generation.request import ARGUMENT_NAMES, flag_of
from offload_disk.generation.samplers import split_sampler
from offload_disk.generation.stored import StoredSettings, read_settings
from offload_disk.recipes.failures import check_name, explained
from offload_disk.recipes.paths import short_name


def _whole(text: str) -> int | None:
    """None for the rate of an input video, such as 29.97, and for values that vary in a grid with its inputs."""
    return int(text) if text.isdigit() else None


def _variant(text: str) -> str:
    if not re.fullmatch(r"[\w-]+", text):
        raise ValueError(f"{text!r} is no variant")
    return text


# For each flag: its names in the metadata, of which the first that is there counts, and how the text becomes its value.
_SETTINGS: dict[str, tuple[tuple[str, ...], Callable[[str], Any]]] = {
    "steps": (("Steps",), str),
    "guidance": (("Requested CFG scale", "CFG scale"), str),
    "seed": (("Seed",), str),
    "size": (("Requested size", "Size"), lambda text: None if "," in text else text),
    "frames": (("Requested frames", "Frames"), _whole),
    "fps": (("FPS",), _whole),
    "count": (("Batch size",), int),
    "scheduler": (("Sampler name", "Sampler"), str),
    "sigmas": (("Sigmas",), str),
    "shift": (("Shift",), float),
    "prediction": (("Prediction",), str),
    "upscale": (("Upscale",), float),
    "upscale_strength": (("Upscale strength",), float),
    "vae_tiling": (("VAE tiling",), bool),
    "dtype": (("Dtype",), lambda text: [text]),
    "fp8": (("FP8",), bool),
    "cache": (("Cache",), str),
    "compile": (("Compiled",), bool),
    "variant": (("Variant",), _variant),
}
# The flags that name something to open, by their names in the metadata.
_SOURCES = {
    "image": "Image",
    "video": "Video",
    "mask": "Mask",
    "revision": "Revision",
    "attention": "Attention",  # some backends download their kernels
    "component": "Components",
    "config": "Configs",
    "lora": "LoRAs",
    "ip_adapter": "IP-Adapters",
    "textual_inversion": "Textual inversions",
}
_PREFIXES = {"lora": r"[A-Za-z_]\w*", "ip_adapter": r"(?!)", "textual_inversion": r"[^=/\\]+"}  # before the "="
_OTHERS = ("prompt", "negative_prompt", "literal_prompts", "args", "grid", "pipeline")
_ARGUMENTS_OF = {**ARGUMENT_NAMES, "size": ("width", "height"), "sigmas": ("sigmas", "timesteps")}
_ARGUMENTS_OF["steps"] += _ARGUMENTS_OF["sigmas"]
# Text in any other argument could be a file or an address that the pipeline opens.
_TEXT_ARGUMENT = re.compile(r"(.*_)?(prompt(_\d)?|lyrics|caption|language|mode|method|type)")


class Flags(NamedTuple):
    generation: GenerationFlags
    saving: OutputFlags
    loading: ModelFlags
    pipeline: str | None = None  # the class that made the file
    tentative: tuple[str, ...] = ()  # see `Request`


def like_the_file(model: str, typed: Flags) -> Flags:
    file, groups = typed.generation.like, typed[:3]
    assert file is not None
    listed = (name for text in typed.generation.without or () for name in text.split(","))
    without = {name.strip(" -").replace("-", "_") for name in listed}
    known = [name.replace("_", "-") for name in (*_SETTINGS, *_SOURCES, *_OTHERS)]
    for name in without:
        check_name(name.replace("_", "-"), known, "--without: --like takes no")
    given = {name: value for group in groups for name, value in asdict(group).items() if _is_typed(value)}
    stored = read_settings(file)
    with explained(f"Cannot follow the settings in {file}", ArgumentError):
        taken = _settings(stored, given, without)
        taken |= _sources(stored, given, without, str(file))
    is_same_model = stored.settings.get("Model") == short_name(model)
    if not is_same_model:
        _warn(f"{file} was made with the model {stored.settings.get('Model')!r}, not {short_name(model)!r}.")
    has_same_inputs = all((name in given) == (_SOURCES[name] in stored.settings) for name in ("image", "video", "mask"))
    takes_pipeline = is_same_model and has_same_inputs and not without & {"pipeline", "component"}

    def completed(group: Any) -> Any:
        return replace(group, **{each.name: taken[each.name] for each in fields(group) if each.name in taken})

    generation, saving, loading = map(completed, groups)
    tentative = tuple(name for name in ("size", "frames") if name in taken)
    return Flags(generation, saving, loading, stored.settings.get("Pipeline") if takes_pipeline else None, tentative)


def _is_typed(value: Any) -> bool:
    return value is not None and value is not False and value != []


def _settings(stored: StoredSettings, given: Mapping[str, Any], without: set[str]) -> dict[str, Any]:
    settings, taken = stored.settings, dict[str, Any]()
    if not settings.keys() & {"Frames", "Requested frames"}:
        taken["frames"] = 1  # a video model may have made this still
    for flag, (names, convert) in _SETTINGS.items():
        if (text := next((settings[name] for name in names if name in settings), "default")) != "default":
            taken[flag] = convert(text)
    taken |= {"prompt": None if "prompts" in given else stored.prompts, "negative_prompt": stored.negative_prompts}
    # Without that mark a prompt was read literally, as the first version read all.
    has_new_prompt = given.keys() & {"prompt", "prompts", "negative_prompt"}
    taken |= {"literal_prompts": "Prompt weighting" not in settings and not has_new_prompt, "grid": stored.is_grid}

    own_arguments = spellings.parse_others(given.get("args"))
    arguments = {} if "args" in without else spellings.parse_others([settings.get("Args", "")])
    guidance_is_argument = "guidance" not in taken or (
        "Requested CFG scale" not in settings and _shows(taken["guidance"], arguments.get("guidance_scale"))
    )
    replaced = {*given, *without}
    for flag, names in _ARGUMENTS_OF.items():
        if flag == "guidance":  # a pipeline may have two scales, of which the metadata shows one
            shown = [name for name in names if _shows(settings.get("CFG scale"), arguments.get(name))]
            names = (*(shown[:1] if guidance_is_argument else ()), *own_arguments.keys() & names[:1])
        if flag in given:
            arguments = {name: value for name, value in arguments.items() if name not in names}
        elif not {*arguments, *own_arguments}.isdisjoint(names):
            replaced.add(flag)
    if "scheduler" in given and split_sampler(given["scheduler"])[1]:
        replaced.add("sigmas")
    if not str(given.get("sigmas", taken.get("sigmas", "a"))).strip()[:1].isalpha() and "sigmas" not in without:
        replaced.add("steps")  # a list of noise levels has its own number
    if "upscale" in without:
        replaced.add("upscale_strength")
    if "image" in without or "video" in without:
        arguments.pop("strength", None)
    for name, value in arguments.items():
        has_text = any(isinstance(leaf, str) for leaf in tree_leaves(value))
        if has_text and name not in own_arguments and not (isinstance(value, str) and _TEXT_ARGUMENT.fullmatch(name)):
            raise ArgumentError(
                f"The file of --like was made with the argument {name!r} as {value!r}. That may name a file, and "
                "nothing is opened unless you name it. Give it in --args, or add --without args."
            )
    taken = {flag: value for flag, value in taken.items() if flag not in replaced and _is_typed(value)}
    return taken | {"args": [json.dumps(arguments), *given.get("args", ())]}


def _shows(text: str | None, value: Any) -> bool:
    return str(value).removesuffix(".0") == text


def _sources(stored: StoredSettings, given: Mapping[str, Any], without: set[str], file: str) -> dict[str, Any]:
    """The user's own sources, with the scales and components that they had."""
    taken: dict[str, Any] = {}
    missing = []
    for flag, name in _SOURCES.items():
        items = [] if flag in without else parse_list(stored.settings.get(name, ""))
        typed = [given[flag]] if isinstance(given.get(flag), str) else list(map(str, given.get(flag, ())))
        if flag == "component":
            named = {text.partition("=")[0] for text in typed}
            left_out = [item for item in items if re.fullmatch(r"[A-Za-z_]\w*=none", item)]
            taken[flag] = [*typed, *(item for item in left_out if item.partition("=")[0] not in named)]
            items, typed = [item for item in items if item not in left_out], [*typed, *given.get("denoiser", ())]
        if items and not typed:
            missing.append((flag, items))
        elif items:
            sources = [_parts(flag, text)[1] for text in typed]
            if others := [item for item in items if not any(_match(flag, source, item) for source in sources)]:
                _warn(f"{file} was made with {flag_of(flag)} {others[0]!r}, which you have not named.")
            if flag in _PREFIXES:
                taken[flag] = list(_completed(flag, typed, items, stored.is_grid))
    if missing:
        listed = " and ".join(f"{flag_of(flag)} {', '.join(map(repr, items))}" for flag, items in missing)
        names = [flag.replace("_", "-") for flag, _ in missing]
        raise ArgumentError(
            f"{file} was made with {listed}. Nothing is opened unless you name it, so give each with its flag, "
            f"or add --without {','.join(names)}."
        )
    return taken


def _parts(flag: str, text: str) -> tuple[str | None, str, str]:
    """Of a typed `[NAME=]SOURCE[:SCALES]`. The scales come with their colon."""
    with warnings.catch_warnings(action="ignore"):  # it is parsed again for the request
        source = spellings.parse_scaled(text, flag_of(flag))[0] if flag in ("lora", "ip_adapter") else text
    name, bare = spellings.parse_named(source, _PREFIXES.get(flag, r"[A-Za-z_]\w*"))
    return name, bare, text[len(source) :]


def _match(flag: str, source: str, item: str) -> re.Match[str] | None:
    """If the metadata's `item` is this source, its name and its scale. A file of the hub may have been downloaded."""
    place, _, file = short_name(source).rpartition("/")
    before = f"(?:{re.escape(place)}/)?" if place else "(?:[^=]*/)?"
    prefix = _PREFIXES.get(flag, r"[A-Za-z_]\w*")
    return re.fullmatch(rf"(?:({prefix})=)?{before}{re.escape(file)}(?::([-+.\de]+))?", item)


def _completed(flag: str, typed: list[str], items: list[str], is_grid: bool) -> Iterator[str]:
    """In the file's order. In a grid, a LoRA is listed once for each of its scales.

    Trainers give all their files one name. Such sources take the items of that name in turn.
    """
    parts = [_parts(flag, text) for text in typed]
    scales: dict[tuple[int, str | None, int], list[float]] = {}
    uses = Counter[int]()
    for position, item in enumerate(items):
        matches = {
            index: match
            for index, (name, source, _) in enumerate(parts)
            if (match := _match(flag, source, item)) and name in (None, match[1])
        }
        if matches:
            index = min(matches, key=uses.__getitem__)
            uses[index] += 1
            name, scale = matches[index].groups()
            each = scales.setdefault((index, name, 0 if is_grid else position), [])
            each += [float(scale)] if scale and flag != "textual_inversion" else []
    for (index, name, _), numbers in scales.items():
        _, source, own_scales = parts[index]
        ending = own_scales or (f":{','.join(map(repr, numbers))}" if numbers else "")
        yield f"{name}={source}{ending}" if name else f"{source}{ending}"
    yield from (text for index, text in enumerate(typed) if index not in uses)


def _warn(message: str) -> None:
    warnings.warn(message, OffloadWarning, stacklevel=1)
