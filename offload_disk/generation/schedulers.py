"""The scheduler that a `Sampling` describes, made from the checkpoint's own.

Where diffusers can do what is asked, this only configures it. But each of its solvers knows only some ways to choose
noise levels. For the others, the solver takes the levels that the Euler scheduler would choose, and steps as always.
"""

import inspect
from difflib import get_close_matches
from typing import Any

import numpy as np
import torch

from offload_disk.errors import ArgumentError
from offload_disk.generation.samplers import CURVES, PREDICTIONS, SAMPLERS, Sampler, Sampling
from offload_disk.recipes.schedulers import converted, find_scheduler, follows_a_flow, scheduler_names

# Their steps depend on nothing of the schedule but `sigmas` and `timesteps`, and can end at a sigma of zero.
_TAKE_ANY_LEVELS = {
    f"{name}Scheduler"
    for name in (
        *("EulerDiscrete", "EulerAncestralDiscrete", "HeunDiscrete", "LMSDiscrete"),
        *("DPMSolverMultistep", "DPMSolverSinglestep", "UniPCMultistep"),
        *("FlowMatchEulerDiscrete", "FlowMatchHeunDiscrete", "FlowMatchLCM", "LTXEulerAncestralRF"),
    )
}
_MOST_NOISE = 1 - 1e-6  # of a flow, for a solver that takes the logarithm of the signal
_BETA = 0.6  # both parameters of the distribution in "Beta Sampling is All You Need" (Lee et al., 2024)


def check_sampler(name: str) -> None:
    known = [*SAMPLERS, *(each.removesuffix("Scheduler") for each in scheduler_names())]
    if name.removesuffix("Scheduler") not in known:
        nearest = get_close_matches(name.removesuffix("Scheduler"), known, n=1, cutoff=0.7)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Name a class of diffusers, or {', '.join(SAMPLERS)}."
        raise ArgumentError(f"--scheduler: there is no sampler {name!r}. {hint}")


def scheduler_for(sampling: Sampling, own: Any) -> Any:
    """Raises `ArgumentError` for what this kind of model, or this sampler, cannot follow."""
    is_flow = follows_a_flow(own)
    cls, settings = _class_for(sampling.scheduler, own)
    changes = _shift(sampling.shift, cls, is_flow) | _prediction(sampling.prediction, cls, is_flow)
    changes |= _schedule(sampling.sigmas)
    if cls is type(own) and not settings and not changes:
        return own
    new = _configured(own, cls, sampling, settings | changes)
    follows = sampling.sigmas is None or _follows_by_itself(cls, sampling.sigmas, is_flow)
    # Many pipelines for flows pass noise levels of their own, which not every solver takes.
    if follows and not (is_flow and cls.__name__ in _TAKE_ANY_LEVELS):
        return new
    if cls.__name__ not in _TAKE_ANY_LEVELS or is_flow is None:
        raise ArgumentError(f"{cls.__name__} cannot follow these --sigmas. Choose another --scheduler, such as euler.")
    if is_flow and (sampling.sigmas == "leading" or (isinstance(sampling.sigmas, tuple) and sampling.sigmas[0] > 1)):
        raise ArgumentError("--sigmas: a flow-matching model takes levels of at most 1, and no leading timesteps.")
    euler = _configured(own, _class_for("euler", own)[0], sampling, changes)
    return _with_levels_of(euler, new, sampling.sigmas, is_needed=not follows or _lacks_a_schedule(cls))


def _class_for(name: str | None, own: Any) -> tuple[Any, dict[str, Any]]:
    if name is None:
        return type(own), {}
    sampler, is_flow = SAMPLERS.get(name, Sampler(name)), follows_a_flow(own)
    if sampler.flow_cls and is_flow is None:
        raise ArgumentError(f"--scheduler {name}: {type(own).__name__} does not tell how this model was trained.")
    return find_scheduler((is_flow and sampler.flow_cls) or sampler.cls), dict(sampler.settings)


def _takes(function: Any, name: str) -> bool:
    return name in inspect.signature(function).parameters


def _shift(shift: float | None, cls: Any, is_flow: bool | None) -> dict[str, Any]:
    """One fixed shift, also where the checkpoint's depends on the size or stretches the last step."""
    if shift is None:
        return {}
    if is_flow is False or not (_takes(cls, "shift") or _takes(cls, "flow_shift") or cls.__name__ in _TAKE_ANY_LEVELS):
        raise ArgumentError(f"--shift is for flow-matching models, and {cls.__name__} takes none for this one.")
    return {"shift": shift, "flow_shift": shift, "use_dynamic_shifting": False, "shift_terminal": None}


def _prediction(prediction: str | None, cls: Any, is_flow: bool | None) -> dict[str, Any]:
    if prediction is None:
        return {}
    if is_flow or not _takes(cls, "prediction_type"):
        raise ArgumentError(f"--prediction is for diffusion models, and {cls.__name__} takes none for this one.")
    return PREDICTIONS[prediction]


def _schedule(sigmas: str | tuple[float, ...] | None) -> dict[str, Any]:
    if sigmas is None:
        return {}
    # The beta curve is turned on later, since the constructors would ask for SciPy.
    settings: dict[str, Any] = {f"use_{curve}_sigmas": curve == sigmas != "beta" for curve in CURVES}
    if sigmas in CURVES:
        return settings | {"use_lu_lambdas": False, "sigma_schedule": sigmas}
    return settings | {"use_lu_lambdas": False} | ({"timestep_spacing": sigmas} if isinstance(sigmas, str) else {})


def _follows_by_itself(cls: Any, sigmas: str | tuple[float, ...], is_flow: bool | None) -> bool:
    if sigmas not in CURVES:
        return isinstance(sigmas, str) and not is_flow and _takes(cls, "timestep_spacing")
    if _takes(cls, "use_flow_sigmas") and is_flow:  # such a solver would compute the levels of a diffusion model
        return False
    return _takes(cls, f"use_{sigmas}_sigmas") or (sigmas != "beta" and _takes(cls, "sigma_schedule"))


def _lacks_a_schedule(cls: Any) -> bool:
    """It takes the levels that a pipeline passes as they are: without the model's shift, and without the last step."""
    return _takes(cls.set_timesteps, "sigmas") and not (_takes(cls, "shift") or _takes(cls, "flow_shift"))


def _configured(own: Any, cls: Any, sampling: Sampling, settings: dict[str, Any]) -> Any:
    new = converted(own, cls, **settings)
    if sampling.sigmas == "beta" and _takes(cls, "use_beta_sigmas"):
        new.register_to_config(use_beta_sigmas=True)
        _override(new, _convert_to_beta=_beta_levels)
    return new


def _with_levels_of(euler: Any, scheduler: Any, schedule: str | tuple[float, ...] | None, is_needed: bool) -> Any:
    """Unless `is_needed`, only when the pipeline passes what the scheduler cannot take."""
    own_method, is_flow = type(scheduler).set_timesteps, follows_a_flow(euler)
    takes_mu = _takes(own_method, "mu") and scheduler.config.get("use_dynamic_shifting")

    def set_timesteps(
        self: Any,
        num_inference_steps: int | None = None,
        device: Any = None,
        sigmas: Any = None,
        mu: float | None = None,
        timesteps: Any = None,
    ) -> None:
        shifting = {"mu": mu} if takes_mu else {}
        passed = {name: each for name, each in {"sigmas": sigmas, "timesteps": timesteps}.items() if each is not None}
        ignores_shift = euler.config.get("use_dynamic_shifting") and not takes_mu
        if not (is_needed or ignores_shift) and all(_takes(own_method, name) for name in passed):
            own_method(self, num_inference_steps, device=device, **passed, **shifting)
            return
        steps = num_inference_steps or len(next(iter(passed.values())))
        if passed and self.order > 1:
            _override(self, set_begin_index=_refuse_a_later_start)
        if isinstance(schedule, tuple):
            passed = {"sigmas": list(schedule) if is_flow else [*schedule, 0.0]}
        elif is_flow and schedule in ("trailing", "linspace"):
            passed = {"sigmas": np.linspace(1, 1 / steps, steps)} if schedule == "trailing" else {}
        euler.set_timesteps(None if passed else steps, device=device, **passed, **({"mu": mu} if is_flow else {}))
        own_method(self, len(euler.timesteps), device=device, **shifting)  # which resets the solver
        _copy_levels(euler, self)

    # Pipelines for flows add noise to an input by this method.
    lacking = {"scale_noise": type(euler).scale_noise} if is_flow and not hasattr(scheduler, "scale_noise") else {}
    _override(scheduler, set_timesteps=set_timesteps, **lacking)
    return scheduler


def _copy_levels(euler: Any, scheduler: Any) -> None:
    sigmas, timesteps = euler.sigmas, euler.timesteps
    if "Heun" in type(scheduler).__name__:  # which calls the model at both ends of a step
        sigmas = torch.cat([sigmas[:1], sigmas[1:-1].repeat_interleave(2), sigmas[-1:]])
        timesteps = torch.cat([timesteps[:1], timesteps[1:].repeat_interleave(2)])
    if scheduler.config.get("use_flow_sigmas") and _takes(type(scheduler), "use_flow_sigmas"):
        sigmas = sigmas.clamp(max=_MOST_NOISE)
    scheduler.sigmas, scheduler.timesteps = sigmas.to(scheduler.sigmas.device), timesteps


def _refuse_a_later_start(scheduler: Any, begin_index: int = 0) -> None:
    """A pipeline that passes noise levels takes each call of the model for a step, and so would skip too many."""
    if begin_index:
        raise ArgumentError("--scheduler heun cannot start from an image in this pipeline. Choose another sampler.")
    scheduler._begin_index = 0


def _override(scheduler: Any, **methods: Any) -> None:
    """By a subclass, so that it also holds for a copy that the pipeline makes."""
    cls = type(scheduler)
    scheduler.__class__ = type(cls.__name__, (cls,), {"__module__": cls.__module__, **methods})


def _beta_levels(scheduler: Any, in_sigmas: Any, num_inference_steps: int) -> np.ndarray:
    """diffusers' `_convert_to_beta`, with the quantiles found by integration. SciPy would slow down every start."""
    # With x ** _BETA as the variable, the density has no pole in the lower half. The upper half mirrors it.
    lower = np.linspace(0, 0.5**_BETA, 100_001) ** (1 / _BETA)
    density = (1 - lower) ** (_BETA - 1)
    mass = np.concatenate([[0], np.cumsum(density[1:] + density[:-1])])
    shares = np.linspace(1, 0, num_inference_steps)
    nearer_end = np.interp(np.minimum(shares, 1 - shares), mass / mass[-1] / 2, lower)
    high = scheduler.config.get("sigma_max") or float(in_sigmas[0])
    low = scheduler.config.get("sigma_min") or float(in_sigmas[-1])
    return np.asarray(low + np.where(shares > 0.5, 1 - nearer_end, nearer_end) * (high - low))
