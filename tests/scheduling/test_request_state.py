"""A request takes its arguments as a loop would, and leaves nothing behind however it ends."""

import sys
import threading
from concurrent.futures import CancelledError, wait
from functools import partial

import diffusers
import pytest
import torch

from offload_disk.errors import OffloadError, OffloadWarning
from tests.scheduling.test_submit import Pause, small, with_two_loras
from tests.support import models
from tests.support.denoisers import call_of, denoise
from tests.support.forking import in_forked_child
from tests.support.loras import lora_for
from tests.support.offloading import stream

short = partial(call_of, steps=2)
alone_or_not = pytest.mark.parametrize("together", [1, 2])
one_by_one = pytest.mark.filterwarnings("ignore:Calls run one by one")


def paused(twins, **arguments):
    """Submits a call, and returns once that waits after its first step."""
    pause = Pause()
    future = twins.offload.submit(short(twins.pipe, **arguments), on_step=pause)
    assert pause.reached.wait(60)
    return future, pause.go.set


@one_by_one
def test_a_generator_is_taken_as_it_was_when_it_was_submitted(twins_of):
    def run(pipe, call):
        generator = torch.Generator()
        seeded = (generator if seed is None else generator.manual_seed(seed) for seed in (1, 2, 2, None))
        return [call(short(pipe, generator=each)) for each in seeded], generator

    twins = twins_of(small)
    _, go = paused(twins)
    futures, generator = run(twins.pipe, twins.offload.submit)
    go()
    expected, plain_generator = run(twins.plain, lambda call: twins.plain(**call)[0])
    torch.testing.assert_close([future.result(60)[0] for future in futures], expected, rtol=0, atol=0)
    assert torch.equal(generator.get_state(), plain_generator.get_state())


@one_by_one
def test_the_global_generator_as_the_argument_of_a_call_that_starts_again(twins_of):
    def calls(pipe):
        def draw(pipe, index, timestep, tensors):
            torch.randn(1)
            return {}

        return [short(pipe, generator=None, callback_on_step_end=draw), short(pipe, generator=torch.default_generator)]

    twins = twins_of(small)
    twins.agree(
        lambda pipe: [pipe(**call)[0] for call in calls(pipe)],
        lambda pipe: [result[0] for result in twins.offload.run_many(calls(pipe), 2)],
    )


@alone_or_not
def test_what_is_set_once_the_last_call_is_done_stays(twins_of, together):
    def go_on(_):
        twins.pipe.set_adapters(["oil"], [0.25])
        torch.manual_seed(5)

    twins, pause = twins_of(small, before=with_two_loras), Pause()
    twins.offload.together = together
    future = twins.offload.submit(short(twins.pipe, generator=None), adapters={"ink": 1}, on_step=pause)
    future.add_done_callback(go_on)
    pause.go.set()
    future.result(60)
    twins.offload._submissions.stop_all()
    twins.plain.set_adapters(["oil"], [0.25])
    assert torch.equal(denoise(twins.pipe, steps=2, generator=None), denoise(twins.plain, steps=2, seed=5))


def test_a_call_that_runs_alone_leaves_the_scheduler_of_a_direct_call(twins_of):
    def submit(pipe, index, timestep, tensors):
        if index == 1:
            twins.offload.submit(short(pipe, 1)).result(60)
        return {}

    twins = twins_of(small)
    twins.offload.together = 1
    assert torch.equal(denoise(twins.pipe, steps=4, callback_on_step_end=submit), denoise(twins.plain, steps=4))


@alone_or_not
def test_exiting_from_a_callback_ends_only_that_call(twins_of, together):
    twins = twins_of(small)
    twins.offload.together = together
    first, go = paused(twins)
    first.add_done_callback(lambda _: sys.exit())
    exiting = twins.offload.submit(short(twins.pipe), on_step=lambda *_: sys.exit())
    last = twins.offload.submit(short(twins.pipe, 1))
    go()
    assert torch.equal(last.result(5)[0], denoise(twins.plain, 1, steps=2))
    assert isinstance(exiting.exception(5).__cause__, SystemExit)


def test_closing_from_on_done_while_a_submitted_call_waits_for_the_models(twins_of):
    def close(index, outcome):
        futures.append(twins.offload.submit(short(twins.pipe)))
        twins.offload.close()

    twins, futures = twins_of(small), []
    thread = threading.Thread(target=partial(twins.offload.run_many, [short(twins.pipe)], on_done=close), daemon=True)
    thread.start()
    thread.join(10)
    assert not thread.is_alive() and not wait(futures, 10).not_done and futures[0].cancelled()


@pytest.mark.parametrize("restore", [False, True])
def test_closing_from_on_step_ends_all_calls(twins_of, restore):
    twins = twins_of(small)
    other, go = paused(twins, steps=9)
    closing = twins.offload.submit(short(twins.pipe), on_step=lambda *_: twins.offload.close(restore))
    go()
    assert not wait([other, closing], 10).not_done
    assert all(isinstance(future.exception(), CancelledError | None) for future in (other, closing))


def test_a_call_that_is_submitted_again_when_it_is_stopped_does_not_hold_up_closing(twins_of):
    def again(_):
        with pytest.raises(OffloadError, match="closed"):
            twins.offload.submit(short(twins.pipe))
        refused.append(True)

    twins, refused = twins_of(small), []
    future, go = paused(twins, steps=900)
    future.add_done_callback(again)
    go()
    twins.offload.close()
    assert refused


def test_a_forked_child_does_not_run_its_parents_calls(twins_of):
    def child():
        torch.set_num_threads(1)
        twins.offload.submit(short(twins.pipe, 1)).result(20)
        assert not steps

    twins, steps = twins_of(small), []
    _, go = paused(twins)
    waiting = twins.offload.submit(short(twins.pipe), on_step=lambda step, _: steps.append(step))
    try:
        in_forked_child(child)
    finally:
        go()
    assert waiting.result(60) and steps == [1, 2]


def test_calls_that_keep_arriving_do_not_starve_another_pipeline_of_the_same_models(twins_of, tmp_path):
    def submit_next(step, latents):
        if step == 1 and not futures:
            futures.append(offload.submit(short(other)))
        if step == 1 and not futures[0].done() and len(futures) < 40:
            futures.append(twins.offload.submit(short(twins.pipe), on_step=submit_next))

    twins, futures = twins_of(small), []
    offload = stream(other := diffusers.WanPipeline(**twins.pipe.components), tmp_path)
    twins.offload.submit(short(twins.pipe), on_step=submit_next).result(60)
    assert torch.equal(futures[0].result(60)[0], denoise(twins.plain, steps=2)) and len(futures) < 40
    offload.close()


class Collecting(torch.nn.Linear):
    def forward(self, x, seen):
        seen.append(len(seen))
        return super().forward(x)


def test_a_call_that_runs_alone_writes_to_the_callers_containers(tmp_path):
    offload, seen = stream(Collecting(64, 64), tmp_path), []
    with pytest.warns(OffloadWarning, match="one by one"):
        offload.run_many([dict(x=torch.ones(1, 64), seen=seen)] * 2)
    assert seen == [0, 1]


@one_by_one
@alone_or_not
def test_gradients_reach_the_callers_tensors(tmp_path, together):
    plain, model = (models.flux().requires_grad_(False) for _ in range(2))
    calls = [models.flux_inputs() for _ in range(3)]
    inputs = [call["hidden_states"].requires_grad_() for call in calls]
    for result in [plain(**calls[0]), *stream(model, tmp_path).run_many(calls[1:], together)]:
        result[0].sum().backward()
    assert all(each.grad is not None and torch.equal(each.grad, inputs[0].grad) for each in inputs)


def fail_once(module):
    def fail(*_):
        handle.remove()
        raise ZeroDivisionError

    handle = module.register_forward_hook(fail)


def test_a_call_that_ends_in_its_encoder_leaves_no_lora_scale(tmp_path):
    pipe = models.sd_pipeline()
    pipe.load_lora_weights(lora_for(pipe.text_encoder, "text_encoder"), "ink")
    call = dict(prompt="a fox", height=32, width=32, num_inference_steps=1, output_type="latent")
    expected = pipe(**call, generator=torch.Generator().manual_seed(0))[0]
    offload = stream(pipe, tmp_path)
    fail_once(pipe.text_encoder)
    assert isinstance(offload.submit(call | dict(cross_attention_kwargs={"scale": 0.5})).exception(), ZeroDivisionError)
    assert torch.equal(offload.submit(call | dict(generator=torch.Generator().manual_seed(0))).result()[0], expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_call_that_ends_in_a_widened_vae_leaves_its_dtype(tmp_path):
    pipe = models.sdxl_pipeline().to(torch.float16)
    offload = stream(pipe, tmp_path)
    fail_once(pipe.vae.decoder)
    call = dict(prompt="a fox", height=16, width=16, num_inference_steps=1, guidance_scale=1.0, output_type="pt")
    assert isinstance(offload.submit(call).exception(), ZeroDivisionError)
    assert pipe.vae.dtype == torch.float16 and offload.submit(call).result()
