"""Match a file with a model of diffusers, through diffusers' own key conversion."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from offload_disk.errors import OffloadError
from offload_disk.integrations.internals import internals_of
from offload_disk.integrations.loading.single_files.matching import Match, common_prefix, match, other_spellings
from offload_disk.integrations.loading.single_files.recognition import DENOISER_PREFIX
from offload_disk.integrations.loading.single_files.tracing import SingleFile, sources_of

Converter = Callable[..., dict[str, Tensor]]

_MOST_RESPELLINGS = 32


def match_diffusers(model: Any, file: SingleFile, options: dict[str, Any]) -> Match:
    """The way of reading the file's names that fits best. `options` are the keywords of `from_single_file`."""
    matches, failures = [], []
    for tensors in _namings(file):
        matches.append(match(model, file, tensors))
        for convert in _converters(type(model)):
            if not matches[-1].faults:
                break
            try:
                matches.append(_converted(model, file, tensors, convert, options))
            except (LookupError, ValueError, RuntimeError) as error:
                failures.append(error)
        if not matches[-1].faults:
            break
    best = min(matches, key=lambda found: (len(found.missing), found.faults))
    if best.faults and failures and 2 * len(best.missing) > len(best.weights):  # so these are not diffusers' names
        first = failures[0]
        cause = f"It lacks {first.args[0]}, or has it by mistake." if isinstance(first, KeyError) else repr(first)
        raise OffloadError(f"{file} does not fit this {type(model).__name__}. diffusers cannot convert it: {cause}")
    return best


def _namings(file: SingleFile) -> Iterator[dict[str, Tensor]]:
    """Files come with the denoiser's prefix, with another and with none. Many converters know only one of these."""
    tensors = file.traced()
    yield tensors
    has_usual = any(name.startswith(DENOISER_PREFIX) for name in tensors)
    prefix = DENOISER_PREFIX if has_usual else common_prefix(name for name in tensors if "." in name)
    inside = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    if prefix:
        yield inside
    if not has_usual:
        yield {DENOISER_PREFIX + name: tensor for name, tensor in inside.items()}


def _converters(cls: type) -> list[Converter]:
    """A VAE without a converter often has the layout of another, as Qwen-Image's has Wan's."""
    with internals_of("diffusers"):
        from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES as known
        from diffusers.loaders.single_file_model import _get_single_file_loadable_mapping_class

    if (name := _get_single_file_loadable_mapping_class(cls)) is not None:
        return [known[name]["checkpoint_mapping_fn"]]
    others = known.values() if cls.__name__.startswith("AutoencoderKL") else ()
    return [entry["checkpoint_mapping_fn"] for entry in others if entry.get("default_subfolder") == "vae"]


def _converted(
    model: Any, file: SingleFile, tensors: dict[str, Tensor], convert: Converter, options: dict[str, Any]
) -> Match:
    with internals_of("diffusers"):
        from diffusers.loaders.single_file_model import _get_mapping_function_kwargs

    given = {source.name for source in sources_of(tensors)}
    keywords = _get_mapping_function_kwargs(convert, **options) | {"config": model.config}
    for _ in range(_MOST_RESPELLINGS):
        try:
            converted = convert(checkpoint=(left := dict(tensors)), **keywords)
            break
        except KeyError as error:
            if (respelled := _respelled(tensors, str(error.args[0]))) is None:
                raise
            tensors = respelled
    else:
        raise ValueError("too many of its names are spelled otherwise")
    # What a converter takes out of its input and does not pass on, it knows to be of no use.
    return match(model, file, converted, dropped=given - {source.name for source in sources_of([left, converted])})


def _respelled(tensors: dict[str, Tensor], wanted: str) -> dict[str, Tensor] | None:
    """With the spelling of `wanted` for that tensor of every block. None if the file has it under no other."""

    def in_any_block(name: str) -> str:
        return re.sub(r"\d+", "0", name)

    renamed = {
        name: other
        for name in tensors
        for other in other_spellings(name)
        if other not in tensors and f".{in_any_block(other)}".endswith(f".{in_any_block(wanted)}")
    }
    return {renamed.get(name, name): tensor for name, tensor in tensors.items()} if renamed else None
