"""`run_many` gives what a loop over its calls gives, on fewer reads."""

import contextlib
import copy
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import diffusers
import numpy as np
import pytest
import torch
import transformers

from offload_disk.api import run_tasks
from offload_disk.errors import ArgumentError, OffloadError, OffloadWarning
from offload_disk.runtime import OffloadedModel
from offload_disk.scheduling import Router, batch_size, lockstep
from tests.support import denoisers, models
from tests.support.denoisers import call_of
from tests.support.loras import lora_for
from tests.support.offloading import both_levels, stream
from tests.support.simulated_gpu import simulated_gpu

pytestmark = pytest.mark.filterwarnings("error::offload_disk.errors.OffloadWarning")
exhaustive = pytest.mark.exhaustive
STEPS = 3
small = partial(denoisers.wan, num_layers=2)


def prompts(count, **arguments):
    """Makes the calls for a pipeline. An argument that is a list has a value for each call."""

    def make(pipe):
        owns = [{k: v[n] if isinstance(v, list) else v for k, v in arguments.items()} for n in range(count)]
        return [call_of(pipe, **dict(prompt=n, seed=n, steps=STEPS) | own) for n, own in enumerate(owns)]

    return make


def as_in_a_loop(twins, make, together=16):
    return twins.agree(
        lambda pipe: [pipe(**call)[0] for call in make(pipe)],
        lambda pipe: [result[0] for result in twins.offload.run_many(make(pipe), together)],
    )


def at_step(step, action):
    return lambda pipe, index, timestep, tensors: (index == step and action(pipe) and False) or {}


def one_by_one(reason):
    return pytest.warns(OffloadWarning, match=f"Calls run one by one, since .*{reason}")


@pytest.mark.slow
def test_what_four_flux_prompts_read(twins_of):
    wide = partial(denoisers.flux, num_attention_heads=16)
    twins = twins_of(wide)
    assert 0.15 < as_in_a_loop(twins, prompts(4, steps=20), together=4) / 80 <= 0.22


@exhaustive
def test_when_the_results_of_all_prompts_do_not_fit_some_layers_are_still_reused(twins_of):
    twins = twins_of(partial(denoisers.flux, num_attention_heads=14, num_single_layers=2))
    assert 0.15 < as_in_a_loop(twins, prompts(4, steps=20), together=4) / 80 < 0.24


@pytest.mark.parametrize("level", [pytest.param("block_level", marks=exhaustive), "leaf_level"])
def test_prompts_and_their_guidance_passes_share_one_read(twins_of, level):
    twins = twins_of(small, level=level, reuse_results=False)
    assert as_in_a_loop(twins, prompts(3, guided=True)) < STEPS + 2
    assert (twins.stats.passes_shared, twins.stats.passes_discarded) == (3 * (STEPS - 1), 0)
    assert twins.stats.peak_host_bytes <= twins.offload.plan.host_bytes


@pytest.mark.parametrize("level", ["block_level", pytest.param("leaf_level", marks=exhaustive)])
def test_calls_of_unlike_size_and_length(twins_of, level):
    steps, guided = [2, 5, 1, 3, 4], [True, False, False, True, False]
    make = prompts(5, steps=steps, guided=guided, height=[32, 64, 32, 16, 32])
    twins = twins_of(small, level=level)
    assert as_in_a_loop(twins, make, together=3) < 0.6 * 20
    assert twins.stats.results_reused > 0 and not twins.stats.passes_discarded


@exhaustive
def test_one_at_a_time_reads_for_each(twins_of):
    assert as_in_a_loop(twins_of(small, reuse_results=False), prompts(2), together=1) >= 2 * STEPS


def test_auto_takes_more_calls_while_steps_wait_and_fewer_when_memory_is_short(twins_of, monkeypatch):
    twins, ticks = twins_of(small, reuse_results=False), iter(range(0, 10**6, 100))
    monkeypatch.setattr(batch_size.BatchSize, "idle_seconds", lambda self: next(ticks))
    assert as_in_a_loop(twins, prompts(8), "auto") < STEPS + 2
    monkeypatch.setattr(batch_size, "available_memory", lambda: 1)
    assert as_in_a_loop(twins, prompts(2), "auto") >= 2 * STEPS - 1


@exhaustive
def test_auto_starts_no_thread_when_nothing_streams(twins_of):
    twins, threads = twins_of(small, max_host_memory="1GB"), set()
    note = at_step(0, lambda pipe: threads.add(threading.current_thread()))
    as_in_a_loop(twins, prompts(2, callback_on_step_end=note), "auto")
    assert threads == {threading.main_thread()}


@exhaustive
def test_auto_goes_on_with_fewer_when_memory_runs_out(twins_of, monkeypatch):
    def room_for_two(self, worker, module, wait=lockstep.Lockstep.wait_to_enter):
        if sum(worker.in_step for worker in self._workers.values()) > 2:
            raise torch.OutOfMemoryError("three calls")
        wait(self, worker, module)

    monkeypatch.setattr(lockstep.Lockstep, "wait_to_enter", room_for_two)
    assert as_in_a_loop(twins_of(small), prompts(4), "auto") < 4 * STEPS


def test_calls_without_a_generator_get_the_noise_of_a_loop(twins_of):
    assert as_in_a_loop(twins_of(small), prompts(3, prompt=0, generator=None)) < STEPS + 1


@pytest.mark.parametrize("steps", [pytest.param([3, 3, 3], marks=exhaustive), [3, 1, 2]], ids=str)
def test_calls_that_keep_drawing_from_the_global_generator(twins_of, steps):
    def add_noise(pipe, index, timestep, tensors):
        return {"latents": tensors["latents"] + index * torch.randn(1)} if index else {}

    with one_by_one("global generator"):
        as_in_a_loop(twins_of(small), prompts(3, generator=None, steps=steps, callback_on_step_end=add_noise))


@both_levels
@exhaustive
def test_dropout(twins_of, level):
    def add_dropout(pipe):
        pipe.transformer.blocks[0].ffn.net[1] = torch.nn.Dropout(0.5).train()

    with one_by_one("global generator"):
        as_in_a_loop(twins_of(small, before=add_dropout, level=level), prompts(3))


@exhaustive
def test_calls_with_one_generator_between_them(twins_of):
    with one_by_one("the same generator"):
        as_in_a_loop(twins_of(small), lambda pipe: prompts(2, generator=torch.Generator().manual_seed(0))(pipe))


@exhaustive
def test_callbacks_have_their_own_pipeline_and_tensors(twins_of):
    def edit(pipe, index, timestep, tensors):
        tensors["prompt_embeds"].mul_(pipe.guidance_scale)
        pipe._interrupt = pipe.guidance_scale == 3 and index == 1
        return {}

    options = dict(callback_on_step_end=edit, callback_on_step_end_tensor_inputs=("prompt_embeds",))
    assert as_in_a_loop(twins_of(small), prompts(3, guided=True, guidance_scale=[2, 3, 4], **options)) < 3 * STEPS


def remember_the_last_step(state):
    def callback(pipe, index, timestep, tensors):
        latents, state["last"] = tensors["latents"] + state.get("last", 0) / 9, tensors["latents"] * (index < STEPS - 1)
        return {"latents": latents}

    return callback


def draw_from_numpy(state):
    state["numpy"] = np.random.default_rng(0)
    return lambda pipe, index, timestep, tensors: {"latents": tensors["latents"] + state["numpy"].normal()}


def interrupt_through_a_closure(state):
    return at_step(0, lambda own: setattr(state["pipe"], "_interrupt", True))


@pytest.mark.parametrize("callback", [remember_the_last_step, draw_from_numpy, interrupt_through_a_closure])
def test_under_auto_a_call_with_a_callback_runs_alone(twins_of, callback):
    def make(pipe):
        return prompts(4, callback_on_step_end=[*[callback({"pipe": pipe})] * 2, None, None])(pipe)

    with one_by_one("callbacks"):
        assert as_in_a_loop(twins_of(small, reuse_results=False), make, "auto") < 3 * STEPS + 1


def test_each_call_has_its_own_copy_of_a_dict_that_the_pipeline_writes_to(twins_of):
    def add_ip_adapter(pipe):
        width, noise = pipe.transformer.inner_dim, partial(models.noise, seed=1)
        layers = {f"0.to_{name}_ip.weight": noise(width, 32) for name in "kv"}
        layers |= {f"0.to_{name}_ip.bias": noise(width) for name in "kv"}
        projection = {"proj.weight": noise(128, 32), "proj.bias": noise(128)}
        projection |= {"norm.weight": noise(32), "norm.bias": noise(32)}
        weights = dict(image_proj=projection, ip_adapter=layers)
        pipe.transformer._load_ip_adapter_weights([weights], low_cpu_mem_usage=False)
        pipe.transformer.eval()

    def make(pipe):
        shared = dict(joint_attention_kwargs={"scale": 1.0}, negative_ip_adapter_image_embeds=[torch.zeros(1, 1, 32)])
        images = [[models.noise(1, 1, 32, seed=number)] for number in range(3)]
        return [call_of(pipe, steps=2, ip_adapter_image_embeds=image, **shared) for image in images]

    twins = twins_of(partial(denoisers.flux, num_layers=1, num_single_layers=1), before=add_ip_adapter)
    assert as_in_a_loop(twins, make, "auto") < 3


def glm_image():
    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1])
    text = dict(vocab_size=64, vision_vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=2)
    text |= dict(num_attention_heads=4, pad_token_id=0, eos_token_id=None, rope_parameters=rope, initializer_range=0.5)
    return models.build(
        transformers.GlmImageForConditionalGeneration,
        text_config=text,
        vision_config=dict(depth=1, hidden_size=8, num_heads=1, intermediate_size=8, image_size=16),
        vq_config=dict(embed_dim=8, num_embeddings=8, latent_channels=8),
        image_token_id=60,
        image_start_token_id=61,
        image_end_token_id=62,
    )


def test_an_encoder_that_keeps_positions_serves_one_call_at_a_time(tmp_path):
    def generate(length, model):
        prompt, grid = torch.tensor([[*range(1, length), 61]]), torch.tensor([[1, 2, 2]])
        options = dict(max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True)
        return model.generate(input_ids=prompt, attention_mask=prompt > 0, image_grid_thw=grid, **options).logits

    plain, model, outcomes = glm_image(), glm_image(), {}
    offload, tasks = stream(model, tmp_path), [partial(generate, length) for length in (6, 3)]
    run_tasks(model, tasks, 2, outcomes.__setitem__)
    torch.testing.assert_close([outcomes[0], outcomes[1]], [task(plain) for task in tasks], rtol=0, atol=0)
    assert Router.of(OffloadedModel.of(model)).model.watch.state and offload.stats().bytes_read


def set_eps(value):
    return lambda pipe: setattr(pipe.transformer.norm_out, "eps", value)


def test_a_change_that_a_call_undoes_is_hidden_from_the_others(twins_of):
    def change_for_a_step(pipe, index, timestep, tensors):
        set_eps(0.5 if index == 0 else 1e-6)(pipe)
        return {}

    make = prompts(3, callback_on_step_end=[None, change_for_a_step, None])
    with one_by_one("changes transformer"):
        assert as_in_a_loop(twins_of(small), make) < 2 * STEPS


@pytest.mark.parametrize("change", [set_eps(0.5), lambda pipe: pipe.transformer.proj_out.weight.mul_(2).dim()])
def test_later_calls_see_a_change_that_stays_from_their_start(twins_of, change):
    make = prompts(3, guided=True, callback_on_step_end=[at_step(1, change), None, None])
    with one_by_one("changes transformer"):
        as_in_a_loop(twins_of(small), make)


def test_an_earlier_call_fails_rather_than_see_a_change_that_stays(twins_of):
    twins = twins_of(small)
    calls = prompts(2, callback_on_step_end=[None, at_step(0, set_eps(0.5))])(twins.pipe)
    with (
        one_by_one("changes"),
        pytest.raises(OffloadError, match=r"calls\[0\] .* A later call has changed transformer"),
    ):
        twins.offload.run_many(calls, 2)


@exhaustive
def test_loras_and_their_scales(twins_of):
    twins = twins_of(small)
    lora = lora_for(twins.plain.transformer, "transformer")
    twins.agree(lambda pipe: pipe.load_lora_weights(copy.deepcopy(lora)))
    assert as_in_a_loop(twins, prompts(3)) < STEPS + 1
    with one_by_one("LoRA scale"):
        assert as_in_a_loop(twins, prompts(3, attention_kwargs=[None, {"scale": 0.3}, None])) < 3 * STEPS


@exhaustive
def test_layerwise_casting_with_a_new_prompt_beside_a_known_one(twins_of):
    def cast(pipe):
        pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)

    twins = twins_of(small, before=cast, level="leaf_level")
    as_in_a_loop(twins, prompts(1))
    before = twins.stats.results_reused
    as_in_a_loop(twins, prompts(2))
    assert twins.stats.results_reused > before > 0


def test_hooks_see_the_calls_in_order(twins_of):
    def run(call_all, pipe):
        seen = []
        with pipe.transformer.register_forward_hook(lambda module, args, output: seen.append(output[0].clone())):
            call_all(prompts(2)(pipe))
        return seen

    twins = twins_of(small)
    with one_by_one("forward hook"):
        twins.agree(
            lambda pipe: run(lambda calls: [pipe(**call) for call in calls], pipe),
            partial(run, partial(twins.offload.run_many, together=2)),
        )


def cache_steps(pipe):
    pipe.transformer.enable_cache(diffusers.PyramidAttentionBroadcastConfig(2, current_timestep_callback=lambda: 500))


def patch_scheduler(pipe):
    pipe.scheduler.step = partial(pipe.scheduler.step)


def compile_blocks(pipe):
    pipe.transformer.compile_repeated_blocks(backend="eager", fullgraph=True)


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        (cache_steps, "has the hook"),
        (patch_scheduler, "step of the scheduler"),
        (compile_blocks, "compiled"),
    ],
)
@exhaustive
def test_what_cannot_be_shared_runs_one_by_one(twins_of, before, reason):
    with one_by_one(reason):
        as_in_a_loop(twins_of(small, before=before), prompts(2))


def test_a_lone_model(tmp_path):
    plain, model = (denoisers.flux().transformer for _ in range(2))
    calls = [models.flux_inputs() | dict(hidden_states=models.noise(1, 16, 16, seed=n)) for n in range(3)]
    offload = stream(model, tmp_path)
    with torch.inference_mode():
        for call, result in zip(calls, offload.run_many(calls), strict=True):
            assert torch.equal(result[0], plain(**call)[0])
    assert offload.stats().bytes_read < 2 * sum(weight.nbytes for weight in plain.parameters())
    with one_by_one("gradients"):
        assert all(result[0].requires_grad for result in offload.run_many(calls))


@pytest.mark.parametrize("options", [{}, pytest.param({"max_device_memory": "auto"}, marks=exhaustive)], ids=str)
def test_on_the_simulated_gpu(tmp_path, options):
    pipe, make = small(), prompts(2, guided=True, steps=2)
    expected = [pipe(**call)[0] for call in make(pipe)]
    with simulated_gpu(), contextlib.closing(stream(pipe, tmp_path, share_passes=True, **options)) as offload:
        torch.testing.assert_close([result[0] for result in offload.run_many(make(pipe), 2)], expected, rtol=0, atol=0)
        assert offload.stats().passes_shared == 2 or options


@pytest.mark.parametrize("together", [pytest.param(1, marks=exhaustive), 3])
@pytest.mark.parametrize(
    "fault", [{"height": 7}, {"prompt_embeds": torch.zeros(1, 4, 3)}], ids=["early", "in the model"]
)
def test_a_call_that_fails_spares_the_others(twins_of, fault, together):
    twins = twins_of(small)
    calls = prompts(3)(twins.pipe)
    calls[1] |= fault
    with pytest.raises(OffloadError, match=r"1 of 3 calls failed.* calls\[1\] raised") as raised:
        twins.offload.run_many(calls, together)
    first, error, last = pickle.loads(pickle.dumps(raised.value)).results
    assert isinstance(error, ValueError | RuntimeError)
    for result, call in zip((first, last), prompts(3)(twins.plain)[::2], strict=True):
        assert torch.equal(result[0], twins.plain(**call)[0])


def test_each_outcome_is_told_as_it_comes(twins_of):
    twins, told = twins_of(small), []
    calls = prompts(3, steps=[4, 2, 1], height=[32, 32, 7])(twins.pipe)
    results = twins.offload.run_many(calls, 3, on_done=lambda *outcome: told.append(outcome))
    assert [index for index, _ in told] == [2, 1, 0] and all(results[index] is outcome for index, outcome in told)
    assert isinstance(results[2], ValueError)


@pytest.mark.parametrize("after_modules", [pytest.param(1, marks=exhaustive), 9, pytest.param(30, marks=exhaustive)])
def test_ctrl_c_ends_all(twins_of, monkeypatch, request, after_modules):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def interrupt(self, worker, module, wait=lockstep.Lockstep.wait_to_enter):
        entered.append(module)
        if len(entered) == after_modules:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        wait(self, worker, module)

    twins, entered, told, threads = twins_of(small), [], [], set(threading.enumerate())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lockstep.Lockstep, "wait_to_enter", interrupt)
        twins.offload.run_many(prompts(3, guided=True, steps=200)(twins.pipe), 2, on_done=lambda *all: told.append(all))
    assert not told and not [
        each for each in set(threading.enumerate()) - threads if each.name == "offload-disk-worker"
    ]
    as_in_a_loop(twins, prompts(2))


def test_several_threads_may_call_run_many(twins_of):
    def run(number):
        return twins.offload.run_many([call_of(twins.pipe, number, steps=STEPS)])[0][0]

    twins = twins_of(small)
    with ThreadPoolExecutor(5) as pool:
        for number, result in enumerate(pool.map(run, range(5))):
            assert torch.equal(result, denoisers.denoise(twins.plain, number, steps=STEPS))


def test_there_is_one_progress_bar(twins_of, capsys):
    twins = twins_of(small)
    twins.pipe.set_progress_bar_config(desc="own")
    twins.offload.run_many(prompts(2)(twins.pipe), 2)
    shown = capsys.readouterr().err
    assert "own: 100%" in shown and "6/6" in shown and "/3" not in shown and "progress_bar" not in vars(twins.pipe)


def test_wrong_arguments(twins_of):
    twins = twins_of(small)
    assert twins.offload.run_many([]) == []
    for arguments, message in [
        (({"prompt": "a"},), "a list with a dict"),
        ((["a"],), r"calls\[0\] must be a dict"),
        (([{}], 0), "together must be"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            twins.offload.run_many(*arguments)
    nested = at_step(0, lambda pipe: twins.offload.run_many(prompts(2)(pipe), 2))
    with pytest.raises(OffloadError, match="only between calls"):
        twins.offload.run_many(prompts(2, callback_on_step_end=nested)(twins.pipe), 2)
