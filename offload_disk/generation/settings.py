"""The settings of one generation on a model that is loaded already."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from offload_disk.errors import ArgumentError, OffloadError
from offload_disk.generation.arguments import guidance_names
from offload_disk.generation.request import Request, clean_prompt
from offload_disk.generation.sizes import default_size
from offload_disk.generation.upscaling import upscaling_for
from offload_disk.recipes.interfaces import Interface
from offload_disk.recipes.recipe import Recipe
from offload_disk.recipes.schedulers import follows_a_flow

_ANY_FILE = Path("input")  # to ask which pipeline an input would choose; never opened


@dataclass(frozen=True)
class Settings:
    """None keeps the value of the request with which the model was loaded, or else the pipeline's."""

    prompt: str | None = None
    negative_prompt: str | None = None
    size: tuple[int, int] | None = None  # width, height
    frames: int | None = None
    fps: int | None = None
    steps: int | None = None
    guidance: float | None = None
    seed: int | None = None
    count: int | None = None
    images: Sequence[Path] | None = None
    mask: Path | None = None
    strength: float | None = None  # how far an input image is changed, from 0 to 1
    lora_scales: Sequence[float] | None = None  # one for each LoRA, in the order of loading
    scheduler: str | None = None  # this and the next as their flags take them
    sigmas: str | None = None
    shift: float | None = None
    upscale: float | None = None  # a latent upsampler is there only if the model was loaded with a factor

    def applied_to(self, request: Request) -> Request:
        if self.lora_scales is not None and len(self.lora_scales) != len(request.lora_scales):
            raise ArgumentError(
                f"{len(request.lora_scales)} LoRAs are loaded, and {len(self.lora_scales)} have a scale."
            )
        listed = {
            "prompts": self.prompt and clean_prompt(self.prompt, "--prompt"),
            "negative_prompts": self.negative_prompt,
            "masks": self.mask,
            "steps": self.steps,
            "guidances": self.guidance,
            "seeds": self.seed,
        }
        changes: dict[str, Any] = {name: [value] for name, value in listed.items() if value is not None}
        changes |= {
            "size": self.size,
            "frames": self.frames,
            "fps": self.fps,
            "count": self.count,
            "images": self.images,
            "others": None if self.strength is None else {**request.others, "strength": self.strength},
            "lora_scales": [[scale] for scale in self.lora_scales or ()] or None,
            "sampling": request.sampling.changed(self.scheduler, self.sigmas, self.shift),
            "upscale": self.upscale,
            "expects_prompt": False,
        }
        return replace(request, **{name: value for name, value in changes.items() if value is not None})


def defaults_of(recipe: Recipe, request: Request, pipe: Any) -> dict[str, Any]:
    interface, names = recipe.pipeline, {**request.names, "guidance": guidance_names(recipe)}
    defaults: dict[str, Any] = {"seed": request.seeds[0]}
    for setting in "prompt", "negative_prompt", "frames", "fps", "steps", "guidance", "count":
        if (name := interface.name_for(names[setting])) is not None:
            defaults[setting] = request.others.get(name, interface.inputs[name].default)
        elif setting == "guidance" and "guider" in interface.components:
            defaults[setting] = getattr(pipe.guider, "guidance_scale", None)
        if setting in defaults and (given := request.given.get(setting, True)) is not True:
            defaults[setting] = given[0] if isinstance(given, Sequence) else given
    if {"width", "height"} <= interface.inputs.keys():
        defaults["size"] = request.size or default_size(pipe, interface)
    if (scheduler := getattr(pipe, "scheduler", None)) is not None:
        sampling = request.sampling
        defaults |= {"scheduler": sampling.scheduler, "sigmas": sampling.sigmas_text}
        defaults |= {"shift": sampling.shift} if follows_a_flow(scheduler) else {}
    with suppress(OffloadError):
        upscaling_for(recipe, replace(request, upscale=request.upscale or 2.0, size=None))
        defaults["upscale"] = request.upscale
    if request.lora_scales:
        defaults["lora_scales"] = [scales[0] for scales in request.lora_scales]
    with_image = replace(request, images=[_ANY_FILE])
    if (editing := _interface_for(recipe, with_image)) and editing.name_for(names["image"]):
        defaults["images"] = None
        if "strength" in editing.inputs:
            defaults["strength"] = request.others.get("strength", editing.inputs["strength"].default)
        if (masking := _interface_for(recipe, replace(with_image, masks=[_ANY_FILE]))) and masking.name_for(
            names["mask"]
        ):
            defaults["mask"] = None
    return defaults


def _interface_for(recipe: Recipe, request: Request) -> Interface | None:
    with suppress(OffloadError):
        return recipe.for_arguments(request.choices).pipeline
    return None
