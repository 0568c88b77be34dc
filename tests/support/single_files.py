"""Checkpoints in the formats that diffusers loads and does not save."""

import re

import diffusers
import gguf
import torch

from tests.support.models import WIDTH, build, noise

# Those of llama.cpp's converter, for a gated T5.
GGUF_T5_NAMES = {
    r"^shared": "token_embd",
    r"^encoder\.final_layer_norm": "enc.output_norm",
    r"^encoder\.block": "enc.blk",
    r"layer\.0\.SelfAttention\.relative_attention_bias": "attn_rel_b",
    r"layer\.0\.SelfAttention\.": "attn_",
    r"layer\.0\.layer_norm": "attn_norm",
    r"layer\.1\.layer_norm": "ffn_norm",
    r"layer\.1\.DenseReluDense\.wi_0": "ffn_gate",
    r"layer\.1\.DenseReluDense\.wi_1": "ffn_up",
    r"layer\.1\.DenseReluDense\.wo": "ffn_down",
}


def save_t5_gguf(model, path):
    weights = {renamed(name, GGUF_T5_NAMES): weight.detach() for name, weight in model.named_parameters()}
    return write_gguf(weights, path, "t5encoder")


def save_gguf(model, path):
    return write_gguf(model.state_dict(), path, "flux")


def write_gguf(weights, path, architecture, kind=gguf.GGMLQuantizationType.Q8_0, true_shapes=None):
    """The matrices that can be are quantized."""
    writer = gguf.GGUFWriter(path, architecture)
    for name, shape in (true_shapes or {}).items():
        writer.add_array(f"comfy.gguf.orig_shape.{name}", list(shape))
    for name, weight in weights.items():
        if weight.dim() == 2 and weight.shape[1] % 32 == 0:
            writer.add_tensor(name, gguf.quants.quantize(weight.numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def sd3(seed=0, heads=4):
    config = {"sample_size": 8, "in_channels": 4, "out_channels": 4, "num_layers": 2, "pos_embed_max_size": 8}
    widths = {"joint_attention_dim": WIDTH, "caption_projection_dim": 8 * heads, "pooled_projection_dim": WIDTH}
    config |= {"attention_head_dim": 8, "num_attention_heads": heads}
    return build(diffusers.SD3Transformer2DModel, seed, **config, **widths)


def run_sd3(model):
    inputs = noise(1, 4, 8, 8), noise(1, 8, WIDTH, seed=1), noise(1, WIDTH, seed=2)
    with torch.no_grad():
        return model(*(tensor.to(model.dtype) for tensor in inputs), timestep=torch.tensor([500])).sample


_SD3_NAMES = {
    "pos_embed.pos_embed": "pos_embed",
    "pos_embed.proj": "x_embedder.proj",
    "time_text_embed.timestep_embedder.linear_1": "t_embedder.mlp.0",
    "time_text_embed.timestep_embedder.linear_2": "t_embedder.mlp.2",
    "time_text_embed.text_embedder.linear_1": "y_embedder.mlp.0",
    "time_text_embed.text_embedder.linear_2": "y_embedder.mlp.2",
    "transformer_blocks": "joint_blocks",
    "attn.to_q": "x_block.attn.qkv",
    "attn.add_q_proj": "context_block.attn.qkv",
    "attn.to_out.0": "x_block.attn.proj",
    "attn.to_add_out": "context_block.attn.proj",
    "norm1.linear": "x_block.adaLN_modulation.1",
    "norm1_context.linear": "context_block.adaLN_modulation.1",
    "ff.net.0.proj": "x_block.mlp.fc1",
    "ff.net.2": "x_block.mlp.fc2",
    "ff_context.net.0.proj": "context_block.mlp.fc1",
    "ff_context.net.2": "context_block.mlp.fc2",
    "proj_out": "final_layer.linear",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
}


def original_sd3(model):
    """Under Stability's names, with fused projections that a loader must split and halves that it swaps."""
    weights, original = model.state_dict(), {}
    for name, weight in weights.items():
        if any(part in name for part in ("to_k", "to_v", "add_k", "add_v")):
            continue
        if "_q" in name:
            weight = torch.cat([weights[name.replace("_q", f"_{letter}")] for letter in "qkv"])
        for ours, theirs in _SD3_NAMES.items():
            name = name.replace(ours, theirs)
        original[f"model.diffusion_model.{name}"] = weight
    return original


def original_vae(model):
    """Under the names of `ae.safetensors`, where the decoder counts backwards and attention is convolutions."""
    last, original = len(model.config.block_out_channels) - 1, {}
    renamings = {
        r"down_blocks\.(\d)\.resnets": r"down.\1.block",
        r"down_blocks\.(\d)\.downsamplers\.0": r"down.\1.downsample",
        r"up_blocks\.(\d)\.resnets": lambda match: f"up.{last - int(match[1])}.block",
        r"up_blocks\.(\d)\.upsamplers\.0": lambda match: f"up.{last - int(match[1])}.upsample",
        r"mid_block\.resnets\.(\d)": lambda match: f"mid.block_{int(match[1]) + 1}",
        r"mid_block\.attentions\.0": "mid.attn_1",
        r"to_out\.0": "proj_out",
        r"to_([qkv])": r"\1",
        "group_norm": "norm",
        "conv_shortcut": "nin_shortcut",
        "conv_norm_out": "norm_out",
    }
    for name, weight in model.state_dict().items():
        original[renamed(name, renamings)] = weight[..., None, None] if weight.dim() == 2 else weight
    return original


def renamed(name, renamings):
    for pattern, replacement in renamings.items():
        name = re.sub(pattern, replacement, name)
    return name
