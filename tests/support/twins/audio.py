"""Audio pipelines. Their autoencoders and vocoders compute weights from others in a hook (`weight_norm`)."""

import diffusers
import transformers
from diffusers.pipelines.stable_audio import StableAudioProjectionModel

from tests.support.models import UNET, WIDTH, assemble, build, t5, vae
from tests.support.tokenizers import VOCABULARY, t5_tokenizer
from tests.support.twins import encoders
from tests.support.twins.autoencoders import autoencoder
from tests.support.twins.images import HEADS, flow_pipeline, with_t5
from tests.support.twins.twin import Twin, generating


def _stable_audio():
    transformer = build(
        diffusers.StableAudioDiTModel,
        **HEADS,
        sample_size=8,
        in_channels=6,
        out_channels=6,
        num_layers=2,
        num_key_value_attention_heads=1,
        cross_attention_dim=8,
        time_proj_dim=8,
        global_states_input_dim=32,
        cross_attention_input_dim=16,
    )
    return assemble(
        diffusers.StableAudioPipeline,
        transformer=transformer,
        vae=autoencoder("AutoencoderOobleck"),
        projection_model=build(
            StableAudioProjectionModel, text_encoder_dim=WIDTH, conditioning_dim=16, min_value=0, max_value=8
        ),
        scheduler=diffusers.EDMDPMSolverMultistepScheduler(),
        **with_t5(),
    )


def _audioldm_2():
    audio_tower = dict(
        spec_size=64,
        window_size=4,
        num_mel_bins=64,
        depths=[1, 1],
        num_attention_heads=[1, 1],
        patch_embeds_hidden_size=8,
        hidden_size=16,
    )
    vocoder = build(
        transformers.SpeechT5HifiGan,
        model_in_dim=8,
        upsample_initial_channel=16,
        upsample_rates=[2, 2],
        upsample_kernel_sizes=[4, 4],
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1, 3]],
    )
    clap = build(
        transformers.ClapModel,
        text_config=encoders.CONFIGS["BertModel"][1],
        audio_config=audio_tower,
        projection_dim=16,
    )
    return assemble(
        diffusers.AudioLDM2Pipeline,
        unet=build(
            diffusers.AudioLDM2UNet2DConditionModel, **UNET | dict(cross_attention_dim=([None, 16, WIDTH],) * 2)
        ),
        vae=vae(in_channels=1, out_channels=1),
        text_encoder=clap,
        text_encoder_2=t5(),
        tokenizer=t5_tokenizer(),
        tokenizer_2=t5_tokenizer(),
        projection_model=build(
            diffusers.AudioLDM2ProjectionModel, text_encoder_dim=16, text_encoder_1_dim=WIDTH, langauge_model_dim=16
        ),
        language_model=build(transformers.GPT2LMHeadModel, vocab_size=VOCABULARY, n_embd=16, n_layer=2, n_head=2),
        feature_extractor=transformers.ClapFeatureExtractor(),
        vocoder=vocoder,
        scheduler=diffusers.DDIMScheduler(),
    )


def _longcat_audio():
    transformer = build(
        diffusers.LongCatAudioDiTTransformer, dit_dim=16, dit_depth=2, dit_heads=2, dit_text_dim=WIDTH, latent_dim=4
    )
    return flow_pipeline(
        diffusers.LongCatAudioDiTPipeline,
        transformer=transformer,
        vae=autoencoder("LongCatAudioDiTVae", sample_rate=64),
        text_encoder=t5(cls=transformers.UMT5EncoderModel),
        tokenizer=t5_tokenizer(),
    )


AUDIO = [
    Twin("Stable Audio", _stable_audio, warm_ups=2),
    Twin("AudioLDM 2", _audioldm_2, generating(audio_length_in_s=0.004, max_new_tokens=2)),
    Twin("LongCat Audio", _longcat_audio, generating(audio_duration_s=1), warm_ups=2),
]
