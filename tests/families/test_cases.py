"""Ways of running a model that go wrong when offloading assumes that each weight is used in its own `forward`."""

import contextlib

import diffusers
import pytest
import torch

import offload_disk
from tests.support.models import flux, flux_inputs, flux_pipeline, generate, noise, sdxl_pipeline, t5, vae
from tests.support.simulated_gpu import simulated_gpu
from tests.support.twins.autoencoders import CONFIGS, autoencoder, encode
from tests.support.twins.encoders import encoder
from tests.support.twins.images import sd3_pipeline
from tests.support.twins.tasks import controlnet_pipeline
from tests.support.twins.twin import align_weights, assert_same_bits, generating, models_in, picture, run
from tests.support.twins.videos import wan_experts_pipeline

Flux = diffusers.FluxTransformer2DModel


@pytest.fixture(
    params=[
        pytest.param(("block_level", contextlib.nullcontext), id="block"),
        pytest.param(("leaf_level", contextlib.nullcontext), id="leaf"),
        pytest.param(("block_level", simulated_gpu), id="block-simulated", marks=pytest.mark.exhaustive),
        pytest.param(("leaf_level", simulated_gpu), id="leaf-simulated", marks=pytest.mark.exhaustive),
    ]
)
def setting(request):
    return request.param


@pytest.fixture
def enable(setting, tmp_path):
    """Streams all of a target's weights. Every target of a test shares one spill folder."""
    level, device = setting
    options = dict(offload_type=level, offload_to_disk_path=tmp_path / "spill", persistence_threshold=0)
    with device(), contextlib.ExitStack() as stack:
        yield lambda target, **more: stack.enter_context(
            contextlib.closing(offload_disk.enable_group_offload(target, "cpu", **options, **more))
        )


@pytest.fixture
def compare(enable, setting):
    """Makes a target twice, offloads one, and requires the same bits from two uses. Gives the statistics."""

    def compare(make, use, **options):
        plain, target = make(), make()
        if setting[1] is simulated_gpu:
            align_weights(plain)
        expected = run(use, plain)
        offload = enable(target, **options)
        for _ in range(2):
            assert_same_bits(run(use, target), expected)
        assert offload.stats().bytes_read > 0
        return offload.stats()

    return compare


def denoise(model):
    return model(**flux_inputs(model.dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_model_built_in_memory_is_spilled(compare, dtype):
    assert compare(lambda: flux().to(dtype), denoise).bytes_written > 0


@pytest.mark.parametrize(
    ("dtype", "variant", "shard_size"),
    [(torch.float32, None, "1GB"), (torch.float16, "fp16", "100KB"), (torch.bfloat16, None, "1GB")],
    ids=["one-file", "fp16-shards", "bf16"],
)
def test_a_checkpoint_is_read_in_place(compare, tmp_path, dtype, variant, shard_size):
    flux().to(dtype).save_pretrained(tmp_path / "flux", variant=variant, max_shard_size=shard_size)
    assert (len(list((tmp_path / "flux").glob("*.safetensors"))) > 1) == (variant == "fp16")
    stats = compare(lambda: Flux.from_pretrained(tmp_path / "flux", variant=variant, dtype=dtype), denoise)
    assert stats.bytes_written == 0


@pytest.mark.parametrize(
    ("saved", "loaded"), [(torch.float32, torch.bfloat16), (torch.float16, torch.float32)], ids=["narrowed", "widened"]
)
def test_a_checkpoint_loaded_in_another_dtype(compare, tmp_path, saved, loaded):
    flux().to(saved).save_pretrained(tmp_path / "flux")
    compare(lambda: Flux.from_pretrained(tmp_path / "flux", dtype=loaded), denoise)


@pytest.mark.parametrize("name", ["transformer_blocks.1.ff.net.2.weight", "proj_out.bias"])
def test_a_weight_changed_after_loading_is_not_taken_from_the_checkpoint(compare, tmp_path, name):
    flux().save_pretrained(tmp_path / "flux")

    def load_and_change():
        model = Flux.from_pretrained(tmp_path / "flux")
        # Through `.data`, so that the parameter's version counter does not give it away.
        model.get_parameter(name).data.mul_(3)
        return model

    whole = sum(weight.nbytes for weight in flux().parameters())
    assert 0 < compare(load_and_change, denoise).bytes_written < whole / 4


def test_a_vae_in_channels_last_keeps_its_strides(compare):
    def use(model):
        strides = torch.tensor([weight.stride() for weight in model.parameters() if weight.ndim == 4])
        return model(noise(1, 3, 16, 16)), strides

    compare(lambda: vae().to(memory_format=torch.channels_last), use)


@pytest.mark.parametrize(
    ("make", "use"),
    [(wan_experts_pipeline, generate), (controlnet_pipeline, generating(image=picture())), (sdxl_pipeline, generate)],
    ids=["two-experts", "unet-and-controlnet", "two-clips"],
)
def test_models_with_the_same_weight_names_share_a_folder(enable, make, use):
    expected, pipe = run(use, make()), make()
    offloads = [enable(model) for model in models_in(pipe).values()]
    for _ in range(2):
        assert_same_bits(run(use, pipe), expected)
    assert all(offload.stats().bytes_read > 0 for offload in offloads)


def test_a_folder_used_before_with_other_weights_gives_the_new_ones(enable, compare):
    earlier = flux(seed=1)
    with contextlib.closing(enable(earlier)):
        run(denoise, earlier)
    compare(lambda: flux(seed=2), denoise)


def test_t5_streams_its_nested_blocks_apart_and_keeps_its_tie(enable):
    def use(model):
        return model(torch.tensor([[5, 9, 17, 1]]))

    model = t5(num_layers=4)
    expected = run(use, model)
    block_bytes = sum(weight.nbytes for weight in model.encoder.block[0].parameters())
    offload = enable(model, num_blocks_per_group=1)
    for _ in range(2):
        assert_same_bits(run(use, model), expected)
    assert offload.stats().bytes_read > 0
    assert max(group.nbytes for group in offload.plan.groups) <= block_bytes
    assert model.shared.weight is model.encoder.embed_tokens.weight


@pytest.mark.parametrize(
    "name",
    [
        "AutoencoderTiny",
        "AutoencoderKLCogVideoX",
        "AutoencoderKLLTXVideo",
        "AutoencoderKLMochi",
        "AutoencoderDC",
        "AutoencoderKLQwenImage",
    ],
)
def test_decode_is_the_first_and_only_call(compare, name):
    (latents,) = run(lambda model: encode(model, noise(*CONFIGS[name][0])), autoencoder(name))
    compare(lambda: autoencoder(name), lambda model: model.decode(latents))


def test_tiled_decoding(compare):
    def tiled_vae():
        model = vae()
        model.enable_tiling()
        assert model.tile_latent_min_size < 12
        return model

    compare(tiled_vae, lambda model: model.decode(noise(1, 4, 12, 12)))


def test_a_parent_that_reads_the_weight_of_its_child(compare):
    """`MultiheadAttention`, in SigLIP's head, uses `out_proj.weight` and never calls `out_proj`."""
    compare(lambda: encoder("SiglipVisionModel"), lambda model: model(noise(1, 3, 16, 16)).pooler_output)


def test_a_list_argument_that_the_callee_fills(compare):
    """The VAE carries one frame's activations to the next in a list that each block writes to."""
    compare(lambda: autoencoder("AutoencoderKLQwenImage"), lambda model: model.decode(noise(1, 16, 3, 2, 2)))


def test_a_call_without_no_grad_does_not_hold_every_block(enable):
    model = flux(num_single_layers=8)
    expected = denoise(model).sample.detach()
    offload = enable(model)
    run(denoise, model)
    before = offload.stats()

    outputs = [denoise(model).sample for _ in range(2)]

    after = offload.stats()
    assert all(output.requires_grad and torch.equal(output, expected) for output in outputs)
    assert after.bytes_read > before.bytes_read
    assert (after.peak_host_bytes, after.peak_device_bytes) == (before.peak_host_bytes, before.peak_device_bytes)
    assert after.fallbacks == before.fallbacks


def test_skipping_the_first_block_of_a_group(compare):
    def use(pipe):
        return generate(pipe, skip_guidance_layers=[0], skip_layer_guidance_stop=1.0, num_inference_steps=3)

    assert not torch.equal(use(sd3_pipeline()), generate(sd3_pipeline(), num_inference_steps=3))
    compare(sd3_pipeline, use, num_blocks_per_group=2)


@pytest.mark.parametrize("cache_first", [True, False], ids=["cache-then-offload", "offload-then-cache"])
def test_a_cache_that_skips_blocks_on_some_steps(enable, cache_first):
    def use(pipe):
        return generate(pipe, num_inference_steps=4)

    plain, pipe = flux_pipeline(), flux_pipeline()
    uncached = run(use, plain)
    config = diffusers.FirstBlockCacheConfig(threshold=10.0)
    plain.transformer.enable_cache(config)
    expected = run(use, plain)
    assert not torch.equal(expected[0], uncached[0])

    if cache_first:
        pipe.transformer.enable_cache(config)
    offload = enable(pipe)
    if not cache_first:
        pipe.transformer.enable_cache(config)
    for _ in range(2):
        assert_same_bits(run(use, pipe), expected)
    assert offload.stats().bytes_read > 0

    pipe.transformer.disable_cache()
    assert_same_bits(run(use, pipe), uncached)
    assert offload.stats().stand_in_reads == 0
