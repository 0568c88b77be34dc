"""The sampling rates at which a pipeline hears and speaks. diffusers has no one place for them."""

from collections.abc import Mapping
from typing import Any

import torch

from offload_disk.errors import OffloadError
from offload_disk.generation.sounds import Sound, sounds_in
from offload_disk.recipes.interfaces import Interface

_RATES = ("output_sampling_rate", "sampling_rate", "sample_rate")


def output_rate(pipe: Any) -> int:
    """That of the last model that makes the sound."""
    return _rate(pipe, _configs(pipe, "vocoder", "audio_vae", "sound_tokenizer", "vae", "unet"))


def as_inputs(keywords: Mapping[str, Any], pipe: Any, interface: Interface) -> dict[str, Any]:
    """Those arguments that are sound, as tensors, each with its rate if the pipeline asks for that."""
    inputs: dict[str, Any] = {}
    for name, value in keywords.items():
        if sounds := [_fitted(sound, pipe) for sound in sounds_in(value)]:
            first, rate = sounds[0]
            takes_batch = not interface.is_modular and first.dim() > 1
            inputs[name] = (
                [each for each, _ in sounds] if isinstance(value, list) else first[None] if takes_batch else first
            )
            stem = name.removesuffix("_waveforms")
            if rate_name := interface.name_for([f"{stem}_sampling_rate", f"{stem}_sample_rates"]):
                inputs[rate_name] = rate
    return inputs


def _fitted(sound: Sound, pipe: Any) -> tuple[torch.Tensor, int]:
    """The samples as the pipeline's autoencoder or, without one for sound, its speech encoder takes them."""
    configs = [config for config in _configs(pipe, "audio_vae", "vae") if any(hasattr(config, key) for key in _RATES)]
    if not configs:
        rate = _rate(pipe, [getattr(each, "feature_extractor", each) for each in pipe.components.values()])
        return torch.from_numpy(sound.converted(rate, 1).samples[0]), rate
    rate, channels = _rate(pipe, configs), getattr(configs[0], "audio_channels", len(sound.samples))
    return torch.from_numpy(sound.converted(rate, channels).samples), rate


def _configs(pipe: Any, *names: str) -> list[Any]:
    return [component.config for name in names if (component := getattr(pipe, name, None)) is not None]


def _rate(pipe: Any, holders: list[Any]) -> int:
    rates = (getattr(holder, key, None) for holder in holders for key in _RATES)
    if (rate := next(filter(None, rates), None)) is None:
        raise OffloadError(f"No config of this {type(pipe).__name__} tells the sampling rate of its sound.")
    return int(rate)
