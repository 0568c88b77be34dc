"""`max_activation_memory` for an offloaded autoencoder."""

import copy

import pytest
import torch

from offload_disk.activations.autoencoders import LADDER, predict
from offload_disk.activations.fakes import HOST
from offload_disk.activations.peaks import PeakCounter
from offload_disk.errors import OffloadWarning
from tests.activations.test_autoencoders import assert_close
from tests.support import models
from tests.support.models import noise
from tests.support.offloading import both_levels, bytes_used, stream
from tests.support.rigs import rig_on
from tests.support.twins.autoencoders import autoencoder

LATENTS = noise(1, 4, 32, 24)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def decoded(model, latents=LATENTS):
    with PeakCounter() as counter:
        return model.decode(latents).sample, counter.peak.device


@both_levels
def test_a_decode_keeps_to_the_budget_and_reads_each_weight_once(level, tmp_path):
    model, whole = autoencoder("AutoencoderTiny"), autoencoder("AutoencoderTiny")
    expected, plain = decoded(model, latents := noise(1, 4, 64, 24))
    offload, unchunked = (
        stream(model, tmp_path, level, max_activation_memory=plain * 2 // 3),
        stream(whole, tmp_path, level),
    )
    read = []
    for each, handle in ((model, offload), (whole, unchunked)):
        each.decode(latents)
        before = bytes_used(handle)
        each.decode(latents)
        read.append(bytes_used(handle) - before)
    assert read[0] == read[1] > 0
    actual, peak = decoded(model, latents)
    assert_close(actual, expected)
    assert peak <= plain * 2 // 3
    assert offload.stats().chunked_calls > 0 == unchunked.stats().chunked_calls


@pytest.mark.filterwarnings("ignore:The activations of")
def test_encoding_in_inference_mode(tmp_path):
    model, video = autoencoder("AutoencoderKLWan"), noise(1, 3, 5, 16, 16)
    expected = model.encode(video).latent_dist.mean
    offload = stream(model, tmp_path, max_activation_memory=70_000)
    with torch.inference_mode():
        assert_close(model.encode(video).latent_dist.mean, expected)
    assert offload.stats().chunked_calls > 0 < offload.stats().bytes_read


@pytest.mark.parametrize("limit", ["auto", "100MB", None])
def test_a_decode_that_fits_has_the_plain_bits(limit, tmp_path):
    model = autoencoder("AutoencoderKL")
    expected = model.decode(LATENTS).sample
    offload = stream(model, tmp_path, max_activation_memory=limit)
    assert torch.equal(model.decode(LATENTS).sample, expected)
    assert offload.stats().chunked_calls == 0 < offload.stats().bytes_read


def test_gradients_a_copy_and_a_model_that_was_restored_are_not_cut(tmp_path):
    model = autoencoder("AutoencoderTiny")
    expected = model.decode(LATENTS).sample
    offload = stream(model, tmp_path, max_activation_memory=200_000)
    with torch.enable_grad():
        assert model.decode(LATENTS).sample.requires_grad
    assert torch.equal(copy.deepcopy(model).decode(LATENTS).sample, expected)
    assert offload.stats().chunked_calls == 0
    offload.close(restore=True)
    assert "decode" not in vars(model)


def test_a_compiled_decode_is_compiled_if_it_fits_and_cut_if_not(tmp_path):
    model, graphs = autoencoder("AutoencoderTiny"), []
    expected = model.decode(LATENTS).sample
    offload = stream(model, tmp_path, max_activation_memory=200_000)
    decode = torch.compile(model.decode, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert_close(decode(LATENTS).sample, expected)
    assert offload.stats().chunked_calls > 0 == len(graphs)
    decode(LATENTS[..., :2, :2])
    assert graphs


def test_auto_repeats_a_decode_in_strips_without_the_frames_that_the_failed_one_left(tmp_path):
    model, latents = autoencoder("AutoencoderKLMagvit"), noise(1, 4, 2, 4, 4)
    expected, failures = model.decode(latents).sample, [torch.OutOfMemoryError("out of memory")]
    offload = stream(model, tmp_path)

    def fail_once(*_):
        if failures:
            raise failures.pop()

    model.decoder.register_forward_hook(fail_once)
    with pytest.warns(OffloadWarning, match="now computed in smaller chunks"):
        assert_close(model.decode(latents).sample, expected)
    assert offload.stats().chunked_calls > 0


@pytest.mark.slow
def test_the_first_frames_predict_a_long_video():
    model, latents = autoencoder("AutoencoderKLWan"), (noise(1, 16, 7, 12, 12),)
    size = next(rung for rung in LADDER if rung < 6 << 20)
    quick, exact = (predict(model, "decode", latents, {}, size, HOST, every_frame=every) for every in (False, True))
    assert quick.flops < exact.flops
    assert 0.9 * exact.device <= quick.device <= 1.3 * exact.device


@pytest.mark.slow
def test_a_pipelines_decoder_on_the_simulated_device(tmp_path):
    pipe, plain = models.flux_pipeline(), models.flux_pipeline()
    expected = plain.vae.decode(latents := noise(1, 4, 48, 48)).sample
    limit = predict(plain.vae, "decode", (latents,), {}).device * 9 // 10
    with rig_on("simulated", tmp_path) as rig:
        offload = rig.enable(pipe, max_device_memory="auto", max_activation_memory=limit)
        for _ in range(2):
            models.generate(pipe)
            assert_close(pipe.vae.decode(latents).sample, expected)
        assert offload.stats().chunked_calls > 0 < offload.stats().bytes_read
