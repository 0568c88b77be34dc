"""`bench pictures` and `bench generation --real`: pictures of four steps, where starting is most of the cost."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from statistics import mean, median
from typing import Any

import torch

from offload_disk.api import low_memory_loading, step_plan
from offload_disk.api.stats import Stats
from offload_disk.bench import floor
from offload_disk.bench.machine import size_of
from offload_disk.bench.models import Job, Pipeline
from offload_disk.bench.modes import RESIDENT, available_peers, ours
from offload_disk.bench.race import START, Case, Race
from offload_disk.bench.report import Report, ratio, rounds
from offload_disk.bench.runner import Mode, Runner, Sample, Setup
from offload_disk.errors import ArgumentError
from offload_disk.plan import Plan, Tier

NEW_PROMPT, NEW_SEED, STEP = "new prompt", "new seed", "step"
_COLUMNS = {START: "first_picture", NEW_PROMPT: "new_prompt", NEW_SEED: "new_seed", STEP: "step"}
_BUDGET_SHARE = 0.63  # of the denoiser
_CARD_BYTES = 7.2 * 2**30  # what an 8 GB card has left beside the driver and a desktop
_HOST_BUDGET = "10GB"  # what 16 GB of RAM leave beside the system and the libraries

_PUBLISHED: dict[str, Any] = {"dtype": torch.bfloat16, "steps": 4, "text_tokens": 512}
REAL = {
    "flux": Pipeline("real-flux", pipeline="FluxPipeline", **_PUBLISHED),
    "wan": Pipeline("real-wan", pipeline="WanPipeline", frames=81, **_PUBLISHED),
    "qwen-image": Pipeline("real-qwen-image", pipeline="QwenImagePipeline", **_PUBLISHED),
}
NARROW_FLUX = replace(
    REAL["flux"],
    text_tokens=16,
    changes={  # a quarter of each width, so the components keep their proportions
        "text_encoder": {"vocab_size": 12352, "hidden_size": 192, "intermediate_size": 768},
        "text_encoder_2": {"vocab_size": 8032, "d_model": 1024, "d_ff": 2560, "num_heads": 16},
        "transformer": {"num_attention_heads": 6, "joint_attention_dim": 1024, "pooled_projection_dim": 192},
        "vae": {"block_out_channels": [32, 64, 128, 128]},
    },
)


class PictureRunner(Runner):
    """Also notes the time and the reads at the end of each denoising step."""

    def load(self, **options: Any) -> None:
        """Ours as the README shows it, and as the command does it."""
        is_ours = self.mode.offloads and not self.mode.peer
        with low_memory_loading(self.folder) if is_ours else nullcontext():
            super().load(**options)

    def output(self, job: Job, **more: Any) -> torch.Tensor:
        """On a GPU it is the last latents, since a VAE rounds differently when it has less room."""
        self._ends: list[tuple[float, int]] = []
        picture = super().output(job, callback_on_step_end=self._note_step, **more)
        return picture if self.setup.device.type == "cpu" else self._latents.cpu()

    def steady_step(self) -> Sample:
        """Of the last picture, without its first step and what that one read ahead."""
        times, reads = ([after - before for before, after in pairwise(each)] for each in zip(*self._ends, strict=True))
        return Sample(median(times), 0, mean(reads[1:]), 0, 0, {})

    def plan_and_stats(self) -> tuple[Plan, Stats]:
        assert self.offload is not None
        return step_plan(self.offload), self.offload.stats()

    def _note_step(self, pipeline: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        self._latents = tensors["latents"]
        self._latents.flatten()[0].item()  # waits for the device, as the scheduler's next step would
        self._ends.append((self._clock(), self._counters()[1]))
        return tensors


def least_bytes(plan: Plan, steps: int) -> dict[str, int]:
    """What each kind of picture must read, if every byte is read once and a steady step reads as planned."""
    used = [g for g in plan.groups if g.tier != Tier.ROWS and not f"{g.component}.{g.name}".startswith("vae.enc")]
    on_disk, later_steps = [g for g in used if g.tier == Tier.DISK], (steps - 1) * plan.bytes_per_step
    return {
        START: later_steps + sum(g.nbytes for g in used),
        NEW_PROMPT: later_steps + sum(g.nbytes for g in on_disk),
        NEW_SEED: later_steps + plan.bytes_per_step + sum(g.nbytes for g in on_disk if g.component == "vae"),
    }


def limit_card(runner: Runner) -> None:
    """Hold torch to the memory of an 8 GB card, where the peers must decode in tiles."""
    if (device := runner.setup.device).type == "cuda":
        share = _CARD_BYTES / torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, share), device.index)
    if runner.mode.peer:
        runner.target.vae.enable_tiling()


def later_pictures(job: Job, number: int = 0) -> dict[str, Job]:
    """Those that follow the first one of this round."""
    seed = 2 * number + 1
    return {NEW_PROMPT: job._replace(seed=seed), NEW_SEED: job._replace(seed=seed + 1, prompt=seed)}


def compare_pictures(setup: Setup, report: Report, tokens: int, with_peers: bool) -> None:
    """A narrow FLUX pipeline within a budget, beside the least that it must read."""
    job, denoiser = Job(setup.model.fit(tokens)), size_of(setup.checkpoint / "transformer")
    own = ours("offload-disk", max_host_memory=int(_BUDGET_SHARE * denoiser))
    with Race(setup, report, PictureRunner) as race:
        plan = _take_pictures(race, [own, *(available_peers(setup, report) if with_peers else ()), RESIDENT], job)[0]
        for _ in range(setup.repeats):
            race.measure_floor()
            race.open(RESIDENT)
            race.measure_beside_reader(job, Runner.once)
            race.leave(RESIDENT)
    least = least_bytes(plan, setup.model.uses("transformer"))
    for kind, nbytes in least.items():
        streamed, kernel = (race.median(Case(own, job, kind), count) for count in ("streamed_bytes", "disk_bytes"))
        read = {"streamed_bytes": streamed, "kernel_bytes": kernel, "kernel_ratio": ratio(kernel, nbytes)}
        report.add("reads", {"picture": kind, "least_bytes": nbytes} | read)
        report.at_most(f"bytes of a picture / the least, {kind}", ratio(streamed, nbytes), 1.10)
    report.note(f"A steady step reads {plan.bytes_per_step / denoiser:.2f} of the denoiser.")
    both = race.least_beside_reader(job, least[START], START)
    report.at_most("cold start / resident start beside a reader", ratio(race.median(Case(own, job)), both), 1.15)


def real_model(name: str, small: bool, device: str) -> Pipeline:
    if not small and not device.startswith("cuda"):
        raise ArgumentError("--real needs a CUDA device. With --small it runs anywhere, at a tiny size.")
    return replace(REAL[name], text_tokens=16, frames=5) if small else REAL[name]


def compare_real(setup: Setup, report: Report, tokens: int | None, with_peers: bool) -> None:
    """As on a machine with 8 GB of VRAM and 16 GB of RAM."""
    model, on_gpu = setup.model, setup.device.type == "cuda"
    job = Job(model.fit(tokens or (1 if model.small else 1600 if model.name == REAL["wan"].name else 4096)))
    host = setup.model_bytes // 3 if model.small else _HOST_BUDGET
    own = ours("offload-disk", max_host_memory=host, max_device_memory="auto" if on_gpu else None)
    modes = [replace(m, prepare=limit_card) for m in (own, *(available_peers(setup, report) if with_peers else ()))]
    if on_gpu and report.machine["device_bytes"] < 1.25 * setup.model_bytes:
        report.note("The resident model does not fit this card, so the bits and the compute limit are not known.")
    else:
        modes.append(RESIDENT)
    with Race(setup, report, PictureRunner) as race:
        race.measure_floor()
        plan, stats = _take_pictures(race, modes, job)
    if stats.chunked_calls and report.same_bits is False:
        report.same_bits = None
        report.note("Activations were computed in chunks to fit the card, and a kernel may round those differently.")
    limits = {
        "compute_seconds": race.resident_seconds(job, STEP),
        "disk_seconds": ratio(plan.bytes_per_step, race.disk_speed()),
        "bus_seconds": ratio(plan.bus_bytes_per_step, floor.bus_speed(setup.device)),
    }
    report.add("limits", limits)
    if RESIDENT in modes:
        step = ratio(race.median(Case(own, job, STEP)), max(filter(None, limits.values())))
        report.at_most("step / the largest of compute, disk and bus", step, 1.05)


def _take_pictures(race: Race, modes: list[Mode], job: Job) -> tuple[Plan, Stats]:
    """Three pictures in each fresh process. Returns the plan and the totals of the first mode, which is ours."""
    for number, mode in enumerate(rounds(modes, race.setup.repeats)):
        race.enter(mode, job, cold=True)
        for kind, later in later_pictures(job, number // len(modes)).items():
            race.take(Case(mode, job, kind), Runner.once, later, True)
        race.take(Case(mode, job, STEP), PictureRunner.steady_step)
        if mode is modes[0]:
            plan_and_stats = race.workers[mode].call(PictureRunner.plan_and_stats)
        race.leave(mode)
    for case in (Case(mode, job) for mode in modes if Case(mode, job) in race.samples):
        times = {f"{column}_seconds": race.figures(case._replace(kind=kind)) for kind, column in _COLUMNS.items()}
        rest = {key: race.row(case)[key] for key in ("peak_rss_bytes", "same_bits")}
        race.report.add("pictures", {"mode": case.mode.name} | times | rest)
    return plan_and_stats
