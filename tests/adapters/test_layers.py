"""A loaded adapter under diffusers' methods, on packed weights, and in an offloaded model."""

import copy
from contextlib import closing

import diffusers
import pytest
import torch
from safetensors.torch import save_file

from offload_disk import OffloadError
from offload_disk.adapters import load_adapter, scales_of, set_scales
from offload_disk.integrations.loading import load_component
from tests.support import models
from tests.support.loras import lora_for
from tests.support.offloading import stream
from tests.support.quantized_files import save_quantized
from tests.support.single_files import save_gguf
from tests.support.trainers import TRAINERS, train
from tests.weights.test_quantized import QUANTIZERS, SIZE, load  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::offload_disk.errors.OffloadWarning")
FLUX = diffusers.FluxTransformer2DModel


def flux():
    return models.flux(num_layers=1, num_single_layers=2)


def trained(kind, build=flux, scale=1.0, seed=0):
    """An adapter in diffusers' names, and the model that has it merged."""
    merged = build()
    return train(build(), merged, TRAINERS["onetrainer"], kind, "transformer.", scale, seed), merged


@torch.no_grad()
def output(model, **more):
    if isinstance(model, FLUX):
        return model(**models.flux_inputs(model.dtype), **more)[0]
    return model(models.noise(1, 16, 1, 4, 4), torch.tensor([500]), models.noise(1, 8, models.WIDTH))[0]


def assert_close(model, expected, tolerance=1e-4):
    torch.testing.assert_close(output(model), output(expected), atol=tolerance, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_lora_gives_the_bits_that_diffusers_gives(dtype):
    ours, theirs, lora = flux().to(dtype), flux().to(dtype), lora_for(flux(), "transformer")
    load_adapter(ours, lora, scale=0.3)
    theirs.load_lora_adapter(lora, adapter_name="a")
    theirs.set_adapters("a", 0.3)
    assert torch.equal(output(ours), output(theirs))
    scaled = dict(joint_attention_kwargs={"scale": 0.5})
    assert torch.equal(output(ours, **scaled), output(theirs, **scaled))


@pytest.mark.parametrize(("kind", "build"), [("dora", flux), ("diff", models.wan)])
def test_diffusers_can_switch_fuse_and_unload_it(kind, build):
    (file, merged), model, plain = trained(kind, build, 0.5), build(), build()
    name = load_adapter(model, file)
    model.set_adapters(name, 0.5)
    assert_close(copy.deepcopy(model), merged)
    model.disable_lora()
    assert torch.equal(output(model), output(plain))
    model.enable_lora()
    model.fuse_lora()
    assert_close(model, merged)
    model.unfuse_lora()
    model.delete_adapters(name)
    assert_close(model, plain)
    load_adapter(model, file, name=name)
    model.fuse_lora(lora_scale=0.5)
    model.unload_lora()
    torch.testing.assert_close(model.state_dict(), merged.state_dict())
    assert_close(model, merged)


def test_adapters_add_up_with_those_that_diffusers_loads_before_and_after():
    model, expected, (dora, merged) = flux(), flux(), trained("dora")
    first, last = (lora_for(model, "transformer", seed) for seed in range(2))
    model.load_lora_adapter(first, adapter_name="first")
    assert load_adapter(model, dora) == "adapter" and load_adapter(model, dora, scale=0.25) == "adapter_2"
    assert scales_of(model) == {"first": 1, "adapter": 1, "adapter_2": 0.25}
    model.load_lora_adapter(
        last
        | {"transformer.proj_out.lora_A.weight": torch.zeros(4, 32)}
        | {"transformer.proj_out.lora_B.weight": torch.zeros(16, 4)},
        adapter_name="last",
    )
    set_scales(model, {"first": 1, "adapter": 0.75, "adapter_2": 0.25, "last": 2})
    expected.load_state_dict(merged.state_dict())
    for name, lora in ("first", first), ("last", last):
        expected.load_lora_adapter(lora, adapter_name=name)
    expected.set_adapters(["first", "last"], [1, 2])
    assert_close(model, expected)
    model.unload_lora()
    assert torch.equal(output(model), output(flux()))


def test_loading_does_not_turn_on_adapters_that_were_disabled():
    model, (file, merged) = flux(), trained("loha")
    load_adapter(model, lora_for(model, "transformer"))
    model.disable_lora()
    load_adapter(model, file)
    assert_close(model, merged)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "build"), [("decomposed-lokr", flux), ("diff", models.wan)])
def test_blocks_with_an_adapter_compile_whole(kind, build):
    (file, merged), model = trained(kind, build, 0.5), build()
    name = load_adapter(model, file)
    model.compile_repeated_blocks(fullgraph=True, backend="eager")
    output(model)
    model.set_adapters(name, 0.5)
    assert_close(model, merged)


def test_saving_it_again_is_refused_instead_of_writing_an_empty_file(tmp_path):
    name = load_adapter(model := flux(), trained("lora")[0])
    with pytest.raises(OffloadError, match="cannot be saved again"):
        model.save_lora_adapter(tmp_path, name)


def test_a_step_cache_still_knows_a_block_whose_modulation_is_adapted():
    (file, merged), model = trained("diff", models.wan), models.wan()
    load_adapter(model, file)
    model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.0))
    with model.cache_context("cond"):
        assert_close(model, merged)


@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
@pytest.mark.parametrize("kind", ["dora", "diff"])
def test_a_new_scale_makes_no_plan_and_reads_no_resident_weight_again(kind, level, tmp_path):
    flux().save_pretrained(tmp_path / "flux")
    model, (file, merged) = FLUX.from_pretrained(tmp_path / "flux"), trained(kind, scale=0.5)
    with closing(stream(model, tmp_path, level, max_host_memory="64MB")) as offload:
        name = load_adapter(model, file)
        output(model), output(model)
        plan, before = offload.plan, offload.stats()
        model.set_adapters(name, 0.5)
        assert_close(model, merged)
        set_scales(model, {name: 0})
        assert_close(model, flux())
        assert offload.plan is plan
        assert offload.stats().bytes_read == before.bytes_read > 0


def test_a_compressed_model_is_not_compressed_again(tmp_path):
    def build():
        return models.flux(**SIZE).bfloat16()

    model, plain, file = build(), build(), trained("dora", build=lambda: models.flux(**SIZE))[0]
    save_file({key: tensor.bfloat16() for key, tensor in file.items()}, tmp_path / "dora.safetensors")
    with closing(stream(model, tmp_path / "spill", compress=True)) as offload:
        output(model)
        before = offload.stats()
        for each in model, plain:
            load_adapter(each, tmp_path / "dora.safetensors")
        assert torch.equal(output(model), output(plain))
        assert offload.stats().bytes_written == before.bytes_written and offload.stats().bytes_read > before.bytes_read


@pytest.mark.parametrize("kind", ["dora", pytest.param("diff", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("format", ["scale_weight", "gguf"])
def test_the_weights_of_a_single_file_stay_packed(format, kind, tmp_path):
    flux().save_config(tmp_path)
    path = tmp_path / ("flux.gguf" if format == "gguf" else "flux.safetensors")
    save_gguf(flux(), path) if format == "gguf" else save_quantized(flux().state_dict(), path, format)
    model = load_component(FLUX, path, tmp_path, torch.float32)

    def unpacked():
        (plain := flux()).load_state_dict({name: weight + 0 for name, weight in model.state_dict().items()})
        return plain

    file, merged = trained(kind, unpacked)
    with closing(stream(model, tmp_path / "spill")) as offload:
        written = offload.stats().bytes_written
        load_adapter(model, file)
        assert_close(model, merged)
        assert offload.stats().bytes_written == written and offload.stats().bytes_read > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_a_dora_on_the_weights_of_a_quantizer(quantizer, load, tmp_path):  # noqa: F811
    model, (file, merged) = load(quantizer), trained("dora", lambda: models.flux(**SIZE))
    error = (output(model) - output(models.flux(**SIZE))).abs().max()
    with closing(stream(model, tmp_path)) as offload:
        load_adapter(model, file)
        assert_close(model, merged, 3 * float(error))
        assert 3 * error < (output(merged) - output(models.flux(**SIZE))).abs().max() and offload.stats().bytes_read > 0


def test_fp8_storage_does_not_round_the_adapter():
    """Trained `up` matrices are around a thousandth, which fp8 rounds to zero."""
    lora = lora_for(flux(), "transformer")
    small = {key: tensor * (256 if "lora_A" in key else 1 / 256) for key, tensor in lora.items()}
    outputs = []
    for file in lora, small:
        load_adapter(model := flux(), file)
        model.enable_layerwise_casting(torch.float8_e4m3fn)
        outputs.append(output(model))
    assert torch.equal(*outputs)
