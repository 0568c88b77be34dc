"""Loading and enabling where no page tables can be read: on Windows itself, and on Linux as on macOS."""

import json
import struct
import sys
from contextlib import closing

import diffusers
import pytest
import safetensors
import torch
from safetensors.torch import load_file, save_file

import offload_disk
from offload_disk.integrations.loading import mapped_safetensors, readers
from offload_disk.store import Store
from offload_disk.store.mapping import own_mappings
from tests.support import models
from tests.support.portable import map_as_on_macos
from tests.support.single_files import original_sd3, save_gguf, sd3
from tests.support.stores import same, weights

Flux = diffusers.FluxTransformer2DModel


@pytest.fixture(autouse=True)
def elsewhere(monkeypatch):
    map_as_on_macos(monkeypatch)


@pytest.fixture
def read_to_locate(monkeypatch):
    """The bytes that each call of `Store.locate` read."""
    counts, locate = [], Store.locate

    def counted(self, *arguments):
        before = self.bytes_read
        located = locate(self, *arguments)
        counts.append(self.bytes_read - before)
        return located

    monkeypatch.setattr(Store, "locate", counted)
    return counts


def folder(path, **options):
    models.flux().save_pretrained(path, **options)
    return lambda: Flux.from_pretrained(path), models.flux_inputs()


def pickled(path):
    return folder(path, safe_serialization=False)


def text_encoder(path):
    saved = models.t5()
    saved.save_pretrained(path)
    return lambda: type(saved).from_pretrained(path), {"input_ids": torch.tensor([[3, 4, 2]])}


def gguf(path):
    models.flux().save_config(path)
    file = save_gguf(models.flux(), path / "flux.gguf")
    quantization = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
    return lambda: Flux.from_single_file(
        str(file), config=str(path), quantization_config=quantization
    ), models.flux_inputs()


def enable(model, tmp_path):
    return offload_disk.enable_group_offload(
        model, "cpu", persistence_threshold=0, offload_to_disk_path=tmp_path / "spill"
    )


@pytest.mark.parametrize("save", [folder, text_encoder, pickled, gguf])
@torch.no_grad()
def test_enabling_reads_no_weight_and_the_checkpoint_is_streamed(save, tmp_path, read_to_locate):
    load, inputs = save(tmp_path / "model")
    with offload_disk.low_memory_loading(tmp_path / "spill"):
        model = load()
    with closing(enable(model, tmp_path)) as offload:
        assert torch.equal(model(**inputs)[0], load()(**inputs)[0])
        assert offload.stats().bytes_read > 0
    assert read_to_locate and not any(read_to_locate)
    assert not list((tmp_path / "spill").glob("*.safetensors"))


@torch.no_grad()
def test_no_mapping_of_the_checkpoint_outlasts_enabling(tmp_path):
    """Windows keeps unbuffered reads of a mapped file coherent with the mapping, which can make them take turns."""
    load, inputs = folder(tmp_path / "model")
    with offload_disk.low_memory_loading():
        model = load()

    def mapped():
        return [mapping for mapping in own_mappings() if str(tmp_path) in mapping.name and mapping.source]

    assert mapped()
    with closing(offload_disk.enable_group_offload(model, "cpu", persistence_threshold=1000)):
        model(**inputs)
        assert not mapped()


def test_a_single_file_that_is_cast_and_split_is_found_without_reading(tmp_path, read_to_locate):
    saved = sd3()
    saved.save_config(tmp_path)
    save_file(original_sd3(saved), tmp_path / "sd3.safetensors")

    def load():
        return type(saved).from_single_file(tmp_path / "sd3.safetensors", config=str(tmp_path), dtype=torch.bfloat16)

    with offload_disk.low_memory_loading():
        model = load()
    assert read_to_locate == [0]
    torch.testing.assert_close(model.state_dict(), load().state_dict(), rtol=0, atol=0)


def fuse_lora(model):
    from peft import LoraConfig

    torch.manual_seed(0)
    model.add_adapter(LoraConfig(r=2, target_modules=["to_q", "proj_out"], init_lora_weights=False))
    model.fuse_lora()
    model.unload_lora()


def through_numpy(model):
    model.proj_out.weight.detach().numpy()[3, 5] = 7


EDITS = {
    "in place": lambda model: model.proj_out.weight.mul_(2),
    "data": lambda model: model.x_embedder.weight.data[-1, -1].add_(1),
    "load_state_dict": lambda model: model.load_state_dict(models.flux(seed=1).state_dict()),
    "fuse_lora": fuse_lora,
    "numpy": through_numpy,
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@torch.no_grad()
def test_an_edit_between_loading_and_enabling_is_kept_and_changes_no_file(edit, tmp_path):
    load, inputs = folder(tmp_path / "model")
    (file,) = (tmp_path / "model").glob("*.safetensors")
    content, plain = file.read_bytes(), load()
    with offload_disk.low_memory_loading():
        model = load()
    before = plain(**inputs)[0]
    edit(model), edit(plain)
    with closing(enable(model, tmp_path)) as offload:
        assert torch.equal(model(**inputs)[0], plain(**inputs)[0]) and not torch.equal(before, plain(**inputs)[0])
        assert offload.stats().bytes_read > 0
    assert file.read_bytes() == content


class TestOurSafetensorsReader:
    @pytest.fixture
    def path(self, tmp_path):
        return tmp_path / "model.safetensors"

    def test_it_gives_what_the_library_gives_without_the_library_s_mapping(self, path, monkeypatch):
        save_file(weights() | {"scalar": torch.tensor(3), "empty": torch.empty(0, 2)}, path, {"a": "b"})
        expected = load_file(path)
        assert readers._open(path, "pt").metadata() == {"a": "b"}
        monkeypatch.setattr(readers, "safe_open", None)
        monkeypatch.setattr(mapped_safetensors, "safe_open", None)
        with readers.mapped_reading():
            tensors = load_file(path)
        assert tensors.keys() == expected.keys() and all(same(tensors[name], expected[name]) for name in expected)

    @pytest.mark.parametrize(("shape", "data"), [([3], bytes(16)), ([4], bytes(15)), ([4], bytes(20))])
    def test_a_damaged_file_gets_the_library_s_error(self, path, shape, data):
        header = json.dumps({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, 16]}}).encode()
        path.write_bytes(struct.pack("<Q", len(header)) + header + data)
        with readers.mapped_reading(), pytest.raises(safetensors.SafetensorError):
            load_file(path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's mincore")
def test_a_mincore_that_does_not_tell_copied_pages_apart_is_not_believed(tmp_path, monkeypatch):
    from offload_disk.io.platform import libc, writes

    monkeypatch.setattr(writes, "libc_function", libc.libc_function)
    assert writes.written_parts(4096, 10) == [(0, 10)]
