"""Step caches, compiled blocks, attention backends and declared classes keep the savings and the same bits."""

from functools import partial

import diffusers
import pytest
import torch
from diffusers.models.transformers.transformer_qwenimage import QwenDoubleStreamAttnProcessor2_0

import offload_disk
from offload_disk.errors import ArgumentError, OffloadWarning
from offload_disk.integrations.accelerators import compile_blocks, use_attention, use_cache
from tests.support import denoisers, models
from tests.support.denoisers import call_of, denoise
from tests.support.offloading import stream
from tests.support.simulated_gpu import simulated_gpu
from tests.support.twins.tasks import flux_controlnet
from tests.support.twins.twin import picture

pytestmark = pytest.mark.filterwarnings("error::offload_disk.errors.OffloadWarning")
exhaustive = pytest.mark.exhaustive
guided = partial(denoise, guided=True)


@offload_disk.stateless
class Halving(QwenDoubleStreamAttnProcessor2_0):
    def __call__(self, *args, **kwargs):
        return tuple(each / 2 for each in super().__call__(*args, **kwargs))


def set_processors(model, cls=Halving):
    for block in model.transformer_blocks:
        block.attn.set_processor(cls())


def use_mag_cache(model):
    model.enable_cache(diffusers.MagCacheConfig(num_inference_steps=6, mag_ratios=[1.0] * 6, max_skip_steps=1))


ACCELERATORS = {
    "attention": partial(use_attention, name="_native_math"),
    "first-block": partial(use_cache, name="first-block", threshold=0.7),  # skips some passes of the longer generations
    "taylorseer": partial(use_cache, name="taylorseer", threshold=2),
    "mag": use_mag_cache,
    "compile": partial(compile_blocks, backend="eager", fullgraph=True),
    "processor": set_processors,
}


def accelerated(twins_of, *names, **options):
    def before(pipe):
        for name in names:
            ACCELERATORS[name](pipe.transformer)

    return twins_of(denoisers.qwen_image, before=before, **options)


@pytest.mark.parametrize("name", ACCELERATORS)
@pytest.mark.slow
def test_a_guided_picture_reads_no_more_than_without(twins_of, name):
    without, twins = twins_of(denoisers.qwen_image), accelerated(twins_of, name)
    for seed in range(2):
        action = partial(guided, seed=seed)
        assert 0 < twins.agree(action) <= 1.05 * without.agree(action)
    assert twins.stats.passes_shared == without.stats.passes_shared > 0
    assert twins.stats.results_reused and not twins.stats.passes_discarded


@pytest.mark.parametrize(
    "names", [["first-block"], ["taylorseer"], pytest.param(["first-block", "compile"], marks=exhaustive)], ids="+".join
)
@pytest.mark.slow
def test_requests_share_a_read_and_each_has_its_own_cache(twins_of, names):
    def calls(pipe):
        return [call_of(pipe, prompt=n, seed=n, guided=n != 1, steps=4 + 2 * n) for n in range(3)]

    def in_a_loop(pipe):
        return [pipe(**call)[0] for call in calls(pipe)]

    twins = accelerated(twins_of, *names)
    apart = twins.agree(in_a_loop)
    together = twins.agree(
        in_a_loop, lambda pipe: [each[0] for each in twins.offload.run_many(calls(pipe), together=3)]
    )
    assert together < 0.8 * apart


@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
def test_a_block_that_a_cache_skips_is_not_read_ahead(twins_of, level):
    def note(pipe, index, timestep, tensors):
        read.append(twins.stats.bytes_read)
        return tensors

    read, build = [], partial(denoisers.qwen_image, num_layers=8)
    twins = twins_of(build, before=lambda pipe: use_cache(pipe.transformer, "first-block", 100), level=level)
    twins.agree(denoise, partial(denoise, callback_on_step_end=note))
    assert (read[-1] - read[1]) / (len(read) - 2) < twins.nbytes / 8  # the first block, without its modulation


@pytest.mark.parametrize("change", ["threshold", "reset"])
def test_a_cache_that_is_changed_between_two_passes(twins_of, change):
    def run(pipe):
        def after_call(module, args, output):
            calls.append(1)
            hook = module.transformer_blocks[0]._diffusers_hook.get_hook("fbc_leader_block_hook")
            if len(calls) == 5 and change == "threshold":
                hook.threshold = 0
            elif len(calls) == 5:
                hook.state_manager._state_cache.pop("uncond")

        calls = []
        with pipe.transformer.register_forward_hook(after_call):
            return guided(pipe)

    twins = twins_of(denoisers.qwen_image, before=lambda pipe: use_cache(pipe.transformer, "first-block", 100))
    twins.agree(run)
    assert twins.stats.passes_discarded == 1 and twins.stats.passes_shared == denoisers.STEPS - 2


def test_a_cache_on_the_simulated_gpu(tmp_path):
    pipe = denoisers.qwen_image(num_layers=3)
    ACCELERATORS["first-block"](pipe.transformer)
    expected = guided(pipe, steps=4)
    with simulated_gpu():
        offload = stream(pipe, tmp_path, share_passes=True)
        assert torch.equal(guided(pipe, steps=4), expected)
        assert offload.stats().passes_shared == 3 and offload.stats().results_reused
        offload.close()


@pytest.mark.slow
def test_compiled_parts_are_compiled_as_often_as_in_the_plain_model(twins_of):
    def graphs_of(pipe):
        graphs = []
        torch.compiler.reset()
        compile_blocks(pipe.transformer, backend=lambda graph, inputs: graphs.append(graph) or graph)
        return denoise(pipe, steps=3), len(graphs)

    twins = twins_of(partial(denoisers.flux, num_layers=1, num_single_layers=1))
    twins.agree(graphs_of)
    assert twins.offload.plan.reused_bytes > twins.nbytes / 5


def test_blocks_that_are_cuda_graphs_are_not_shared(twins_of):
    twins = twins_of(partial(denoisers.qwen_image, num_layers=1))
    twins.pipe.transformer.compile_repeated_blocks(mode="reduce-overhead")
    with torch.compiler.set_stance("force_eager"), pytest.warns(OffloadWarning, match="CUDA graphs"):
        twins.agree(partial(guided, steps=2))


def test_a_subclass_of_a_declared_class_is_not_declared(twins_of):
    subclass = type("Subclass", (Halving,), {"__module__": __name__})
    twins = twins_of(denoisers.qwen_image, before=lambda pipe: set_processors(pipe.transformer, subclass))
    with pytest.warns(OffloadWarning, match="the processor of"):
        twins.agree(partial(guided, steps=2))
    offload_disk.stateless(subclass)
    twins.offload.release()
    twins.agree(partial(guided, steps=2))
    assert twins.stats.passes_shared == 1


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: offload_disk.stateless(Halving()), "takes the class"),
        (lambda: offload_disk.stateless(torch.nn.Parameter), "takes the class"),
        (lambda: use_attention(models.flux(), "fastest"), "must be one of"),
        (lambda: use_attention(models.flux(), "sage"), "sageattention"),
        (lambda: use_attention(models.unet(), "native"), "UNet2DConditionModel"),
        (lambda: use_cache(models.flux(), "tea"), "first-block or taylorseer"),
        (lambda: use_cache(models.unet(), "first-block"), "no first-block cache for UNet2D"),
        (lambda: compile_blocks(models.t5()), "no repeated blocks"),
    ],
)
def test_what_cannot_be_done_is_refused(action, message):
    with pytest.raises(ArgumentError, match=message):
        action()


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "first-block" else exhaustive) for n in ACCELERATORS]
)
@pytest.mark.slow
def test_chunked_passes_share_a_read(twins_of, name):
    twins = accelerated(twins_of, name, max_activation_memory="900kB")
    action = partial(guided, height=192, width=192, steps=3 + 2 * (name == "taylorseer"))
    torch.testing.assert_close(action(twins.pipe), action(twins.plain), rtol=1e-4, atol=1e-4)
    assert twins.stats.chunked_calls and twins.stats.passes_shared >= 2 and twins.stats.results_reused


def remember_the_last_step(model):
    def add_last(module, args, output):
        last.append(output)
        return output + last[-2] if len(last) % 6 != 1 else output

    last = []
    model.proj_out.register_forward_hook(add_last)


@pytest.mark.parametrize(
    ("add_state", "reason"),
    [(ACCELERATORS["taylorseer"], "has a step cache and is not offloaded"), (remember_the_last_step, "may keep state")],
)
def test_requests_do_not_share_the_state_of_a_denoiser_that_is_not_offloaded(tmp_path, add_state, reason):
    def calls():
        shared = dict(control_image=picture(), height=16, width=16, num_inference_steps=6, max_sequence_length=8)
        return [
            dict(shared, prompt="a cat", generator=torch.Generator().manual_seed(n), output_type="pt") for n in (0, 1)
        ]

    pipe = flux_controlnet()
    add_state(pipe.transformer)
    expected = [pipe(**call)[0] for call in calls()]
    offload = stream(pipe, tmp_path, exclude_modules="transformer")
    with pytest.warns(OffloadWarning, match=f"transformer {reason}"):
        results = offload.run_many(calls(), together=2)
        assert all(torch.equal(result[0], each) for result, each in zip(results, expected, strict=True))
    assert offload.stats().bytes_read > 0
    offload.close()
