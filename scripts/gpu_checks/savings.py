"""Guided generations at FLUX's width that read less: by reused results, shared reads and compression."""

from dataclasses import replace
from typing import Any

from offload_disk.bench.models import Job
from offload_disk.bench.modes import SAVINGS_OFF, ours
from scripts.gpu_checks.trial import Trial


def reading_less(trial: Trial) -> None:
    shared = {"share_passes": True}
    cases = {"off": SAVINGS_OFF, "reused": {"share_passes": False}, "shared": shared, "together": shared}
    off, reused, once, together = _reads(trial, cases)
    assert off > reused > once > together, "a saving read no less than the one before it"


def compressed(trial: Trial) -> None:
    """A fast decoder that gives way to the reference shows among the fallbacks."""
    on = {"compress": True}
    cases = {"plain": SAVINGS_OFF, "compressed": SAVINGS_OFF | on, "together": on | {"share_passes": True}}
    plain, packed, _ = _reads(trial, cases)
    assert packed < plain, "it read no less"


def _reads(trial: Trial, cases: dict[str, Any]) -> list[float]:
    """The bytes that two prompts read with each case's options. In the case "together" they share each read."""
    setup, job = trial.flux(name="flux-denoiser"), Job(1024 if trial.on_gpu else 4, guided=True, calls=2)
    setup = replace(setup, model=replace(setup.model, steps=6))  # type: ignore[call-arg]
    trial.place((runner := trial.load(setup)).target)
    expected = runner.digests([job])
    for name, options in cases.items():
        runner = trial.load(setup, ours(name, together=name == "together"))
        with trial.offloaded(runner.target, **options) as runner.offload:
            sample = runner.once(job, cold=True)
        trial.figures[name] = dict(seconds=sample.seconds, bytes_read=sample.streamed_bytes)
        assert sample.digests == expected, f"{name}: other bits"
    return [trial.figures[name]["bytes_read"] for name in cases]
