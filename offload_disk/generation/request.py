"""What is asked for, checked as far as that needs neither a model nor a heavy import."""

import math
import unicodedata
from collections.abc import Collection, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, Literal, TypeVar

from offload_disk.errors import ArgumentError
from offload_disk.generation import limits
from offload_disk.generation.acceleration import Acceleration
from offload_disk.generation.samplers import Sampling
from offload_disk.recipes.choices import Argument, Choices

T = TypeVar("T")

# What pipelines call each setting, the likeliest name first.
ARGUMENT_NAMES = {
    "prompt": ("prompt",),
    "negative_prompt": ("negative_prompt",),
    "image": ("image", "control_image", "images", "input_images", "reference_images"),
    "video": ("video", "control_video"),
    "mask": ("mask_image", "mask", "mask_video", "control_mask"),
    "guidance": ("guidance_scale", "true_cfg_scale"),
    "steps": ("num_inference_steps",),
    "frames": ("num_frames", "video_length", "frames"),
    "fps": ("frame_rate", "fps", "target_fps"),
    "shift": ("shift",),
    "count": ("num_images_per_prompt", "num_videos_per_prompt", "num_waveforms_per_prompt", "batch_size"),
}


@dataclass(frozen=True)
class Job:
    """One generation. None leaves a value to the pipeline."""

    number: int  # of the prompt, from 1
    prompt: str | None
    negative_prompt: str | None
    images: tuple[Path, ...]
    video: Path | None
    mask: Path | None
    lora_scales: tuple[float, ...]
    steps: int | None
    guidance: float | None
    seed: int


@dataclass(frozen=True)
class Request:
    """Settings that have several values make a job of every combination. Making one refuses what is past a limit."""

    model: Choices
    prompts: Sequence[str] = ()
    negative_prompts: Sequence[str] = ()
    images: Sequence[Path] = ()
    videos: Sequence[Path] = ()
    masks: Sequence[Path] = ()
    lora_scales: Sequence[Sequence[float]] = ()  # for each LoRA
    steps: Sequence[int] = ()
    guidances: Sequence[float] = ()
    seeds: Sequence[int] = (0,)
    size: tuple[int, int] | None = None  # width, height
    frames: int | None = None
    fps: int | None = None
    count: int | None = None
    others: Mapping[str, Any] = field(default_factory=dict)  # arguments by the pipeline's own names, as JSON has them
    ip_adapter_scales: Sequence[float] = ()
    vae_tiling: bool = False
    sampling: Sampling = field(default_factory=Sampling)
    literal_prompts: bool = False  # without weights, and cut at the end of CLIP's window
    upscale: float | None = None  # the factor
    upscale_strength: float | None = None
    is_grid: bool = False
    tentative: Collection[str] = ()  # of "size" and "frames", those to drop if the pipeline has no use for them
    acceleration: Acceleration = field(default_factory=Acceleration)
    together: int | Literal["auto"] = "auto"
    expects_prompt: bool = False  # it has none, but chooses the pipeline as if it had

    def __post_init__(self) -> None:
        amounts = [
            *(("steps", steps, limits.STEPS) for steps in self.steps),
            *(("size", side, limits.SIDE) for side in self.size or ()),
            ("frames", self.frames, limits.FRAMES),
            ("count", self.count, limits.COUNT),
            ("fps", self.fps, limits.FRAME_RATE),
        ]
        for setting, amount, limit in amounts:
            if amount is not None:
                limit.check(amount, flag_of(setting))
                if amount < 1:
                    raise ArgumentError(f"{flag_of(setting)} must be at least 1, not {amount}.")
        for seed in self.seeds:
            if not 0 <= seed < 2**64:
                raise ArgumentError(f"--seed must be from 0 to {2**64 - 1}, not {seed}.")
        for setting, numbers in ("guidance", self.guidances), *(("lora", scales) for scales in self.lora_scales):
            if not all(map(math.isfinite, numbers)):
                raise ArgumentError(f"The scale of {flag_of(setting)} must be a finite number.")
        for text in self.negative_prompts:
            limits.PROMPT_LENGTH.check(len(text), "--negative-prompt")
        self._check_sigmas()
        self._check_upscale()
        self.check_size()

    @cached_property
    def given(self) -> dict[str, Any]:
        """The settings of `ARGUMENT_NAMES` that are not left to the pipeline, each with its value or its values."""
        values = {
            "prompt": self.prompts or self.expects_prompt,
            "negative_prompt": self.negative_prompts,
            "image": self.images,
            "video": self.videos,
            "mask": self.masks,
            "guidance": self.guidances,
            "steps": self._steps,
            "frames": self.frames,
            "fps": self.fps,
            "count": self.count,
            "shift": self.sampling.shift,
        }
        return {setting: value for setting, value in values.items() if value}

    @property
    def names(self) -> Mapping[str, tuple[str, ...]]:
        """The arguments that each setting may go to."""
        is_for_adapter = self.model.ip_adapters and "ip_adapter_image" not in self.others
        return ARGUMENT_NAMES | {"image": ("ip_adapter_image",)} if is_for_adapter else ARGUMENT_NAMES

    @cached_property
    def choices(self) -> Choices:
        """The model, with the arguments that choose its pipeline."""
        others = [Argument((name,), value) for name, value in self.others.items()]
        settings = [Argument(self.names[setting], value) for setting, value in self.given.items()]
        return replace(self.model, arguments=[*others, *settings], upscales=self.upscale is not None)

    def check_size(self, takes_one_image: bool = False) -> None:
        """Refuse too many combinations without making them. Only the pipeline tells whether images count."""
        axes: list[Sized] = [self.prompts, self.negative_prompts, self.videos, self.masks, *self.lora_scales]
        axes += [self.steps, self.guidances, self.seeds, self.images if takes_one_image else ()]
        counts = [self.count, *map(self.others.get, ARGUMENT_NAMES["count"])]
        each = max((count for count in counts if isinstance(count, int)), default=1)
        limits.RESULTS.check(each * math.prod(len(axis) or 1 for axis in axes), "This run")

    def jobs(self, takes_one_image: bool) -> list[Job]:
        self.check_size(takes_one_image)
        images = [(image,) for image in self.images] if takes_one_image else [tuple(self.images)]
        combinations = product(
            _or_unset(self.negative_prompts),
            images or [()],
            _or_unset(self.videos),
            _or_unset(self.masks),
            product(*self.lora_scales),
            _or_unset(self._steps),
            _or_unset(self.guidances),
            self.seeds,
        )
        prompts = enumerate(_or_unset(self.prompts), 1)
        return [Job(*prompt, *rest) for prompt, rest in product(prompts, dict.fromkeys(combinations))]

    @property
    def _steps(self) -> Sequence[int]:
        return [len(self.sampling.sigmas)] if isinstance(self.sampling.sigmas, tuple) else self.steps

    def _check_sigmas(self) -> None:
        if self.sampling.sigmas is not None and (clash := self.others.keys() & {"sigmas", "timesteps"}):
            raise ArgumentError(f"--args sets {min(clash)!r}, and so does --sigmas. Keep one of them.")
        if self.steps and list(self.steps) != list(self._steps):
            raise ArgumentError(f"--sigmas lists {self._steps[0]:,} steps. Leave out --steps.")

    def _check_upscale(self) -> None:
        if self.upscale is None:
            if self.upscale_strength is not None:
                raise ArgumentError("--upscale-strength needs --upscale.")
            return
        if not 1 < self.upscale <= limits.UPSCALE_FACTOR:
            raise ArgumentError(f"--upscale must be above 1 and at most {limits.UPSCALE_FACTOR}, not {self.upscale}.")
        if self.upscale_strength is not None and not 0 < self.upscale_strength <= 1:
            raise ArgumentError(f"--upscale-strength must be above 0 and at most 1, not {self.upscale_strength}.")
        limits.SIDE.check(round(max(self.size or (0,)) * self.upscale), "The result of --upscale")


def flag_of(setting: str) -> str:
    """A setting's name in a message."""
    return f"--{setting.replace('_', '-')}"


def clean_prompt(text: str, source: str) -> str:
    """Files that were joined have marks in the middle, and text pasted from the web has no-break spaces."""
    limits.PROMPT_LENGTH.check(len(text), source)
    return unicodedata.normalize("NFC", text).replace("\ufeff", "").replace("\xa0", " ").strip()


def _or_unset(values: Sequence[T]) -> Sequence[T | None]:
    return values if values else (None,)
