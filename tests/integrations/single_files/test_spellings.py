"""Files that other programs have written with other names or shapes for the same weights."""

import struct

import gguf
import pytest
import torch

from offload_disk import OffloadError
from offload_disk.integrations.loading.gguf_header import read_gguf_header
from offload_disk.integrations.quantized.weight import QuantizedWeight
from tests.support import models
from tests.support.quantized_files import save
from tests.support.single_files import original_sd3, renamed, run_sd3, sd3, write_gguf

Q8_0 = gguf.GGMLQuantizationType.Q8_0


def assert_same_weights(model, saved):
    for name, weight in saved.named_parameters():
        assert torch.equal(model.get_parameter(name).dequantize(), weight), name


@pytest.mark.parametrize(
    "renamings",
    [
        {r"pos_embed$": "pos_embed.weight"},
        {r"(attn\.proj)\.weight": r"\1.scale"},
        {r"^model\.diffusion_model": "diffusion_model"},
        {r"^model\.diffusion_model": "_orig_mod.net"},
    ],
)
def test_other_spellings_of_the_original_names(renamings, tmp_path, load):
    weights = {renamed(name, renamings): weight for name, weight in original_sd3(sd3()).items()}
    expected = load(sd3(), save(original_sd3(sd3()), tmp_path / "usual.safetensors"))
    assert_same_weights(load(sd3(), save(weights, tmp_path / "other.safetensors")), expected)


def test_a_bare_parameter_may_end_in_weight(tmp_path, load):
    weights = {renamed(name, {"table$": "table.weight"}): w for name, w in models.wan().state_dict().items()}
    assert_same_weights(load(models.wan(), save(weights, tmp_path / "wan.safetensors")), models.wan())


def test_a_gguf_may_have_folded_its_weights(tmp_path, load, offloaded):
    saved = sd3(heads=2)  # with rows of 16 values, half a block, beside rows of 32
    weights = original_sd3(saved)
    shapes = {name: weight.shape for name, weight in weights.items() if weight.dim() > 1 and weight.numel() % 256 == 0}
    folded = {name: weights[name].reshape(-1, 256) for name in shapes}
    values = {name: gguf.dequantize(gguf.quantize(weight.numpy(), Q8_0), Q8_0) for name, weight in folded.items()}
    values = {name: torch.from_numpy(value).view(shapes[name]) for name, value in values.items()}
    model = load(saved, write_gguf(weights | folded, tmp_path / "folded.gguf", "sd3", true_shapes=shapes))
    plain = load(saved, save(weights | values, tmp_path / "values.safetensors"))
    packed = [model.pos_embed.proj, model.context_embedder, model.transformer_blocks[0].attn.to_out[0]]
    assert all(isinstance(layer.weight, QuantizedWeight) for layer in packed)
    offload = offloaded(model)
    torch.testing.assert_close(run_sd3(model), run_sd3(plain), atol=0.01, rtol=0.01)
    assert offload.stats().bytes_read > 0


def test_a_gguf_may_have_lost_leading_dimensions(tmp_path, load):
    saved = models.wan()
    weights = {name: weight.squeeze(0) for name, weight in saved.state_dict().items()}
    weights["patch_embedding.weight"] = weights["patch_embedding.weight"].flatten(0, 1)
    model = load(saved, write_gguf(weights, tmp_path / "wan.gguf", "wan"))
    for name, weight in saved.named_parameters():
        torch.testing.assert_close(model.get_parameter(name).dequantize(), weight, atol=0.02, rtol=0.02)


def test_the_header_is_what_the_gguf_package_reads(tmp_path):
    file = write_gguf(original_sd3(sd3()), tmp_path / "sd3.gguf", "sd3", true_shapes={"name": (3, 4)})
    header, theirs = read_gguf_header(file), gguf.GGUFReader(file)
    assert header.metadata == {key: field.contents() for key, field in theirs.fields.items() if key[:5] != "GGUF."}
    assert header.tensors == {t.name: (t.tensor_type, tuple(t.shape[::-1]), t.data_offset) for t in theirs.tensors}


def _key(kind, value):
    return struct.pack("<QQQ1sI", 0, 1, 1, b"k", kind) + value


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (struct.pack("<QQ", 2**60, 0), "limit of 5,000,000 items"),
        (struct.pack("<QQ", 0, 2**60), "limit of 5,000,000 items"),
        (_key(9, struct.pack("<IQ", 0, 2**60)), "limit of 5,000,000 items"),
        (_key(8, struct.pack("<Q", 2**60)), "limit of 100,000,000 bytes"),
        (_key(9, struct.pack("<IQ", 9, 1) * 50_000), "recursion"),
        (struct.pack("<QQQ1sIQIQ", 1, 0, 1, b"t", 1, 2**63, 0, 0), "t lies outside the file"),
    ],
    ids=["tensors", "keys", "array", "string", "nesting", "shape"],
)
def test_a_gguf_that_claims_too_much_is_refused(header, message, tmp_path, load):
    (file := tmp_path / "claims.gguf").write_bytes(b"GGUF\3\0\0\0" + header + bytes(100))
    with pytest.raises(OffloadError, match=message):
        load(sd3(), file)
