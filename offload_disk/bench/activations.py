"""The peaks of activations: counted on fake tensors at real sizes, and measured on narrow models that really run."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import nn

from offload_disk.activations.choosing import Choice, Room, choose
from offload_disk.activations.fakes import ACCELERATOR, HOST
from offload_disk.activations.tokens import prediction
from offload_disk.api import enable_group_offload
from offload_disk.bench.report import Report, Samples, progress
from offload_disk.io import peak_memory
from offload_disk.io.platform.pages import trim_heap

_MOST_RAM = 8_000_000_000
_MORE_ARITHMETIC, _MORE_TIME, _OFF_BY = 1.03, 1.10, 1.10

Empty = Callable[..., torch.Tensor]
"""Makes a tensor of the given lengths."""


def wan_inputs(config: Any, frames: int, rows: int, columns: int, make: Empty, per_token: bool = False) -> Any:
    """For so many tokens along each axis."""
    return dict(
        hidden_states=make(1, config.in_channels, frames, 2 * rows, 2 * columns),
        timestep=make(1, frames * rows * columns) if per_token else make(1),
        encoder_hidden_states=make(1, 512, config.text_dim),
    )


def minimax_h3_inputs(config: Any, tokens: int, make: Empty) -> Any:
    video, audio, text = torch.arange(tokens + 16).split([tokens, 8, 8])
    return dict(
        hidden_states=make(1, tokens, 4 * config.in_channels),
        audio_hidden_states=make(1, 8, config.audio_in_channels),
        encoder_hidden_states=make(1, 8, config.text_dim),
        timestep=make(2),
        timestep_indices=torch.zeros(tokens + 16, dtype=torch.long),
        token_tags=torch.zeros(tokens + 16, dtype=torch.long),
        position_ids=make(tokens + 16, 3),
        video_indices=video,
        audio_indices=audio,
        text_indices=text,
    )


def ltx_2_inputs(config: Any, frames: int, rows: int, columns: int, make: Empty) -> Any:
    return dict(
        hidden_states=make(1, frames * rows * columns, config.in_channels),
        audio_hidden_states=make(1, 251, config.audio_in_channels),
        encoder_hidden_states=make(1, 1024, config.caption_channels),
        audio_encoder_hidden_states=make(1, 1024, config.caption_channels),
        timestep=make(1),
        num_frames=frames,
        height=rows,
        width=columns,
        audio_num_frames=251,
    )


def flux_inputs(config: Any, tokens: int, make: Empty) -> Any:
    return dict(
        hidden_states=make(1, tokens, config.in_channels),
        encoder_hidden_states=make(1, 512, config.joint_attention_dim),
        pooled_projections=make(1, config.pooled_projection_dim),
        timestep=make(1),
        img_ids=make(tokens, 3),
        txt_ids=make(512, 3),
    )


@dataclass(frozen=True)
class Denoiser:
    name: str
    cls: str
    config: dict[str, Any]
    inputs: Callable[..., dict[str, Any]]
    sizes: tuple[int, ...]
    target: float = 0

    def build(self, **changes: Any) -> Any:
        return getattr(diffusers, self.cls)(**self.config | changes).eval()

    def with_sizes(self, *sizes: int) -> "Denoiser":
        return replace(self, sizes=sizes)

    def arguments(self, model: Any, make: Empty) -> dict[str, Any]:
        return self.inputs(model.config, *self.sizes, make)


_WAN, _H3, _FLUX = "WanTransformer3DModel", "MiniMaxH3Transformer3DModel", "FluxTransformer2DModel"
_WAN_5B = dict(num_layers=30, num_attention_heads=24, ffn_dim=14336, in_channels=48, out_channels=48)
REAL_SIZES = (
    Denoiser("Wan 14B, 1280x720x81", _WAN, {}, wan_inputs, (21, 45, 80), 3.0e9),
    Denoiser("Wan 2.2 5B, 1280x704x121", _WAN, _WAN_5B, partial(wan_inputs, per_token=True), (31, 22, 40), 2.0e9),
    Denoiser("MiniMax-H3, 38,000 tokens", _H3, {}, minimax_h3_inputs, (38_184,), 2.4e9),
    Denoiser("MiniMax-H3, 75,000 tokens", _H3, {}, minimax_h3_inputs, (75_336,), 4.5e9),
    Denoiser("LTX-2, 1280x704x241", "LTX2VideoTransformer3DModel", {}, ltx_2_inputs, (31, 22, 40), 4.5e9),
)
_NARROW_H3 = dict(num_layers=1, num_refiner_layers=1, num_attention_heads=3, hidden_size=288, ffn_dim=768)
NARROW = (
    Denoiser(
        "Wan", _WAN, dict(num_layers=1, num_attention_heads=3, ffn_dim=1024, text_dim=64), wan_inputs, (12, 32, 32)
    ),
    Denoiser(
        "FLUX",
        _FLUX,
        dict(num_layers=1, num_single_layers=1, num_attention_heads=2, joint_attention_dim=64),
        flux_inputs,
        (12_288,),
    ),
    Denoiser(
        "MiniMax-H3",
        _H3,
        _NARROW_H3 | dict(text_dim=64, time_embed_hidden_dim=64, time_embed_dim=64),
        minimax_h3_inputs,
        (12_288,),
    ),
)


def count_real_sizes(report: Report, small: bool) -> None:
    """One pass in bf16, without a step cache, with the target as `max_activation_memory`."""
    for case in REAL_SIZES[:1] if small else REAL_SIZES:
        progress(f"counting {case.name}")
        with torch.device("meta"):
            model = nn.Module.to(case.build(), torch.bfloat16)
        inputs = case.arguments(model, lambda *shape: torch.empty(shape, dtype=torch.bfloat16, device="meta"))
        choice = choose(prediction.method_for(model, ACCELERATOR), (), inputs, Room(int(case.target), _MOST_RAM))
        flops = prediction.predict(model, (), inputs, choice.chunks, every_chunk=True).flops
        add_counted(report, case.name, choice, flops, case.target)


def add_counted(report: Report, name: str, choice: Choice, flops: int, target: float) -> None:
    assert choice.plain and choice.peak, choice.why_unknown
    report.tables.setdefault("counted at real sizes", []).append(
        {
            "call": name,
            "whole_bytes": choice.plain.device,
            "chunks": str(choice.chunks or "none"),
            "chunked_bytes": choice.peak.device,
            "in_RAM_bytes": choice.peak.host,
            "arithmetic_ratio": flops / choice.plain.flops,
        }
    )
    report.at_most(name, choice.peak.device, target, "bytes")
    report.at_most(f"{name}: in RAM", choice.peak.host, _MOST_RAM, "bytes")
    report.at_most(f"{name}: arithmetic", flops / choice.plain.flops, _MORE_ARITHMETIC)


def run_narrow_models(report: Report, small: bool, scratch: Path, repeats: int) -> None:
    """12,288 tokens in fp32 on the CPU, whole and then within half of the whole call's peak."""
    for case in [NARROW[0].with_sizes(2, 32, 32)] if small else NARROW:
        progress(f"running a narrow {case.name}")
        torch.manual_seed(0)
        model = case.build()
        inputs = case.arguments(model, lambda *shape: torch.rand(shape))
        budget = prediction.predict(model, (), inputs, device=HOST).device // 2
        choice = choose(prediction.method_for(model, HOST), (), inputs, Room(budget, 0))
        measure_narrow(report, case.name, model, partial(model, **inputs), choice, budget, scratch, repeats)


def measure_narrow(
    report: Report,
    name: str,
    model: nn.Module,
    call: Callable[[], Any],
    choice: Choice,
    budget: int,
    scratch: Path,
    repeats: int,
) -> None:
    assert choice.plain and choice.peak, choice.why_unknown
    peaks, seconds = {}, {}
    for limit in (None, budget):
        offload = enable_group_offload(model, "cpu", offload_to_disk_path=scratch, max_activation_memory=limit)
        _measure(call)  # It predicts, fills the slots and loads the kernels.
        samples = [_measure(call) for _ in range(repeats)]
        peaks[limit], seconds[limit] = max(peak for peak, _ in samples), Samples([each for _, each in samples])
    offload.close()
    report.tables.setdefault("narrow models on the CPU", []).append(
        {
            "model": name,
            "whole_bytes": peaks[None],
            "predicted_whole_bytes": choice.plain.device,
            "budget_bytes": budget,
            "chunked_bytes": peaks[budget],
            "predicted_chunked_bytes": choice.peak.device,
            "whole_seconds": seconds[None],
            "chunked_seconds": seconds[budget],
        }
    )
    report.at_most(f"narrow {name}: the process's peak over the budget", peaks[budget] / budget, _OFF_BY)
    report.at_most(
        f"narrow {name}: the prediction's error", abs(peaks[budget] / choice.peak.device - 1), _OFF_BY - 1, "share"
    )
    report.at_most(f"narrow {name}: time", seconds[budget].median / seconds[None].median, _MORE_TIME)


def _measure(call: Callable[[], Any]) -> tuple[int, float]:
    """How far the process's resident memory grows during the call, and the processor's time."""
    gc.collect()
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from what the process holds now.
    before, started = peak_memory(), time.process_time()
    with torch.no_grad():
        call()
    return peak_memory() - before, time.process_time() - started
