"""From the flags to the keyword arguments of one pipeline class, whatever that class calls them."""

import inspect
import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from offload_disk.cli.failures import explained
from offload_disk.cli.options import check_name
from offload_disk.cli.paths import expanded
from offload_disk.errors import ArgumentError, OffloadWarning

_NAMES = {
    "--prompt": ("prompt",),
    "--negative-prompt": ("negative_prompt",),
    "--image": ("image", "control_image"),
    "--guidance": ("guidance_scale",),
    "--steps": ("num_inference_steps",),
    "--frames": ("num_frames", "video_length"),
    "--fps": ("frame_rate", "fps", "target_fps"),
    "--count": ("num_images_per_prompt", "num_videos_per_prompt", "batch_size"),
}
_OURS = {"generator": "Use --seed.", "output_type": "The name of --output sets it.", "return_dict": "Leave it out."}
_USUAL_FPS = 16


@dataclass(frozen=True)
class Request:
    """What the flags ask of each generation. None leaves a value to the pipeline."""

    negative_prompt: str | None
    image: Path | None
    guidance: float | None
    steps: int | None
    size: tuple[int, int] | None  # width, height
    frames: int | None
    fps: int | None
    count: int | None
    others: dict[str, Any]


@dataclass(frozen=True)
class Call:
    keywords: dict[str, Any]  # all but the prompt and the generator
    takes_generator: bool
    count: int
    fps: int | None  # None for still images
    doubt: str | None  # what some pipelines take and others fail on


def parse_pixels(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*([1-9]\d*)\s*(?:[xX\u00d7*]\s*([1-9]\d*)\s*)?", text)
    if match is None:
        raise ArgumentError(
            f"--size {text}: write WIDTHxHEIGHT in pixels, such as 832x480, or one number for a square."
        )
    return int(match[1]), int(match[2] or match[1])


def parse_others(text: str | None) -> dict[str, Any]:
    example = """Write a JSON object in single quotes, such as '{"eta": 0.5}'."""
    try:
        others = json.loads(text or "{}")
    except json.JSONDecodeError as error:
        raise ArgumentError(f"--args is not JSON: {error}. {example}") from None
    if not isinstance(others, dict):
        raise ArgumentError(f"--args must name each argument. {example}")
    return others


def takes_image(pipeline_class: type) -> bool:
    return _name_for("--image", _parameters(pipeline_class)) is not None


def make_call(pipeline_class: type, request: Request, has_prompt: bool) -> Call:
    title, parameters = pipeline_class.__name__, _parameters(pipeline_class)
    if "output_type" not in parameters or any(name.startswith(("audio_length", "audio_end")) for name in parameters):
        raise ArgumentError(f"{title} makes no images or videos. Call `enable_group_offload` on it from Python.")
    is_video = _name_for("--frames", parameters) is not None or "num_videos_per_prompt" in parameters
    if request.fps is not None and not is_video:
        raise ArgumentError(f"{title} makes still images, so it takes no --fps.")
    if has_prompt != ("prompt" in parameters):
        raise ArgumentError(f"{title} takes no prompt." if has_prompt else f"{title} needs --prompt or --prompts.")

    keywords = _from_flags(title, parameters, request)
    for name, value in request.others.items():
        if name in _OURS or name == "prompt":
            raise ArgumentError(f"--args cannot set {name!r}. {_OURS.get(name, 'Use --prompt.')}")
        check_name(name, parameters, f"--args: {title} takes no")
        if name in keywords:
            raise ArgumentError(f"--args sets {name!r}, and so does a flag. Keep one of them.")
        keywords[name] = _from_json(parameters[name], value)
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in keywords and name not in ("prompt", *_OURS):
            raise ArgumentError(f"{title} needs {'--image' if name == 'image' else f'{name!r} in --args'}.")

    def value_of(name: str | None) -> Any:
        return keywords.get(name, parameters[name].default) if name in parameters else None

    def setting(flag: str) -> Any:
        return value_of(_name_for(flag, parameters))

    if request.negative_prompt is not None and value_of("true_cfg_scale") == 1:
        message = f"""{title} ignores --negative-prompt. Turn it on with --args '{{"true_cfg_scale": 4}}'."""
        warnings.warn(message, OffloadWarning, stacklevel=1)

    fps = request.fps or setting("--fps") or _USUAL_FPS
    moves = is_video and setting("--frames") != 1
    count = setting("--count") or 1
    steps = setting("--steps")
    strength = value_of("strength")
    doubt = None
    if isinstance(steps, int) and isinstance(strength, float) and steps * strength < 1:
        doubt = f"a strength of {strength} leaves no whole step of --steps {steps}"
    return Call(keywords | {"output_type": "pil"}, "generator" in parameters, count, fps if moves else None, doubt)


def _parameters(pipeline_class: type) -> dict[str, inspect.Parameter]:
    parameters = list(inspect.signature(pipeline_class.__call__).parameters.values())[1:]
    return {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _name_for(flag: str, parameters: Mapping[str, Any]) -> str | None:
    return next((name for name in _NAMES[flag] if name in parameters), None)


def _from_flags(title: str, parameters: Mapping[str, Any], request: Request) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    image = None if request.image is None else _read_image(request.image)
    if request.size is not None:
        if "width" in parameters and "height" in parameters:
            keywords["width"], keywords["height"] = request.size
        elif image is not None:
            image = image.resize(request.size, Image.Resampling.LANCZOS)  # the result is as large as the input
        else:
            raise ArgumentError(f"{title} takes no --size.")
    for flag, value in {
        "--negative-prompt": request.negative_prompt,
        "--image": image,
        "--guidance": request.guidance,
        "--steps": request.steps,
        "--frames": request.frames,
        "--fps": request.fps,
        "--count": request.count,
    }.items():
        if value is None:
            continue
        if (name := _name_for(flag, parameters)) is not None:
            keywords[name] = value
        elif flag != "--fps":  # which the video file takes in any case
            hint = " Choose a class that does with --pipeline." if flag == "--image" else ""
            raise ArgumentError(f"{title} takes no {flag}.{hint}")
    return keywords


def _from_json(parameter: inspect.Parameter, value: Any) -> Any:
    if parameter.name.endswith("image") and isinstance(value, str):
        return _read_image(Path(value))
    if parameter.name in _NAMES["--count"] and not (type(value) is int and value >= 1):  # it numbers the files
        raise ArgumentError(f"--args: {parameter.name!r} takes a whole number from 1 up, not {json.dumps(value)}.")
    # Annotations in diffusers are too loose to enforce, but a quoted number or truth value is always a mistake.
    if isinstance(parameter.default, bool | int | float) and isinstance(value, str):
        example = json.dumps(parameter.default)
        raise ArgumentError(f"--args: {parameter.name!r} takes a value such as {example}, not the text {value!r}.")
    return value


def _read_image(path: Path) -> Image.Image:
    with explained(f"Cannot read the image {path}", ArgumentError), Image.open(expanded(path)) as image:
        return ImageOps.exif_transpose(image).convert("RGB")
