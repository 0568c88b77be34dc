"""What a check is given, and how it ends: it returns to pass, raises `Skipped`, or raises anything else to fail."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

import offload_disk
from offload_disk.bench.checkpoint import provide_checkpoint
from offload_disk.bench.models import MODELS, Model
from offload_disk.bench.modes import RESIDENT
from offload_disk.bench.runner import Mode, Runner, Setup

FLUX_HEADS = 24


class Skipped(Exception):
    """This machine lacks what the check needs."""


@dataclass(frozen=True)
class Trial:
    device: torch.device
    kept: Path  # for checkpoints, which several checks use
    scratch: Path  # removed after the check
    dtype: torch.dtype = torch.bfloat16
    figures: dict[str, Any] = field(default_factory=dict)  # they reach the report also if the check fails

    @property
    def on_gpu(self) -> bool:
        """Otherwise this is a rehearsal, with tiny models."""
        return self.device.type == "cuda"

    def need_gpu(self) -> None:
        if not self.on_gpu:
            raise Skipped("needs a GPU")

    def setup(self, model: Model) -> Setup:
        model = replace(model, small=not self.on_gpu, dtype=self.dtype)
        return Setup(model, self.device, provide_checkpoint(model, self.kept), self.scratch)

    def flux(self, heads: int = FLUX_HEADS, units: int = 1, name: str = "flux") -> Setup:
        """A unit is one double block and four single ones: 1.8 GB at FLUX's width."""
        units, text_tokens = (units, 128) if self.on_gpu else (1, 4)
        config = dict(num_attention_heads=heads, num_layers=units, num_single_layers=4 * units)
        return self.setup(replace(MODELS[name], text_tokens=text_tokens, changes={"transformer": config}))

    def load(self, setup: Setup, mode: Mode = RESIDENT) -> Runner:
        """It is neither placed nor offloaded yet."""
        runner = Runner(setup, mode, self.scratch)
        runner.load()
        return runner

    def place(self, model: Any) -> Any:
        """Make `model` the plain model that outputs are compared with."""
        return model.to(self.device)

    @contextmanager
    def offloaded(self, target: Any, **options: Any) -> Iterator[offload_disk.Offload]:
        """Every group streams from the disk, unless `options` say otherwise."""
        options = {"offload_to_disk_path": self.scratch, "persistence_threshold": 0, **options}
        with closing(offload_disk.enable_group_offload(target, self.device, **options)) as offload:
            try:
                yield offload
                assert offload.stats().bytes_read, "nothing was read"
            finally:
                if fallbacks := offload.stats().fallbacks:
                    self.figures["fallbacks"] = sorted({*self.figures.get("fallbacks", ()), *fallbacks})


def expect_same_bits(actual: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    assert expected.isfinite().all(), f"{what}: the plain model's output is not finite"
    assert actual.dtype == expected.dtype, f"{what}: {actual.dtype} instead of {expected.dtype}"
    assert torch.equal(actual, expected), f"{what}: other bits, by up to {(actual - expected).abs().max():.3g}"
