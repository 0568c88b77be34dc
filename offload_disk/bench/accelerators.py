"""`bench accelerators`: whether the savings last when a denoiser is made to compute faster."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from diffusers.models.transformers.transformer_qwenimage import QwenDoubleStreamAttnProcessor2_0

from offload_disk.bench.models import Job, Pipeline
from offload_disk.bench.modes import RESIDENT, ours
from offload_disk.bench.pictures import STEP, PictureRunner
from offload_disk.bench.race import Case, Race
from offload_disk.bench.report import Report, progress, ratio
from offload_disk.bench.runner import Mode, Runner, Setup
from offload_disk.integrations.accelerators import compile_blocks, use_cache
from offload_disk.integrations.purity import stateless

MODEL = Pipeline("qwen-image-denoiser", pipeline="QwenImagePipeline", steps=5)


def _declare_a_processor(denoiser: Any) -> None:
    processor = stateless(type("Processor", (QwenDoubleStreamAttnProcessor2_0,), {"__module__": "a_users_script"}))
    for block in denoiser.transformer_blocks:
        block.attn.set_processor(processor())


def _change_nothing(denoiser: Any) -> None:
    pass


_ACCELERATORS: dict[str, Callable[[Any], None]] = {
    "nothing": _change_nothing,
    # Reads do not depend on the compiler's backend, and the others take minutes on a CPU.
    "compiled blocks": partial(compile_blocks, backend="eager"),
    # It skips no block at this threshold, so none can hide a saving that was lost.
    "a step cache": partial(use_cache, name="first-block", threshold=1e-9),
    "a declared processor": _declare_a_processor,
}


def compare_accelerators(setup: Setup, report: Report) -> None:
    """Passes are always shared, or the bytes read would depend on the speed of the disk."""
    job, reads = Job(1, guided=True), {}
    for name, accelerate in _ACCELERATORS.items():
        progress(f"with {name}")
        own, plain = (_after(accelerate, mode) for mode in (ours("offload-disk", share_passes=True), RESIDENT))
        with Race(setup, report, PictureRunner) as race:
            race.enter(own, job, cold=True)
            race.take(Case(own, job, STEP), PictureRunner.steady_step)
            race.enter(plain, job)
        reads[name] = race.median(Case(own, job, STEP), "streamed_bytes")
        if name != "nothing":
            report.at_most(f"a guided step's reads with {name} / without", ratio(reads[name], reads["nothing"]), 1.05)
    report.tables["steps"] = [{"with": name, "read_bytes": nbytes} for name, nbytes in reads.items()]


def _after(accelerate: Callable[[Any], None], mode: Mode) -> Mode:
    return replace(mode, enable=partial(_enable, accelerate, mode))


def _enable(accelerate: Callable[[Any], None], mode: Mode, runner: Runner) -> None:
    accelerate(runner.target.transformer)
    mode.enable(runner)
