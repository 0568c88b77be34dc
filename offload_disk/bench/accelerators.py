"""`bench accelerators`: whether the savings last when a denoiser is made to compute faster."""

from dataclasses import replace

from diffusers.models.transformers.transformer_qwenimage import QwenDoubleStreamAttnProcessor2_0

from offload_disk.bench.models import Job, Pipeline
from offload_disk.bench.modes import RESIDENT, ours
from offload_disk.bench.pictures import STEP, PictureRunner
from offload_disk.bench.race import Case, Race
from offload_disk.bench.report import Report, progress, ratio
from offload_disk.bench.runner import Runner, Setup
from offload_disk.integrations.accelerators import compile_blocks, use_cache
from offload_disk.integrations.purity import stateless

MODEL = Pipeline("qwen-image-denoiser", pipeline="QwenImagePipeline", steps=5)


def compare_accelerators(setup: Setup, report: Report) -> None:
    """Passes are always shared, or the bytes read would depend on the speed of the disk."""
    job, reads = Job(1, guided=True), {}
    changes = {"compiled blocks": _compile, "a step cache": _cache_steps, "a declared processor": _declare_a_processor}
    for name, change in {"nothing": None, **changes}.items():
        progress(f"with {name}")
        own = replace(ours("offload-disk", share_passes=True), prepare=change)
        with Race(setup, report, PictureRunner) as race:
            race.enter(own, job, cold=True)
            race.take(Case(own, job, STEP), PictureRunner.steady_step)
            race.enter(replace(RESIDENT, prepare=change), job)
        reads[name] = race.median(Case(own, job, STEP), "streamed_bytes")
        report.add("steps", {"with": name, "read_bytes": reads[name]})
    for name in changes:
        report.at_most(f"a guided step's reads with {name} / without", ratio(reads[name], reads["nothing"]), 1.05)


def _compile(runner: Runner) -> None:
    """Reads do not depend on the compiler's backend, and the others take minutes on a CPU."""
    compile_blocks(runner.target.transformer, backend="eager")


def _cache_steps(runner: Runner) -> None:
    """It skips no block at this threshold, so none can hide a saving that was lost."""
    use_cache(runner.target.transformer, "first-block", threshold=1e-9)


def _declare_a_processor(runner: Runner) -> None:
    processor = stateless(type("Processor", (QwenDoubleStreamAttnProcessor2_0,), {"__module__": "a_users_script"}))
    for block in runner.target.transformer.transformer_blocks:
        block.attn.set_processor(processor())
