"""The models of every benchmark and GPU check: how each is loaded and called. Their configs are in models.json."""

import inspect
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib import resources
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch

CONFIGS = json.loads(resources.files(__package__).joinpath("models.json").read_text())
Noise = Callable[..., torch.Tensor]  # makes a tensor of the given lengths


class Job(NamedTuple):
    """What a model is asked for. Equal jobs have equal inputs in every process, and other jobs have others."""

    tokens: int  # of the image
    seed: int = 0
    guided: bool = False
    calls: int = 1  # each with a seed of its own
    prompt: int | None = None  # the seed whose text is taken, if not its own


class Blueprint(NamedTuple):
    name: str
    class_path: str
    config: dict[str, Any]
    dtype: torch.dtype

    @property
    def of_transformers(self) -> bool:
        return self.class_path.startswith("transformers:")

    def build_empty(self) -> Any:
        model_class = resolve_name(self.class_path)
        with torch.device("meta"):
            if self.of_transformers:
                return model_class(model_class.config_class(**self.config)).to(self.dtype)
            return torch.nn.Module.to(model_class(**self.config), self.dtype)


@dataclass(frozen=True)
class Model(ABC):
    name: str  # in models.json
    small: bool = False
    dtype: torch.dtype = torch.float32
    text_tokens: int = 16
    changes: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # to the configs, by component

    @cached_property
    def components(self) -> list[Blueprint]:
        found = []
        for name, entry in CONFIGS[self.name].items():
            config = entry["config"] | self.changes.get(name, {}) | (entry["small"] if self.small else {})
            found.append(Blueprint(name, entry["class"], config, self.dtype))
        return found

    def load(self, checkpoint: Path, **options: Any) -> dict[str, Any]:
        return {
            name: resolve_name(class_path).from_pretrained(checkpoint / name, **{"dtype": dtype} | options)
            for name, class_path, _, dtype in self.components
        }

    def assemble(self, modules: dict[str, Any]) -> Any:
        """What a user would call and offload: the module itself, or a pipeline."""
        [module] = modules.values()
        return module

    def uses(self, component: str) -> int:
        """How often one call runs this component."""
        return 1

    def fit(self, tokens: int) -> int:
        """The nearest number of image tokens that the model takes."""
        return tokens

    def calls(self, target: Any, job: Job, device: torch.device) -> list[dict[str, Any]]:
        seeds = range(job.seed, job.seed + 1000 * job.calls, 1000)
        return [self._arguments(target, job._replace(seed=seed), device) for seed in seeds]

    @abstractmethod
    def _arguments(self, target: Any, job: Job, device: torch.device) -> dict[str, Any]: ...

    def _noise(self, job: Job, device: torch.device) -> Noise:
        generator = torch.Generator().manual_seed(1_000_003 * job.tokens + job.seed)
        return lambda *shape: torch.randn(shape, generator=generator).to(device, self.dtype)


def flux_inputs(config: Any, noise: Noise, tokens: int, text_tokens: int) -> dict[str, Any]:
    return {
        "hidden_states": noise(1, tokens, config.in_channels),
        "encoder_hidden_states": noise(1, text_tokens, config.joint_attention_dim),
        "pooled_projections": noise(1, config.pooled_projection_dim),
        "timestep": noise(1).sigmoid(),
        "img_ids": noise(tokens, 3),
        "txt_ids": noise(text_tokens, 3),
    }


class Flux(Model):
    def _arguments(self, target: Any, job: Job, device: torch.device) -> dict[str, Any]:
        return flux_inputs(target.config, self._noise(job, device), job.tokens, self.text_tokens)


class UNet(Model):
    """SDXL's blocks and its 1,680 tensors, at half the width. A token is a latent pixel."""

    def fit(self, tokens: int) -> int:
        return (4 * max(1, round(math.sqrt(tokens) / 4))) ** 2  # it is halved twice

    def _arguments(self, target: Any, job: Job, device: torch.device) -> dict[str, Any]:
        config, noise, side = target.config, self._noise(job, device), math.isqrt(job.tokens)
        pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        return {
            "sample": noise(1, config.in_channels, side, side),
            "timestep": 1000 * noise(1).sigmoid(),
            "encoder_hidden_states": noise(1, self.text_tokens, config.cross_attention_dim),
            "added_cond_kwargs": {"text_embeds": noise(1, pooled), "time_ids": noise(1, 6)},
        }


@dataclass(frozen=True, kw_only=True)
class Pipeline(Model):
    """A call is a whole generation, and a token is 16 by 16 pixels. A denoiser alone turns embeddings into latents."""

    pipeline: str
    scheduler: str = "FlowMatchEulerDiscreteScheduler"
    text_tokens: int = 2  # few, so that reading binds a generation even on a CPU
    steps: int = 20
    frames: int = 1

    def assemble(self, modules: dict[str, Any]) -> Any:
        import diffusers
        from transformers import ByT5Tokenizer  # the one tokenizer that needs no vocabulary file

        cls = getattr(diffusers, self.pipeline)
        parts = dict.fromkeys(p.name for p in inspect.signature(cls).parameters.values() if p.default is p.empty)
        for name in modules.keys() & {"text_encoder", "text_encoder_2"}:
            parts[name.replace("text_encoder", "tokenizer")] = ByT5Tokenizer(model_max_length=77)
        pipeline = cls(**parts | modules | {"scheduler": getattr(diffusers, self.scheduler)()})
        pipeline.set_progress_bar_config(disable=True)
        if hasattr(pipeline, "prompt_template_encode"):
            # Qwen-Image's template has 34 of its own tokens, which it drops after encoding, and over 200 of these.
            pipeline.prompt_template_encode = "." * pipeline.prompt_template_encode_start_idx + "{}"
        return pipeline

    def uses(self, component: str) -> int:
        return self.steps if component == "transformer" else 1

    def fit(self, tokens: int) -> int:
        return round(math.sqrt(tokens)) ** 2

    def _arguments(self, target: Any, job: Job, device: torch.device) -> dict[str, Any]:
        """Each pipeline takes those that it knows."""
        known, pixels = inspect.signature(target).parameters, 16 * math.isqrt(job.tokens)
        offered: dict[str, Any] = {
            "num_inference_steps": self.steps,
            "height": pixels,
            "width": pixels,
            "num_frames": self.frames,
            "true_cfg_scale" if "true_cfg_scale" in known else "guidance_scale": 4.0 if job.guided else 1.0,
            "max_sequence_length": self.text_tokens,
            "generator": torch.Generator().manual_seed(job.seed),
            "clean_caption": False,
            "use_resolution_binning": False,
            "output_type": "latent" if target.vae is None else "pt",
        }
        if "steps_offset" in target.scheduler.config:  # the last timestep; the others are whole strides above it
            target.scheduler.register_to_config(steps_offset=job.seed % (1000 // self.steps))
        prompt = job.seed if job.prompt is None else job.prompt
        config, noise = target.transformer.config, self._noise(job._replace(seed=prompt), device)
        for sign, text in [("", f"{prompt} boats"), ("negative_", "blurred")][: 1 + job.guided]:
            if target.text_encoder is not None:
                offered[f"{sign}prompt"] = text
                continue
            width = config.get("joint_attention_dim") or config.text_dim
            offered[f"{sign}prompt_embeds"] = noise(1, self.text_tokens, width)
            offered[f"{sign}pooled_prompt_embeds"] = noise(1, config.get("pooled_projection_dim", 0))
            offered[f"{sign}prompt_embeds_mask"] = torch.ones(1, self.text_tokens, dtype=torch.long, device=device)
        return {name: value for name, value in offered.items() if name in known}


MODELS: dict[str, Model] = {
    "flux": Flux("flux"),
    "flux-bf16": Flux("flux", dtype=torch.bfloat16),
    "unet": UNet("unet"),
    "pipeline": Pipeline("pixart", pipeline="PixArtSigmaPipeline", scheduler="DDIMScheduler", text_tokens=16, steps=3),
    "flux-denoiser": Pipeline("flux-denoiser", pipeline="FluxPipeline"),
    "wan-denoiser": Pipeline("wan-denoiser", pipeline="WanPipeline"),
    "qwen-image-denoiser": Pipeline("qwen-image-denoiser", pipeline="QwenImagePipeline"),
    "qwen-image": Pipeline("qwen-image", pipeline="QwenImagePipeline", dtype=torch.bfloat16),
}
