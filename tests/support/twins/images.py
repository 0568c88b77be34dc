"""Text-to-image pipelines, one for each way of building a denoiser."""

import diffusers
import transformers
from diffusers.pipelines.deprecated.wuerstchen import PaellaVQModel

from tests.support.models import WIDTH, assemble, build, flux_pipeline, sd_pipeline, sdxl_pipeline, t5, unet, vae
from tests.support.tokenizers import MAX_LENGTH, chat_processor, chat_tokenizer, clip_tokenizer, t5_tokenizer
from tests.support.twins.autoencoders import autoencoder
from tests.support.twins.encoders import deep_qwen_3_vl, encoder
from tests.support.twins.twin import Twin, generating, models_in

HEADS = dict(num_attention_heads=2, attention_head_dim=8)
_LATENTS = dict(in_channels=4, out_channels=4)


def flow_pipeline(cls, **components):
    return assemble(cls, **dict(scheduler=diffusers.FlowMatchEulerDiscreteScheduler()) | components)


def with_t5():
    return dict(text_encoder=t5(), tokenizer=t5_tokenizer())


def with_language_model(name, **config):
    return dict(text_encoder=encoder(name, **config), tokenizer=chat_tokenizer())


def clip_image_processor():
    return transformers.CLIPImageProcessorPil(size=16, crop_size=16)


def _two_clips_and_t5():
    return dict(
        text_encoder=encoder("CLIPTextModelWithProjection"),
        text_encoder_2=encoder("CLIPTextModelWithProjection", seed=1),
        text_encoder_3=t5(d_model=2 * WIDTH),
        tokenizer=clip_tokenizer(),
        tokenizer_2=clip_tokenizer(),
        tokenizer_3=t5_tokenizer(),
    )


def sd3_pipeline():
    transformer = build(
        diffusers.SD3Transformer2DModel,
        **HEADS | _LATENTS,
        sample_size=8,
        num_layers=4,
        joint_attention_dim=2 * WIDTH,
        caption_projection_dim=16,
        pooled_projection_dim=2 * WIDTH,
        pos_embed_max_size=8,
        dual_attention_layers=(1,),
        qk_norm="rms_norm",
    )
    return flow_pipeline(
        diffusers.StableDiffusion3Pipeline, transformer=transformer, vae=vae(shift_factor=0.1), **_two_clips_and_t5()
    )


def _flux2(cls, text_encoder):
    transformer = build(
        diffusers.Flux2Transformer2DModel,
        **HEADS,
        in_channels=16,
        num_layers=2,
        num_single_layers=2,
        joint_attention_dim=2 * WIDTH,
        timestep_guidance_channels=16,
        axes_dims_rope=(2, 2, 2, 2),
        guidance_embeds=cls is diffusers.Flux2Pipeline,
    )
    return flow_pipeline(
        cls, transformer=transformer, vae=autoencoder("AutoencoderKLFlux2"), **with_language_model(text_encoder)
    )


def _qwen_image():
    transformer = build(
        diffusers.QwenImageTransformer2DModel,
        **HEADS,
        num_layers=2,
        joint_attention_dim=WIDTH,
        axes_dims_rope=(4, 2, 2),
    )
    return flow_pipeline(
        diffusers.QwenImagePipeline,
        transformer=transformer,
        vae=autoencoder("AutoencoderKLQwenImage"),
        **with_language_model("Qwen2_5_VLForConditionalGeneration"),
    )


def qwen_image_21_pipeline():
    transformer = build(
        diffusers.QwenImage21Transformer2DModel,
        **HEADS | _LATENTS,
        num_layers=2,
        context_in_dim=WIDTH,
        axes_dims_rope=(4, 2, 2),
    )
    return flow_pipeline(
        diffusers.QwenImage21Pipeline,
        transformer=transformer,
        vae=autoencoder("AutoencoderKLQwenImage21", z_dim=4, latents_mean=[0.0] * 4, latents_std=[1.0] * 4),
        text_encoder=encoder("Qwen3VLForConditionalGeneration"),
        processor=chat_processor(),
    )


def krea_2_pipeline():
    """Its modular form reads twelve hidden states of the encoder, up to the 35th."""
    transformer = build(
        diffusers.Krea2Transformer2DModel,
        **HEADS,
        num_layers=2,
        num_key_value_heads=1,
        intermediate_size=16,
        timestep_embed_dim=8,
        text_hidden_dim=8,
        text_num_attention_heads=2,
        text_num_key_value_heads=2,
        text_intermediate_size=8,
        num_layerwise_text_blocks=1,
        num_refiner_text_blocks=1,
        axes_dims_rope=(4, 2, 2),
    )
    return flow_pipeline(
        diffusers.Krea2Pipeline,
        transformer=transformer,
        vae=autoencoder("AutoencoderKLQwenImage"),
        text_encoder=deep_qwen_3_vl(35).model,
        tokenizer=chat_tokenizer(),
    )


def _z_image():
    transformer = build(
        diffusers.ZImageTransformer2DModel,
        in_channels=4,
        dim=32,
        n_layers=2,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=WIDTH,
        axes_dims=[8, 4, 4],
        axes_lens=[64, 16, 16],
    )
    return flow_pipeline(
        diffusers.ZImagePipeline,
        transformer=transformer,
        vae=vae(shift_factor=0.1),
        **with_language_model("Qwen3Model"),
    )


def _hidream():
    transformer = build(
        diffusers.HiDreamImageTransformer2DModel,
        **HEADS | _LATENTS,
        patch_size=2,
        num_layers=1,
        num_single_layers=1,
        caption_channels=[2 * WIDTH, WIDTH],
        text_emb_dim=2 * WIDTH,
        axes_dims_rope=(4, 2, 2),
        max_resolution=(8, 8),
        llama_layers=(0, 1),
    )
    return flow_pipeline(
        diffusers.HiDreamImagePipeline,
        transformer=transformer,
        vae=vae(shift_factor=0.1),
        text_encoder_4=encoder("LlamaForCausalLM"),
        tokenizer_4=chat_tokenizer(),
        **_two_clips_and_t5(),
    )


def _generate_hidream(pipe):
    # It scales any size that is asked for up to this many latents a side.
    pipe.default_sample_size = 8
    return generating()(pipe)


def _pixart():
    transformer = build(
        diffusers.PixArtTransformer2DModel,
        **HEADS,
        num_layers=2,
        sample_size=8,
        cross_attention_dim=16,
        caption_channels=WIDTH,
    )
    return assemble(
        diffusers.PixArtSigmaPipeline,
        transformer=transformer,
        vae=vae(),
        scheduler=diffusers.DDIMScheduler(),
        **with_t5(),
    )


def _sana():
    transformer = build(
        diffusers.SanaTransformer2DModel,
        **HEADS | _LATENTS,
        num_layers=2,
        num_cross_attention_heads=2,
        cross_attention_head_dim=8,
        cross_attention_dim=16,
        caption_channels=WIDTH,
        sample_size=16,
    )
    return flow_pipeline(
        diffusers.SanaPipeline,
        transformer=transformer,
        vae=autoencoder("AutoencoderDC"),
        **with_language_model("Gemma2Model"),
    )


def _kandinsky_2_2():
    prior = build(diffusers.PriorTransformer, **HEADS, num_layers=2, embedding_dim=WIDTH, num_embeddings=MAX_LENGTH)
    decoder = unet(
        out_channels=8,
        addition_embed_type="image",
        encoder_hid_dim=WIDTH,
        encoder_hid_dim_type="image_proj",
        down_block_types=("ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"),
        up_block_types=("SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"),
        mid_block_type="UNetMidBlock2DSimpleCrossAttn",
        resnet_time_scale_shift="scale_shift",
    )
    return assemble(
        diffusers.KandinskyV22CombinedPipeline,
        unet=decoder,
        movq=autoencoder("VQModel"),
        scheduler=diffusers.DDIMScheduler(),
        prior_prior=prior,
        prior_image_encoder=encoder("CLIPVisionModelWithProjection"),
        prior_text_encoder=encoder("CLIPTextModelWithProjection"),
        prior_tokenizer=clip_tokenizer(),
        prior_scheduler=diffusers.UnCLIPScheduler(prediction_type="sample"),
        prior_image_processor=clip_image_processor(),
    )


def _kandinsky_3():
    denoiser = build(
        diffusers.Kandinsky3UNet,
        time_embedding_dim=8,
        groups=2,
        attention_head_dim=4,
        layers_per_block=2,
        block_out_channels=(16, 32),
        cross_attention_dim=8,
        encoder_hid_dim=WIDTH,
    )
    return assemble(
        diffusers.Kandinsky3Pipeline,
        unet=denoiser,
        movq=autoencoder("VQModel"),
        scheduler=diffusers.DDPMScheduler(),
        **with_t5(),
    )


def _aura_flow():
    transformer = build(
        diffusers.AuraFlowTransformer2DModel,
        **HEADS,
        sample_size=8,
        num_mmdit_layers=1,
        num_single_dit_layers=2,
        joint_attention_dim=WIDTH,
        caption_projection_dim=16,
        pos_embed_max_size=16,
    )
    return flow_pipeline(diffusers.AuraFlowPipeline, transformer=transformer, vae=vae(), **with_t5())


def _chroma():
    transformer = build(
        diffusers.ChromaTransformer2DModel,
        **HEADS,
        in_channels=16,
        num_layers=1,
        num_single_layers=2,
        joint_attention_dim=WIDTH,
        axes_dims_rope=(4, 2, 2),
        approximator_hidden_dim=16,
        approximator_layers=2,
    )
    return flow_pipeline(diffusers.ChromaPipeline, transformer=transformer, vae=vae(shift_factor=0.1), **with_t5())


def _cogview_4():
    transformer = build(
        diffusers.CogView4Transformer2DModel,
        **HEADS | _LATENTS,
        num_layers=2,
        text_embed_dim=WIDTH,
        time_embed_dim=8,
        condition_dim=4,
    )
    return flow_pipeline(
        diffusers.CogView4Pipeline, transformer=transformer, vae=vae(), **with_language_model("GlmModel")
    )


def _lumina_2():
    transformer = build(
        diffusers.Lumina2Transformer2DModel,
        in_channels=4,
        hidden_size=16,
        num_layers=2,
        num_refiner_layers=1,
        num_attention_heads=2,
        num_kv_heads=1,
        multiple_of=16,
        axes_dim_rope=(4, 2, 2),
        cap_feat_dim=WIDTH,
    )
    return flow_pipeline(
        diffusers.Lumina2Pipeline,
        transformer=transformer,
        vae=vae(shift_factor=0.1),
        **with_language_model("Gemma2Model"),
    )


def _hunyuan_dit():
    transformer = build(
        diffusers.HunyuanDiT2DModel,
        **HEADS,
        in_channels=4,
        patch_size=2,
        sample_size=8,
        hidden_size=16,
        num_layers=4,
        cross_attention_dim=WIDTH,
        cross_attention_dim_t5=WIDTH,
        pooled_projection_dim=16,
    )
    return assemble(
        diffusers.HunyuanDiTPipeline,
        transformer=transformer,
        vae=vae(),
        scheduler=diffusers.DDPMScheduler(),
        text_encoder_2=t5(),
        tokenizer_2=t5_tokenizer(),
        requires_safety_checker=False,
        **with_language_model("BertModel"),
    )


def _dit():
    transformer = build(diffusers.DiTTransformer2DModel, **HEADS, out_channels=8, num_layers=2, sample_size=8)
    return assemble(diffusers.DiTPipeline, transformer=transformer, vae=vae(), scheduler=diffusers.DDIMScheduler())


def _ddpm():
    denoiser = build(
        diffusers.UNet2DModel,
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        time_embedding_type="fourier",
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    scheduler = diffusers.DDPMScheduler(timestep_spacing="trailing")
    return assemble(diffusers.DDPMPipeline, unet=denoiser, scheduler=scheduler)


def _stable_cascade():
    stage = dict(
        conditioning_dim=16,
        block_out_channels=(16, 16),
        num_attention_heads=(2, 2),
        down_num_layers_per_block=(1, 1),
        up_num_layers_per_block=(1, 1),
        clip_text_pooled_in_channels=WIDTH,
    )
    prior = build(
        diffusers.StableCascadeUNet,
        **stage,
        clip_text_in_channels=WIDTH,
        clip_image_in_channels=8,
        switch_level=(False,),
    )
    return assemble(
        diffusers.StableCascadeCombinedPipeline,
        prior_prior=prior,
        decoder=build(diffusers.StableCascadeUNet, **stage | _LATENTS, effnet_in_channels=16),
        vqgan=build(PaellaVQModel, bottleneck_blocks=1, embed_dim=16, num_vq_embeddings=8),
        text_encoder=encoder("CLIPTextModelWithProjection"),
        prior_text_encoder=encoder("CLIPTextModelWithProjection", seed=1),
        tokenizer=clip_tokenizer(),
        prior_tokenizer=clip_tokenizer(),
        scheduler=diffusers.DDPMWuerstchenScheduler(),
        prior_scheduler=diffusers.DDPMWuerstchenScheduler(),
    )


def _load_stable_cascade(original, folder):
    # diffusers saves the VQGAN under a name that the pipeline's `from_pretrained` cannot resolve.
    models = {name: type(model).from_pretrained(f"{folder}/{name}") for name, model in models_in(original).items()}
    return assemble(type(original), **original.components | models)


def _nucleus():
    transformer = build(
        diffusers.NucleusMoEImageTransformer2DModel,
        **HEADS,
        out_channels=16,
        num_layers=2,
        joint_attention_dim=WIDTH,
        axes_dims_rope=(4, 2, 2),
        dense_moe_strategy="all_moe",
        num_experts=4,
        moe_intermediate_dim=8,
        capacity_factors=2.0,
    )
    return flow_pipeline(
        diffusers.NucleusMoEImagePipeline,
        transformer=transformer,
        vae=autoencoder("AutoencoderKLQwenImage"),
        text_encoder=encoder("Qwen3VLForConditionalGeneration"),
        processor=chat_tokenizer(),
    )


_UNBINNED = dict(use_resolution_binning=False)
_TWO_LAYERS = dict(text_encoder_out_layers=(1, 2))

IMAGES = [
    Twin("Stable Diffusion 1.5", sd_pipeline),
    Twin("SDXL", sdxl_pipeline),
    Twin("Stable Diffusion 3", sd3_pipeline),
    Twin("Flux", flux_pipeline),
    Twin(
        "Flux 2",
        lambda: _flux2(diffusers.Flux2Pipeline, "Mistral3ForConditionalGeneration"),
        generating(**_TWO_LAYERS),
    ),
    Twin("Flux 2 Klein", lambda: _flux2(diffusers.Flux2KleinPipeline, "Qwen3ForCausalLM"), generating(**_TWO_LAYERS)),
    Twin("Qwen-Image", _qwen_image, generating(negative_prompt="fog")),
    Twin("Qwen-Image 2.1", qwen_image_21_pipeline, generating(height=32, width=32)),
    Twin("Krea 2", krea_2_pipeline, slow=True),
    Twin("Z-Image", _z_image),
    Twin("HiDream", _hidream, _generate_hidream),
    Twin("PixArt", _pixart, generating(clean_caption=False, **_UNBINNED)),
    Twin("Sana", _sana, generating(height=32, width=32, complex_human_instruction=None, **_UNBINNED)),
    Twin("Kandinsky 2.2", _kandinsky_2_2, generating(prior_num_inference_steps=2), warm_ups=2),
    Twin("Kandinsky 3", _kandinsky_3),
    Twin("AuraFlow", _aura_flow),
    Twin("Chroma", _chroma),
    Twin("CogView4", _cogview_4, generating(negative_prompt="fog")),
    Twin("Lumina 2", _lumina_2, generating(system_prompt="draw")),
    Twin("Hunyuan-DiT", _hunyuan_dit, generating(**_UNBINNED)),
    Twin(
        "Stable Cascade",
        _stable_cascade,
        generating(height=64, width=64, prior_num_inference_steps=2),
        _load_stable_cascade,
    ),
    Twin("Nucleus MoE", _nucleus, generating(height=32, width=32, return_index=-1, negative_prompt="fog")),
    Twin("DiT", _dit, generating(class_labels=[3], output_type="np")),
    Twin("DDPM", _ddpm, generating(output_type="np")),
]
