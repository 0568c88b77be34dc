"""Follow what a single file says about how its denoiser is sampled. diffusers looks only at the configs."""

import inspect
from typing import Any

import torch

from offload_disk.errors import OffloadError
from offload_disk.integrations.loading.single_files.tracing import SingleFile

_PREDICTIONS = {"v": "v_prediction", "v_prediction": "v_prediction", "epsilon": "epsilon", "eps": "epsilon"}
_PREDICTION_KEYS = ("modelspec.prediction_type", "modelspec.predict_key", "prediction_type")
_EDM_SIGMAS = {"edm_vpred.sigma_min": "sigma_min", "edm_vpred.sigma_max": "sigma_max"}


def scheduler_for(file: SingleFile, scheduler: Any) -> Any:
    """The scheduler of the pipeline's configs, changed as far as the file says otherwise."""
    from diffusers import EDMEulerScheduler

    tensors, kind, is_edm = file.tensors, type(scheduler).__name__, hasattr(scheduler, "precondition_noise")
    if sigmas := {setting: float(tensors[name]) for name, setting in _EDM_SIGMAS.items() if name in tensors}:
        settings = {"prediction_type": "v_prediction", "sigma_data": 1.0, "sigma_schedule": "exponential", **sigmas}
        return type(scheduler).from_config(scheduler.config, **settings) if is_edm else EDMEulerScheduler(**settings)
    is_diffusion = scheduler.config.get("prediction_type") in _PREDICTIONS.values() and "Flow" not in kind
    needs = {"edm_mean": is_edm, "v_pred": is_diffusion, "ztsnr": is_diffusion and not is_edm}
    if unmet := [name for name, is_met in needs.items() if name in tensors and not is_met]:
        raise OffloadError(
            f"{file} has the marker {unmet[0]}, which the {kind} of these configs cannot follow. "
            "Name the configs of the model that it was trained from."
        )
    # Trainers write a prediction type for flow-matching models too, where it means nothing.
    stated = _stated(file) if is_diffusion and not is_edm else {}
    if all(scheduler.config.get(name) == value for name, value in stated.items()):
        return scheduler
    return configured(type(scheduler), scheduler.config, **stated)


def configured(cls: Any, config: Any, **settings: Any) -> Any:
    """`cls.from_config`. A class that has no setting for a zero terminal SNR gets that schedule as its betas."""
    from diffusers import EulerDiscreteScheduler

    parameters = inspect.signature(cls.__init__).parameters
    ends_at_zero = settings.get("rescale_betas_zero_snr", config.get("rescale_betas_zero_snr"))
    if ends_at_zero and "rescale_betas_zero_snr" not in parameters and "trained_betas" in parameters:
        signal = EulerDiscreteScheduler.from_config(config, rescale_betas_zero_snr=True).alphas_cumprod.double()
        settings["trained_betas"] = (1 - signal / torch.cat([signal.new_ones(1), signal[:-1]])).tolist()
        settings.pop("rescale_betas_zero_snr", None)
        config = {**config, "rescale_betas_zero_snr": False}  # or a scheduler made from this one would rescale again
    return cls.from_config(config, **settings)


def _stated(file: SingleFile) -> dict[str, Any]:
    """Marker tensors count before the header, which a merge copies from one of its sources."""
    tensors = file.tensors
    header = {key: value.lower() for key, value in file.stored.metadata.items() if isinstance(value, str)}
    settings: dict[str, Any] = {}
    if "v_pred" in tensors or header.get("ss_v_parameterization") == "true":
        settings["prediction_type"] = "v_prediction"
    elif said := next((header[key] for key in _PREDICTION_KEYS if key in header), None):
        if said not in _PREDICTIONS:
            raise OffloadError(f"{file} says that its model predicts {said!r}, and only v and epsilon are known.")
        settings["prediction_type"] = _PREDICTIONS[said]
    if "ztsnr" in tensors or header.get("ss_zero_terminal_snr") == "true":
        settings["rescale_betas_zero_snr"] = True
    return settings
