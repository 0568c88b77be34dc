"""The configs of published pipelines at their real sizes, with no weights."""

import json

import diffusers
import transformers

_T5_XXL = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "feed_forward_proj": "gated-gelu"}

FLUX_DEV = {
    "_class_name": "FluxPipeline",
    "text_encoder": (
        "CLIPTextModel",
        {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "projection_dim": 768},
    ),
    "text_encoder_2": ("T5EncoderModel", _T5_XXL),
    "transformer": ("FluxTransformer2DModel", {"guidance_embeds": True}),
    "vae": (
        "AutoencoderKL",
        {
            "block_out_channels": [128, 256, 512, 512],
            "down_block_types": ["DownEncoderBlock2D"] * 4,
            "up_block_types": ["UpDecoderBlock2D"] * 4,
            "layers_per_block": 2,
            "latent_channels": 16,
            "use_quant_conv": False,
            "use_post_quant_conv": False,
        },
    ),
}

WAN_14B = {
    "_class_name": "WanPipeline",
    "text_encoder": ("UMT5EncoderModel", {**_T5_XXL, "vocab_size": 256384}),
    "transformer": ("WanTransformer3DModel", {}),
    "vae": ("AutoencoderKLWan", {}),
}

_QWEN3_32B = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "num_attention_heads": 64}

MINIMAX_H3 = {
    "_class_name": "MiniMaxH3ModularPipeline",
    "text_encoder": (
        "Qwen3VLForConditionalGeneration",
        {"text_config": {**_QWEN3_32B, "num_key_value_heads": 8}, "vision_config": {"out_hidden_size": 5120}},
    ),
    "transformer": ("MiniMaxH3Transformer3DModel", {}),
    "transformer_ref": ("MiniMaxH3Transformer3DModel", {}),
    "vae": ("AutoencoderKLMiniMaxH3", {}),
    "audio_vae": ("AutoencoderKLMiniMaxH3Audio", {"latents_mean": [0.0] * 32, "latents_std": [1.0] * 32}),
}

_QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
_M_ROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}

QWEN_IMAGE = {
    "_class_name": "QwenImagePipeline",
    "text_encoder": (
        "Qwen2_5_VLForConditionalGeneration",
        {
            "text_config": {**_QWEN_7B, "num_key_value_heads": 4, "rope_parameters": _M_ROPE},
            "vision_config": {"hidden_size": 1280, "out_hidden_size": 3584},
        },
    ),
    "transformer": ("QwenImageTransformer2DModel", {}),
    "vae": ("AutoencoderKLQwenImage", {}),
}

_GEMMA_12B = {"hidden_size": 3840, "intermediate_size": 15360, "num_hidden_layers": 48, "num_attention_heads": 16}

LTX_2 = {
    "_class_name": "LTX2Pipeline",
    "text_encoder": ("Gemma3ForConditionalGeneration", {"text_config": {**_GEMMA_12B, "num_key_value_heads": 8}}),
    "connectors": ("LTX2TextConnectors", {}),
    "transformer": ("LTX2VideoTransformer3DModel", {"rope_type": "split"}),
    "vae": ("AutoencoderKLLTX2Video", {"spatial_compression_ratio": 32, "temporal_compression_ratio": 8}),
    "audio_vae": ("AutoencoderKLLTX2Audio", {}),
    "vocoder": ("LTX2Vocoder", {}),
}


def write_configs(pipeline, folder, **others):
    """`others` are the tokenizers and schedulers, without which the pipeline cannot be called."""
    index = {"_class_name": pipeline["_class_name"]}
    for name in pipeline.keys() - index.keys():
        class_name, config = pipeline[name]
        (folder / name).mkdir(parents=True)
        if not hasattr(transformers, class_name):
            index[name] = ["diffusers" if hasattr(diffusers, class_name) else "ltx2", class_name]
            (folder / name / "config.json").write_text(json.dumps({"_class_name": class_name, **config}))
        else:
            index[name] = ["transformers", class_name]
            getattr(transformers, class_name).config_class(**config).save_pretrained(folder / name)
    for name, component in others.items():
        index[name] = [type(component).__module__.partition(".")[0], type(component).__name__]
        component.save_pretrained(folder / name)
    (folder / "model_index.json").write_text(json.dumps(index, sort_keys=True))
    return folder
