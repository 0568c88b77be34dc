import json
import os
import pickle
import struct
import sys
from pathlib import Path

import diffusers
import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torchao.quantization import Int8WeightOnlyConfig

from offload_disk.errors import Fallbacks, OffloadError, OffloadWarning
from offload_disk.integrations.loading import copies, low_memory_loading, storages
from offload_disk.io import open_engine
from offload_disk.store import Store
from tests.support import models
from tests.support.portable import linux_only, not_under_wine
from tests.support.single_files import original_sd3, save_gguf, sd3

Flux = diffusers.FluxTransformer2DModel


@pytest.fixture
def spill(tmp_path):
    return tmp_path / "spill"


@pytest.fixture
def stores(monkeypatch):
    """The store of each load, for its counters."""
    closed, close = [], Store.close
    monkeypatch.setattr(Store, "close", lambda self: (closed.append(self), close(self)))
    return closed


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(copies, "BATCH_BYTES", 32 * 1024)


@pytest.fixture(params=["swap", "scan"])
def either_torch(request, monkeypatch):
    """torch 2.11 cannot swap a storage's memory, so there the tensors on it are searched for."""
    if request.param == "scan":
        monkeypatch.setattr(storages, "_CAN_SWAP", False)


@pytest.fixture(scope="module")
def flux_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flux")
    models.flux().save_pretrained(folder, max_shard_size="200KB")
    return folder


def files_of(tensors):
    """The file that each tensor provably maps, or None."""
    with open_engine() as engine:
        located = Store(None, "test", engine, Fallbacks()).locate(tensors)
    return {name: located[name].source.path if name in located else None for name in tensors}


def weight_files(model):
    return set(files_of(dict(model.named_parameters())).values())


def spill_files(folder):
    return set(folder.glob("*.safetensors"))


def assert_same_weights(model, plain):
    weights, expected = model.state_dict(), plain.state_dict()
    assert list(weights) == list(expected)
    for name, weight in weights.items():
        assert type(weight) is type(expected[name])
        assert (weight.dtype, weight.stride()) == (expected[name].dtype, expected[name].stride()), name
        copied = sys.platform == "win32" and isinstance(plain, transformers.PreTrainedModel)  # and so aligned
        assert copied or weight.data_ptr() % 64 == expected[name].data_ptr() % 64, name
        assert torch.equal(weight, expected[name]), name


def test_a_matching_dtype_maps_the_checkpoint_and_writes_nothing(flux_folder, spill):
    with low_memory_loading(spill):
        model = Flux.from_pretrained(flux_folder)
    assert weight_files(model) == set(flux_folder.glob("*.safetensors"))
    assert not list(spill.iterdir())


@linux_only
def test_a_matching_dtype_touches_no_page_of_the_checkpoint(flux_folder, spill):
    with low_memory_loading(spill):
        model = diffusers.FluxTransformer2DModel.from_pretrained(flux_folder)
    paths = set(map(str, weight_files(model)))
    assert {each.rss for each in psutil.Process().memory_maps() if each.path in paths} == {0}


@linux_only
def test_another_dtype_maps_one_spill_file_with_few_descriptors(flux_folder, spill, either_torch):
    descriptors = psutil.Process().num_fds()
    with low_memory_loading(spill):
        model = Flux.from_pretrained(flux_folder, dtype=torch.bfloat16)
    assert psutil.Process().num_fds() <= descriptors + 2  # the file, for direct and for buffered reads
    plain = Flux.from_pretrained(flux_folder, dtype=torch.bfloat16)
    assert_same_weights(model, plain)
    assert weight_files(model) == spill_files(spill)
    assert len(spill_files(spill)) == 1
    inputs = models.flux_inputs(torch.bfloat16)
    assert torch.equal(model(**inputs).sample, plain(**inputs).sample)


def test_a_second_load_reads_and_writes_no_weight(flux_folder, spill, stores, monkeypatch):
    with low_memory_loading(spill):
        first = Flux.from_pretrained(flux_folder, dtype=torch.bfloat16)
        monkeypatch.setattr(copies._Copies, "_track", lambda *_: pytest.fail("a weight was computed"))
        second = Flux.from_pretrained(flux_folder, dtype=torch.bfloat16)
    assert stores[0].bytes_read > 0
    assert (stores[1].bytes_read, stores[1].bytes_written) == (0, 0)
    assert_same_weights(second, first)


def test_a_checkpoint_saved_anew_is_converted_anew(tmp_path, spill):
    for seed in (0, 1):
        models.vae(seed).save_pretrained(tmp_path / "vae")
        with low_memory_loading(spill):
            model = diffusers.AutoencoderKL.from_pretrained(tmp_path / "vae", dtype=torch.float16)
        assert_same_weights(model, models.vae(seed).half())


def test_writing_to_a_loaded_weight_changes_no_later_load(flux_folder, spill):
    with low_memory_loading(spill), torch.no_grad():
        Flux.from_pretrained(flux_folder, dtype=torch.bfloat16).proj_out.weight.zero_()
        model = Flux.from_pretrained(flux_folder, dtype=torch.bfloat16)
    assert_same_weights(model, models.flux().bfloat16())


def test_loading_under_inference_mode_defers_too(flux_folder, spill):
    with low_memory_loading(spill), torch.inference_mode():
        model = Flux.from_pretrained(flux_folder, dtype=torch.float16)
    assert_same_weights(model, models.flux().half())
    assert weight_files(model) == spill_files(spill)


def test_a_pipeline_with_tied_and_fp32_weights_gives_the_same_image(tmp_path, spill):
    models.flux_pipeline().save_pretrained(tmp_path / "pipe")
    with low_memory_loading(spill):
        pipe = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "pipe", dtype=torch.float16)
    plain = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "pipe", dtype=torch.float16)
    t5 = pipe.text_encoder_2
    assert t5.shared.weight is t5.encoder.embed_tokens.weight
    for name in ("transformer", "vae", "text_encoder", "text_encoder_2"):
        assert_same_weights(getattr(pipe, name), getattr(plain, name))
        assert None not in weight_files(getattr(pipe, name))
    assert len(spill_files(spill)) == 4
    assert torch.equal(models.generate(pipe), models.generate(plain))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("library", ["diffusers", "transformers"])
def test_pickled_weights_are_mapped_too(library, dtype, tmp_path, spill, small_batches):
    if library == "diffusers":
        saved = models.unet()
        saved.save_pretrained(tmp_path, safe_serialization=False)
    else:
        saved = models.t5()
        saved.config.save_pretrained(tmp_path)
        torch.save(saved.state_dict(), tmp_path / "pytorch_model.bin")
    with low_memory_loading(spill):
        model = type(saved).from_pretrained(tmp_path, dtype=dtype)
    assert_same_weights(model, type(saved).from_pretrained(tmp_path, dtype=dtype))
    assert weight_files(model) <= (spill_files(spill) or set(tmp_path.glob("*.bin")))


@pytest.mark.parametrize("safe_serialization", [True, False], ids=["safetensors", "bin"])
def test_a_load_that_may_not_map_gives_a_warning(safe_serialization, tmp_path, small_batches):
    saved = models.unet()
    saved.save_pretrained(tmp_path, safe_serialization=safe_serialization)
    with low_memory_loading(), pytest.warns(OffloadWarning, match="was loaded into RAM"):
        loaded = type(saved).from_pretrained(tmp_path, disable_mmap=True)
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_a_pickle_that_cannot_be_mapped_loads_with_a_warning(tmp_path, small_batches):
    saved = models.unet()
    saved.save_config(tmp_path)
    torch.save(saved.state_dict(), tmp_path / "diffusion_pytorch_model.bin", _use_new_zipfile_serialization=False)
    try:
        torch.load(tmp_path / "diffusion_pytorch_model.bin", weights_only=True)
    except pickle.UnpicklingError:
        pytest.skip("this torch no longer loads the format from before 1.6 safely")
    with low_memory_loading(), pytest.warns(OffloadWarning, match="was loaded into RAM"):
        assert_same_weights(type(saved).from_pretrained(tmp_path), saved)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_single_file_is_split_and_rearranged_on_disk(dtype, tmp_path, spill, stores, small_batches):
    saved = sd3()
    saved.save_config(tmp_path)
    save_file(original_sd3(saved), tmp_path / "sd3.safetensors")

    def load():
        return type(saved).from_single_file(tmp_path / "sd3.safetensors", config=str(tmp_path), dtype=dtype)

    with low_memory_loading(spill):
        model, again = load(), load()
    assert_same_weights(model, load())
    assert torch.equal(
        model.transformer_blocks[0].attn.to_k.weight, saved.transformer_blocks[0].attn.to_k.weight.to(dtype)
    )
    assert None not in weight_files(model) | weight_files(again)
    assert stores[1].bytes_written == 0


def test_gguf_is_read_in_place(tmp_path, spill):
    models.flux().save_config(tmp_path)
    file = save_gguf(models.flux(), tmp_path / "flux.gguf")

    def load():
        quantization = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
        return Flux.from_single_file(str(file), config=str(tmp_path), quantization_config=quantization)

    with low_memory_loading(spill):
        model = load()
    assert model.proj_out.weight.dtype == torch.uint8
    assert weight_files(model) == {file}
    assert not spill_files(spill)
    assert torch.equal(model(**models.flux_inputs()).sample, load()(**models.flux_inputs()).sample)


# diffusers refuses bitsandbytes without a GPU, and transformers does not.
QUANTIZED = {
    "nf4": (transformers, lambda: transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")),
    "int8": (transformers, lambda: transformers.BitsAndBytesConfig(load_in_8bit=True)),
    "torchao": (diffusers, lambda: diffusers.TorchAoConfig(Int8WeightOnlyConfig())),
    "quanto": (diffusers, lambda: diffusers.QuantoConfig(weights_dtype="int8")),
}


def packed_weights(model):
    found = {}
    for name, weight in model.named_parameters():
        parts = weight.__tensor_flatten__()[0] if hasattr(weight, "__tensor_flatten__") else None
        found |= {f"{name}.{part}": getattr(weight, part) for part in parts} if parts else {name: weight}
    return found


@pytest.mark.parametrize(("library", "config"), QUANTIZED.values(), ids=QUANTIZED)
def test_weights_quantized_on_load_are_spilled_in_batches(library, config, tmp_path, spill, stores, small_batches):
    if library is diffusers:
        saved, inputs = models.flux(num_layers=1, num_single_layers=1), models.flux_inputs(torch.bfloat16)
    else:
        saved, inputs = models.t5(d_model=64, d_kv=16, d_ff=64, num_layers=4), {"input_ids": torch.arange(8)[None]}
    saved.save_pretrained(tmp_path)

    def load():
        return type(saved).from_pretrained(tmp_path, dtype=torch.bfloat16, quantization_config=config())

    plain = load()
    with low_memory_loading(spill):
        model, _ = load(), load()
    weights = packed_weights(model)
    in_ram = sum(weights[name].nbytes for name, file in files_of(weights).items() if file is None)
    assert in_ram <= copies.BATCH_BYTES // 16
    assert 2 < len(spill_files(spill)) < len(weights) / 5
    assert stores[1].bytes_written == 0
    with torch.no_grad():  # last, since on some CPUs it repacks NF4 weights
        assert torch.equal(model(**inputs)[0], plain(**inputs)[0])


def anonymous_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


@linux_only
@pytest.mark.parametrize("name", [None, "torchao"])
def test_anonymous_memory_stays_a_fraction_of_the_model(name, tmp_path, spill, monkeypatch):
    config = {"vocab_size": 64, "d_model": 512, "d_ff": 1024, "d_kv": 64, "num_heads": 8, "num_layers": 24}
    transformers.T5EncoderModel(transformers.T5Config(**config)).save_pretrained(tmp_path)
    size = (tmp_path / "model.safetensors").stat().st_size
    monkeypatch.setattr(copies, "BATCH_BYTES", 12 * 2**20)
    options = {}
    if name:
        options["quantization_config"] = transformers.TorchAoConfig(Int8WeightOnlyConfig())
    samples = []
    hook = torch.nn.modules.module.register_module_parameter_registration_hook(
        lambda *_: samples.append(anonymous_bytes())
    )
    with hook, low_memory_loading(spill):
        model = transformers.T5EncoderModel.from_pretrained(tmp_path, dtype=torch.bfloat16, **options)
    assert len(samples) > len(list(model.parameters()))
    assert max(*samples, anonymous_bytes()) - samples[0] < size * 0.15


@not_under_wine
def test_one_file_larger_than_ram_loads(tmp_path):
    saved = models.vae()
    saved.save_pretrained(tmp_path)
    file = tmp_path / "diffusion_pytorch_model.safetensors"
    content = file.read_bytes()
    (length,) = struct.unpack("<Q", content[:8])
    header, data = json.loads(content[8 : 8 + length]), content[8 + length :]
    hole = 2 * (psutil.virtual_memory().total + (psutil.swap_memory().total if sys.platform == "linux" else 0))
    header["unused"] = {"dtype": "U8", "shape": [hole], "data_offsets": [len(data), len(data) + hole]}
    encoded = json.dumps(header).encode().ljust(length + 128 * 64)
    file.write_bytes(struct.pack("<Q", len(encoded)) + encoded + data)
    os.truncate(file, file.stat().st_size + hole)
    try:
        with low_memory_loading():
            model = type(saved).from_pretrained(tmp_path)
        assert weight_files(model) == {file}
        assert all(torch.equal(weight, saved.state_dict()[name]) for name, weight in model.state_dict().items())
    finally:
        file.unlink()


def loaders():
    return vars(diffusers.ModelMixin)["from_pretrained"], vars(transformers.PreTrainedModel)["from_pretrained"]


def test_contexts_nest_and_close_in_any_order(flux_folder, tmp_path):
    before = loaders()
    outer, inner = low_memory_loading(tmp_path / "outer"), low_memory_loading(tmp_path / "inner")
    outer.__enter__(), inner.__enter__()
    with low_memory_loading():
        Flux.from_pretrained(flux_folder, dtype=torch.float16)
    outer.__exit__(None, None, None)
    assert loaders() != before
    inner.__exit__(None, None, None)
    assert loaders() == before
    assert (len(spill_files(tmp_path / "outer")), len(spill_files(tmp_path / "inner"))) == (0, 1)


def test_a_failed_load_leaves_nothing_patched(flux_folder, tmp_path):
    before = loaders(), torch.UntypedStorage.from_file
    with low_memory_loading():
        with pytest.raises(OSError, match=r"config\.json"):
            Flux.from_pretrained(tmp_path)
        assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0
        assert None not in weight_files(Flux.from_pretrained(flux_folder, dtype=torch.float16))
    assert (loaders(), torch.UntypedStorage.from_file) == before


def test_an_unusable_folder_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OffloadError, match="spill folder"), low_memory_loading(tmp_path / "file" / "spill"):
        pytest.fail("entered")


def write_to_the_source(weight):
    copy = weight.half()
    weight.mul_(2)
    return copy


def repoint_the_source(weight):
    copy = weight.half()
    weight.data = torch.zeros(3)
    return copy


def write_to_a_view(weight):
    copy = weight.half()
    copy[1].zero_()
    return copy


def write_through_numpy(weight):
    copy = weight.half()
    array = copy.numpy()
    (weight + 1).sum(), weight.sum()
    array[0] = 7
    return copy


USES = {
    "two casts": lambda weight: weight.bfloat16().float(),
    "a part of a copy": lambda weight: weight.clone()[2:5].half(),
    "a transposed cast": lambda weight: weight.t().half(),
    "a transposed copy": lambda weight: weight.half().t().contiguous(),
    "other bits": lambda weight: weight.half().view(torch.int16).float(),
    "joined": lambda weight: torch.cat([weight.half(), weight.half()[:1]]),
    "strides of size one": lambda weight: weight.view(64, 64, 1, 1).to(memory_format=torch.channels_last).half(),
    "tolist": lambda weight: torch.tensor(weight.half().tolist()),
    "numpy": lambda weight: torch.from_numpy(weight.half().numpy().copy()).float(),
    "item": lambda weight: torch.tensor(weight.half()[3, 3].item()),
    "empty": lambda weight: weight[:0].half(),
    "a source in RAM": lambda weight: torch.frombuffer(bytearray(range(64)), dtype=torch.uint8).float(),
    **{use.__name__: use for use in (write_to_the_source, repoint_the_source, write_to_a_view, write_through_numpy)},
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_whatever_a_loader_does_with_a_copy_gives_the_plain_result(use, tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "BATCH_BYTES", 1024)
    file = Path(tmp_path, "weight.safetensors")
    save_file({"weight": models.noise(64, 64)}, file)
    with open_engine() as engine, copies.copies_on_disk(Store(None, "test", engine, Fallbacks())):
        result = use(load_file(file)["weight"])
    expected = use(load_file(file)["weight"])
    assert torch.equal(result, expected)
    assert result.stride() == expected.stride()
