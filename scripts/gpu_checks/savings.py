"""Guided generations at FLUX's width that read less: by reused results, shared reads and compression."""

from offload_disk.bench.models import Job
from offload_disk.bench.modes import SAVINGS_OFF
from offload_disk.bench.runner import Mode
from scripts.gpu_checks.bits import compare
from scripts.gpu_checks.trial import DISK, Trial

_OFF, _SHARED = DISK.variant("off", **SAVINGS_OFF), DISK.variant("shared", share_passes=True)


def reading_less(trial: Trial) -> None:
    modes = (_OFF, DISK.variant("reused", share_passes=False), _SHARED, _SHARED.variant("together", together=True))
    off, reused, shared, together = _reads(trial, *modes)
    assert off > reused > shared > together, "a saving read no less than the one before it"


def compressed(trial: Trial) -> None:
    """A fast decoder that gives way to the reference shows among the fallbacks."""
    modes = (_OFF, _OFF.variant("compressed", compress=True), _SHARED.variant("together", together=True, compress=True))
    plain, packed, _ = _reads(trial, *modes)
    assert packed < plain, "it read no less"


def _reads(trial: Trial, *modes: Mode) -> list[float]:
    setup, job = trial.flux(name="flux-denoiser", steps=6), Job(1024 if trial.on_gpu else 4, guided=True, calls=2)
    return compare(trial, setup, job, *modes)
