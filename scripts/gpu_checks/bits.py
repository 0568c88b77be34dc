"""An offloaded model gives the plain model's bits: in every tier, and with each way of running it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from offload_disk.bench.models import Job
from offload_disk.bench.runner import Setup
from scripts.gpu_checks.trial import Trial, expect_same_bits


def narrow_flux(trial: Trial) -> Setup:
    """400 MB, with blocks large enough that a copy and a kernel overlap."""
    return trial.flux(heads=8, units=2)


def load_flux(trial: Trial, **options: Any) -> Any:
    setup = narrow_flux(trial)
    return setup.model.load(setup.checkpoint, **options)["transformer"]


def outputs_of(trial: Trial, model: Any) -> torch.Tensor:
    """The inputs are made first and the outputs fetched last, so that the host runs ahead of the device."""
    calls = narrow_flux(trial).model.calls(model, Job(1024, calls=4) if trial.on_gpu else Job(4, calls=2), trial.device)
    return torch.cat([model(**inputs).sample for inputs in calls]).cpu()


def compare(trial: Trial, load: Callable[[], Any], cases: dict[str, Any], plain: Any = None) -> None:
    """Each case has its options of `enable_group_offload`."""
    expected = outputs_of(trial, plain or trial.place(load()))
    for what, options in cases.items():
        with trial.offloaded(model := load(), **options) as offload:
            expect_same_bits(outputs_of(trial, model), expected, what)
            trial.figures.setdefault("bytes_per_step", {})[what] = offload.plan.bytes_per_step


def at_both_levels(trial: Trial, load: Callable[[], Any], **options: Any) -> None:
    compare(trial, load, {level: dict(offload_type=level, **options) for level in ("block_level", "leaf_level")})


def tiers(trial: Trial) -> None:
    share = narrow_flux(trial).model_bytes * 2 // 5
    cases = {
        "disk": {},
        "disk, leaf level": dict(offload_type="leaf_level"),
        "disk, one slot": dict(use_stream=False),
        "disk, threads": dict(io_backend="threads"),
        "spill": dict(stage_checkpoint=True),
        "RAM": dict(offload_to_disk_path=None),
        "RAM, not pinned": dict(offload_to_disk_path=None, low_cpu_mem_usage=True),
        "all tiers": dict(max_device_memory=share, max_host_memory=share),
    }
    compare(trial, partial(load_flux, trial), cases)


def fp8(trial: Trial) -> None:
    def load() -> Any:
        model = load_flux(trial)
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
        return model

    at_both_levels(trial, load)


def autocast(trial: Trial) -> None:
    """Autocast caches the casts of weights that require gradients, and a slot's next weight must not find one."""
    with torch.autocast(trial.device.type, torch.bfloat16):
        at_both_levels(trial, partial(load_flux, trial, dtype=torch.float32))


def lora(trial: Trial) -> None:
    from peft import LoraConfig

    def outputs(model: Any) -> torch.Tensor:
        torch.manual_seed(0)
        model.add_adapter(LoraConfig(r=8, target_modules=["to_q", "proj_mlp"], init_lora_weights=False))
        unfused = outputs_of(trial, model)
        model.fuse_lora()
        return torch.cat([unfused, outputs_of(trial, model)])

    expected = outputs(trial.place(load_flux(trial)))
    with trial.offloaded(model := load_flux(trial)) as offload:
        expect_same_bits(outputs(model), expected, "a LoRA, unfused and then fused")
        trial.figures["bytes_written"] = offload.stats().bytes_written


def compiled(trial: Trial) -> None:
    def load() -> Any:
        model = load_flux(trial)
        model.compile_repeated_blocks(fullgraph=True, backend="inductor" if trial.on_gpu else "eager")
        return model

    compare(trial, load, {"compiled blocks": {}})
