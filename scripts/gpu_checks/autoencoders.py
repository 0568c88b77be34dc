"""Decoders of real size in strips, beside their plain selves: memory, time and bits."""

import time
from typing import Any

import diffusers
import torch

from scripts.gpu_checks.trial import Trial

_FLUX = dict(down_block_types=("DownEncoderBlock2D",) * 4, up_block_types=("UpDecoderBlock2D",) * 4, layers_per_block=2)
# Name: the class, and then its config and the latents' shape, for a GPU and for a rehearsal.
_DECODERS: dict[str, tuple[Any, ...]] = {
    "FLUX, 2048x2048": (
        diffusers.AutoencoderKL,
        (_FLUX | dict(block_out_channels=(128, 256, 512, 512), latent_channels=16), (1, 16, 256, 256)),
        (_FLUX | dict(block_out_channels=(8, 8, 8, 8), norm_num_groups=2), (1, 4, 4, 4)),
    ),
    "Wan, 1280x720x17": (
        diffusers.AutoencoderKLWan,
        ({}, (1, 16, 5, 90, 160)),
        (dict(base_dim=4, dim_mult=[1] * 4, num_res_blocks=1), (1, 16, 2, 4, 4)),
    ),
}
_MOST_DIFFERENCE = 0.05  # of the largest value. In bf16, each layer may round differently for another shape.


def decoders(trial: Trial) -> None:
    budget = 4_500_000_000 if trial.on_gpu else 30_000
    for what, (cls, real, tiny) in _DECODERS.items():
        config, shape = real if trial.on_gpu else tiny
        torch.manual_seed(0)
        model = torch.nn.Module.to(cls(**config), trial.dtype).eval()
        latents, figures = torch.randn(shape).to(trial.device, trial.dtype), trial.figures.setdefault(what, {})
        with trial.offloaded(model, max_activation_memory=budget) as offload:
            actual = _decode(trial, model, latents, figures.setdefault("strips", {}))
            assert offload.stats().chunked_calls, f"{what}: nothing was computed in strips"
        assert figures["strips"].get("peak", 0) <= budget * 1.1, f"{what}: the budget was exceeded"
        torch.manual_seed(0)
        plain = trial.place(torch.nn.Module.to(cls(**config), trial.dtype).eval())
        try:
            expected = _decode(trial, plain, latents, figures.setdefault("plain", {}))
        except torch.OutOfMemoryError:
            figures["plain"] = "does not fit"
            continue
        figures["same bits"] = torch.equal(actual, expected)
        figures["difference"] = difference = ((actual - expected).abs().max() / expected.abs().max()).item()
        assert difference <= _MOST_DIFFERENCE, f"{what}: off by {difference:.3g} of the largest value"


def _decode(trial: Trial, model: Any, latents: torch.Tensor, figures: dict[str, Any]) -> torch.Tensor:
    """The second of two decodes is measured, so that neither the prediction nor the choice of kernels is."""
    with torch.no_grad():
        model.decode(latents)
        trial.synchronize()
        if trial.on_gpu:
            torch.cuda.reset_peak_memory_stats(trial.device)
        start = time.perf_counter()
        result = model.decode(latents).sample
        trial.synchronize()
    figures["seconds"] = round(time.perf_counter() - start, 2)
    if trial.on_gpu:
        figures["peak"] = torch.cuda.max_memory_allocated(trial.device) - torch.cuda.memory_allocated(trial.device)
        figures["peak"] += result.nbytes
    return result.float().cpu()
