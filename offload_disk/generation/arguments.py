"""From a request to the keyword arguments of one pipeline, whatever that pipeline calls them."""

import json
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import torch
from PIL import Image, ImageOps

from offload_disk.errors import ArgumentError, OffloadWarning
from offload_disk.generation import sound_rates
from offload_disk.generation.clip_prompts import follows_weights
from offload_disk.generation.file_arguments import Inputs, MediaArguments
from offload_disk.generation.media import Clip
from offload_disk.generation.prompt_syntax import syntax_warnings
from offload_disk.generation.request import ARGUMENT_NAMES, Job, Request, flag_of
from offload_disk.generation.samplers import Sampling
from offload_disk.generation.schedulers import check_sampler
from offload_disk.generation.sizes import has_one_size, size_for_inputs
from offload_disk.generation.sounds import Sound, sounds_in
from offload_disk.generation.upscaling import upscaling_for
from offload_disk.recipes.failures import check_name
from offload_disk.recipes.interfaces import Medium, medium_of
from offload_disk.recipes.recipe import Recipe
from offload_disk.torch_private import tree_map_only

_OURS = {
    "prompt": "Use --prompt.",
    "generator": "Use --seed.",
    "output_type": "The name of --output sets it.",
    "return_dict": "Leave it out.",
}
_USUAL_FPS = 16
_BLANK = " "  # the negative prompt that turns on true guidance and says nothing


class Calls:
    """The jobs of a request, and how each calls the pipeline. Making it refuses what the pipeline cannot take."""

    def __init__(self, recipe: Recipe, request: Request, on_warning: Callable[[str], None] | None = None) -> None:
        """Without `on_warning`, a warning about the request is an `OffloadWarning`."""
        self._on_warning = on_warning or partial(warnings.warn, category=OffloadWarning, stacklevel=1)
        self._warned: set[str] = set()
        self.recipe, self.interface = recipe, recipe.pipeline
        self.request = request = self._without_unused(request)
        self.inputs = Inputs(keeps_alpha=self._takes_rgba)
        self._check_kind()
        self._others = {name: self._from_json(name, value) for name, value in request.others.items()}
        self._others_files = self.inputs.paths
        self._names = {setting: name for setting in request.given if (name := self._place(setting)) is not None}
        self.jobs = request.jobs(takes_one_image=self._starts_from_image)
        self._media = self._media_arguments()
        for job in {(job.images, job.video, job.mask): job for job in self.jobs}.values():
            self._media.keywords(job)  # which reads every file
        self._check_complete()
        self._check_sampling()
        self.upscaling = upscaling_for(recipe, request)
        self._warn_of_idle_settings()

    @property
    def medium(self) -> Medium:
        assert self.interface.makes is not None
        is_still = self.interface.makes is Medium.VIDEO and self.setting("frames") == 1
        return Medium.IMAGE if is_still else self.interface.makes

    @property
    def count(self) -> int:
        return self.setting("count") or 1

    @property
    def sampling(self) -> Sampling:
        """What is left for the scheduler. A few pipelines shift the noise levels themselves."""
        return replace(self.request.sampling, shift=None) if "shift" in self._names else self.request.sampling

    @cached_property
    def weighs_prompts(self) -> bool:
        return not self.request.literal_prompts and follows_weights(self.recipe)

    def warn(self, message: str) -> None:
        """Once for all jobs."""
        if message not in self._warned:
            self._warned.add(message)
            self._on_warning(message)

    def doubt(self, job: Job) -> str | None:
        """What some pipelines take and others fail on."""
        steps, strength = self.steps(job), self.value_of("strength")
        if isinstance(steps, int) and isinstance(strength, float) and steps * strength < 1:
            return f"a strength of {strength} leaves no whole step of --steps {steps}"
        own = self.recipe.checkpoint.index["_class_name"]
        if self.interface.makes is Medium.VIDEO and "image" in self.request.given and own != str(self.interface):
            return f"this checkpoint is a {own}, whose weights may not take an image"
        if self.sampling.scheduler is not None:
            return f"this pipeline may not work with --scheduler {self.sampling.scheduler}"
        return None

    def value_of(self, name: str | None) -> Any:
        """Of an argument that no setting goes to."""
        if name is None or name not in self.interface.inputs:
            return None
        return self._others.get(name, self.interface.inputs[name].default)

    def setting(self, name: str) -> Any:
        """Of one that is the same for all jobs, also if it is left out."""
        return self.request.given.get(name) or self.value_of(self.interface.name_for(self.request.names[name]))

    def steps(self, job: Job) -> int | None:
        return job.steps or self.setting("steps")

    def guidance(self, job: Job) -> float | None:
        if job.guidance is not None:
            return job.guidance
        return self.value_of(self.interface.name_for(guidance_names(self.recipe)))

    def guider_scale(self, job: Job) -> float | None:
        """The guidance, where it is set on a component of the pipeline and not passed to it."""
        return None if "guidance" in self._names else job.guidance

    def fps(self, job: Job) -> float:
        source = self.source_video(job)
        return self.setting("fps") or self.interface.fps or (source and source.fps) or _USUAL_FPS

    def source_video(self, job: Job) -> Clip | None:
        return None if job.video is None else self._media.video(job.video)

    def source_sound(self) -> Sound | None:
        return next((sound for value in self._others.values() for sound in sounds_in(value)), None)

    def keywords(self, job: Job, pipe: Any) -> dict[str, Any]:
        """With a new generator each time."""
        values = self.request.given | {
            "prompt": job.prompt,
            "negative_prompt": job.negative_prompt,
            "guidance": job.guidance,
            "steps": job.steps,
        }
        keywords = {name: values[setting] for setting, name in self._names.items()}
        keywords |= self._others | self._media.keywords(job)
        inputs = self.interface.inputs
        if self._takes_size and keywords.keys().isdisjoint(("width", "height")):
            fitted = None if self.request.size else size_for_inputs(keywords, pipe, self.interface)
            if fitted is not None and has_one_size(pipe):
                self.warn("This model makes only {}x{}, so the input is cropped to that shape.".format(*fitted))
                keywords = tree_map_only(Image.Image, partial(ImageOps.fit, size=fitted), keywords)
            elif fitted is not None:
                keywords |= self._media.keywords(job, fitted)
            if size := self.request.size or fitted:
                keywords["width"], keywords["height"] = size
        true_scale: Any = keywords.get("true_cfg_scale", self.value_of("true_cfg_scale"))
        if self._has_true_guidance and (true_scale or 0) > 1:
            keywords.setdefault("negative_prompt", _BLANK)
        keywords |= sound_rates.as_inputs(keywords, pipe, self.interface)
        if "generator" in inputs:
            # On the CPU, so that a seed gives the same noise for every device.
            keywords["generator"] = torch.Generator().manual_seed(job.seed)
        if "output_type" in inputs and self.medium is not Medium.SOUND:
            keywords["output_type"] = "pil"
        return keywords

    def identity(self, job: Job) -> list[Any]:
        """What differs between two jobs that make different results, besides the recipe."""
        request = self.request
        files = [*job.images, *filter(None, (job.video, job.mask)), *self._others_files]
        return [
            asdict(replace(job, number=0, images=(), video=None, mask=None)),
            list(map(self.inputs.fingerprint, files)),
            [self.guidance(job), self.steps(job), *map(self.setting, ("frames", "fps", "count"))],
            [request.size, request.others, request.ip_adapter_scales, request.vae_tiling, sorted(self._names)],
            [asdict(request.sampling), self.weighs_prompts, request.upscale, request.upscale_strength],
            asdict(request.acceleration),
        ]

    @property
    def _takes_size(self) -> bool:
        return {"width", "height"} <= self.interface.inputs.keys()

    @property
    def _takes_rgba(self) -> bool:
        configs = (part.config for part in self.recipe.models if part.name == "vae")
        return any(config.get("in_channels", config.get("input_channels")) == 4 for config in configs)

    @property
    def _has_true_guidance(self) -> bool:
        """Whether `true_cfg_scale` guides. Some pipelines accept that argument, but guide by `guidance_scale`."""
        cls, inputs = self.interface.cls, self.interface.inputs
        return "true_cfg_scale" in inputs and not hasattr(cls, "do_classifier_free_guidance")

    @property
    def _starts_from_image(self) -> bool:
        """It adds noise to one image, where others take several as references."""
        return self._names.get("image") == "image" and "strength" in self.interface.inputs

    @property
    def _ignores_guidance(self) -> bool:
        """Beside true guidance, `guidance_scale` is only an input of the denoiser, and not every one has that."""
        is_input = self._names.get("guidance") == "guidance_scale" and self._has_true_guidance
        return is_input and {part.config.get("guidance_embeds") for part in self.recipe.denoisers} == {False}

    def _without_unused(self, request: Request) -> Request:
        has_use = {
            "size": self._takes_size or request.images or request.videos,
            "frames": self.interface.name_for(ARGUMENT_NAMES["frames"]) or request.videos,
        }
        unused: dict[str, Any] = {setting: None for setting in request.tentative if not has_use[setting]}
        return replace(request, **unused) if unused else request

    def _check_sampling(self) -> None:
        """The rest is checked against the scheduler itself."""
        if self.sampling and "scheduler" not in self.interface.components:
            raise ArgumentError(f"{self.interface} takes no --scheduler, --sigmas, --shift or --prediction.")
        if self.sampling.scheduler is not None:
            check_sampler(self.sampling.scheduler)

    def _check_kind(self) -> None:
        interface, given = self.interface, self.request.given
        if interface.makes is None:
            raise ArgumentError(f"{interface} makes no images, videos or sound. Offload it from Python.")
        if "fps" in given and interface.makes is not Medium.VIDEO:
            made = "still images" if interface.makes is Medium.IMAGE else "sound"
            raise ArgumentError(f"{interface} makes {made}, so it takes no --fps.")
        if (
            interface.fps
            and given.get("fps", interface.fps) != interface.fps
            and not interface.name_for(self.request.names["fps"])
        ):
            raise ArgumentError(f"{interface} makes {interface.fps:g} frames per second, and takes no other --fps.")
        if ("prompt" in given) != ("prompt" in interface.inputs):
            problem = "takes no prompt" if "prompt" in given else "needs --prompt or --prompts"
            raise ArgumentError(f"{interface} {problem}.")

    def _place(self, setting: str) -> str | None:
        """The argument that a setting goes to. None for one that acts in another way."""
        interface = self.interface
        names = guidance_names(self.recipe) if setting == "guidance" else self.request.names[setting]
        if (name := interface.name_for(names, taken=self._others)) is not None:
            return name
        if (name := interface.name_for(names)) is not None:
            raise ArgumentError(f"--args sets {name!r}, and so does a flag. Keep one of them.")
        acts_otherwise = {
            "fps": True,  # on the file
            "shift": True,  # on the scheduler
            "guidance": "guider" in interface.components,
            "frames": "video" in self.request.given,  # which it shortens
        }
        if not acts_otherwise.get(setting):
            hint = " Choose a class that does with --pipeline." if medium_of(names[0]) else ""
            inputs = " with these inputs" if interface.is_modular else ""
            raise ArgumentError(f"{interface} takes no {flag_of(setting)}{inputs}.{hint}")
        return None

    def _from_json(self, name: str, value: Any) -> Any:
        if name in _OURS:
            raise ArgumentError(f"--args cannot set {name!r}. {_OURS[name]}")
        check_name(name, self.interface.inputs, f"--args: {self.interface} takes no")
        described = self.interface.inputs[name]
        if name in ("width", "height") and self.request.size is not None:
            raise ArgumentError(f"--args sets {name!r}, and so does a flag. Keep one of them.")
        if name in self.request.names["count"] and not (type(value) is int and value >= 1):  # it numbers the files
            raise ArgumentError(f"--args: {name!r} takes a whole number from 1 up, not {json.dumps(value)}.")
        # Annotations in diffusers are too loose to enforce, but a quoted number or truth value is always a mistake.
        if isinstance(described.default, bool | int | float) and isinstance(value, str):
            example = json.dumps(described.default)
            raise ArgumentError(f"--args: {name!r} takes a value such as {example}, not the text {value!r}.")
        return self.inputs.from_json(name, described, value)

    def _media_arguments(self) -> MediaArguments:
        size, names, given = self.request.size, self._names, self.request.given
        if size is not None and not (self._takes_size or "image" in given or "video" in given):
            raise ArgumentError(f"{self.interface} takes no --size.")
        # Without a size of its own, the result is as large as the input.
        follows = None if self._takes_size else size
        # Not every image-to-image pipeline resizes its image. One that crops to the mask needs it as it is.
        image_size = size if self._starts_from_image and not self.value_of("padding_mask_crop") else follows
        # A video that is repainted or followed matches the result frame by frame. One that is continued needs its end.
        repaints = self.interface.name_for(["strength", "mask", "mask_video", "control_video"]) is not None
        return MediaArguments(
            self.inputs,
            names,
            video_size=size,
            image_size=None if names.get("image") == "ip_adapter_image" else image_size,
            mask_size=follows,
            length=given.get("frames") if repaints or "frames" not in names else None,
            last_image=self.interface.name_for(["last_image"], taken=self._others),
        )

    def _check_complete(self) -> None:
        given = {*self._names.values(), *self._others, *_OURS, *(("width", "height") if self.request.size else ())}
        flags = {name: flag_of(setting) for setting, names in self.request.names.items() for name in names}
        needed = [name for name, described in self.interface.inputs.items() if described.is_required]
        if self.recipe.ip_adapters:
            needed.append("ip_adapter_image")
        if self._names.get("mask") == "mask_image" and "image" in self.interface.inputs:
            needed.append("image")
        for name in needed:
            if name not in given:
                raise ArgumentError(f"{self.interface} needs {flags.get(name, f'{name!r} in --args')}.")

    def _warn_of_idle_settings(self) -> None:
        messages = []
        is_unguided = "true_cfg_scale" not in self._names.values() and self.value_of("true_cfg_scale") == 1
        if "negative_prompt" in self._names and self._has_true_guidance and is_unguided:
            switch = """--args '{"true_cfg_scale": 4}'"""
            messages.append(f"{self.interface} ignores --negative-prompt. Turn it on with {switch}.")
        scales = set(self.request.guidances) - {self.value_of("guidance_scale")}  # --like repeats the default
        if self._ignores_guidance and any(scale > 1 for scale in scales):
            messages.append("This model was not trained to take a guidance scale, so --guidance has no effect.")
        prompts = [*self.request.prompts, *self.request.negative_prompts]
        texts = [*prompts, json.dumps(self.request.others)]
        for embedding in self.recipe.embeddings:
            if not any(embedding.token in text for text in texts):
                messages.append(f"No prompt has the token {embedding.token} of {embedding.file}, so it has no effect.")
        if not self.request.literal_prompts:
            messages += syntax_warnings(prompts, self.weighs_prompts)
        for message in messages:
            self.warn(message)


def guidance_names(recipe: Recipe) -> tuple[str, ...]:
    """Where true guidance is on by default, the other scale acts only on a model that was distilled for it."""
    names, true = ARGUMENT_NAMES["guidance"], recipe.pipeline.inputs.get("true_cfg_scale")
    if true is None or not true.default or true.default <= 1:
        return names
    return names if any(part.config.get("guidance_embeds") for part in recipe.denoisers) else names[::-1]
