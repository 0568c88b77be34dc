"""The decoders' rows of the benchmark of activations."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from torch import nn

from offload_disk.activations.autoencoders import method_for, predict
from offload_disk.activations.choosing import Room, choose
from offload_disk.activations.fakes import ACCELERATOR, HOST
from offload_disk.bench.activations import add_counted, measure_narrow
from offload_disk.bench.report import Report, progress

_ROOM = Room(4_500_000_000, 8_000_000_000)


class Decoder(NamedTuple):
    name: str
    cls: str
    config: dict[str, Any]
    latents: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16

    def build(self) -> Any:
        return nn.Module.to(getattr(diffusers, self.cls)(**self.config), self.dtype).eval()


_KL, _QWEN, _WAN, _LTX = (f"AutoencoderKL{name}" for name in ("", "QwenImage", "Wan", "LTX2Video"))
_FLUX = dict(
    down_block_types=("DownEncoderBlock2D",) * 4,
    up_block_types=("UpDecoderBlock2D",) * 4,
    block_out_channels=(128, 256, 512, 512),
    layers_per_block=2,
    latent_channels=16,
)
REAL_SIZES = (
    Decoder("FLUX's decoder, 2048x2048", _KL, _FLUX, (1, 16, 256, 256)),
    Decoder("Qwen-Image's decoder, 1328x1328", _QWEN, {}, (1, 16, 1, 166, 166)),
    Decoder("Wan's decoder, 1280x720x81", _WAN, {}, (1, 16, 21, 90, 160)),
    Decoder("Wan's decoder in fp32, 1280x720x81", _WAN, {}, (1, 16, 21, 90, 160), torch.float32),
    Decoder("LTX-2's decoder, 1280x704x241", _LTX, {}, (1, 128, 31, 22, 40)),
)
_NARROW_FLUX = _FLUX | dict(block_out_channels=(16, 32, 64, 64), norm_num_groups=8)
_NARROW_LTX = dict(
    block_out_channels=(8,) * 4, decoder_block_out_channels=(16, 32, 64), latent_channels=8, patch_size=1
)
NARROW = (
    Decoder("FLUX's decoder", _KL, _NARROW_FLUX, (1, 16, 128, 128), torch.float32),
    Decoder("Wan's decoder", _WAN, dict(base_dim=8), (1, 16, 3, 48, 80), torch.float32),
    Decoder("LTX-2's decoder", _LTX, _NARROW_LTX, (1, 8, 9, 22, 30), torch.float32),
)


def count_real_decoders(report: Report, small: bool) -> None:
    for case in REAL_SIZES[:1] if small else REAL_SIZES:
        progress(f"counting {case.name}")
        with torch.device("meta"):
            model, args = case.build(), (torch.empty(case.latents, dtype=case.dtype),)
        method = method_for(model, "decode", ACCELERATOR)
        every_frame = method._replace(predict=partial(predict, model, "decode", every_frame=True))
        choice = choose(every_frame, args, {}, _ROOM)
        add_counted(report, case.name, choice, choice.peak.flops if choice.peak else 0, _ROOM.device)


def run_narrow_decoders(report: Report, small: bool, scratch: Path, repeats: int) -> None:
    """In fp32 on the CPU, whole and then within two thirds of the whole call's peak."""
    for case in () if small else NARROW:
        progress(f"running a narrow {case.name}")
        torch.manual_seed(0)
        model, latents = case.build(), torch.randn(case.latents)
        method = method_for(model, "decode", HOST)
        budget = method.predict((latents,), {}, None).device * 2 // 3
        choice = choose(method, (latents,), {}, Room(budget, 0))
        measure_narrow(report, case.name, model, partial(_decode, model, latents), choice, budget, scratch, repeats)


def _decode(model: Any, latents: torch.Tensor) -> Any:
    """Offloading wraps the method, so it is looked up at each call."""
    return model.decode(latents)
