"""All that the flags of `run` or `plan` ask for, checked as far as that needs neither a model nor a heavy import."""

from dataclasses import dataclass
from typing import Any, Literal

from offload_disk.cli import limits, spellings
from offload_disk.cli.options import GenerationFlags, ModelFlags, OutputFlags
from offload_disk.cli.prompts import clean_prompt, read_prompts
from offload_disk.cli.sweeps import Sweep
from offload_disk.errors import ArgumentError
from offload_disk.recipes.choices import Argument, Choices

# What pipelines call the value of each flag, the likeliest name first.
_NAMES = {
    "--prompt": ("prompt",),
    "--negative-prompt": ("negative_prompt",),
    "--image": ("image", "control_image", "images", "input_images", "reference_images"),
    "--video": ("video", "control_video"),
    "--mask": ("mask_image", "mask", "mask_video", "control_mask"),
    "--guidance": ("guidance_scale", "true_cfg_scale"),
    "--steps": ("num_inference_steps",),
    "--frames": ("num_frames", "video_length", "frames"),
    "--fps": ("frame_rate", "fps", "target_fps"),
    "--count": ("num_images_per_prompt", "num_videos_per_prompt", "num_waveforms_per_prompt", "batch_size"),
}
_NONE = "none"  # as a component's source


@dataclass(frozen=True)
class Request:
    choices: Choices
    sweep: Sweep
    ip_adapter_scales: list[float]
    names: dict[str, tuple[str, ...]]  # by flag
    given: dict[str, Any]  # by flag: its value, or the values of a sweep
    size: tuple[int, int] | None  # width, height
    others: dict[str, Any]  # from --args
    vae_tiling: bool
    is_from_file: bool  # the prompts
    together: int | Literal["auto"]


def read_request(
    model: str, flags: GenerationFlags, output: OutputFlags, model_flags: ModelFlags, assume_prompt: bool = False
) -> Request:
    if flags.prompt and flags.prompts:
        raise ArgumentError("Give either --prompt or --prompts.")
    loras = [spellings.parse_scaled(text, "--lora") for text in model_flags.lora or ()]
    ip_adapters = [spellings.parse_scaled(text, "--ip-adapter") for text in model_flags.ip_adapter or ()]
    if any(len(scales) > 1 for _, scales in ip_adapters):
        raise ArgumentError("--ip-adapter takes one scale.")
    _check_limits(flags, output)
    others = spellings.parse_others(flags.args)
    counts = [flags.count, *map(others.get, _NAMES["--count"])]
    sweep = Sweep(
        prompts=[clean_prompt(text, "--prompt") for text in flags.prompt or ()] or read_prompts(flags.prompts or ()),
        negative_prompts=flags.negative_prompt or (),
        images=flags.image or (),
        videos=flags.video or (),
        masks=flags.mask or (),
        lora_scales=[scales for _, scales in loras],
        guidances=() if flags.guidance is None else spellings.parse_guidance(flags.guidance),
        seeds=spellings.parse_seeds(flags.seed),
        results_per_job=max((count for count in counts if isinstance(count, int)), default=1),
    )
    sweep.check_size()
    values = {
        "--prompt": sweep.prompts or assume_prompt,
        "--negative-prompt": sweep.negative_prompts,
        "--image": sweep.images,
        "--video": sweep.videos,
        "--mask": sweep.masks,
        "--guidance": sweep.guidances,
        "--steps": flags.steps,
        "--frames": flags.frames,
        "--fps": output.fps,
        "--count": flags.count,
    }
    given = {flag: value for flag, value in values.items() if value}
    names = dict(_NAMES)
    if ip_adapters and "ip_adapter_image" not in others:
        names["--image"] = ("ip_adapter_image",)
    components = [
        *map(spellings.parse_named, model_flags.denoiser or ()),
        *map(spellings.parse_component, model_flags.component or ()),
    ]
    choices = Choices(
        model,
        revision=model_flags.revision,
        variant=model_flags.variant,
        dtypes=spellings.parse_dtypes(model_flags.dtype),
        fp8=model_flags.fp8,
        configs=[spellings.parse_named(text) for text in model_flags.config or ()],
        components=[each for each in components if each.name is None or each.source != _NONE],
        left_out=[each.name for each in components if each.name and each.source == _NONE],
        pipeline=model_flags.pipeline,
        scheduler=model_flags.scheduler,
        loras=[spellings.parse_named(source) for source, _ in loras],
        ip_adapters=[source for source, _ in ip_adapters],
        embeddings=[spellings.parse_named(text, r"[^=/\\]+") for text in model_flags.textual_inversion or ()],
        arguments=[
            *(Argument((name,), value) for name, value in others.items()),
            *(Argument(names[flag], value) for flag, value in given.items()),
        ],
    )
    scales = [scales[0] for _, scales in ip_adapters]
    size = spellings.parse_pixels(flags.size)
    together = spellings.parse_together(flags.together)
    return Request(choices, sweep, scales, names, given, size, others, flags.vae_tiling, bool(flags.prompts), together)


def _check_limits(flags: GenerationFlags, output: OutputFlags) -> None:
    limits.STEPS.check(flags.steps or 0, "--steps")
    limits.FRAMES.check(flags.frames or 0, "--frames")
    limits.COUNT.check(flags.count or 0, "--count")
    limits.FRAME_RATE.check(output.fps or 0, "--fps")
    for text in flags.negative_prompt or ():
        limits.PROMPT_LENGTH.check(len(text), "--negative-prompt")
