"""Text encoders from single files, under the names that ComfyUI's and llama.cpp's files have."""

import re

import gguf
import pytest
import torch
import transformers

from offload_disk import OffloadError
from offload_disk.integrations.loading import empty_component
from offload_disk.integrations.quantized.weight import QuantizedWeight
from offload_disk.plan import Tier
from tests.support.quantized_files import quantize, sampled, save
from tests.support.single_files import GGUF_T5_NAMES, renamed, write_gguf
from tests.support.tokenizers import VOCABULARY
from tests.support.twins.encoders import CONFIGS, encoder

TOKENS = torch.tensor([[1, 9, 17, 30, 9, 2]])
QWEN_VL, GEMMA = "Qwen2_5_VLForConditionalGeneration", "Gemma3ForConditionalGeneration"


def encode(model):
    with torch.no_grad():
        return model(input_ids=TOKENS, output_hidden_states=True).hidden_states[-1]


_FLAT = {r"^model\.language_model\.": "model.", r"^model\.visual": "visual", r"^model\.multi": "multi"}
SINGLE_FILES = {
    "T5EncoderModel": {},
    "UMT5EncoderModel": {},
    "CLIPTextModel": {"^": "text_model."},
    "Qwen3Model": {"^": "model."},
    QWEN_VL: _FLAT,
    "Qwen3VLForConditionalGeneration": _FLAT,
    GEMMA: _FLAT | {r"^model\.vision_tower\.(vision_model\.)?": "vision_model."},
    "Mistral3ForConditionalGeneration": _FLAT | {r"^model\.vision_tower": "vision_tower"},
}


@pytest.mark.parametrize("name", sampled(SINGLE_FILES, "T5EncoderModel", QWEN_VL, GEMMA))
def test_a_scaled_fp8_encoder_gives_the_states_of_its_values(name, tmp_path, load, offloaded):
    plain = encoder(name)
    weights = {key: weight.detach() for key, weight in plain.named_parameters() if key != "lm_head.weight"}
    tensors, _, values = quantize(weights, "scale_weight")
    plain.load_state_dict(values, strict=False)
    tensors = {renamed(key, SINGLE_FILES[name]): tensor for key, tensor in tensors.items()}
    file = save(tensors | {"spiece_model": torch.zeros(9, dtype=torch.uint8)}, tmp_path / "encoder.safetensors")
    model = load(plain, file)
    assert empty_component(type(plain), file, tmp_path, torch.float32).spill_bytes == 0
    offload = offloaded(model)
    torch.testing.assert_close(encode(model), encode(plain))
    assert offload.stats().bytes_read > 0 and offload.stats().bytes_written == 0
    if "Conditional" in name:
        with torch.no_grad():
            got, expected = (m(**CONFIGS[name][0](), output_hidden_states=True) for m in (model, plain))
        torch.testing.assert_close(got.hidden_states[-1], expected.hidden_states[-1])


@pytest.mark.parametrize("name", ["T5EncoderModel", GEMMA])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_plain_file_has_the_bits_of_from_pretrained(name, dtype, tmp_path, load):
    saved = encoder(name)
    saved.save_pretrained(tmp_path)
    model = load(saved, tmp_path / "model.safetensors", dtype)
    assert torch.equal(encode(model), encode(type(saved).from_pretrained(tmp_path, dtype=dtype)))


# The names of llama.cpp's converter, spelled out here because the loader takes them from the gguf package.
_DECODER = {
    r"^(model\.)?(language_model\.)?": "",
    r"^embed_tokens": "token_embd",
    r"^lm_head": "output",
    r"^norm": "output_norm",
    r"^layers": "blk",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.(\w)_proj": r"attn_\1",
    r"self_attn\.(\w)_norm": r"attn_\1_norm",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    r"input_layernorm": "attn_norm",
}
_LLAMA = _DECODER | {"post_attention_layernorm": "ffn_norm"}
_GEMMA = _DECODER | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
GGUF_FILES = {
    "T5EncoderModel": ("t5encoder", GGUF_T5_NAMES),
    "UMT5EncoderModel": ("t5encoder", GGUF_T5_NAMES),
    "Qwen3Model": ("qwen3", _LLAMA),
    "Qwen3ForCausalLM": ("qwen3", _LLAMA),
    "LlamaForCausalLM": ("llama", _LLAMA),
    "Mistral3ForConditionalGeneration": ("llama", _LLAMA),
    QWEN_VL: ("qwen2vl", _LLAMA),
    "Qwen3VLForConditionalGeneration": ("qwen3vl", _LLAMA),
    "Gemma2Model": ("gemma2", _GEMMA),
    GEMMA: ("gemma3", _GEMMA),
}
_GGUF_CONFIGS = {
    "T5EncoderModel": dict(feed_forward_proj="gated-gelu"),
    GEMMA: dict(text_config=CONFIGS[GEMMA][1]["text_config"] | dict(vocab_size=VOCABULARY + 3)),
}


def llama_cpp_file(name, path, kind=gguf.GGMLQuantizationType.Q8_0, architecture=None):
    """Returns the model, with the values that the file holds. As in real files, there is no vision tower."""
    model = encoder(name, **_GGUF_CONFIGS.get(name, {}))
    (usual, renamings), weights = GGUF_FILES[name], {}
    for key, weight in model.named_parameters():
        if re.search("visual|vision|multi_modal", key):
            continue
        weight, key = weight.detach(), renamed(key, renamings)
        if weight.dim() == 2 and weight.shape[1] % 32 == 0:
            stored = weight.clone()
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
            weight = stored
        if usual == "llama" and re.search(r"attn_[qk]\.", key):  # pairs the halves of each head's rotation
            weight = weight.reshape(-1, 2, 4, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
        if usual.startswith("gemma") and key.endswith("norm.weight"):
            weight = weight + 1
        weights[key] = weight[:-3] if usual == "gemma3" and key.startswith("token_embd") else weight
    write_gguf(weights, path, architecture or usual, kind)
    return model


@pytest.mark.parametrize("name", sampled(GGUF_FILES, "UMT5EncoderModel", "Qwen3Model", "LlamaForCausalLM", GEMMA))
def test_a_gguf_encoder_stays_packed(name, tmp_path, load, offloaded):
    plain = llama_cpp_file(name, tmp_path / "encoder.gguf")
    model = load(plain, tmp_path / "encoder.gguf")
    matrices = [weight for weight in model.parameters() if weight.dim() == 2 and weight.shape[1] % 32 == 0]
    assert all(isinstance(weight, QuantizedWeight) for weight in matrices)
    offload = offloaded(model)
    torch.testing.assert_close(encode(model), encode(plain), atol=0.01, rtol=0.01)  # diffusers unpacks in fp16
    assert offload.stats().bytes_read > 0
    if "llama" not in GGUF_FILES[name] and "Gemma" not in name:
        assert offload.stats().bytes_written == 0


@pytest.mark.parametrize("kind", ["Q4_0", "BF16"])
def test_other_types_of_ggml(kind, tmp_path, load):
    saved = llama_cpp_file("LlamaForCausalLM", tmp_path / "llama.gguf", gguf.GGMLQuantizationType[kind])
    model = load(saved, tmp_path / "llama.gguf")
    torch.testing.assert_close(encode(model), encode(saved), atol=0.01, rtol=0.01)


@pytest.mark.parametrize("format", ["gguf", "int8-rotated", "weight_scale"])
def test_a_packed_table_is_read_by_rows(format, tmp_path, load, offloaded):
    saved = encoder("T5EncoderModel", vocab_size=8192)
    weights = {name: weight.detach() for name, weight in saved.named_parameters()}
    if format == "gguf":
        file = write_gguf(weights, tmp_path / "t5.gguf", "t5encoder")
    else:
        file = save(quantize(weights, format)[0], tmp_path / "t5.safetensors")
    model = load(saved, file)
    expected, offload = encode(model), offloaded(model, max_host_memory="200KB")
    assert torch.equal(model.shared(TOKENS), model.shared.weight.dequantize()[TOKENS])
    before = offload.stats().bytes_read
    assert torch.equal(encode(model), expected)
    assert Tier.ROWS in {group.tier for group in offload.plan.groups}
    assert offload.stats().bytes_read - before < model.shared.weight.nbytes / 2


def test_an_encoder_takes_a_lora(tmp_path, load, offloaded):
    from peft import LoraConfig

    plain = llama_cpp_file("T5EncoderModel", tmp_path / "t5.gguf")
    model, without = load(plain, tmp_path / "t5.gguf"), encode(plain)
    offloaded(model)
    for target in (model, plain):
        torch.manual_seed(0)
        target.add_adapter(LoraConfig(target_modules=["v", "wo"], init_lora_weights=False))
    torch.testing.assert_close(encode(model), encode(plain), atol=0.01, rtol=0.01)
    assert not torch.allclose(encode(model), without, atol=0.1)


@pytest.mark.parametrize("name", [QWEN_VL, GEMMA])
def test_an_image_is_refused_by_an_encoder_whose_file_has_no_vision_tower(name, tmp_path, load):
    model = load(llama_cpp_file(name, tmp_path / "text.gguf"), tmp_path / "text.gguf")
    with pytest.raises(OffloadError, match=r"text\.gguf has no weights for vis"):
        model(**CONFIGS[name][0]())


def test_an_architecture_whose_values_llama_cpp_may_have_changed_is_refused(tmp_path, load):
    saved = llama_cpp_file("LlamaForCausalLM", tmp_path / "other.gguf", architecture="granite")
    with pytest.raises(OffloadError, match="architecture granite"):
        load(saved, tmp_path / "other.gguf")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: encoder("UMT5EncoderModel", feed_forward_proj="relu"), r"Nothing uses its encoder\.block\.1.*bias"),
        (lambda: encoder("T5EncoderModel", num_layers=1), r"It lacks encoder\.block\.1\."),
        (lambda: encoder("Qwen3Model"), r"It lacks .*encoder\.block\.0\."),
    ],
)
def test_the_file_of_another_encoder_is_refused(other, message, tmp_path, load):
    file = save(other().state_dict(), tmp_path / "other.safetensors")
    with pytest.raises(OffloadError, match=f"other.safetensors does not fit this T5EncoderModel. .*{message}"):
        load(encoder("T5EncoderModel"), file)


def test_each_encoder_is_found_in_a_whole_checkpoint(tmp_path, load):
    parts = {"clip_l": encoder("CLIPTextModelWithProjection"), "t5xxl": encoder("T5EncoderModel")}
    weights = {
        f"text_encoders.{prefix}.transformer.{name}": weight
        for prefix, part in parts.items()
        for name, weight in part.state_dict().items()
    }
    file = save(weights, tmp_path / "whole.safetensors")
    for part in parts.values():
        model = load(part, file)
        assert isinstance(model, transformers.PreTrainedModel) and not model.training
        torch.testing.assert_close(encode(model), encode(part))


_OPEN_CLIP = {
    r"^text_model\.embeddings\.position_embedding\.weight": "positional_embedding",
    r"^text_model\.embeddings\.": "",
    r"^text_model\.final_layer_norm": "ln_final",
    r"^text_model\.encoder\.layers": "transformer.resblocks",
    r"self_attn\.q_proj\.": "attn.in_proj_",
    r"self_attn": "attn",
    r"layer_norm": "ln_",
    r"fc1": "c_fc",
    r"fc2": "c_proj",
    r"^text_projection\.weight": "text_projection",
    r"^": "conditioner.embedders.1.model.",
}


def test_sdxls_second_encoder_is_found_under_open_clips_names(tmp_path, load):
    saved = encoder("CLIPTextModelWithProjection")
    own = saved.state_dict()
    weights = {name: weight for name, weight in own.items() if not re.search("[kv]_proj", name)}
    weights |= {name: torch.cat([own[name.replace("q_", f"{x}_")] for x in "qkv"]) for name in own if "q_proj" in name}
    weights |= {"text_projection.weight": own["text_projection.weight"].T, "logit_scale": torch.ones(())}
    file = save({renamed(name, _OPEN_CLIP): weight for name, weight in weights.items()}, tmp_path / "xl.safetensors")
    loaded = load(saved, file).state_dict()
    assert all(torch.equal(loaded[name], weight) for name, weight in own.items())


@pytest.mark.parametrize("name", ["Qwen3VLForConditionalGeneration", "Qwen3Model"])
@pytest.mark.parametrize("left_out", [r"layers\.1\.|(^|model\.)norm\.|lm_head", r"layers\.1\."])
def test_an_encoder_that_is_cut_gives_the_states_that_it_has_and_refuses_the_others(
    name, left_out, tmp_path, load, offloaded
):
    whole = encoder(name)
    weights = {key: weight for key, weight in whole.state_dict().items() if not re.search(left_out, key)}
    model = load(whole, save(weights, tmp_path / "cut.safetensors"))
    offload = offloaded(model)
    for _ in range(2):
        with torch.no_grad():
            got, expected = (m(input_ids=TOKENS, output_hidden_states=True).hidden_states for m in (model, whole))
        assert len(got) == len(expected) and torch.equal(got[1], expected[1]) and torch.equal(got[-2], expected[-2])
    assert offload.stats().bytes_read > 0
    for read_a_later_layer in (lambda: got[2], lambda: got[-1], lambda: model(input_ids=TOKENS)):
        with pytest.raises(OffloadError, match="only the first 1 of 2 layers"):
            read_a_later_layer()


_WANS_NAMES = {
    r"^shared": "token_embedding",
    r"^encoder\.final_layer_norm": "norm",
    r"^encoder\.block": "blocks",
    r"layer\.0\.SelfAttention\.relative_attention_bias": "pos_embedding.embedding",
    r"layer\.0\.SelfAttention": "attn",
    r"layer\.(\d)\.layer_norm": lambda found: f"norm{int(found[1]) + 1}",
    r"layer\.1\.DenseReluDense": "ffn",
    "wi_0": "gate.0",
    "wi_1": "fc1",
    "wo": "fc2",
}


def test_wans_encoder_loads_under_its_makers_names(tmp_path, load):
    saved, file = encoder("UMT5EncoderModel"), tmp_path / "umt5.pth"
    torch.save({renamed(name, _WANS_NAMES): weight.detach() for name, weight in saved.named_parameters()}, file)
    assert torch.equal(encode(load(saved, file)), encode(saved))
