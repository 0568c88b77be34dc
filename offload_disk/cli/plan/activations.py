"""The part of a plan that says what a generation's activations take, and whether it fits."""

import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from offload_disk.activations.choosing import Choice, Room
from offload_disk.activations.rehearsal import Rehearsal
from offload_disk.api.activations import UNLIMITED, dry_choices
from offload_disk.errors import ArgumentError
from offload_disk.generation.arguments import Calls
from offload_disk.generation.request import Request
from offload_disk.generation.tasks import Task
from offload_disk.plan import aligned, format_size
from offload_disk.recipes.loading import assemble
from offload_disk.recipes.recipe import resolve

_PROMPT = "a lighthouse at dusk"


@dataclass(frozen=True)
class Activations:
    choices: dict[str, Choice]
    room: Room
    why_incomplete: str

    @classmethod
    def of(
        cls, request: Request, models: Mapping[str, nn.Module], room: Room, budget: int, on_cpu: bool
    ) -> "Activations":
        rehearsal, reason = Rehearsal(models), ""
        try:
            with _silence():
                _rehearse(request, rehearsal)
        except Exception as error:  # The pipeline's code may need values, which fake tensors lack.
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
        return cls(dry_choices(models, rehearsal.calls, room._replace(device=budget), on_cpu), room, reason)

    @property
    def fits(self) -> bool | None:
        """None if it is not known."""
        if any(
            choice.exceeds(self.room) or (choice.peak and choice.peak.host > self.room.host)
            for choice in self.choices.values()
        ):
            return False
        is_known = not self.why_incomplete and all(choice.peak for choice in self.choices.values())
        return True if is_known and self._has_limit else None

    @property
    def _has_limit(self) -> bool:
        return self.room.device < UNLIMITED // 2

    def peak_of(self, components: frozenset[str]) -> int | None:
        peaks = [choice.peak for name, choice in self.choices.items() if name in components]
        return max((peak.device for peak in peaks if peak), default=None)

    def as_json(self) -> dict[str, Any]:
        calls = {
            name: {
                "plain_bytes": choice.plain and choice.plain.device,
                "chunks": choice.chunks and str(choice.chunks),
                "bytes": choice.peak and choice.peak.device,
                "ram_bytes": choice.peak and choice.peak.host,
                "why_unknown": choice.why_unknown or None,
            }
            for name, choice in self.choices.items()
        }
        room = self.room.device if self._has_limit else None
        return {"fits": self.fits, "room_bytes": room, "why_incomplete": self.why_incomplete or None, "calls": calls}

    def lines(self) -> list[str]:
        rows = [["activations", "chunks", "whole", "as computed", "and in RAM"]]
        for name, choice in self.choices.items():
            peak = choice.peak
            sizes = choice.plain and choice.plain.device, peak and peak.device, peak and peak.host
            chunks = str(choice.chunks or "none") if peak else "not known"
            rows.append([name, chunks, *(format_size(size) if size else "-" for size in sizes)])
        reasons = {name: choice.why_unknown for name, choice in self.choices.items()} | {
            "the rest": self.why_incomplete
        }
        unknown = [f"Not known for {name}: {reason}" for name, reason in reasons.items() if reason]
        return [*aligned(rows, left=2), *unknown, self._verdict()]

    def _verdict(self) -> str:
        if not self._has_limit:
            return "--card says whether this fits a card, and in what chunks."
        answer = {True: "It fits", False: "It does not fit", None: "It is not known whether it fits"}[self.fits]
        return f"{answer}: the weights leave {format_size(self.room.device)} to the activations."


@contextmanager
def _silence() -> Iterator[None]:
    """The pipeline's progress bars, warnings and logged errors are about a generation that does not take place."""
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _rehearse(request: Request, rehearsal: Rehearsal) -> None:
    recipe = resolve(request.choices, for_plan=True, whole=True)
    if not recipe.checkpoint.index:
        raise ArgumentError("a model's inputs depend on its pipeline")
    if "prompt" in recipe.pipeline.inputs:
        request = replace(request, prompts=request.prompts or [_PROMPT])
    calls = Calls(recipe, replace(request, expects_prompt=False), on_warning=lambda message: None)
    job = calls.jobs[0]
    pipe = Task(calls, job).own_pipeline(assemble(recipe, rehearsal.skeletons))
    if request.vae_tiling:
        pipe.vae.enable_tiling()
    keywords = calls.keywords(job, pipe)
    if "output_type" in keywords:
        keywords["output_type"] = "pt"
    rehearsal.run(lambda: pipe(**keywords))
