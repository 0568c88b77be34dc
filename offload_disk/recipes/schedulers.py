"""Another scheduler, with the settings of the checkpoint's own."""

import inspect
import re
from typing import Any

from offload_disk.errors import ArgumentError
from offload_disk.integrations.loading.single_files.sampling import configured
from offload_disk.recipes.failures import check_name, explained


def scheduler_names() -> list[str]:
    import diffusers

    return [name for name in dir(diffusers) if name.endswith("Scheduler")]


def find_scheduler(name: str) -> Any:
    import diffusers

    name = name if name.endswith("Scheduler") else f"{name}Scheduler"
    check_name(name, scheduler_names(), "--scheduler: this diffusers has no")
    return getattr(diffusers, name)


def converted(scheduler: Any, cls: Any, **changes: Any) -> Any:
    """A scheduler that expects another prediction than the model makes would give noise, and no error."""
    config, settings = scheduler.config, {}
    parameters = inspect.signature(cls.__init__).parameters
    if follows_a_flow(scheduler):
        shift = config.get("flow_shift" if config.get("use_flow_sigmas") else "shift", 1.0)
        if "use_flow_sigmas" in parameters:
            settings = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": shift}
        elif "shift" in parameters:
            settings = {"shift": shift}
    with explained(f"Cannot make a {cls.__name__} from the settings of {type(scheduler).__name__}", ArgumentError):
        new = configured(cls, config, **settings | changes)
    was_flow = follows_a_flow(scheduler)
    is_flow = "use_flow_sigmas" in settings or (False if "prediction_type" in parameters else follows_a_flow(new))
    if None not in (was_flow, is_flow) and was_flow != is_flow:
        model = "flow matching" if was_flow else "diffusion"
        raise ArgumentError(f"--scheduler: {cls.__name__} cannot sample a model that was trained for {model}.")
    if _timestep_of_a_sigma(scheduler) != _timestep_of_a_sigma(new):
        reason = f"it gives the noise level in other terms than {type(scheduler).__name__}"
        raise ArgumentError(f"--scheduler: {cls.__name__} cannot sample this model: {reason}.")
    return new


def _timestep_of_a_sigma(scheduler: Any) -> float | str | None:
    """EDM's and similar models take a function of sigma. None for those that take a step of their training."""
    if hasattr(scheduler, "precondition_noise"):
        return float(scheduler.precondition_noise(2.0))
    takes_type = "timestep_type" in inspect.signature(type(scheduler).__init__).parameters
    return "continuous" if takes_type and scheduler.config.timestep_type == "continuous" else None


def follows_a_flow(scheduler: Any) -> bool | None:
    """None if neither its name nor its settings tell."""
    prediction = scheduler.config.get("prediction_type")
    if re.search("Flow|RFScheduler", type(scheduler).__name__) or prediction == "flow_prediction":
        return True
    return None if prediction is None else False
