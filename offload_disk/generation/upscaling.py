"""A second stage, which enlarges a result and denoises it again with the same models."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from offload_disk.errors import ArgumentError
from offload_disk.generation import limits
from offload_disk.generation.media import Clip
from offload_disk.generation.pictures import resized
from offload_disk.generation.request import ARGUMENT_NAMES, Request
from offload_disk.generation.samplers import Sampling
from offload_disk.generation.sizes import scale_factor
from offload_disk.recipes.choices import Argument
from offload_disk.recipes.interfaces import Interface, Medium, medium_of
from offload_disk.recipes.recipe import Recipe

_USUAL_STRENGTH = 0.4
_USUAL_NOISE_LEVEL = 0.91  # leaves the last three steps of LTX-2's distilled schedule, as its makers do
_OF_THE_FIRST_STAGE = {"latents", "denoising_start", "denoising_end", "padding_mask_crop", *ARGUMENT_NAMES["count"]}
_OF_BOTH_STAGES = ("ip_adapter_image", "control_image")  # among the media


@dataclass(frozen=True)
class InPixels:
    """The decoded result is resized, and goes through the model's image-to-image or video-to-video pipeline."""

    factor: float
    strength: float  # the share of the steps that is made again
    first: Interface
    recipe: Recipe  # of the second stage

    def keywords(self, first: dict[str, Any], clip: Clip, pipe: Any) -> dict[str, Any]:
        """`first` has those of the first stage, and `clip` is one of its results."""
        inputs = self.recipe.pipeline.inputs
        # The two classes have different defaults.
        shared = (name for setting in ("steps", "guidance") for name in ARGUMENT_NAMES[setting])
        keywords = {name: self.first.inputs[name].default for name in shared if name in self.first.inputs} | first
        if "control_image" in inputs and "control_image" not in first and "strength" not in self.first.inputs:
            keywords["control_image"] = first.get("image")  # a UNet's ControlNet pipeline has that name for it
        multiple = max(8, scale_factor(pipe) * (1 if "unet" in self.first.components else 2))
        width, height = (max(round(side * self.factor / multiple), 1) * multiple for side in clip.frames[0].size)
        limits.SIDE.check(max(width, height), "The result of --upscale")
        frames = [resized(frame, (width, height)) for frame in clip.frames]
        keywords = {
            name: value
            for name, value in keywords.items()
            if name not in _OF_THE_FIRST_STAGE and (medium_of(name) is None or name in _OF_BOTH_STAGES)
        }
        steps = keywords.get("num_inference_steps")
        one_step = min(1.000001 / steps, 1) if isinstance(steps, int) and steps * self.strength < 1 else 0
        keywords |= {"width": width, "height": height, "strength": max(self.strength, one_step)}
        keywords |= {"video": frames} if self.first.makes is Medium.VIDEO else {"image": frames[0]}
        return {name: value for name, value in keywords.items() if name in inputs}


@dataclass(frozen=True)
class InLatents:
    """The model's own upsampler enlarges the latents, and the same pipeline goes on from them."""

    factor: float
    strength: float  # the second stage repeats the steps of the first from this noise level down

    def sampling(self, first: Sampling, scheduler: Any) -> Sampling:
        """`scheduler` has made the first stage, so its levels are shifted already."""
        shortest = (float(str(level)) for level in scheduler.sigmas.cpu().numpy())  # as a model card writes them
        levels = list(dict.fromkeys(level for level in shortest if level > 0))
        repeated = [level for level in levels if level <= self.strength] or levels[-1:]
        return replace(first, sigmas=tuple(repeated), shift=1.0)

    def keywords(self, first: dict[str, Any], returned: Any, upsampling: Any, sampling: Sampling) -> dict[str, Any]:
        assert isinstance(sampling.sigmas, tuple)
        latents: torch.Tensor = upsampling(latents=returned[0], output_type="latent")[0]
        height, width = (side * scale_factor(upsampling) for side in latents.shape[-2:])
        keywords = {name: value for name, value in first.items() if name not in ("sigmas", "timesteps")}
        keywords |= {"latents": latents, "audio_latents": returned[1], "width": width, "height": height}
        return keywords | {"noise_scale": sampling.sigmas[0], "num_inference_steps": len(sampling.sigmas)}


def upscaling_for(recipe: Recipe, request: Request) -> InPixels | InLatents | None:
    """Refuses a model that has neither way."""
    factor, strength, interface = request.upscale, request.upscale_strength, recipe.pipeline
    if factor is None:
        return None
    if recipe.upsampler is not None:
        config = recipe.upsampler.config
        own = config.get("rational_spatial_scale") if config.get("use_rational_resampler", True) else None
        if not {"latents", "audio_latents", "noise_scale"} <= interface.inputs.keys() or interface.is_modular:
            raise ArgumentError(f"--upscale: {interface} cannot go on from the latents of an upsampler.")
        if factor != (own or 2):
            raise ArgumentError(f"--upscale: this model's upsampler enlarges by {own or 2:g}, not by {factor:g}.")
        return InLatents(factor, strength or _USUAL_NOISE_LEVEL)
    if request.masks or (request.images and interface.makes is Medium.VIDEO):
        kept = "what --mask keeps" if request.masks else "the frame of --image"
        raise ArgumentError(f"--upscale would paint over {kept}. Enlarge the result in a run of its own.")
    start = "video" if interface.makes is Medium.VIDEO else "image"
    texts = [each for each in request.choices.arguments if medium_of(each.names[0]) is None]
    pipeline = str(interface) if interface.is_modular or "strength" in interface.inputs else None
    files = [start, "control_image"] if "controlnet" in interface.components else [start]
    arguments = [*texts, *(Argument((name,), name) for name in files)]
    choices = replace(request.model, pipeline=pipeline, suggested_pipeline=None, arguments=arguments)
    try:
        second = recipe.for_arguments(choices)
    except ArgumentError as error:
        raise ArgumentError(f"--upscale has no pipeline for its second stage. {error}") from None
    if interface.makes is Medium.SOUND or not {start, "strength"} <= second.pipeline.inputs.keys():
        hint = " Name an upsampler with --component latent_upsampler=SOURCE." * ("noise_scale" in interface.inputs)
        raise ArgumentError(f"--upscale: diffusers has no {start}-to-{start} pipeline for {interface}.{hint}")
    return InPixels(factor, strength or _USUAL_STRENGTH, interface, second)
