"""Choose the pipeline's class from what is given: an image, a mask, a video, a ControlNet."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from offload_disk.errors import ArgumentError
from offload_disk.recipes.checkpoint import Checkpoint, find_class
from offload_disk.recipes.choices import Argument, Choices
from offload_disk.recipes.failures import check_name
from offload_disk.recipes.interfaces import Interface, Medium, assign, classic_interface, medium_of, modular_interface

# diffusers names a pipeline by its model, then what is added to it, then its task.
_ADDITIONS = ("", "ControlNet", "ControlNetUnion", "Adapter")
_INPAINTING = ("Inpaint", "Inpainting")
_TASKS = {
    Medium.VIDEO: ("VideoToVideo", "Video2Video"),
    Medium.SOUND: ("AudioToAudio",),
    Medium.IMAGE: ("Img2Img", "ImageToVideo", "Image2Video"),
}
_ENDING = re.compile(rf"({'|'.join(chain(_INPAINTING, *_TASKS.values()))})?Pipeline$")


def pipeline_for(checkpoint: Checkpoint, choices: Choices, given: Mapping[str, Any]) -> Interface:
    """A suggested class counts only if it works on the same models, since some download others when they are made."""
    usual = choose_pipeline(checkpoint, choices.pipeline, choices.arguments, given, choices.left_out)
    name = choices.suggested_pipeline
    if choices.pipeline or name is None or name == str(usual):
        return usual
    other = choose_pipeline(checkpoint, name, choices.arguments, given, choices.left_out)
    if other.is_modular:
        is_related = str(usual).startswith(name.removesuffix("ModularPipeline"))
    else:
        is_related = other.components.keys() <= usual.components.keys() and not other.is_combined
    if not is_related:
        raise ArgumentError(f"The file of --like was made by {other}. Add --pipeline {other}, or --without pipeline.")
    return other


def choose_pipeline(
    checkpoint: Checkpoint,
    name: str | None,
    arguments: Sequence[Argument],
    given: Mapping[str, Any],
    left_out: Collection[str],
) -> Interface:
    """`given` has the components that the user puts in, each with its class if that is known already."""
    import diffusers

    wanted = name or checkpoint.index["_class_name"]
    check_name(wanted, [name for name in dir(diffusers) if "Pipeline" in name], "This diffusers has no pipeline")
    cls = getattr(diffusers, wanted)
    if isinstance(cls, type) and issubclass(cls, diffusers.DiffusionPipeline):
        own = classic_interface(cls)
    elif isinstance(cls, type) and issubclass(cls, diffusers.ModularPipeline):
        return modular_interface(cls, checkpoint.settings, arguments, {*checkpoint.components, *given} - {*left_out})
    else:
        raise ArgumentError(f"{wanted} is no DiffusionPipeline. Call `enable_group_offload` on it from Python.")
    if name is not None:
        return own

    media = [argument for argument in arguments if medium_of(argument.names[0]) and _names_files(argument.value)]
    added = {name: kind for name, kind in given.items() if name not in own.components}

    def takes_all(interface: Interface) -> bool:
        lacks = interface.components.keys() - {*own.components, *interface.optional, *checkpoint.index, *given}
        return (
            not lacks
            and len(assign(media, interface.inputs)) == len(media)
            and all(
                name in interface.components
                and (kind is None or issubclass(kind, interface.components[name] or object))
                for name, kind in added.items()
            )
        )

    return next(filter(takes_all, chain([own], map(classic_interface, _relatives(cls, media)))), own)


def _names_files(value: Any) -> bool:
    return not isinstance(value, bool | int | float | None)


def _relatives(cls: Any, media: Sequence[Argument]) -> Iterator[Any]:
    """The classes for the same weights whose task has a use for these media."""
    is_masked = any("mask" in argument.names[0] for argument in media)
    given = {medium_of(argument.names[0]) for argument in media}
    tasks = [
        "",
        *(_INPAINTING if is_masked else (task for medium in _TASKS if medium in given for task in _TASKS[medium])),
    ]
    model = _ENDING.sub("", cls.__name__)
    for addition in _ADDITIONS:
        yield from filter(None, (find_class("diffusers", f"{model}{addition}{task}Pipeline") for task in tasks))
    if Medium.IMAGE in given:
        # For the few irregular names. This import loads every pipeline.
        from diffusers.pipelines import auto_pipeline as auto

        table = auto.AUTO_INPAINT_PIPELINES_MAPPING if is_masked else auto.AUTO_IMAGE2IMAGE_PIPELINES_MAPPING
        families = (family for family, member in auto.AUTO_TEXT2IMAGE_PIPELINES_MAPPING.items() if member is cls)
        yield from (table[family] for family in families if family in table)
