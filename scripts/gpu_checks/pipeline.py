"""A whole FLUX pipeline that is larger than an 8 GB card, under `"auto"` budgets and that card's memory."""

import time
from dataclasses import replace

import torch

from offload_disk.bench.models import Job
from offload_disk.bench.modes import RESIDENT
from offload_disk.bench.pictures import REAL, PictureRunner, limit_card
from offload_disk.bench.runner import Mode, Runner
from scripts.gpu_checks.trial import DISK, Trial, expect_same_bits

_ATTEMPTS = 3
_SEQUENTIAL = Mode("sequential", lambda runner: runner.target.enable_sequential_cpu_offload(device=runner.setup.device))
_AUTO = DISK.variant("auto", max_device_memory="auto", max_host_memory="auto", persistence_threshold=None)
_FEWER_LAYERS = {
    "text_encoder": {"num_hidden_layers": 2},
    "text_encoder_2": {"num_layers": 3},
    "transformer": {"num_layers": 5, "num_single_layers": 20},
    "vae": {"sample_size": 512},  # the size of a tile
}


def on_a_small_card(trial: Trial) -> None:
    model = replace(REAL["flux"], steps=3, text_tokens=512 if trial.on_gpu else 16, changes=_FEWER_LAYERS)
    setup = replace(trial, kept=trial.scratch).setup(model)
    # A larger picture must make `auto` hold less.
    jobs = [Job(tokens, seed) for seed, tokens in enumerate((1024, 4096, 4096) if trial.on_gpu else (1, 4))]
    fits = not trial.on_gpu or torch.cuda.get_device_properties(trial.device).total_memory >= 2 * setup.model_bytes
    with trial.running(setup, RESIDENT if fits else _SEQUENTIAL, _load, PictureRunner) as plain:
        expected = [(plain.output(job), plain.latest_output.float()) for job in jobs]
    trial.figures.update(model_bytes=setup.model_bytes, out_of_memory=0, generations=[])
    with trial.running(setup, replace(_AUTO, prepare=limit_card), _load, PictureRunner) as runner:
        for job, (latents, picture) in zip(jobs, expected, strict=True):
            started = time.perf_counter()
            expect_same_bits(_output_once_it_fits(trial, runner, job), latents, f"the latents of {job.tokens} tokens")
            seconds, error = time.perf_counter() - started, (runner.latest_output - picture).abs().mean().item()
            generation = dict(tokens=job.tokens, seconds=seconds, error=error)
            trial.figures["generations"].append(generation | {"device_bytes": runner.offload.plan.device_bytes})
            # cuDNN takes another algorithm for a convolution if the first finds no room for its workspace.
            assert error < 0.01, f"the picture of {job.tokens} tokens is another"


def _load(runner: Runner) -> None:
    runner.load()
    runner.target.vae.enable_tiling()


def _output_once_it_fits(trial: Trial, runner: PictureRunner, job: Job) -> torch.Tensor:
    """`auto` may run out of memory, and must hold less afterwards."""
    for _ in range(_ATTEMPTS - 1):
        try:
            return runner.output(job)
        except torch.OutOfMemoryError:
            trial.figures["out_of_memory"] += 1
    return runner.output(job)
