import diffusers
import pytest
import torch

from offload_disk.generation.estimates import Estimates
from tests.support.models import noise

FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("FlowMatchEulerDiscreteScheduler", {"shift": 3.0}),
        ("EulerDiscreteScheduler", {}),
        ("UniPCMultistepScheduler", FLOW),
        ("DPMSolverMultistepScheduler", FLOW),
    ],
)
def test_an_exact_denoiser_shows_its_result_at_the_second_step(name, config):
    scheduler = getattr(diffusers, name)(**config)
    scheduler.set_timesteps(20)
    estimates, clean = Estimates(scheduler), noise(1, 4, 8, 8)
    latents = noise(1, 4, 8, 8, seed=1) * scheduler.sigmas[0]
    for timestep, sigma in zip(scheduler.timesteps[:2], scheduler.sigmas, strict=False):
        latents = scheduler.step((latents - clean) / sigma, timestep, latents)[0]
        estimate = estimates(latents)
    assert torch.allclose(estimate, clean, atol=1e-3) and not torch.allclose(latents, clean, atol=1)


def test_another_scheduler_shows_its_latents():
    latents = noise(1, 4, 8, 8)
    assert Estimates(diffusers.DDIMScheduler())(latents) is latents
