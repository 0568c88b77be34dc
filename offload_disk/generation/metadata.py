"""All settings that decide a result, by their names in the `parameters` text. They suffice to make it again."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from offload_disk.generation.arguments import Calls
from offload_disk.generation.media import Clip
from offload_disk.generation.parameters import BATCH_POSITION, NEGATIVE_PROMPT, PROMPT, format_list
from offload_disk.generation.request import ARGUMENT_NAMES, Job
from offload_disk.generation.samplers import SAMPLERS
from offload_disk.recipes.paths import short_name
from offload_disk.torch_private import tree_map_only


class Result(NamedTuple):
    job: Job
    clip: Clip
    settings: Mapping[str, str]


def results_of(
    calls: Calls, job: Job, clips: Sequence[Clip], pipe: Any, has_weighted_prompt: bool, chunks: Mapping[str, str]
) -> list[Result]:
    """A batch draws all its noise from one seed, so each result also records its position in the batch, from 1."""
    return [
        Result(
            job,
            clip,
            _settings(calls, job, clip, pipe, position if len(clips) > 1 else None, has_weighted_prompt, chunks),
        )
        for position, clip in enumerate(clips, 1)
    ]


def _settings(
    calls: Calls,
    job: Job,
    clip: Clip,
    pipe: Any,
    position: int | None,
    has_weighted_prompt: bool,
    chunks: Mapping[str, str],
) -> dict[str, str]:
    recipe, request, choices = calls.recipe, calls.request, calls.request.choices
    guider = getattr(getattr(pipe, "guider", None), "guidance_scale", None)
    scheduler = getattr(pipe, "scheduler", None)
    dtypes = {name: str(recipe.dtype_of(name)).removeprefix("torch.") for name in ("default", *recipe.dtypes)}
    files = set(calls.inputs.paths)
    others = tree_map_only(str, lambda text: Path(text).name if Path(text) in files else text, request.others)
    size = _size(clip.frames[0].size) if clip.frames else None
    frames = clip.fps and len(clip.frames)
    sampling, upscaling = request.sampling, calls.upscaling
    embeddings = zip(recipe.embeddings, choices.embeddings, strict=True)
    sampler = SAMPLERS.get(sampling.scheduler or "")
    # Then the scale alone does not tell whether --guidance has set it.
    is_guidance_unclear = guider is not None or request.others.keys() & ARGUMENT_NAMES["guidance"]
    settings = {
        PROMPT: job.prompt,
        NEGATIVE_PROMPT: job.negative_prompt,
        "Steps": None if request.others.keys() & {"timesteps", "sigmas"} else calls.steps(job),
        "Sampler": scheduler and type(scheduler).__name__,
        "CFG scale": guider if (guidance := calls.guidance(job)) is None else guidance,
        "Seed": job.seed,
        "Size": size,
        "Model": short_name(choices.model),
        "Denoising strength": calls.value_of("strength") if job.images or job.video else None,
        "Batch size": calls.count if calls.count > 1 else None,
        BATCH_POSITION: position,
        "Frames": frames,
        "FPS": clip.fps or request.fps,
        "Requested size": _requested(request.size and _size(request.size), size),
        "Requested frames": _requested(request.frames, frames),
        "Requested CFG scale": ("default" if job.guidance is None else job.guidance) if is_guidance_unclear else None,
        "Sampler name": sampling.scheduler if sampler and sampler.settings else None,
        "Sigmas": sampling.sigmas_text,
        "Shift": sampling.shift,
        "Prediction": sampling.prediction,
        "Prompt weighting": has_weighted_prompt or None,
        "Upscale": upscaling and upscaling.factor,
        "Upscale strength": upscaling and upscaling.strength,
        "Pipeline": calls.interface,
        "Revision": choices.revision,
        "Variant": choices.variant,
        "Dtype": ",".join(f"{name}={dtype}".removeprefix("default=") for name, dtype in dtypes.items()),
        "FP8": choices.fp8 or None,
        "VAE tiling": request.vae_tiling or None,
        "Attention": request.acceleration.attention,
        "Cache": request.acceleration.cache,
        "Compiled": request.acceleration.compile or None,
        "Components": _listed([*choices.components, *((name, "none") for name in choices.left_out)]),
        "Configs": _listed(choices.configs),
        "LoRAs": _listed(choices.loras, job.lora_scales),
        "IP-Adapters": _listed([(None, source) for source in choices.ip_adapters], request.ip_adapter_scales),
        "Textual inversions": _listed([(each.token, named.source) for each, named in embeddings]),
        "Image": format_list(image.name for image in job.images) or None,
        "Video": job.video and job.video.name,
        "Mask": job.mask and job.mask.name,
        "Args": json.dumps(others, ensure_ascii=False) if others else None,
        "Chunks": format_list(f"{name}={size}" for name, size in chunks.items()) or None,
        "Software": "offload-disk",
    }
    return {name: _text(value) for name, value in settings.items() if value is not None}


def _requested(asked: object, made: object) -> object:
    """What a flag asked for, if the result does not tell: a pipeline may round it, or choose it from the inputs."""
    return None if asked == made else asked or "default"


def _size(size: tuple[int, int]) -> str:
    return "{}x{}".format(*size)


def _text(value: object) -> str:
    """A number keeps all its digits."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _listed(named: Sequence[tuple[str | None, str]], scales: Sequence[float] = ()) -> str | None:
    """Each as its flag takes it."""
    endings = [f":{_text(scale)}" for scale in scales] or [""] * len(named)
    pairs = zip(named, endings, strict=True)
    items = (f"{f'{name}=' if name else ''}{short_name(source)}{ending}" for (name, source), ending in pairs)
    return format_list(items) or None
