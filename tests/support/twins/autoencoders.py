"""Every autoencoder of diffusers, used through `encode` and `decode` as pipelines use it, and through `forward`."""

import torch
from diffusers.models import autoencoders

from tests.support.models import build, noise
from tests.support.twins.twin import Twin

IMAGE = (1, 3, 16, 16)
VIDEO = (1, 3, 9, 16, 16)
DOWN, UP = ("DownEncoderBlock2D",) * 2, ("UpDecoderBlock2D",) * 2
_KL = dict(down_block_types=DOWN, up_block_types=UP, block_out_channels=(8, 16), norm_num_groups=4)
_THIN = dict(block_out_channels=(8, 8, 8, 8), layers_per_block=1, norm_num_groups=2, latent_channels=4)
_HUNYUAN = dict(latent_channels=4, block_out_channels=(8, 8, 16), layers_per_block=1, spatial_compression_ratio=4)
_H3 = dict(
    latent_channels=4,
    block_out_channels=(8, 8, 8),
    layers_per_block=1,
    spatial_downsample_factors=(2, 2, 1),
    temporal_downsample_factors=(2, 2, 1),
    norm_num_groups=2,
    decoder_num_layers=2,
    decoder_num_attention_heads=2,
    decoder_attention_head_dim=24,
    latents_mean=(0.0,) * 4,
    latents_std=(1.0,) * 4,
)
_WAN = dict(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
_RESIDUAL = dict(resblock_kernel_sizes=(3, 7), resblock_dilation_sizes=((1, 3), (1, 3)))
_ACE_STEP = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, num_key_value_heads=1, head_dim=8)
_VOCODER = dict(
    in_channels=8,
    hidden_channels=8,
    upsample_kernel_sizes=[4],
    upsample_factors=[2],
    resnet_kernel_sizes=[3],
    resnet_dilations=[[1, 3]],
)

# Class name: (shape of an input, config).
CONFIGS = {
    "AceStepAudioTokenDetokenizer": ((1, 3, 16), _ACE_STEP | dict(audio_acoustic_hidden_dim=4)),
    "AceStepAudioTokenizer": ((1, 2, 5, 4), _ACE_STEP | dict(audio_acoustic_hidden_dim=4, fsq_dim=16)),
    "AsymmetricAutoencoderKL": (
        IMAGE,
        dict(
            down_block_types=DOWN,
            up_block_types=UP,
            down_block_out_channels=(32, 64),
            up_block_out_channels=(32, 64),
        ),
    ),
    "AutoencoderDC": (
        IMAGE,
        dict(
            latent_channels=4,
            attention_head_dim=2,
            encoder_block_types=("ResBlock", "EfficientViTBlock"),
            decoder_block_types=("ResBlock", "EfficientViTBlock"),
            encoder_block_out_channels=(8, 8),
            decoder_block_out_channels=(8, 8),
            encoder_qkv_multiscales=((), (5,)),
            decoder_qkv_multiscales=((), (5,)),
            encoder_layers_per_block=(1, 1),
            decoder_layers_per_block=(1, 1),
            decoder_norm_types=("batch_norm", "rms_norm"),
        ),
    ),
    "AutoencoderKL": (IMAGE, _KL),
    "AutoencoderKLAllegro": ((1, 3, 8, 16, 16), _THIN),
    "AutoencoderKLCogVideoX": (VIDEO, _THIN),
    "AutoencoderKLCosmos": (
        (1, 3, 9, 32, 32),
        dict(
            latent_channels=4,
            encoder_block_out_channels=(8, 8, 8, 8),
            decode_block_out_channels=(8, 8, 8, 8),
            attention_resolutions=(8,),
            resolution=64,
            num_layers=1,
        ),
    ),
    "AutoencoderKLFlux2": (IMAGE, _KL | dict(layers_per_block=1, latent_channels=4)),
    "AutoencoderKLHunyuanImage": (
        IMAGE,
        _HUNYUAN | dict(in_channels=3, out_channels=3, block_out_channels=(32, 32, 64), sample_size=16),
    ),
    "AutoencoderKLHunyuanImageRefiner": (VIDEO, _HUNYUAN),
    "AutoencoderKLHunyuanVideo": (VIDEO, _THIN),
    "AutoencoderKLHunyuanVideo15": (VIDEO, _HUNYUAN),
    "AutoencoderKLKVAE": (IMAGE, dict(channels=32, num_enc_blocks=1, num_dec_blocks=1, z_channels=4, ch_mult=(1, 2))),
    "AutoencoderKLKVAEAudio": (
        (1, 1, 64),
        dict(
            encoder_dim=4,
            encoder_rates=[2, 4],
            latent_dim=16,
            codebook_dim=4,
            decoder_dim=16,
            decoder_rates=[4, 2],
            attn_num_heads=2,
        ),
    ),
    "AutoencoderKLKVAEVideo": (
        (1, 3, 5, 8, 8),
        dict(ch=32, ch_mult=(1, 1), num_res_blocks=1, z_channels=4, temporal_compress_times=2),
    ),
    "AutoencoderKLLTX2Audio": (
        (1, 2, 8, 8),
        dict(base_channels=8, ch_mult=(1, 2), num_res_blocks=1, resolution=32, latent_channels=2, mel_bins=8),
    ),
    "AutoencoderKLLTX2Video": (
        VIDEO,
        dict(
            latent_channels=4,
            block_out_channels=(8,),
            down_block_types=("LTX2VideoDownBlock3D",),
            decoder_block_out_channels=(16,),
            layers_per_block=(1, 1),
            decoder_layers_per_block=(1, 1),
            spatio_temporal_scaling=(True,),
            decoder_spatio_temporal_scaling=(True,),
            decoder_inject_noise=(False, False),
            downsample_type=("spatiotemporal",),
            upsample_type=("spatiotemporal",),
            upsample_residual=(True,),
            upsample_factor=(2,),
            patch_size=2,
        ),
    ),
    "AutoencoderKLLTXVideo": (
        VIDEO,
        dict(
            latent_channels=8,
            block_out_channels=(8, 8, 8, 8),
            decoder_block_out_channels=(8, 8, 8, 8),
            layers_per_block=(1, 1, 1, 1, 1),
            decoder_layers_per_block=(1, 1, 1, 1, 1),
            spatio_temporal_scaling=(True, True, False, False),
            decoder_spatio_temporal_scaling=(True, True, False, False),
            decoder_inject_noise=(True, False, False, False, False),
            patch_size=1,
        ),
    ),
    "AutoencoderKLMagvit": (VIDEO, _THIN),
    "AutoencoderKLMiniMaxH3": ((1, 3, 22, 8, 8), _H3),
    "AutoencoderKLMiniMaxH3Audio": (
        (1, 1, 64),
        dict(
            encoder_dim=4,
            encoder_rates=(2, 2),
            latent_dim=16,
            latent_channels=4,
            num_attention_heads=2,
            decoder_dim=16,
            decoder_rates=(2, 2),
            decoder_kernel_sizes=(4, 4),
            **_RESIDUAL,
        ),
    ),
    "AutoencoderKLMiniMaxH3Image": (IMAGE, _H3),
    "AutoencoderKLMochi": (
        (1, 3, 7, 16, 16),
        dict(
            encoder_block_out_channels=(32, 32, 32, 32),
            decoder_block_out_channels=(32, 32, 32, 32),
            layers_per_block=(1, 1, 1, 1, 1),
        ),
    ),
    "AutoencoderKLPH3Image": ((1, 3, 1, 16, 16), _H3),
    "AutoencoderKLPImageOSS": ((1, 3, 1, 8, 8), _H3),
    "AutoencoderKLQwenImage": (VIDEO, _WAN),
    "AutoencoderKLQwenImage21": ((1, 4, 1, 32, 32), _WAN | dict(decoder_base_dim=4, dim_mult=[1] * 5)),
    "AutoencoderKLTemporalDecoder": ((2, 3, 8, 8), dict(down_block_types=DOWN, block_out_channels=(32, 32))),
    "AutoencoderKLWan": (VIDEO, _WAN),
    "AutoencoderOobleck": (
        (1, 2, 64),
        dict(
            encoder_hidden_size=12,
            downsampling_ratios=[2, 2],
            channel_multiples=[1, 2],
            decoder_channels=4,
            decoder_input_channels=6,
            sampling_rate=16,
        ),
    ),
    "AutoencoderRAE": (
        IMAGE,
        dict(
            encoder_hidden_size=64,
            encoder_patch_size=8,
            encoder_num_hidden_layers=2,
            decoder_hidden_size=16,
            decoder_num_hidden_layers=2,
            decoder_num_attention_heads=2,
            decoder_intermediate_size=32,
            patch_size=8,
            encoder_input_size=16,
        ),
    ),
    "AutoencoderSAME": (
        (1, 2, 128),
        dict(
            patch_size=4,
            encoder_channels=16,
            encoder_c_mults=(2,),
            encoder_strides=(4,),
            encoder_transformer_depths=(2,),
            latent_dim=8,
            dim_heads=16,
        ),
    ),
    "AutoencoderTiny": (
        IMAGE,
        dict(
            encoder_block_out_channels=(8, 8),
            decoder_block_out_channels=(8, 8),
            num_encoder_blocks=(1, 2),
            num_decoder_blocks=(2, 1),
        ),
    ),
    "AutoencoderVidTok": ((1, 3, 5, 16, 16), dict(ch=8, ch_mult=[1, 1, 1, 1], num_res_blocks=1)),
    "ConsistencyDecoderVAE": (
        (1, 3, 8, 8),
        dict(
            encoder_block_out_channels=(8, 8),
            encoder_down_block_types=DOWN,
            encoder_layers_per_block=1,
            encoder_norm_num_groups=2,
            decoder_block_out_channels=(8, 8),
            decoder_down_block_types=("ResnetDownsampleBlock2D",) * 2,
            decoder_up_block_types=("ResnetUpsampleBlock2D",) * 2,
            decoder_layers_per_block=1,
            decoder_norm_num_groups=2,
        ),
    ),
    "Cosmos3AVAEAudioTokenizer": (
        (1, 2, 64),
        dict(
            vocoder_input_dim=4,
            dec_dim=4,
            dec_c_mults=(1, 2),
            dec_strides=(2, 4),
            enc_dim=4,
            enc_intermediate_dim=8,
            enc_num_blocks=1,
            enc_n_fft=8,
            enc_hop_length=2,
            enc_latent_dim=8,
            enc_c_mults=(1, 2),
            enc_strides=(2, 2),
        ),
    ),
    "Kandinsky6SRVAE": (
        (1, 3, 5, 16, 16),
        dict(
            latent_channels=4,
            encoder_block_out_channels=(8, 8, 8, 8),
            decoder_block_out_channels=(8, 8, 8, 8),
            layers_per_block=1,
        ),
    ),
    "LongCatAudioDiTVae": (
        (1, 1, 64),
        dict(channels=8, c_mults=[1, 2], strides=[2, 2], latent_dim=4, encoder_latent_dim=8, downsampling_ratio=4),
    ),
    "LTX2VideoDiffusionDecoderModel": (
        (1, 4, 2, 3, 3),
        dict(
            latent_channels=4,
            patch_size=1,
            decoder_head_dim=16,
            decoder_stage_channels=(32, 16, 16, 16, 16),
            decoder_stage_depths=(1, 1, 1, 1, 2),
            decoder_stage_kernels=((1, 3, 3),) * 4,
            decoder_upsample_strides=((1, 2, 2), (2, 1, 1), (1, 1, 1), (1, 1, 1)),
            decoder_upsample_channel_reductions=(2, 1, 1, 1),
            decoder_stage5_kernel=(1, 3, 3),
            decoder_t_emb_dim=16,
            spatial_compression_ratio=2,
            temporal_compression_ratio=2,
        ),
    ),
    "LTX2Vocoder": ((1, 2, 8, 4), _VOCODER),
    "LTX2VocoderWithBWE": (
        (1, 2, 16, 4),
        _VOCODER
        | {f"bwe_{name}": value for name, value in _VOCODER.items()}
        | dict(filter_length=4, hop_length=1, window_length=4, num_mel_channels=4, output_sampling_rate=32000),
    ),
    "MiniMaxMusic3Vocoder": (
        (1, 8, 8),
        dict(latent_channels=8, decoder_input_dim=8, decoder_hidden_dim=16, upsampling_ratios=(2, 2)),
    ),
    "MMAudioVAE": (
        (1, 256),
        dict(mel_bins=8, latent_channels=4, hidden_channels=8, layers_per_block=1, n_fft=64, hop_length=16),
    ),
    "MMAudioVocoder": (
        (1, 8, 8),
        dict(num_mels=8, upsample_initial_channel=16, upsample_rates=(2, 2), upsample_kernel_sizes=(4, 4), **_RESIDUAL),
    ),
    "RFD4ProteinaAutoencoder": (
        (1, 6, 37, 3),
        dict(
            atom37_mask=[[1] * 37] * 4,
            allowed_residue_types=[[1] * 4] * 7,
            latent_dim=4,
            n_residue_types=4,
            nlayers=2,
            token_dim=16,
            nheads=2,
            dim_cond=8,
            pair_repr_dim=8,
            token_type_emb_dim=4,
            encoder_feats_seq=("token_type", "x1_a37coors_nm"),
        ),
    ),
    "VQModel": (
        IMAGE,
        _KL | dict(block_out_channels=(32, 32), latent_channels=4, num_vq_embeddings=16, norm_type="spatial"),
    ),
}


def autoencoder(name, **config):
    return build(getattr(autoencoders, name), **CONFIGS[name][1] | config)


def encode(model, sample):
    latents = model.encode(sample)[0]
    return latents if isinstance(latents, torch.Tensor) else latents.mode()


def _round_trip(model, sample, **decode_arguments):
    latents = encode(model, sample)
    return latents, model.decode(latents, **decode_arguments), model(sample)


def _forward(model, sample):
    return model(sample)


def _tiled(model, sample):
    # This class has no path without tiles, and its tiles are far larger than the sample.
    model.enable_tiling()
    model.kernel, model.stride = (8, 16, 16), (4, 8, 8)
    return _round_trip(model, sample)


def _masked(model, sample):
    return _round_trip(model, sample, image=sample, mask=(sample[:, :1] > 0).float())


def _protein(model, atoms):
    present = torch.ones(atoms.shape[:2], dtype=torch.bool)
    topology = dict(
        padding_mask=present,
        token_type=torch.arange(6)[None],
        atom37_mask=present[..., None].expand(-1, -1, 37),
        conditioning=dict(is_in_context_conditioning=~present, supports_local_latent=present),
    )
    latents = model.encode(atoms, **topology)[0]
    return latents, model.decode(latents, atoms[:, :, 1], **topology)


_USES = {
    "AceStepAudioTokenDetokenizer": _forward,
    "AceStepAudioTokenizer": _forward,
    "AsymmetricAutoencoderKL": _masked,
    "AutoencoderKLAllegro": _tiled,
    "AutoencoderKLTemporalDecoder": lambda model, sample: _round_trip(model, sample, num_frames=2),
    "LTX2VideoDiffusionDecoderModel": lambda model, latents: model.decode(latents),
    "LTX2Vocoder": _forward,
    "LTX2VocoderWithBWE": _forward,
    "MiniMaxMusic3Vocoder": _forward,
    "MMAudioVocoder": _forward,
    "RFD4ProteinaAutoencoder": _protein,
}


def _twin(name):
    use, shape = _USES.get(name, _round_trip), CONFIGS[name][0]
    # A round trip takes two paths through the same blocks, and one trip does not show that they alternate.
    return Twin(name, lambda: autoencoder(name), lambda model: use(model, noise(*shape)), warm_ups=2)


AUTOENCODERS = [_twin(name) for name in CONFIGS]
