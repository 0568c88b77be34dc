"""What a check is given, and how it ends: it returns to pass, raises `Skipped`, or raises anything else to fail."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from offload_disk.bench.checkpoint import provide_checkpoint
from offload_disk.bench.models import MODELS, Model
from offload_disk.bench.modes import ours
from offload_disk.bench.runner import Mode, Runner, Setup

FLUX_HEADS = 24
DISK = ours("disk", persistence_threshold=0)  # every group streams, however small
Loader = Callable[[Runner], object]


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

    def flux(self, heads: int = FLUX_HEADS, units: int = 1, name: str = "flux", **fields: Any) -> Setup:
        """A unit is one double block and four single ones: 1.8 GB at FLUX's width."""
        units, text_tokens = (units, 128) if self.on_gpu else (1, 4)
        config = dict(num_attention_heads=heads, num_layers=units, num_single_layers=4 * units)
        return self.setup(replace(MODELS[name], text_tokens=text_tokens, changes={"transformer": config}, **fields))

    @contextmanager
    def running(self, setup: Setup, mode: Mode, load: Loader = Runner.load, kind: Any = Runner) -> Iterator[Any]:
        """Yields a runner in this process, with its model loaded and enabled. The card is emptied afterwards."""
        load(runner := kind(setup, mode, self.scratch))
        runner.enable()
        gc.collect()  # a dead tensor that still maps the checkpoint would keep it in the page cache
        try:
            yield runner
            assert not runner.offload or runner.offload.stats().bytes_read, "nothing was read"
        finally:
            if runner.offload:
                if fallbacks := runner.offload.stats().fallbacks:
                    self.figures["fallbacks"] = sorted({*self.figures.get("fallbacks", ()), *fallbacks})
                runner.offload.close()
            runner.target, runner.modules = None, {}
            gc.collect()
            torch.cuda.empty_cache()


def expect_same_bits(actual: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    assert expected.isfinite().all(), f"{what}: the plain model's output is not finite"
    assert actual.dtype == expected.dtype, f"{what}: {actual.dtype} instead of {expected.dtype}"
    assert torch.equal(actual, expected), f"{what}: other bits, by up to {(actual - expected).abs().max():.3g}"
