"""Guidance passes run on one read, and nothing that a user does shows that."""

import contextlib
import copy
import gc
import sys
import threading
import time
from functools import partial

import diffusers
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from offload_disk.errors import OffloadWarning
from offload_disk.runtime.counters import Stopwatch
from offload_disk.runtime.transfer.host import HostTransport
from offload_disk.scheduling import passes
from tests.support import denoisers, models
from tests.support.denoisers import denoise
from tests.support.loras import lora_for
from tests.support.offloading import stream
from tests.support.simulated_gpu import simulated_gpu

pytestmark = pytest.mark.filterwarnings("error::offload_disk.errors.OffloadWarning")
exhaustive = pytest.mark.exhaustive
STEPS = 4
small = partial(denoisers.wan, num_layers=2)
guided = partial(denoise, guided=True, steps=STEPS)


def first_few(cases, count):
    """The others run with --exhaustive."""
    return [pytest.param(case, marks=() if index < count else exhaustive) for index, case in enumerate(cases)]


def stepping_aside(reason):
    return pytest.warns(OffloadWarning, match=f"Guidance passes of transformer do not share a read: .*{reason}")


def three_passes(pipe, between=lambda model, step: contextlib.nullcontext(), steps=STEPS):
    """A loop of the user's own. `between` runs after each step's first pass, and is a context for the others."""
    model, latents, outputs = pipe.transformer, models.noise(1, pipe.transformer.config.in_channels, 1, 4, 4), []
    prompts = [models.noise(1, 4, models.WIDTH, seed=seed) for seed in range(3)]
    for step in range(steps):
        timestep = torch.tensor([900.0 - step])
        outputs.append(model(latents, timestep, prompts[0])[0])
        with between(model, step) or contextlib.nullcontext():
            outputs += [model(latents.clone(), timestep, prompt)[0].float() for prompt in prompts[1:]]
        latents = latents - 0.1 * sum(outputs[-3:])
    return outputs


@pytest.mark.parametrize(
    ("build", "most"), [(denoisers.qwen_image, 0.40), (denoisers.wan, 0.48)], ids=["qwen-image", "wan"]
)
@pytest.mark.parametrize("level", ["block_level", pytest.param("leaf_level", marks=exhaustive)])
def test_what_a_first_guided_generation_reads(twins_of, build, most, level):
    twins = twins_of(build, level=level)
    assert twins.agree(partial(guided, steps=20)) / 40 <= most
    assert (twins.stats.passes_shared, twins.stats.passes_discarded) == (19, 0)
    assert twins.stats.results_reused > 0


@pytest.mark.parametrize("level", first_few(["leaf_level", "block_level"], 1))
def test_three_passes_read_once(twins_of, level):
    twins = twins_of(small, level=level, reuse_results=False)
    assert twins.agree(three_passes) < 3 + STEPS
    assert (twins.stats.passes_shared, twins.stats.passes_discarded) == (2 * (STEPS - 1), 0)


@exhaustive
def test_it_can_be_turned_off(twins_of):
    twins = twins_of(small, share_passes=False, reuse_results=False)
    assert twins.agree(guided) >= 2 * STEPS
    assert not twins.stats.passes_shared


@exhaustive
def test_nothing_is_shared_when_nothing_streams(twins_of):
    twins = twins_of(small, max_host_memory="1GB")
    twins.agree(guided)
    assert not twins.stats.passes_shared and not twins.stats.fallbacks


def test_auto_shares_only_while_a_step_waits(twins_of, monkeypatch):
    wait = HostTransport.wait
    twins = twins_of(small, share_passes="auto")
    with monkeypatch.context() as fast_disk:
        fast_disk.setattr(Stopwatch, "add", lambda *_: None)
        twins.agree(guided)
    assert not twins.stats.passes_shared and not twins.stats.fallbacks
    monkeypatch.setattr(HostTransport, "wait", lambda *args: time.sleep(0.01) or wait(*args))
    twins.agree(guided)
    assert twins.stats.passes_shared >= STEPS - 2


@pytest.mark.parametrize(
    ("idle", "disk", "shared"),
    [
        pytest.param(lambda step: step == 0, lambda step: False, 1, id="only the first step waits"),
        pytest.param(lambda step: step == 0, lambda step: True, 5, id="a pass is faster than its read"),
        pytest.param(lambda step: step in (0, 2), lambda step: False, 4, id="a pass alone waits after all"),
    ],
)
def test_auto_stops_sharing_when_it_gains_nothing(twins_of, monkeypatch, idle, disk, shared):
    twins, before, steps = twins_of(small, share_passes="auto"), set(threading.enumerate()), []
    clocks = twins.offload._session.counters
    slow = {clocks.idle_streaming: idle, clocks.disk: disk}

    def wait(transport, transfer, wait=HostTransport.wait):
        for clock, is_slow in slow.items():
            clock._seconds += 3600 * is_slow(len(steps) % 6)
        return wait(transport, transfer)

    monkeypatch.setattr(Stopwatch, "add", lambda *_: None)
    monkeypatch.setattr(HostTransport, "wait", wait)
    assert twins.agree(partial(guided, steps=6, callback_on_step_end=lambda *_: steps.append(0) or {})) > 1
    assert (twins.stats.passes_shared, twins.stats.passes_discarded) == (shared, 0)
    assert any(thread.name == "offload-disk-worker" for thread in set(threading.enumerate()) - before) == (shared > 1)


@exhaustive
def test_other_prompts_sizes_and_lengths_are_not_guessed_wrongly(twins_of):
    twins = twins_of(small)
    for prompt, steps, height in ((0, 3, 32), (1, 2, 64), (1, 3, 32)):
        twins.agree(partial(guided, prompt=prompt, steps=steps, height=height))
    assert (twins.stats.passes_shared, twins.stats.passes_discarded) == (6, 0)


def test_a_callback_edits_the_negative_prompt_in_place(twins_of):
    def edit(pipe, index, timestep, tensors):
        tensors["negative_prompt_embeds"].data.add_(index == 1)
        return {}

    twins = twins_of(small)
    twins.agree(
        partial(guided, callback_on_step_end=edit, callback_on_step_end_tensor_inputs=["negative_prompt_embeds"])
    )
    assert (twins.stats.passes_shared, twins.stats.passes_discarded) == (2, 1)


def test_guessing_stops_after_a_few_wrong_guesses(twins_of):
    def shift(pipe, index, timestep, tensors):
        return {name: tensor + 1 for name, tensor in tensors.items()}

    twins, inputs = twins_of(small), ["negative_prompt_embeds"]
    with stepping_aside("could not be foreseen"):
        twins.agree(partial(guided, steps=7, callback_on_step_end=shift, callback_on_step_end_tensor_inputs=inputs))
    assert (twins.stats.passes_shared, twins.stats.passes_discarded) == (0, 3)


def write_weight(model):
    model.blocks[1].ffn.net[2].weight.mul_(2)


def write_plain_buffer(model):
    model.rope.freqs_cos.data.mul_(0.5)


def replace_module(model):
    model.blocks[0].attn1.norm_q = nn.Identity()


@contextlib.contextmanager
def other_eps(model):
    eps, model.norm_out.eps = model.norm_out.eps, 0.5
    yield
    model.norm_out.eps = eps


CHANGES = {
    "a weight is written": write_weight,
    "a plain buffer is written through its data": write_plain_buffer,
    "an attribute is changed and put back": other_eps,
    "autocast": lambda model: torch.autocast("cpu", torch.bfloat16),
    "a module is replaced": replace_module,
    "another attention kernel": lambda model: sdpa_kernel(SDPBackend.MATH),
    "a hook is added": lambda model: model.blocks[0].register_forward_hook(lambda module, args, output: output * 2),
    "gradients": lambda model: torch.enable_grad(),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("change", first_few(CHANGES, 3))
def test_a_change_between_two_passes(twins_of, change):
    twins = twins_of(small)
    twins.agree(partial(three_passes, between=lambda model, step: step == 2 and CHANGES[change](model), steps=3))
    assert twins.stats.passes_shared == 2
    assert twins.stats.passes_discarded or change == "gradients"


def count_in_hook(model, calls, patch):
    model.blocks[1].register_forward_hook(lambda module, args, output: calls.append(1) or output + len(calls))


def count_in_forward(model, calls, patch):
    layer = model.blocks[0].ffn
    layer.forward = lambda x, forward=layer.forward: calls.append(1) or forward(x) + len(calls)


def count_in_class(model, calls, patch):
    forward = nn.LayerNorm.forward
    patch.setattr(nn.LayerNorm, "forward", lambda self, x: calls.append(1) or forward(self, x))


def count_in_function(model, calls, patch):
    attend = nn.functional.scaled_dot_product_attention
    patch.setattr(nn.functional, "scaled_dot_product_attention", lambda **given: calls.append(1) or attend(**given))


def count_in_processors_class(model, calls, patch):
    cls = type(model.blocks[0].attn1.processor)
    patch.setattr(cls, "__call__", lambda *args, call=cls.__call__, **kwargs: calls.append(1) or call(*args, **kwargs))


def count_in_file(model, calls, patch):
    file = sys.modules[type(model).__module__]
    attend = file.dispatch_attention_fn
    patch.setattr(file, "dispatch_attention_fn", lambda *a, **k: calls.append(1) or attend(*a, **k) * len(calls))


def count_in_processor(model, calls, patch):
    class Counting(type(model.blocks[0].attn1.processor)):
        def __call__(self, *args, **kwargs):
            calls.append(1)
            return super().__call__(*args, **kwargs) * len(calls)

    model.blocks[0].attn1.set_processor(Counting())


@pytest.mark.parametrize(
    ("install", "reason"),
    [
        (count_in_hook, "blocks.1 has a forward hook"),
        (count_in_forward, "the forward of blocks.0.ffn"),
        (count_in_class, "LayerNorm.forward has been patched"),
        (count_in_function, "scaled_dot_product_attention has been patched"),
        (count_in_file, "dispatch_attention_fn has been patched"),
        (count_in_processors_class, "the processor of blocks.0.attn1"),
        (count_in_processor, "the processor of blocks.0.attn1"),
    ],
)
def test_code_that_counts_runs_as_in_the_plain_model(twins_of, install, reason):
    def run(pipe):
        calls = []
        with pytest.MonkeyPatch.context() as patch:
            install(pipe.transformer, calls, patch)
            return guided(pipe, steps=2), len(calls)

    twins = twins_of(small)
    twins.agree(partial(guided, steps=2))
    with stepping_aside(reason):
        twins.agree(run)
    assert twins.stats.passes_shared == 1 and reason in twins.stats.fallbacks[0]


def test_a_hook_on_the_model_itself_sees_each_real_call(twins_of):
    def run(pipe):
        seen = []
        with pipe.transformer.register_forward_hook(lambda module, args, output: seen.append(output[0].mul_(2))):
            return guided(pipe), seen

    twins = twins_of(small)
    twins.agree(run)
    assert twins.stats.passes_shared == STEPS - 1


@exhaustive
def test_a_step_cache_that_counts_the_passes_together(twins_of):
    config = diffusers.PyramidAttentionBroadcastConfig(2, current_timestep_callback=lambda: 500)
    twins = twins_of(small, before=lambda pipe: pipe.transformer.enable_cache(config))
    with stepping_aside("has the hook"):
        twins.agree(guided)


def test_dropout(twins_of):
    def add_dropout(pipe):
        pipe.transformer.blocks[0].ffn.net[1] = nn.Dropout(0.5).train()

    with stepping_aside("draws random numbers"):
        twins_of(small, before=add_dropout).agree(guided)


@exhaustive
def test_a_mode_sees_every_operator(twins_of):
    def run(pipe):
        with FlopCounterMode(display=False) as counter:
            return guided(pipe, steps=2), counter.get_total_flops()

    with stepping_aside("mode is active"):
        twins_of(small).agree(run)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("mode", [torch.inference_mode, partial(torch.autocast, "cpu", torch.bfloat16)])
@exhaustive
def test_the_guessed_pass_has_the_callers_modes(twins_of, mode):
    twins = twins_of(small)
    twins.agree(mode()(guided))
    assert twins.stats.passes_shared == STEPS - 1


def test_loras_at_any_scale(twins_of):
    twins = twins_of(small)
    lora = lora_for(twins.plain.transformer, "transformer")
    twins.agree(lambda pipe: pipe.load_lora_weights(copy.deepcopy(lora), "style"))
    twins.agree(lambda pipe: pipe.set_adapters("style", 0.7) or guided(pipe))
    assert twins.stats.passes_shared == STEPS - 1
    twins.agree(partial(three_passes, between=lambda model, step: model.set_adapters("style", 0.7), steps=2))
    assert (twins.stats.passes_shared, twins.stats.passes_discarded) == (STEPS + 1, 0)
    twins.agree(partial(three_passes, between=lambda model, step: model.set_adapters("style", 0.1), steps=1))
    assert twins.stats.passes_discarded == 2
    with stepping_aside("LoRA scale"):
        twins.agree(partial(guided, attention_kwargs={"scale": 0.5}))


def int8(pipe):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(pipe.transformer, Int8WeightOnlyConfig())


def fp8(pipe):
    pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


@pytest.mark.parametrize("narrow", first_few([fp8, int8], 1))
@pytest.mark.parametrize("level", [pytest.param("block_level", marks=exhaustive), "leaf_level"])
def test_quantized_weights(twins_of, narrow, level):
    twins = twins_of(small, before=narrow, level=level)
    twins.agree(guided)
    assert (twins.stats.passes_shared, twins.stats.passes_discarded) == (STEPS - 1, 0)


@pytest.mark.parametrize("options", [dict(max_host_memory="3MB"), dict(num_blocks_per_group=2)], ids=str)
@exhaustive
def test_within_the_plans_memory(twins_of, options):
    twins = twins_of(reuse_results=False, **options)
    twins.agree(guided)
    assert twins.stats.passes_shared == STEPS - 1
    assert twins.stats.peak_host_bytes <= twins.offload.plan.host_bytes


@exhaustive
def test_compiled_blocks_share_a_read(twins_of):
    twins = twins_of(partial(denoisers.wan, num_layers=1))
    twins.agree(lambda pipe: pipe.transformer.compile_repeated_blocks(backend="eager", fullgraph=True))
    twins.agree(partial(guided, steps=3))
    assert twins.stats.passes_shared == 2


@pytest.mark.parametrize("from_disk", [True, pytest.param(False, marks=exhaustive)])
def test_on_the_simulated_gpu(tmp_path, from_disk):
    pipe = small()
    expected = guided(pipe, steps=3)
    with simulated_gpu(), contextlib.closing(stream(pipe, tmp_path if from_disk else None, share_passes=True)) as own:
        assert torch.equal(guided(pipe, steps=3), expected)
        assert own.stats().passes_shared == 2


@pytest.mark.parametrize("thread", first_few(["MainThread", "offload-disk-worker"], 1))
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_fault_in_a_shared_pass(twins_of, monkeypatch, thread, error):
    def fail_once(self, worker, module, wait=passes.Lockstep.wait_to_enter):
        wait(self, worker, module)
        if module is twins.pipe.transformer.blocks[1] and threading.current_thread().name == thread:
            monkeypatch.undo()
            raise error

    twins = twins_of(small)
    monkeypatch.setattr(passes.Lockstep, "wait_to_enter", fail_once)
    if error is torch.OutOfMemoryError:
        with stepping_aside("do not fit"):
            twins.agree(guided)
    elif thread == "MainThread":
        with pytest.raises(KeyboardInterrupt):
            guided(twins.pipe)
    twins.agree(guided)
    assert bool(twins.stats.passes_shared) == (error is KeyboardInterrupt)


def test_its_threads_end_with_the_model(tmp_path):
    def threads():
        return {thread for thread in threading.enumerate() if thread.name == "offload-disk-worker"}

    pipe, before = small(), threads()
    stream(pipe, tmp_path, share_passes=True)
    guided(pipe, steps=2)
    (own,) = threads() - before
    del pipe
    gc.collect()
    own.join(10)
    assert not own.is_alive()
