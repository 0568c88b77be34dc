"""`--scheduler`, `--sigmas`, `--shift` and `--prediction`, beside the same done by hand in diffusers."""

import copy
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from diffusers import DPMSolverMultistepScheduler, EulerDiscreteScheduler, FlowMatchEulerDiscreteScheduler
from PIL import Image

from offload_disk.cli.options import GenerationFlags, ModelFlags, OutputFlags
from offload_disk.cli.request import read_request
from offload_disk.cli.spellings import parse_seeds
from offload_disk.errors import ArgumentError
from offload_disk.generation.arguments import Calls
from offload_disk.generation.samplers import SAMPLERS, Sampling
from offload_disk.generation.schedulers import scheduler_for
from offload_disk.generation.stored import read_settings
from offload_disk.recipes.choices import Choices
from offload_disk.recipes.recipe import resolve
from tests.support.commands import SHORT, SMALL, args, assert_saved, invoke, pixels, plain, refusal, run
from tests.support.twins.twin import picture

pytestmark = pytest.mark.usefixtures("workplace")

DIFFUSION = diffusers.PNDMScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1)
FLOW = FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.02)
FLOW_SOLVER = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)


def made(own, **typed):
    return scheduler_for(Sampling().changed(**typed), copy.deepcopy(own))


@pytest.mark.parametrize(
    ("name", "flags", "cls", "settings", "keywords"),
    [
        (
            "sd",
            "--scheduler 'DPM++ 2M SDE Karras'",
            DPMSolverMultistepScheduler,
            {"algorithm_type": "sde-dpmsolver++", "use_karras_sigmas": True},
            {},
        ),
        (
            "sd",
            "--scheduler euler --sigmas sgm_uniform --prediction v",
            EulerDiscreteScheduler,
            {"timestep_spacing": "trailing", "prediction_type": "v_prediction"},
            {},
        ),
        ("sd", "--scheduler euler --sigmas 14.6,2", EulerDiscreteScheduler, {}, {"sigmas": [14.6, 2, 0]}),
        (
            "flux",
            "--shift 5 --sigmas 1,0.6,0",
            FlowMatchEulerDiscreteScheduler,
            {"shift": 5, "use_dynamic_shifting": False},
            {"sigmas": [1, 0.6]},
        ),
        (
            "wan",
            "--scheduler uni_pc --shift 8",
            diffusers.UniPCMultistepScheduler,
            {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 8},
            {"num_frames": 1},
        ),
    ],
)
def test_a_card_s_sampling_gives_the_picture_of_diffusers(name, flags, cls, settings, keywords):
    run(f"{name} {SMALL} {flags} {SHORT if name != 'sd' else ''} {'--frames 1' if name == 'wan' else ''}")
    pipe = plain(name)
    usual = pixels(pipe, **{key: value for key, value in keywords.items() if key != "sigmas"})
    pipe.scheduler = cls.from_config(pipe.scheduler.config, **settings)
    expected = pixels(pipe, **keywords)
    assert not np.array_equal(usual, expected)
    assert_saved("output.png", expected.reshape(16, 16, 3))


@pytest.mark.slow
def test_a_solver_that_the_pipeline_would_fail_on_takes_its_levels():
    """With two steps its first and last are both of the first order, and so they are Euler's."""
    picture().save("start.png")
    line = f"flux {SMALL} {SHORT} --image start.png --steps 4 {args(strength=0.5)}"
    run(f"{line} -o euler.png")
    run(f"{line} --scheduler dpmpp_2m -o solver.png")
    euler, solver = (np.asarray(Image.open(file), float) for file in ("euler.png", "solver.png"))
    assert np.abs(euler - solver).max() <= 1
    assert "heun cannot start from an image" in invoke(f"{line} --scheduler heun").stderr


@pytest.mark.parametrize(
    ("spellings", "sampling"),
    [
        (["euler_a", "Euler a", "euler_ancestral", "k_euler_a"], Sampling("euler_a")),
        (["DPM++ 2M Karras", "dpmpp_2m_karras", "dpmpp_2m/karras"], Sampling("dpmpp_2m", "karras")),
        (["DPM++ 3M SDE Exponential", "dpmpp_3m_sde_gpu exponential"], Sampling("dpmpp_3m_sde", "exponential")),
        (["DPM2 a", "dpm_2_ancestral"], Sampling("dpm_2_a")),
        (["UniPC", "uni_pc"], Sampling("uni_pc")),
        (["EulerDiscrete"], Sampling("EulerDiscrete")),
    ],
)
def test_the_spellings_of_a_sampler(spellings, sampling):
    assert {Sampling().changed(scheduler=text) for text in spellings} == {sampling}


def denoised(scheduler, is_flow, **schedule):
    """By a perfect model of data that are all 0.5."""
    scheduler.set_timesteps(**schedule)
    torch.manual_seed(0)
    sample = torch.randn(1, 4, 2, 2) * (1 if is_flow else scheduler.init_noise_sigma)
    for index, timestep in enumerate(scheduler.timesteps):
        if is_flow:
            prediction = (sample - 0.5) / scheduler.sigmas[index]
        else:
            scheduler.scale_model_input(sample, timestep)
            sigma = scheduler.sigmas[index]
            scale = 1 if scheduler.init_noise_sigma != 1 else (1 + sigma**2) ** 0.5
            prediction = (sample * scale - 0.5) / sigma
        sample = scheduler.step(prediction, timestep, sample, return_dict=False)[0]
    return sample


SOLVERS = [
    "euler",
    "euler_a",
    "heun",
    "uni_pc",
    *(name for name in SAMPLERS if name.startswith("dpmpp")),
]


@pytest.mark.parametrize("sigmas", [None, "karras", "exponential", "beta", "simple", "normal", "1,0.7,0.4,0.2,0.1"])
def test_every_solver_follows_every_schedule_to_the_data(sigmas):
    cases = [
        (DIFFUSION, {"num_inference_steps": 5}),
        (FLOW, {"sigmas": np.linspace(1, 0.2, 5), "mu": 1.0}),  # as Qwen-Image calls it
        (FLOW_SOLVER, {"num_inference_steps": 5}),  # as Wan does
    ]
    for own, schedule in cases:
        for name in SOLVERS:
            sample = denoised(made(own, scheduler=name, sigmas=sigmas), own is not DIFFUSION, **schedule)
            assert torch.allclose(sample, torch.tensor(0.5), atol=0.1), (type(own), name)


@pytest.mark.parametrize(
    ("own", "name", "settings"),
    [
        (DIFFUSION, "euler_a", {"use_karras_sigmas": True}),
        (FLOW_SOLVER, "dpmpp_2m", {"use_karras_sigmas": True, "shift": 3}),
    ],
)
def test_a_solver_without_the_curve_gets_the_levels_of_euler(own, name, settings):
    euler = (EulerDiscreteScheduler if own is DIFFUSION else FlowMatchEulerDiscreteScheduler).from_config(
        own.config, **settings
    )
    scheduler = copy.deepcopy(made(own, scheduler=name, sigmas="karras"))
    for each in euler, scheduler:
        each.set_timesteps(6)
    assert torch.equal(scheduler.timesteps, euler.timesteps) and torch.allclose(scheduler.sigmas, euler.sigmas)


def test_the_schedule_of_a_four_step_lora():
    for own, schedule in (FLOW, {"sigmas": [1, 0.75, 0.5, 0.25], "mu": 2.0}), (FLOW_SOLVER, {"num_inference_steps": 4}):
        scheduler = made(own, scheduler="euler", sigmas="simple", shift=3)
        scheduler.set_timesteps(**schedule)
        assert scheduler.sigmas.tolist() == pytest.approx([1, 0.9, 0.75, 0.5, 0])


def test_the_beta_curve_has_the_quantiles_of_scipy():
    scheduler = made(FlowMatchEulerDiscreteScheduler(), sigmas="beta")
    scheduler.set_timesteps(6)
    # scipy.stats.beta.ppf([1, 0.8, 0.6, 0.4, 0.2, 0], 0.6, 0.6)
    quantiles = np.array([1, 0.87707825, 0.63729901, 0.36270099, 0.12292175, 0])
    assert scheduler.sigmas[:-1].tolist() == pytest.approx(0.001 + 0.999 * quantiles, abs=1e-7)


def test_several_steps_and_a_range_of_seeds_are_a_sweep():
    run("sd -p fox --size 16 --steps 1,2 --seed 4-5")
    pipe = plain("sd")
    for steps, seed in (1, 4), (2, 5):
        [file] = Path("outputs").glob(f"0001-fox-steps-{steps}-seed-{seed}-*.png")
        generator = torch.Generator().manual_seed(seed)
        assert_saved(file, pixels(pipe, prompt="fox", num_inference_steps=steps, generator=generator)[0])


def test_a_random_seed_is_shown_and_recorded():
    shown = run(f"sd {SMALL} --seed random").stdout
    assert f"Seed {read_settings('output.png').settings['Seed']}\n" in shown
    assert len(parse_seeds("random,random,random")) > 1 and parse_seeds("1..3,2,7") == [1, 2, 3, 7]
    for text in "5-1", "1-", f"0-{10**18}":
        with pytest.raises(ArgumentError):
            parse_seeds(text)


def test_each_setting_makes_a_new_output_on_a_rerun():
    recipe = resolve(Choices("sd"))

    def identity(**flags):
        request = read_request("sd", GenerationFlags(prompt=["fox"], **flags), OutputFlags(), ModelFlags())
        calls = Calls(recipe, request)
        return repr(calls.identity(calls.jobs[0]))

    changes = [{}, {"scheduler": "dpmpp_2m"}, {"scheduler": "dpmpp_2m_sde"}, {"sigmas": "trailing"}, {"shift": 2.0}]
    changes += [{"prediction": "v"}, {"upscale": 2.0}, {"upscale": 2.0, "upscale_strength": 0.3}]
    changes += [{"literal_prompts": True}, {"steps": "3"}]
    assert len({identity(**flags) for flags in changes}) == len(changes)
    assert identity(sigmas="sgm_uniform") == identity(sigmas="trailing")


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("sd --scheduler res_multistep", "there is no sampler 'res_multistep'"),
        ("sd --shift 3", "for flow-matching models"),
        ("sd --sigmas karras", "DDIMScheduler cannot follow these --sigmas"),
        ("sd --sigmas 1,2", "falling noise levels"),
        ("sd --sigmas 1,nan", "falling noise levels"),
        ("sd --sigmas karas", "Did you mean 'karras'"),
        ("sd --sigmas 3,2,1 --steps 2", "lists 3 steps"),
        ("sd --steps 2,100000", "limit"),
        ("flux --shift nan", "above 0"),
        ("flux --prediction v", "for diffusion models"),
        ("flux --sigmas 14,2", "at most 1"),
    ],
)
def test_what_cannot_be_followed_is_refused(line, problem):
    assert problem in refusal(f"{line} -p fox")
