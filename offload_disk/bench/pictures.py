"""`bench pictures` and `bench generation --real`: pictures of four steps, where starting is most of the cost."""

from dataclasses import replace
from itertools import pairwise
from statistics import mean, median
from typing import Any

import torch

from offload_disk.api import step_plan
from offload_disk.bench import floor, peers
from offload_disk.bench.machine import size_of
from offload_disk.bench.models import Job, Pipeline
from offload_disk.bench.modes import RESIDENT, ours
from offload_disk.bench.race import START, Case, Race
from offload_disk.bench.report import Report, ratio, rounds
from offload_disk.bench.runner import Mode, Runner, Sample, Setup
from offload_disk.errors import ArgumentError
from offload_disk.plan import Tier

NEW_PROMPT, NEW_SEED, STEP = "new prompt", "new seed", "step"
BYTES_TARGET = 1.10
BUDGET_SHARE = 0.63  # of the denoiser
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

    def output(self, job: Job, **more: Any) -> torch.Tensor:
        """On a GPU it is the last latents, since a VAE rounds differently when it has less room."""
        self._ends: list[tuple[float, int]] = []
        self.picture = super().output(job, callback_on_step_end=self._note_step, **more)
        return self.picture if self.setup.device.type == "cpu" else self._latents.cpu()

    def steady_step(self) -> Sample:
        """Of the last picture, without its first step and what that one read ahead."""
        times, reads = ([after - before for before, after in pairwise(each)] for each in zip(*self._ends, strict=True))
        return Sample(median(times), 0, mean(reads[1:]), 0, 0, {})

    def least_bytes(self) -> dict[str, float]:
        """What each kind of picture must read, if every byte is read once and a steady step reads as planned."""
        assert self.offload is not None
        plan, steps = step_plan(self.offload), self.setup.model.uses("transformer")
        used = [g for g in plan.groups if g.tier != Tier.ROWS and not f"{g.component}.{g.name}".startswith("vae.enc")]
        on_disk, later_steps = [g for g in used if g.tier == Tier.DISK], (steps - 1) * plan.bytes_per_step
        return {
            START: later_steps + sum(g.nbytes for g in used),
            NEW_PROMPT: later_steps + sum(g.nbytes for g in on_disk),
            NEW_SEED: later_steps + plan.bytes_per_step + sum(g.nbytes for g in on_disk if g.component == "vae"),
            STEP: plan.bytes_per_step,
        }

    def _note_step(self, pipeline: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        self._latents = tensors["latents"]
        self._latents.flatten()[0].item()  # waits for the device, as the scheduler's next step would
        self._ends.append((self._clock(), self._counters()[1]))
        return tensors


class _OnASmallCard(PictureRunner):
    def enable(self) -> float:
        if self.mode.offloads:
            limit_card(self.setup.device)
        if self.mode.is_peer:
            self.target.vae.enable_tiling()
        return super().enable()

    def bus_bytes_and_chunks(self) -> tuple[int, int]:
        assert self.offload is not None
        return step_plan(self.offload).bus_bytes_per_step, self.offload.stats().chunked_calls


def limit_card(device: torch.device) -> None:
    """Hold torch to the memory of an 8 GB card."""
    if device.type == "cuda":
        share = _CARD_BYTES / torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, share), device.index)


def later_pictures(job: Job, number: int = 0) -> dict[str, Job]:
    """Those that follow the first one of this round."""
    seed = 2 * number + 1
    return {NEW_PROMPT: job._replace(seed=seed), NEW_SEED: job._replace(seed=seed + 1, prompt=seed)}


def compare_pictures(setup: Setup, report: Report, tokens: int, with_peers: bool) -> None:
    """A narrow FLUX pipeline within a budget, beside the least that it must read."""
    job, denoiser = Job(setup.model.fit(tokens)), size_of(setup.checkpoint / "transformer")
    own = ours("offload-disk", max_host_memory=int(BUDGET_SHARE * denoiser))
    with Race(setup, report, PictureRunner) as race:
        for mode in rounds([own, *(peers.available(setup, report) if with_peers else ()), RESIDENT], setup.repeats):
            _take_pictures(race, mode, job)
            if mode == own:
                least = race.workers[own].call(PictureRunner.least_bytes)
            race.leave(mode)
        for _ in range(setup.repeats):
            race.measure_floor()
            race.open(RESIDENT)
            race.measure_beside_reader(job, Runner.once)
            race.leave(RESIDENT)
    _report_pictures(race, job)
    report.tables["reads"] = []
    for kind in (START, NEW_PROMPT, NEW_SEED):
        case = Case(own, job, kind)
        read = {"streamed_bytes": race.median(case, "streamed_bytes"), "kernel_bytes": race.median(case, "disk_bytes")}
        by_the_kernel = {"kernel_ratio": ratio(read["kernel_bytes"], least[kind])}
        report.tables["reads"].append({"picture": kind, "least_bytes": least[kind]} | read | by_the_kernel)
        over = ratio(read["streamed_bytes"], least[kind])
        report.at_most(f"bytes of a picture / the least, {kind}", over, BYTES_TARGET)
    report.note(f"A steady step reads {least[STEP] / denoiser:.2f} of the denoiser.")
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
    modes = [own, *(peers.available(setup, report) if with_peers else ()), RESIDENT]
    if on_gpu and report.machine["device_bytes"] < 1.25 * setup.model_bytes:
        report.note("The resident model does not fit this card, so the bits and the compute limit are not known.")
        modes.remove(RESIDENT)
    with Race(setup, report, _OnASmallCard) as race:
        race.measure_floor()
        for mode in rounds(modes, setup.repeats):
            _take_pictures(race, mode, job)
            if mode == own:
                disk_bytes = race.workers[own].call(PictureRunner.least_bytes)[STEP]
                bus_bytes, chunked = race.workers[own].call(_OnASmallCard.bus_bytes_and_chunks)
            race.leave(mode)
    if chunked and report.same_bits is False:
        report.same_bits = None
        report.note("Activations were computed in chunks to fit the card, and a kernel may round those differently.")
    _report_pictures(race, job)
    limits = {
        "compute_seconds": race.resident_seconds(job, STEP),
        "disk_seconds": ratio(disk_bytes, race.disk_speed()),
        "bus_seconds": ratio(bus_bytes, floor.bus_speed(setup.device)),
    }
    report.tables["limits"] = [limits]
    if RESIDENT in modes:
        step = ratio(race.median(Case(own, job, STEP)), max(filter(None, limits.values())))
        report.at_most("step / the largest of compute, disk and bus", step, 1.05)


def _take_pictures(race: Race, mode: Mode, job: Job) -> None:
    number = len(race.samples.get(Case(mode, job), ()))
    race.enter(mode, job, cold=True)
    for kind, later in later_pictures(job, number).items():
        race.take(Case(mode, job, kind), Runner.once, later, True)
    race.take(Case(mode, job, STEP), PictureRunner.steady_step)


def _report_pictures(race: Race, job: Job) -> None:
    columns = {START: "first_picture", NEW_PROMPT: "new_prompt", NEW_SEED: "new_seed", STEP: "step"}
    race.report.tables["pictures"] = [
        {"mode": mode.name}
        | {f"{column}_seconds": race.figures(Case(mode, job, kind)) for kind, column in columns.items()}
        | {key: race.row(Case(mode, job))[key] for key in ("peak_rss_bytes", "same_bits")}
        for mode in dict.fromkeys(case.mode for case in race.samples)
    ]
