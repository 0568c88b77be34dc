"""The finished latents as a step predicts them. A preview of the noisy ones shows little until the last steps."""

from typing import Any

import torch

_EULER = ("EulerDiscreteScheduler", "FlowMatchEulerDiscreteScheduler")


class Estimates:
    """Is given the latents after each step of one scheduler. Returns them as they are if it knows no better."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._previous: torch.Tensor | None = None

    def __call__(self, latents: torch.Tensor) -> torch.Tensor:
        scheduler, config = self._scheduler, getattr(self._scheduler, "config", {})
        if getattr(scheduler, "predict_x0", False) or str(config.get("algorithm_type")).endswith("++"):
            # Multistep solvers keep their last predictions.
            kept = (getattr(scheduler, "model_outputs", None) or [None])[-1]
            return kept.clone() if isinstance(kept, torch.Tensor) and kept.shape == latents.shape else latents
        if type(scheduler).__name__ not in _EULER or config.get("stochastic_sampling") or config.get("invert_sigmas"):
            return latents
        previous, self._previous = self._previous, latents
        if previous is None or previous.shape != latents.shape or not 0 < scheduler.step_index < len(scheduler.sigmas):
            return latents
        # An Euler step is a straight line, which ends in the prediction where sigma is 0.
        before, now = scheduler.sigmas[scheduler.step_index - 1 : scheduler.step_index + 1]
        return latents + (latents - previous) * (now / (before - now))
