"""How a generation is sampled, in the words of model cards, the web UIs and ComfyUI."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from offload_disk.errors import ArgumentError
from offload_disk.generation import limits
from offload_disk.recipes.failures import check_name


class Sampler(NamedTuple):
    """A scheduler of diffusers, named without "Scheduler"."""

    cls: str
    settings: Mapping[str, Any] = {}
    flow_cls: str | None = None  # where flow-matching models need another


def _dpm(order: int, algorithm: str, solver: str = "midpoint") -> dict[str, Any]:
    return {"solver_order": order, "algorithm_type": algorithm, "solver_type": solver}


SAMPLERS = {
    "euler": Sampler("EulerDiscrete", flow_cls="FlowMatchEulerDiscrete"),
    "euler_a": Sampler("EulerAncestralDiscrete", flow_cls="LTXEulerAncestralRF"),
    "heun": Sampler("HeunDiscrete", flow_cls="FlowMatchHeunDiscrete"),
    "dpm_2": Sampler("KDPM2Discrete"),
    "dpm_2_a": Sampler("KDPM2AncestralDiscrete"),
    "dpmpp_2m": Sampler("DPMSolverMultistep", _dpm(2, "dpmsolver++")),
    "dpmpp_2m_sde": Sampler("DPMSolverMultistep", _dpm(2, "sde-dpmsolver++")),
    "dpmpp_2m_sde_heun": Sampler("DPMSolverMultistep", _dpm(2, "sde-dpmsolver++", "heun")),
    "dpmpp_3m_sde": Sampler("DPMSolverMultistep", _dpm(3, "sde-dpmsolver++")),
    "dpmpp_2s": Sampler("DPMSolverSinglestep", _dpm(2, "dpmsolver++") | {"lower_order_final": True}),
    "dpmpp_sde": Sampler("DPMSolverSinglestep", _dpm(2, "sde-dpmsolver++") | {"lower_order_final": True}),
    "uni_pc": Sampler("UniPCMultistep"),
    "uni_pc_bh2": Sampler("UniPCMultistep", {"solver_type": "bh2"}),
    "deis": Sampler("DEISMultistep"),
    "sa_solver": Sampler("SASolver"),
    "lms": Sampler("LMSDiscrete"),
    "plms": Sampler("PNDM", {"skip_prk_steps": True}),
    "ddim": Sampler("DDIM"),
    "ddpm": Sampler("DDPM"),
    "lcm": Sampler("LCM", flow_cls="FlowMatchLCM"),
    "tcd": Sampler("TCD"),
}
CURVES = ("karras", "exponential", "beta")  # of sigmas
_SPACINGS = {"trailing": "trailing", "sgm_uniform": "trailing", "simple": "trailing"}  # of timesteps
_SPACINGS |= {"linspace": "linspace", "normal": "linspace", "leading": "leading"}
_SCHEDULES = {curve: curve for curve in CURVES} | _SPACINGS
PREDICTIONS: dict[str, dict[str, Any]] = {
    "epsilon": {"prediction_type": "epsilon"},
    "v": {"prediction_type": "v_prediction"},
    "v_zsnr": {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True},
    "sample": {"prediction_type": "sample"},
}
_PREDICTION_NAMES = {name: name for name in PREDICTIONS} | {"eps": "epsilon", "v_prediction": "v", "x0": "sample"}


@dataclass(frozen=True)
class Sampling:
    """None keeps what the checkpoint has."""

    scheduler: str | None = None  # a key of `SAMPLERS`, or the name of a class
    sigmas: str | tuple[float, ...] | None = None  # a curve, a spacing, or each step's noise level before the shift
    shift: float | None = None
    prediction: str | None = None  # a key of `PREDICTIONS`

    def __bool__(self) -> bool:
        return any(value is not None for value in vars(self).values())

    @property
    def sigmas_text(self) -> str | None:
        return ",".join(map(repr, self.sigmas)) if isinstance(self.sigmas, tuple) else self.sigmas

    def changed(
        self,
        scheduler: str | None = None,
        sigmas: str | None = None,
        shift: float | None = None,
        prediction: str | None = None,
    ) -> "Sampling":
        """With those of these that are given, as people type them."""
        name, schedule = (self.scheduler, None) if scheduler is None else split_sampler(scheduler)
        if shift is not None and not 0 < shift <= limits.SHIFT:
            raise ArgumentError(f"--shift must be above 0 and at most {limits.SHIFT:,}, not {shift}.")
        return Sampling(
            name,
            schedule or self.sigmas if sigmas is None else _parse_sigmas(sigmas),
            shift or self.shift,
            self.prediction if prediction is None else _meaning(prediction, _PREDICTION_NAMES, "--prediction"),
        )


def split_sampler(text: str) -> tuple[str, str | None]:
    """The sampler and the schedule in a name such as "DPM++ 2M Karras". Any other text is left for a class's name."""
    for ending, schedule in {"": None, **_SCHEDULES}.items():
        for name in SAMPLERS:
            if _letters(text) == _letters(name + ending):
                return name, schedule
    return text, None


def _letters(name: str) -> str:
    """What all spellings of a name have in common."""
    return re.sub(r"^k_|_gpu|[^a-z0-9]", "", name.lower().replace("++", "pp").replace("ancestral", "a"))


def _meaning(text: str, meanings: Mapping[str, str], flag: str) -> str:
    name = re.sub(r"[ -]", "_", text.strip().lower())
    check_name(name, meanings, f"{flag}: there is no")
    return meanings[name]


def _parse_sigmas(text: str) -> str | tuple[float, ...]:
    if text.strip()[:1].isalpha():
        return _meaning(text, _SCHEDULES, "--sigmas")
    parts = text.strip("[] ").split(",")
    limits.STEPS.check(len(parts) - 1, "--sigmas")
    try:
        levels = [float(part) for part in parts]
    except ValueError:
        levels = []
    levels = levels[:-1] if levels[-1:] == [0] else levels  # the end of the last step, which some lists spell out
    if not levels or not all(math.inf > high > low for high, low in pairwise([*levels, 0])):
        raise ArgumentError(f"--sigmas {text}: give a name, such as karras, or falling noise levels, as in 1,0.75,0.4.")
    return tuple(levels)
