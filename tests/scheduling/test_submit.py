"""Submitted calls arrive at any time, join the running ones, and give what a loop gives."""

import copy
import gc
import threading
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from functools import partial

import diffusers
import pytest
import torch

from offload_disk import load_adapter
from offload_disk.errors import ArgumentError, OffloadError
from tests.support import denoisers
from tests.support.denoisers import call_of, denoise
from tests.support.loras import lora_for
from tests.support.offloading import stream
from tests.support.simulated_gpu import simulated_gpu
from tests.support.staggering import submit_a_step_apart
from tests.support.trainers import TRAINERS, train

pytestmark = pytest.mark.filterwarnings("error::offload_disk.errors.OffloadWarning")
small = partial(denoisers.wan, num_layers=2)


def with_two_loras(pipe):
    lora = lora_for(pipe.transformer, "transformer")
    pipe.load_lora_weights(copy.deepcopy(lora), "ink")
    pipe.load_lora_weights({key: value + 0.02 for key, value in lora.items()}, "oil")
    pipe.set_adapters(["ink"], [0.5])


class Pause:
    """An `on_step` that holds its call after the first step, until `go` is set."""

    def __init__(self):
        self.reached, self.go = threading.Event(), threading.Event()

    def __call__(self, step, latents):
        self.reached.set()
        assert self.go.wait(60)


def test_calls_that_arrive_a_step_apart_share_their_reads(twins_of):
    def calls(pipe):
        return [call_of(pipe, number, number, guided=True, steps=6) for number in range(4)]

    twins = twins_of(small, reuse_results=False)
    twins.offload.together = 4
    used = twins.agree(
        lambda pipe: [pipe(**call)[0] for call in calls(pipe)],
        lambda pipe: [result[0] for result in submit_a_step_apart(twins.offload, calls(pipe))],
    )
    assert used < 6 + 3 + 4 + 1  # each call's first step has a pass that is not guessed; a loop reads 48 times


@pytest.mark.parametrize("kind", ["diff", pytest.param("dora", marks=pytest.mark.exhaustive)])
def test_an_adapter_of_load_adapter_keeps_the_savings_at_each_calls_scale(twins_of, kind):
    file = train(small().transformer, small().transformer, TRAINERS["onetrainer"], kind, "transformer.")
    twins = twins_of(small, lambda pipe: load_adapter(pipe, file, name="ink"))
    for scale in 0.5, 0.25:
        before = twins.stats
        twins.agree(
            lambda pipe, scale=scale: pipe.set_adapters("ink", scale) or pipe(**call_of(pipe, guided=True))[0],
            lambda pipe, scale=scale: twins.offload.submit(
                call_of(pipe, guided=True), adapters={"ink": scale}
            ).result()[0],
        )
        assert twins.stats.passes_shared > before.passes_shared and twins.stats.results_reused > before.results_reused


def test_many_threads_at_once_get_their_own_bits(twins_of):
    twins = twins_of(small)
    with ThreadPoolExecutor(12) as pool:
        futures = list(pool.map(twins.offload.submit, [call_of(twins.pipe, n % 3, n, steps=2) for n in range(12)]))
    for number, future in enumerate(futures):
        assert torch.equal(future.result()[0], denoise(twins.plain, number % 3, number, steps=2))
    assert twins.stats.bytes_read > 0


def test_on_step_sees_each_step_and_changes_nothing(twins_of):
    def look(step, latents):
        seen.append((step, latents.clone()))
        latents.zero_()
        torch.randn(3)

    twins, seen = twins_of(small), []
    result = twins.offload.submit(call_of(twins.pipe, steps=3), on_step=look).result()[0]
    assert [step for step, _ in seen] == [1, 2, 3]
    assert torch.equal(result, denoise(twins.plain, steps=3)) and torch.equal(seen[-1][1], result)
    assert type(twins.pipe.scheduler) is type(twins.plain.scheduler)


def test_the_call_is_taken_as_it_was_when_it_was_submitted(twins_of):
    twins, pause = twins_of(small), Pause()
    twins.offload.submit(call_of(twins.pipe, steps=2), on_step=pause)
    future = twins.offload.submit(call := call_of(twins.pipe, 1, steps=2))
    call["prompt_embeds"].zero_()
    call["num_inference_steps"] = 1
    pause.go.set()
    assert torch.equal(future.result()[0], denoise(twins.plain, 1, steps=2))


@pytest.mark.parametrize("together", [1, 2])
def test_a_call_can_be_stopped_while_it_runs_or_waits(twins_of, together):
    twins, pause = twins_of(small), Pause()
    twins.offload.together = together
    running = twins.offload.submit(call_of(twins.pipe, guided=True, steps=900), on_step=pause)
    other = twins.offload.submit(call_of(twins.pipe, 1, guided=True, steps=3))
    waiting = twins.offload.submit(call_of(twins.pipe, 2, steps=900))
    assert pause.reached.wait(60) and running.running()
    waiting.stop()
    running.stop()
    pause.go.set()
    assert not wait([running, other, waiting], 60).not_done
    for future in (running, waiting):
        with pytest.raises(CancelledError):
            future.result()
    assert torch.equal(other.result()[0], denoise(twins.plain, 1, guided=True, steps=3))


def test_a_stopped_call_leaves_nothing_in_a_step_cache(twins_of):
    def cache(pipe):
        pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=100))

    twins, pause = twins_of(small, before=cache), Pause()
    first = twins.offload.submit(call_of(twins.pipe), on_step=pause)
    assert pause.reached.wait(60)
    first.stop()
    pause.go.set()
    assert isinstance(first.exception(), CancelledError)
    assert torch.equal(twins.offload.submit(call_of(twins.pipe, 1)).result()[0], denoise(twins.plain, 1))


def test_calls_with_the_same_adapters_share_a_read_and_none_starves(twins_of):
    def submit(name, adapters, on_step=None):
        def note(step, latents):
            order.append(name)
            return on_step and on_step(step, latents)

        futures[name] = twins.offload.submit(call_of(twins.pipe, steps=2), adapters=adapters, on_step=note), adapters

    def arrive_late(step, latents):
        if step == 1:
            submit("late oil", {"oil": 1.0})

    twins, order, futures, pause = twins_of(small, before=with_two_loras), [], {}, Pause()
    submit("as set", None, pause)
    assert pause.reached.wait(60)
    submit("oil", {"oil": 1.0}, arrive_late)
    submit("none", {})
    submit("oil again", {"oil": 1})
    pause.go.set()
    futures["none"][0].result()
    results = {name: future.result()[0] for name, (future, _) in futures.items()}
    assert order == [*["as set"] * 2, *["oil", "oil again"] * 2, *["none"] * 2, *["late oil"] * 2]
    assert torch.equal(denoise(twins.pipe, steps=2), results["as set"])
    assert torch.equal(denoise(twins.plain, steps=2), results["as set"])
    twins.plain.set_adapters(["oil"], [1.0])
    assert all(torch.equal(denoise(twins.plain, steps=2), results[name]) for name in results if "oil" in name)
    twins.plain.disable_lora()
    assert torch.equal(denoise(twins.plain, steps=2), results["none"])
    assert not torch.equal(results["none"], results["oil"])


def test_a_call_that_fails_spares_the_others(twins_of):
    twins = twins_of(small)
    submit, good = twins.offload.submit, partial(call_of, twins.pipe, steps=2)
    futures = [submit(good(height=7)), submit(good(), adapters={"x": 1}), submit(good(), on_step=lambda *_: 1 / 0)]
    assert torch.equal(submit(good()).result()[0], denoise(twins.plain, steps=2))
    assert [type(future.exception()) for future in futures] == [ValueError, ArgumentError, ZeroDivisionError]


def test_closing_stops_the_calls_and_their_threads(tmp_path):
    pipe, threads, steps = small(), set(threading.enumerate()), threading.Semaphore(0)
    offload = stream(pipe, tmp_path)
    futures = [offload.submit(call_of(pipe, steps=900), on_step=lambda *_: steps.release()) for _ in range(6)]
    assert steps.acquire(timeout=60)
    offload.close()
    assert all(future.cancelled() or isinstance(future.exception(0), CancelledError) for future in futures)
    assert not [each for each in set(threading.enumerate()) - threads if each.name.startswith("offload")]
    with pytest.raises(OffloadError, match="closed"):
        offload.submit({})


def test_a_finished_call_is_not_kept_while_others_run(twins_of):
    def look(step, latents):
        if step == 5:
            gc.collect()
            kept.append(result())

    twins, kept, pause = twins_of(small), [], Pause()
    long = twins.offload.submit(call_of(twins.pipe, steps=5), on_step=lambda *seen: pause(*seen) or look(*seen))
    short = twins.offload.submit(call_of(twins.pipe, steps=2))
    result = weakref.ref(short)
    del short
    pause.go.set()
    long.result()
    assert kept == [None]


def test_a_call_that_is_stopped_while_it_waits_lets_go_of_its_inputs(twins_of):
    twins, pause = twins_of(small), Pause()
    first = twins.offload.submit(call_of(twins.pipe, steps=2), on_step=pause)
    assert pause.reached.wait(60)
    waiting = twins.offload.submit(call_of(twins.pipe), adapters={}, on_step=(held := Pause()))
    held = weakref.ref(held)
    waiting.stop()
    is_dropped = held() is None
    pause.go.set()
    assert is_dropped and first.result() and not wait([waiting], 60).not_done


def test_on_the_simulated_gpu(tmp_path):
    pipe = small()
    expected = [denoise(pipe, number, guided=True, steps=4) for number in range(2)]
    with simulated_gpu():
        offload = stream(pipe, tmp_path, share_passes=True)
        results = submit_a_step_apart(offload, [call_of(pipe, number, guided=True, steps=4) for number in range(2)])
        torch.testing.assert_close([result[0] for result in results], expected, rtol=0, atol=0)
        assert offload.stats().results_reused and offload.stats().passes_shared
        offload.close()


def test_wrong_arguments(twins_of):
    offload = twins_of(small).offload
    with pytest.raises(ArgumentError, match="must be a dict"):
        offload.submit("a fox")
    with pytest.raises(ArgumentError, match="adapters must map"):
        offload.submit({}, adapters={"ink": float("nan")})
    with pytest.raises(ArgumentError, match="together must be"):
        offload.together = 0
