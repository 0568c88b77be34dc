"""An offloaded model gives the plain model's bits: in every tier, and with each way of running it."""

from functools import partial

import torch

from offload_disk.bench.models import Job
from offload_disk.bench.modes import RESIDENT
from offload_disk.bench.runner import Mode, Runner, Setup
from scripts.gpu_checks.trial import DISK, Loader, Trial, expect_same_bits

LEVELS = (DISK, DISK.variant("disk, leaf level", offload_type="leaf_level"))


def narrow_flux(trial: Trial) -> tuple[Setup, Job]:
    """400 MB, in which a copy and a kernel overlap. Over several calls the host runs ahead of the device."""
    return trial.flux(heads=8, units=2), Job(1024, calls=4) if trial.on_gpu else Job(4, calls=2)


def compare(trial: Trial, setup: Setup, job: Job, *modes: Mode, load: Loader = Runner.load) -> list[float]:
    """Each mode must give the plain model's bits. Returns the bytes that each read."""
    with trial.running(setup, RESIDENT, load) as plain:
        expected = plain.output(job)
    for mode in modes:
        with trial.running(setup, mode, load) as runner:
            sample = runner.once(job, cold=True)
        trial.figures[mode.name] = {"seconds": sample.seconds, "bytes_read": sample.streamed_bytes}
        expect_same_bits(runner.latest_output, expected, mode.name)
    return [trial.figures[mode.name]["bytes_read"] for mode in modes]


def at_both_levels(trial: Trial, load: Loader) -> None:
    compare(trial, *narrow_flux(trial), *LEVELS, load=load)


def tiers(trial: Trial) -> None:
    setup, job = narrow_flux(trial)
    share = setup.model_bytes * 2 // 5
    modes = (
        DISK.variant("disk, one slot", use_stream=False),
        DISK.variant("disk, threads", io_backend="threads"),
        DISK.variant("spill", stage_checkpoint=True),
        DISK.variant("RAM", offload_to_disk_path=None),
        DISK.variant("RAM, not pinned", offload_to_disk_path=None, low_cpu_mem_usage=True),
        DISK.variant("all tiers", max_device_memory=share, max_host_memory=share),
    )
    compare(trial, setup, job, *LEVELS, *modes)


def fp8(trial: Trial) -> None:
    def load(runner: Runner) -> None:
        runner.load()
        runner.target.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)

    at_both_levels(trial, load)


def autocast(trial: Trial) -> None:
    """Autocast caches the casts of weights that require gradients, and a slot's next weight must not find one."""
    with torch.autocast(trial.device.type, torch.bfloat16):
        at_both_levels(trial, partial(Runner.load, dtype=torch.float32))


def lora(trial: Trial) -> None:
    from peft import LoraConfig

    def outputs(mode: Mode) -> torch.Tensor:
        setup, job = narrow_flux(trial)
        with trial.running(setup, mode) as runner:
            torch.manual_seed(0)
            runner.target.add_adapter(LoraConfig(r=8, target_modules=["to_q", "proj_mlp"], init_lora_weights=False))
            unfused = runner.output(job)
            runner.target.fuse_lora()
            fused = runner.output(job)
            if runner.offload:
                trial.figures["bytes_written"] = runner.offload.stats().bytes_written
        return torch.cat([unfused, fused])

    expect_same_bits(outputs(DISK), outputs(RESIDENT), "a LoRA, unfused and then fused")


def compiled(trial: Trial) -> None:
    def load(runner: Runner) -> None:
        runner.load()
        runner.target.compile_repeated_blocks(fullgraph=True, backend="inductor" if trial.on_gpu else "eager")

    compare(trial, *narrow_flux(trial), DISK, load=load)
