"""Calls with large activations: of denoisers and decoders, at real sizes and in narrow models that a CPU can run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import diffusers
import torch

from offload_disk.activations import autoencoders
from offload_disk.activations.choosing import Method
from offload_disk.activations.tokens import prediction
from offload_disk.bench.models import CONFIGS, Noise, flux_inputs


@dataclass(frozen=True)
class Call:
    name: str
    cls: str
    config: dict[str, Any]
    inputs: Callable[..., dict[str, Any]]  # from the model's config, a source of noise and the sizes
    sizes: tuple[int, ...]
    budget: int = 4_500_000_000  # for the activations at a real size
    dtype: torch.dtype = torch.bfloat16

    @property
    def decodes(self) -> bool:
        return self.inputs is _latents

    def build(self) -> Any:
        return torch.nn.Module.to(getattr(diffusers, self.cls)(**self.config), self.dtype).eval()

    def arguments(self, model: Any) -> dict[str, Any]:
        """They are drawn from the global generator, on the default device."""
        return self.inputs(model.config, lambda *shape: torch.randn(shape, dtype=self.dtype), *self.sizes)

    def method(self, model: Any, device: torch.device, exact: bool = False) -> Method:
        """How offloading would chunk it. An `exact` prediction follows every frame or chunk, to count operations."""
        if self.decodes:
            method, options = autoencoders.method_for(model, "decode", device), {"every_frame": exact}
        else:
            method, options = prediction.method_for(model, device), {"every_chunk": exact}
        return method._replace(predict=partial(method.predict, **options))


def _wan_inputs(config: Any, noise: Noise, frames: int, rows: int, columns: int, per_token: bool = False) -> Any:
    return dict(
        hidden_states=noise(1, config.in_channels, frames, 2 * rows, 2 * columns),
        timestep=noise(1, frames * rows * columns) if per_token else noise(1),
        encoder_hidden_states=noise(1, 512, config.text_dim),
    )


def _h3_inputs(config: Any, noise: Noise, tokens: int) -> Any:
    video, audio, text = torch.arange(tokens + 16).split([tokens, 8, 8])
    return dict(
        hidden_states=noise(1, tokens, 4 * config.in_channels),
        audio_hidden_states=noise(1, 8, config.audio_in_channels),
        encoder_hidden_states=noise(1, 8, config.text_dim),
        timestep=noise(2),
        timestep_indices=torch.zeros(tokens + 16, dtype=torch.long),
        token_tags=torch.zeros(tokens + 16, dtype=torch.long),
        position_ids=noise(tokens + 16, 3),
        video_indices=video,
        audio_indices=audio,
        text_indices=text,
    )


def _ltx_inputs(config: Any, noise: Noise, frames: int, rows: int, columns: int) -> Any:
    return dict(
        hidden_states=noise(1, frames * rows * columns, config.in_channels),
        audio_hidden_states=noise(1, 251, config.audio_in_channels),
        encoder_hidden_states=noise(1, 1024, config.caption_channels),
        audio_encoder_hidden_states=noise(1, 1024, config.caption_channels),
        timestep=noise(1),
        num_frames=frames,
        height=rows,
        width=columns,
        audio_num_frames=251,
    )


def _latents(config: Any, noise: Noise, *shape: int) -> Any:
    return dict(z=noise(1, *shape))


_WAN, _H3, _FLUX = "WanTransformer3DModel", "MiniMaxH3Transformer3DModel", "FluxTransformer2DModel"
_FLUX_VAE, _WAN_VAE, _LTX_VAE = "AutoencoderKL", "AutoencoderKLWan", "AutoencoderKLLTX2Video"
_FLUX_VAE_CONFIG = CONFIGS["real-flux"]["vae"]["config"]
_WAN_5B = dict(num_layers=30, num_attention_heads=24, ffn_dim=14336, in_channels=48, out_channels=48)
REAL_DENOISERS = (
    Call("Wan 14B, 1280x720x81", _WAN, {}, _wan_inputs, (21, 45, 80), 3_000_000_000),
    Call("Wan 2.2 5B, 1280x704x121", _WAN, _WAN_5B, partial(_wan_inputs, per_token=True), (31, 22, 40), 2_000_000_000),
    Call("MiniMax-H3, 38,000 tokens", _H3, {}, _h3_inputs, (38_184,), 2_400_000_000),
    Call("MiniMax-H3, 75,000 tokens", _H3, {}, _h3_inputs, (75_336,)),
    Call("LTX-2, 1280x704x241", "LTX2VideoTransformer3DModel", {}, _ltx_inputs, (31, 22, 40)),
)
REAL_DECODERS = (
    Call("FLUX's decoder, 2048x2048", _FLUX_VAE, _FLUX_VAE_CONFIG, _latents, (16, 256, 256)),
    Call("Qwen-Image's decoder, 1328x1328", "AutoencoderKLQwenImage", {}, _latents, (16, 1, 166, 166)),
    Call("Wan's decoder, 1280x720x81", _WAN_VAE, {}, _latents, (16, 21, 90, 160)),
    Call("Wan's decoder in fp32, 1280x720x81", _WAN_VAE, {}, _latents, (16, 21, 90, 160), dtype=torch.float32),
    Call("LTX-2's decoder, 1280x704x241", _LTX_VAE, {}, _latents, (128, 31, 22, 40)),
)

_NARROW_WAN = dict(num_layers=1, num_attention_heads=3, ffn_dim=1024, text_dim=64)
_NARROW_FLUX = dict(num_layers=1, num_single_layers=1, num_attention_heads=2, joint_attention_dim=64)
_NARROW_H3 = _NARROW_WAN | dict(
    num_refiner_layers=1, hidden_size=288, ffn_dim=768, time_embed_hidden_dim=64, time_embed_dim=64
)
_NARROW_FLUX_VAE = _FLUX_VAE_CONFIG | dict(block_out_channels=(16, 32, 64, 64), norm_num_groups=8)
_NARROW_LTX_VAE = dict(
    block_out_channels=(8,) * 4, decoder_block_out_channels=(16, 32, 64), latent_channels=8, patch_size=1
)
_in_fp32 = partial(Call, dtype=torch.float32)
NARROW = (
    _in_fp32("Wan", _WAN, _NARROW_WAN, _wan_inputs, (12, 32, 32)),
    _in_fp32("FLUX", _FLUX, _NARROW_FLUX, flux_inputs, (12_288, 512)),
    _in_fp32("MiniMax-H3", _H3, _NARROW_H3, _h3_inputs, (12_288,)),
    _in_fp32("FLUX's decoder", _FLUX_VAE, _NARROW_FLUX_VAE, _latents, (16, 128, 128)),
    _in_fp32("Wan's decoder", _WAN_VAE, dict(base_dim=8), _latents, (16, 3, 48, 80)),
    _in_fp32("LTX-2's decoder", _LTX_VAE, _NARROW_LTX_VAE, _latents, (8, 9, 22, 30)),
)
