"""From the flags to a request."""

from dataclasses import replace

from offload_disk.cli import spellings
from offload_disk.cli.options import GenerationFlags, ModelFlags, OutputFlags
from offload_disk.cli.prompts import read_prompts
from offload_disk.errors import ArgumentError
from offload_disk.generation.acceleration import Acceleration
from offload_disk.generation.request import Request, clean_prompt
from offload_disk.generation.samplers import Sampling
from offload_disk.recipes.choices import Choices

_NONE = "none"  # as a component's source


def read_request(
    model: str, flags: GenerationFlags, output: OutputFlags, model_flags: ModelFlags, assume_prompt: bool = False
) -> Request:
    if flags.prompt and flags.prompts:
        raise ArgumentError("Give either --prompt or --prompts.")
    suggested_pipeline, tentative = None, tuple[str, ...]()
    if flags.like is not None:
        from offload_disk.cli.like import Flags, like_the_file  # which imports the readers of media

        completed = like_the_file(model, Flags(flags, output, model_flags))
        flags, output, model_flags, suggested_pipeline, tentative = completed
    elif flags.without:
        raise ArgumentError("--without needs --like.")
    loras = [spellings.parse_scaled(text, "--lora") for text in model_flags.lora or ()]
    ip_adapters = [spellings.parse_scaled(text, "--ip-adapter") for text in model_flags.ip_adapter or ()]
    if any(len(scales) > 1 for _, scales in ip_adapters):
        raise ArgumentError("--ip-adapter takes one scale.")
    choices = _choices(model, model_flags, [source for source, _ in loras], [source for source, _ in ip_adapters])
    return Request(
        replace(choices, suggested_pipeline=suggested_pipeline),
        prompts=[clean_prompt(text, "--prompt") for text in flags.prompt or ()] or read_prompts(flags.prompts or ()),
        negative_prompts=flags.negative_prompt or (),
        images=flags.image or (),
        videos=flags.video or (),
        masks=flags.mask or (),
        lora_scales=[scales for _, scales in loras],
        steps=() if flags.steps is None else spellings.parse_steps(flags.steps),
        guidances=() if flags.guidance is None else spellings.parse_guidance(flags.guidance),
        seeds=(0,) if flags.seed is None else spellings.parse_seeds(flags.seed),
        size=spellings.parse_pixels(flags.size),
        frames=flags.frames,
        fps=output.fps,
        count=flags.count,
        others=spellings.parse_others(flags.args),
        ip_adapter_scales=[scales[0] for _, scales in ip_adapters],
        vae_tiling=flags.vae_tiling,
        sampling=Sampling().changed(flags.scheduler, flags.sigmas, flags.shift, flags.prediction),
        literal_prompts=flags.literal_prompts,
        upscale=flags.upscale,
        upscale_strength=flags.upscale_strength,
        is_grid=output.grid,
        tentative=tentative,
        acceleration=Acceleration(model_flags.attention, model_flags.cache, model_flags.compile),
        together=spellings.parse_together(flags.together),
        expects_prompt=assume_prompt,
    )


def _choices(model: str, flags: ModelFlags, loras: list[str], ip_adapters: list[str]) -> Choices:
    components = [
        *map(spellings.parse_named, flags.denoiser or ()),
        *map(spellings.parse_component, flags.component or ()),
    ]
    return Choices(
        model,
        revision=flags.revision,
        variant=flags.variant,
        dtypes=spellings.parse_dtypes(flags.dtype),
        fp8=flags.fp8,
        configs=[spellings.parse_named(text) for text in flags.config or ()],
        components=[each for each in components if each.name is None or each.source != _NONE],
        left_out=[each.name for each in components if each.name and each.source == _NONE],
        pipeline=flags.pipeline,
        loras=list(map(spellings.parse_named, loras)),
        ip_adapters=ip_adapters,
        embeddings=[spellings.parse_named(text, r"[^=/\\]+") for text in flags.textual_inversion or ()],
    )
