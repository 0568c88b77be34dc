"""`max_activation_memory` on offloaded models."""

import warnings

import diffusers
import pytest
import torch
from diffusers.models import attention_dispatch

import offload_disk
from offload_disk.activations import budget
from offload_disk.activations.peaks import PeakCounter
from offload_disk.activations.tokens import prediction
from offload_disk.errors import OffloadWarning
from tests.support import denoisers, models
from tests.support.loras import lora_for
from tests.support.models import WIDTH, noise
from tests.support.offloading import both_levels, bytes_used, stream

pytestmark = pytest.mark.filterwarnings("ignore:The activations of .* even in the smallest chunks")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def wan():
    return models.wan(ffn_dim=512)


def video(frames=4, side=16):
    """With 64 tokens in a frame."""
    return noise(1, wan().config.in_channels, frames, side, side), torch.tensor([500]), noise(1, 4, WIDTH, seed=1)


def peak_of(model, inputs):
    with PeakCounter() as counter:
        result = model(*inputs)[0]
    return result, counter.peak.device


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


@both_levels
def test_a_call_keeps_to_the_budget_and_reads_each_block_once(level, tmp_path):
    model, inputs = wan(), video(frames=16)
    expected, plain = peak_of(model, inputs)

    def third_call(limit):
        offload = stream(model, tmp_path, level, max_activation_memory=limit, reuse_results=False)
        for _ in range(2):
            model(*inputs)
        before, read = offload.stats(), bytes_used(offload)
        return offload, before, peak_of(model, inputs), bytes_used(offload) - read

    *_, read_when_whole = third_call(None)
    offload, before, (result, peak), read = third_call(plain // 2)
    close(result, expected)
    assert peak <= plain // 2
    assert offload.stats().chunked_calls - before.chunked_calls >= len(model.blocks)
    assert 0 < read <= 1.2 * read_when_whole
    assert offload.stats().stand_in_reads == before.stand_in_reads and not offload.stats().fallbacks


@pytest.mark.parametrize("limit", ["auto", "100MB", None])
def test_a_call_that_fits_is_untouched_and_predicted_at_most_once(limit, tmp_path, monkeypatch):
    model, inputs, predictions = wan(), video(), []
    expected, predict = model(*inputs)[0], prediction.predict
    monkeypatch.setattr(prediction, "predict", lambda *a, **k: predictions.append(1) or predict(*a, **k))
    offload = stream(model, tmp_path, max_activation_memory=limit)
    for _ in range(3):
        assert torch.equal(model(*inputs)[0], expected)
    assert offload.stats().chunked_calls == 0 < offload.stats().bytes_read
    assert len(predictions) <= 1 and (limit != "100MB" or predictions)


def test_a_budget_that_nothing_fits_warns_once_and_goes_on(tmp_path):
    model, inputs = wan(), video(frames=1)
    expected = model(*inputs)[0]
    stream(model, tmp_path, max_activation_memory="1kB")
    with pytest.warns(OffloadWarning, match="even in the smallest chunks") as caught:
        for _ in range(2):
            close(model(*inputs)[0], expected)
    assert len(caught) == 1


def test_enabling_again_changes_the_budget(tmp_path):
    model, inputs = wan(), video(frames=1)
    expected = model(*inputs)[0]
    offload = stream(model, tmp_path, max_activation_memory="1kB")
    model(*inputs)
    count = offload.stats().chunked_calls
    stream(model, tmp_path, max_activation_memory=None)
    assert torch.equal(model(*inputs)[0], expected) and offload.stats().chunked_calls == count > 0


def test_nothing_is_chunked_while_gradients_are_recorded(tmp_path):
    model = wan()
    offload = stream(model, tmp_path, max_activation_memory="1kB")
    with torch.enable_grad():
        assert model(*video(frames=1))[0].requires_grad
    assert offload.stats().chunked_calls == 0


def test_a_bad_budget_is_refused(tmp_path):
    with pytest.raises(offload_disk.OffloadError, match="max_activation_memory"):
        stream(wan(), tmp_path, max_activation_memory="plenty")


def generate(pipe, **arguments):
    return denoisers.denoise(pipe, steps=3, **arguments)


def small_flux():
    return denoisers.flux(num_layers=1, num_single_layers=2)


def assert_chunked_like_plain(build, folder, use=generate, **options):
    expected, pipe = use(build()), build()
    offload = stream(pipe, folder, max_activation_memory="1kB", **options)
    close(use(pipe), expected)
    assert offload.stats().chunked_calls > 0 and offload.stats().bytes_read > 0
    return offload.stats()


def test_reuse_and_shared_passes(tmp_path):
    def use(pipe):
        return denoisers.denoise(pipe, guided=True, steps=4)

    stats = assert_chunked_like_plain(lambda: denoisers.qwen_image(num_layers=2), tmp_path, use, share_passes=True)
    assert stats.results_reused > 0 and stats.passes_shared > 0 and stats.passes_discarded == 0


def test_generations_that_share_a_read(tmp_path):
    plain, pipe = small_flux(), small_flux()
    offload = stream(pipe, tmp_path, max_activation_memory="1kB")
    outputs = offload.run_many([denoisers.call_of(pipe, prompt, steps=2) for prompt in range(2)], together=2)
    for prompt, output in enumerate(outputs):
        close(output[0], denoisers.denoise(plain, prompt, steps=2))
    assert offload.stats().chunked_calls > 0


def test_a_step_cache_skips_what_it_would_have_skipped(tmp_path):
    def build():
        pipe = small_flux()
        pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=10.0))
        return pipe

    assert not torch.allclose(generate(build()), generate(small_flux()), atol=1e-4)
    assert_chunked_like_plain(build, tmp_path)


def test_a_lora(tmp_path):
    def build():
        pipe = small_flux()
        pipe.load_lora_weights(lora_for(pipe.transformer, "transformer"))
        return pipe

    assert_chunked_like_plain(build, tmp_path)


def fp8_weights(model):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


def torchao_weights(model, **options):
    from torchao import quantization

    config = quantization.Int8DynamicActivationInt8WeightConfig if options else quantization.Int8WeightOnlyConfig
    quantization.quantize_(model.blocks, config(**options))


def one_scale_for_all_tokens(model):
    from torchao.quantization import PerTensor

    torchao_weights(model, granularity=PerTensor(), version=2)


def bitsandbytes_weights(model):
    from bitsandbytes.nn import Linear4bit

    for block in model.blocks:
        plain = block.ffn.net[2]
        block.ffn.net[2] = Linear4bit(plain.in_features, plain.out_features, quant_type="nf4")
        block.ffn.net[2].load_state_dict(plain.state_dict())
        block.ffn.net[2].to("cpu")


@pytest.mark.parametrize("quantize", [fp8_weights, torchao_weights, one_scale_for_all_tokens, bitsandbytes_weights])
def test_quantized_weights(quantize, tmp_path):
    model, inputs = wan(), video(frames=4)
    quantize(model)
    expected, plain = peak_of(model, inputs)
    offload = stream(model, tmp_path, max_activation_memory=plain // 2)
    model(*inputs)
    result, peak = peak_of(model, inputs)
    close(result, expected)
    assert offload.stats().chunked_calls > 0
    assert peak < 0.6 * plain or quantize is one_scale_for_all_tokens


def test_another_attention_backend_gets_a_few_queries_and_all_keys(tmp_path, monkeypatch):
    lengths, registry = set(), attention_dispatch._AttentionBackendRegistry._backends

    def kernel(query, key, value, **_):
        lengths.add((query.shape[1], key.shape[1]))
        query, key, value = (torch.from_numpy(each.numpy()).transpose(1, 2) for each in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(query, key, value).transpose(1, 2)

    name = attention_dispatch.AttentionBackendName._NATIVE_MATH
    monkeypatch.setitem(registry, name, kernel)
    model, inputs = wan(), video(frames=1)
    expected = model(*inputs)[0]
    stream(model, tmp_path, max_activation_memory="1kB")
    with diffusers.attention_backend(name):
        close(model(*inputs)[0], expected)
    assert (4, 64) in lengths and registry[name] is kernel


def test_a_model_that_cannot_be_predicted_is_chunked_around_its_own_processor(tmp_path):
    seen = set()

    class Processor(diffusers.models.transformers.transformer_wan.WanAttnProcessor):
        def __call__(self, attn, hidden_states, *args):
            hidden_states.numpy()
            seen.add(type(attn.to_v(hidden_states)))
            return super().__call__(attn, hidden_states, *args)

    model, inputs = wan(), video(frames=20)
    model.set_attn_processor(Processor())
    expected = model(*inputs)[0]
    offload = stream(model, tmp_path, max_activation_memory="1MB")
    with pytest.warns(OffloadWarning, match="cannot be predicted"):
        close(model(*inputs)[0], expected)
    assert seen == {torch.Tensor} and offload.stats().chunked_calls > 0


def test_compiled_blocks_run_as_they_are_written(tmp_path):
    model, inputs = wan(), video(frames=1)
    expected = model(*inputs)[0]
    model.compile_repeated_blocks(backend="eager", fullgraph=True)
    offload = stream(model, tmp_path, max_activation_memory="1kB")
    close(model(*inputs)[0], expected)
    assert offload.stats().chunked_calls >= len(model.blocks)


class Scarce(PeakCounter):
    """A machine that has so many bytes, whatever it reports."""

    is_internal = True

    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def count(self, tensor):
        super().count(tensor)
        if self.live["device"] > self.limit:
            raise torch.OutOfMemoryError("out of memory")


def test_auto_repeats_a_call_that_ran_out_in_smaller_chunks(tmp_path):
    model, inputs = wan(), video(frames=8)
    model.blocks[0].register_forward_hook(lambda module, args, result: result + torch.rand(()))
    torch.manual_seed(0)
    expected, plain = peak_of(model, inputs)
    offload = stream(model, tmp_path)
    model(*video(frames=1))
    torch.manual_seed(0)
    with pytest.warns(OffloadWarning, match="now computed in smaller chunks"), Scarce(plain * 0.6):
        close(model(*inputs)[0], expected)
    assert offload.stats().chunked_calls > 0


@pytest.mark.parametrize("limit", [None, "1GB"])
def test_only_auto_repeats_a_call(limit, tmp_path):
    model, inputs = wan(), video(frames=8)
    plain = peak_of(model, inputs)[1]
    stream(model, tmp_path, max_activation_memory=limit)
    with pytest.raises(torch.OutOfMemoryError), Scarce(plain * 0.6):
        model(*inputs)


def test_a_call_that_a_step_cache_has_counted_is_not_repeated_but_the_next_is_smaller(tmp_path):
    model, inputs = wan(), video(frames=8)
    model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.0))
    offload = stream(model, tmp_path)
    with warnings.catch_warnings(action="ignore"), model.cache_context("cond"):
        with pytest.raises(torch.OutOfMemoryError), Scarce(peak_of(wan(), inputs)[1] * 0.9):
            model(*inputs)
        assert offload.stats().chunked_calls == 0
        offload.release()  # as the command does before its second try
        model(*inputs)
    assert offload.stats().chunked_calls > 0


def test_a_growing_prompt_is_not_predicted_at_each_token(tmp_path, monkeypatch):
    model, choices, choose = models.t5(), [], budget.choose
    monkeypatch.setattr(budget, "choose", lambda *args: choices.append(1) or choose(*args))
    stream(model, tmp_path, max_activation_memory="10MB")
    for length in range(40, 48):
        model(torch.zeros(1, length, dtype=torch.long))
    assert len(choices) == 1
