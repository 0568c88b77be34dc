"""A whole FLUX pipeline that is larger than an 8 GB card, under `"auto"` budgets and that card's memory."""

import gc
import time
from dataclasses import replace

import torch

from offload_disk.bench.models import Job
from offload_disk.bench.modes import RESIDENT
from offload_disk.bench.pictures import REAL, PictureRunner, limit_card
from offload_disk.bench.runner import Setup
from scripts.gpu_checks.trial import Trial, expect_same_bits

_ATTEMPTS = 3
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
    runner = _load(trial, setup)
    if trial.on_gpu and torch.cuda.get_device_properties(trial.device).total_memory < 2 * setup.model_bytes:
        runner.target.enable_sequential_cpu_offload(device=trial.device)
    else:
        trial.place(runner.target)
    expected = [(runner.output(job), runner.picture.float()) for job in jobs]
    runner = _load(trial, setup)
    gc.collect()
    torch.cuda.empty_cache()
    limit_card(trial.device)
    trial.figures.update(model_bytes=setup.model_bytes, out_of_memory=0, generations=[])
    auto = dict(max_device_memory="auto", max_host_memory="auto", persistence_threshold=None)
    with trial.offloaded(runner.target, **auto) as offload:
        for job, (latents, picture) in zip(jobs, expected, strict=True):
            started = time.perf_counter()
            expect_same_bits(_output_once_it_fits(trial, runner, job), latents, f"the latents of {job.tokens} tokens")
            seconds, error = time.perf_counter() - started, (runner.picture - picture).abs().mean().item()
            figures = dict(tokens=job.tokens, seconds=seconds, device_bytes=offload.plan.device_bytes, error=error)
            trial.figures["generations"].append(figures)
            # cuDNN takes another algorithm for a convolution if the first finds no room for its workspace.
            assert error < 0.01, f"the picture of {job.tokens} tokens is another"


def _load(trial: Trial, setup: Setup) -> PictureRunner:
    runner = PictureRunner(setup, RESIDENT, trial.scratch)
    runner.load()
    runner.target.vae.enable_tiling()
    return runner


def _output_once_it_fits(trial: Trial, runner: PictureRunner, job: Job) -> torch.Tensor:
    """`auto` may run out of memory, and must hold less afterwards."""
    for _ in range(_ATTEMPTS - 1):
        try:
            return runner.output(job)
        except torch.OutOfMemoryError:
            trial.figures["out_of_memory"] += 1
    return runner.output(job)
