"""From a request's body to a job and its task, which is within the limits and which the pipeline takes."""

import math
import os
import re
import secrets
import tempfile
from dataclasses import replace
from typing import Any

from offload_disk.errors import ArgumentError, OffloadError
from offload_disk.generation.model import LoadedModel
from offload_disk.generation.settings import Settings
from offload_disk.generation.tasks import Task
from offload_disk.recipes.interfaces import Medium
from offload_disk.server import limits
from offload_disk.server.errors import ApiError
from offload_disk.server.fields import Body, Fields, in_field_names
from offload_disk.server.job import Job
from offload_disk.server.uploads import Upload, store

_ROUTES = {Medium.IMAGE: "/v1/images/generations", Medium.VIDEO: "/v1/videos", Medium.SOUND: "the page"}
_TEMPORAL_FACTORS = ("vae_scale_factor_temporal", "vae_temporal_compression_ratio")


class Preparer:
    def __init__(self, model: LoadedModel, draws_seeds: bool) -> None:
        self._model, self._draws_seeds = model, draws_seeds
        self.defaults = model.defaults() | ({"seed": None} if draws_seeds else {})

    def prepare(self, body: Body, wanted: Medium | None) -> tuple[Job, Task]:
        """It decodes the uploads, so it is not for the event loop."""
        with tempfile.TemporaryDirectory(prefix="offload-disk-") as folder:
            try:
                images = [store(each, folder) for each in body.images]
                mask = None if body.mask is None else store(body.mask, folder)
                job, task = self._prepare(body.fields, images, mask)
            except OffloadError as error:
                message = re.sub(rf"{re.escape(folder + os.sep)}\w+.", "", str(error))
                raise ApiError(400, in_field_names(message)) from None
        medium = job.medium
        if wanted not in (None, medium):
            raise ApiError(400, f"This model makes {medium.value}. Use {_ROUTES[medium]}.")
        if wanted is Medium.VIDEO and task.calls.count > 1:
            raise ApiError(400, "A job makes one video, so n must be 1.", param="n")
        if body.fields.output_format and medium is not Medium.IMAGE:
            raise ApiError(400, "output_format is for images.", param="output_format")
        if body.fields.seconds and medium is not Medium.VIDEO:
            raise ApiError(400, "seconds is for videos.", param="seconds")
        return job, task

    def _prepare(self, fields: Fields, images: list[Upload], mask: Upload | None) -> tuple[Job, Task]:
        warnings: list[str] = []

        def on_warning(message: str) -> None:
            if (message := in_field_names(message)) not in warnings:
                warnings.append(message)

        model, size = self._model, fields.width_and_height
        uploads = [*images, mask] if mask else images
        input_pixels = sum(math.prod(each.size) for each in uploads)
        limits.INPUT_PIXELS.check(input_pixels, "The upload")
        if size is not None:
            _check_size(size, "size")
        elif model.request.size is None:
            for image in images:
                _check_size(image.size, f"Without a size the result may be as large as {image.file.name}. That")
        if fields.strength is not None and "strength" not in self.defaults:
            raise ArgumentError("This model takes no strength.")
        if fields.strength is not None and not (images or model.request.images or model.request.videos):
            raise ArgumentError("strength says how far an image is changed, so it needs one.")
        draws_seed = fields.seed == -1 or (fields.seed is None and self._draws_seeds)
        has_negative_prompt = fields.negative_prompt or self.defaults.get("negative_prompt")
        settings = Settings(
            prompt=fields.prompt or None,
            negative_prompt=fields.negative_prompt if has_negative_prompt else None,
            size=size,
            frames=fields.num_frames,
            fps=fields.fps,
            steps=fields.num_inference_steps,
            guidance=fields.guidance_scale,
            seed=secrets.randbits(32) if draws_seed else fields.seed,
            count=fields.n if fields.n != 1 or "count" in self.defaults else None,  # clients send 1 to every model
            images=[image.file for image in images] or None,
            mask=mask and mask.file,
            strength=fields.strength,
            lora_scales=fields.lora_scales,
        )
        task = model.prepare(settings, on_warning)
        if fields.seconds and fields.num_frames is None and task.calls.medium is Medium.VIDEO:
            frames = _frames_for(fields.seconds * task.calls.fps(task.job), model.pipe)
            limits.FRAMES.check(frames, f"A video of {fields.seconds:g} seconds")
            task = model.prepare(replace(settings, frames=frames), on_warning)
        keywords = task.calls.keywords(task.job, model.pipe)
        size = (keywords["width"], keywords["height"]) if keywords.get("height") and keywords.get("width") else size
        size = size or self.defaults.get("size")
        if size and (fields.size or fields.n or fields.num_frames or fields.seconds):  # the flags alone are trusted
            pixels = math.prod(size) * (task.calls.setting("frames") or 1) * task.calls.count
            limits.RESULT_PIXELS.check(round(pixels * (model.request.upscale or 1) ** 2), "The request")
        if size:  # an image to start from and its mask are held at the size of the result
            input_pixels = max(input_pixels, math.prod(size) * min(len(uploads), 2))
        decided = fields.model_dump(exclude_none=True)
        decided |= {"prompt": task.job.prompt, "seed": task.job.seed, "num_frames": task.calls.request.frames}
        names = [each.file.name for each in uploads]
        return Job(task.calls.medium, decided, size, names, input_pixels, warnings), task


def _check_size(size: tuple[int, int], source: str) -> None:
    limits.SIDE.check(max(size), source)
    limits.AREA.check(math.prod(size), source)


def _frames_for(length: float, pipe: Any) -> int:
    """A video VAE takes one frame, and then groups of several."""
    group = next((factor for name in _TEMPORAL_FACTORS if (factor := getattr(pipe, name, None))), None)
    return round(length / group) * group + 1 if group else max(round(length), 1)
