"""What the original checkpoint of each family calls the layers of diffusers' model.

Trainers name a layer either way, so one table for a family serves them all. A table renames diffusers' names, with
each rule in turn. Layers that get the same name are the pieces of one fused weight.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from offload_disk.adapters.keys import flattened

_FLUX = {
    r"^(single_transformer_blocks\.\d+)\.(attn\.to_[qkv]|proj_mlp|attn\.to_qkv_mlp_proj)\.": r"\1.linear1.",
    r"^(single_transformer_blocks\.\d+)\.(proj_out|attn\.to_out)\.": r"\1.linear2.",
    r"^(single_transformer_blocks\.\d+)\.norm\.linear": r"\1.modulation.lin",
    r"^(single_transformer_blocks\.\d+)\.attn\.norm_": r"\1.norm.NORM_",
    r"^single_transformer_blocks": "single_blocks",
    r"^transformer_blocks": "double_blocks",
    r"attn\.to_[qkv]\.": "img_attn.qkv.",
    r"attn\.add_[qkv]_proj": "txt_attn.qkv",
    r"attn\.to_out\.0": "img_attn.proj",
    r"attn\.to_add_out": "txt_attn.proj",
    r"attn\.norm_added_": "txt_attn.norm.NORM_",
    r"attn\.norm_": "img_attn.norm.NORM_",
    "NORM_q": "query_norm",
    "NORM_k": "key_norm",
    r"\.norm1\.linear": ".img_mod.lin",
    r"\.norm1_context\.linear": ".txt_mod.lin",
    r"\.ff\.": ".img_mlp.",
    r"\.ff_context\.": ".txt_mlp.",
    r"_mlp\.(net\.0\.proj|linear_in)": "_mlp.0",
    r"_mlp\.(net\.2|linear_out)": "_mlp.2",
    r"^time_\w+\.timestep_embedder": "time_in",
    r"^time_\w+\.text_embedder": "vector_in",
    r"^time_\w+\.guidance_embedder": "guidance_in",
    r"linear_1\.": "in_layer.",
    r"linear_2\.": "out_layer.",
    r"(_stream_modulation\w*)\.linear": r"\1.lin",
    "^x_embedder": "img_in",
    "^context_embedder": "txt_in",
    "^proj_out": "final_layer.linear",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
}
_SD3 = {
    "^transformer_blocks": "joint_blocks",
    r"(attn2?)\.to_[qkv]\.": r"x_block.\1.qkv.",
    r"(attn2?)\.to_out\.0": r"x_block.\1.proj",
    r"(attn2?)\.norm_([qk])": r"x_block.\1.ln_\2",
    r"attn\.add_[qkv]_proj": "context_block.attn.qkv",
    r"attn\.to_add_out": "context_block.attn.proj",
    r"attn\.norm_added_": "context_block.attn.ln_",
    r"norm1\.linear": "x_block.adaLN_modulation.1",
    r"norm1_context\.linear": "context_block.adaLN_modulation.1",
    r"\.ff\.": ".x_block.mlp.",
    r"\.ff_context\.": ".context_block.mlp.",
    r"net\.0\.proj": "fc1",
    r"net\.2": "fc2",
    r"^time_text_embed\.timestep_embedder": "t_embedder.mlp",
    r"^time_text_embed\.text_embedder": "y_embedder.mlp",
    "linear_1": "0",
    "linear_2": "2",
    r"^pos_embed\.proj": "x_embedder.proj",
    "^proj_out": "final_layer.linear",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
}
_WAN = {
    r"^condition_embedder\.image_embedder\.norm1": "img_emb.proj.0",
    r"^condition_embedder\.image_embedder\.ff\.net\.0\.proj": "img_emb.proj.1",
    r"^condition_embedder\.image_embedder\.ff\.net\.2": "img_emb.proj.3",
    r"^condition_embedder\.image_embedder\.norm2": "img_emb.proj.4",
    r"^condition_embedder\.image_embedder\.pos_embed": "img_emb.emb_pos",
    r"^condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"^condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"^condition_embedder\.time_proj": "time_projection.1",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    r"\.to_([qkv])\.": r".\1.",
    r"\.to_out\.0": ".o",
    r"\.add_([kv])_proj": r".\1_img",
    "norm_added_k": "norm_k_img",
    r"ffn\.net\.(\d)(\.proj)?": r"ffn.\1",
    r"\.norm2": ".norm3",
    "^scale_shift_table": "head.modulation",
    "scale_shift_table": "modulation",
    "^proj_out": "head.head",
    r"\.proj_in": ".before_proj",
    r"\.proj_out": ".after_proj",
}
_Z_IMAGE = {
    r"attention\.to_[qkv]\.": "attention.qkv.",
    r"attention\.to_out\.0": "attention.out",
    r"attention\.norm_([qk])": r"attention.\1_norm",
    r"^all_(x_embedder|final_layer)\.2-1": r"\1",
}
_UNET = {
    r"(resnets\.\d+)\.norm1": r"\1.in_layers.0",
    r"(resnets\.\d+)\.norm2": r"\1.out_layers.0",
    r"\.conv1": ".in_layers.2",
    r"\.conv2": ".out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
    r"^mid_block\.resnets\.0": "middle_block.0",
    r"^mid_block\.attentions\.0": "middle_block.1",
    r"^mid_block\.resnets\.1": "middle_block.2",
    "^conv_in": "input_blocks.0.0",
    "^conv_norm_out": "out.0",
    "^conv_out": "out.2",
    "^time_embedding": "time_embed",
    "^add_embedding": "label_emb.0",
    "linear_1": "0",
    "linear_2": "2",
}
_BY_CLASS = {"Flux|Chroma": _FLUX, "SD3": _SD3, "Wan|SkyReels|ChronoEdit": _WAN, "ZImage": _Z_IMAGE}

_OPTIONAL = {
    # Wan 2.2 has no image encoder. lightx2v's own adapters for it still have the layers that take Wan 2.1's.
    "Wan": r"img_emb|image_embedder|cross_attn_(norm_)?[kv]_img|attn2_(add_[kv]_proj|norm_added_k)",
    # The heads of an encoder, which a pipeline's class leaves out if it does not use them.
    "": r"(^|_)(text_projection|lm_head|logit_scale)$",
}

_MARKS = {
    "HunyuanVideo": r"double_blocks_\d+_img_mlp_fc|individual_token_refiner|single_blocks_\d+_modulation_linear",
    "FLUX.2": r"to_qkv_mlp_proj|stream_modulation|ff_linear_in",
    "FLUX": r"(double|single|single_transformer)_blocks_\d",
    "Qwen-Image": r"transformer_blocks_\d+_(img|txt)_(mlp|mod)",
    "Stable Diffusion 3": r"joint_blocks_\d",
    "Stable Diffusion XL": r"(_blocks?_\w+_transformer_blocks_[1-9])|label_emb|add_embedding|lora_te2_text_model",
    "Stable Diffusion": r"(input|output|down|up)_blocks_\d",
    "Z-Image or Lumina": r"layers_\d+_(attention|feed_forward)_",
    "Wan": r"(?<!transformer_)blocks_\d+_((self|cross)_attn_[qkvo]|attn[12]_to|ffn)_",
    "FLUX, Qwen-Image or Stable Diffusion 3": r"transformer_blocks_\d+_attn_",
}


def original_names(model: Any) -> Callable[[str], str]:
    kind = next((cls.__name__ for cls in type(model).__mro__ if cls.__module__.startswith("diffusers.")), "")
    table = next((table for pattern, table in _BY_CLASS.items() if re.match(pattern, kind)), {})
    if kind in ("UNet2DConditionModel", "UNetMotionModel"):
        table = _UNET | _unet_stages(model)
    rules = [(re.compile(pattern), replacement) for pattern, replacement in table.items()]

    def rename(name: str) -> str:
        for pattern, replacement in rules:
            name = pattern.sub(replacement, name)
        return name

    return rename


def is_optional(model: Any, layer: str) -> bool:
    """Whether this is the right model for an adapter of that layer, although it has no such layer."""
    return any(kind in type(model).__name__ and re.search(names, flattened(layer)) for kind, names in _OPTIONAL.items())


def likely_model(tensors: Mapping[str, Tensor], header: Mapping[str, str]) -> str | None:
    """The model that a file seems to be for. Trainers' headers are often copied, so the keys are asked first."""
    keys = "\n".join(map(flattened, tensors))
    stated = header.get("modelspec.architecture") or header.get("ss_base_model_version")
    return next((model for model, mark in _MARKS.items() if re.search(mark, keys)), stated and repr(stated[:60]))


def _unet_stages(unet: Any) -> dict[str, str]:
    """Stability numbers the layers of each side through, and a resampler on the way down counts as a layer."""
    rules = {}
    sides: Iterable[tuple[str, str, int]] = ("down", "input", 1), ("up", "output", 0)
    for side, theirs, number in sides:
        for index, stage in enumerate(getattr(unet, f"{side}_blocks")):
            ours = rf"^{side}_blocks\.{index}\."
            for layer in range(len(stage.resnets)):
                rules[rf"{ours}resnets\.{layer}\."] = f"{theirs}_blocks.{number}.0."
                rules[rf"{ours}attentions\.{layer}\."] = f"{theirs}_blocks.{number}.1."
                number += 1
            rules[rf"{ours}upsamplers\.0"] = f"{theirs}_blocks.{number - 1}.{1 + hasattr(stage, 'attentions')}"
            if getattr(stage, "downsamplers", None):
                rules[rf"{ours}downsamplers\.0\.conv"] = f"{theirs}_blocks.{number}.0.op"
                number += 1
    return rules
