"""Tiny seeded models and pipelines of real classes. Building one twice gives the same weights."""

import contextlib
import inspect

import diffusers
import torch
import transformers

from tests.support.tokenizers import MAX_LENGTH, VOCABULARY, clip_tokenizer, t5_tokenizer

WIDTH = 32
"""The width of every text encoder, unless it is asked for another."""


@contextlib.contextmanager
def _unset_memory_as_nan():
    """Some classes leave a weight as `torch.empty` made it, which would differ from one build to the next."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def build(cls, seed=0, **config):
    """A diffusers or transformers model in eval mode, with no weight left at zero or one.

    Many layers start at zero, and a wrong weight in or before such a layer would not show in the output.
    """
    with torch.random.fork_rng(devices=[]), torch.no_grad(), _unset_memory_as_nan():
        torch.manual_seed(seed)
        model = cls(cls.config_class(**config)) if issubclass(cls, transformers.PreTrainedModel) else cls(**config)
        for weight in model.state_dict().values():
            if weight.is_floating_point():
                weight.nan_to_num_(0.1).add_(torch.randn_like(weight), alpha=0.02)
    return model.eval()


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def flux(seed=0, **config):
    defaults = dict(
        in_channels=16,
        num_layers=2,
        num_single_layers=3,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        axes_dims_rope=(4, 4, 8),
    )
    return build(diffusers.FluxTransformer2DModel, seed, **defaults | config)


def flux_inputs(dtype=torch.float32):
    return dict(
        hidden_states=noise(1, 16, 16, seed=1).to(dtype),
        encoder_hidden_states=noise(1, 8, WIDTH, seed=2).to(dtype),
        pooled_projections=noise(1, WIDTH, seed=3).to(dtype),
        timestep=torch.tensor([0.5], dtype=dtype),
        img_ids=noise(16, 3, seed=4),
        txt_ids=noise(8, 3, seed=5),
    )


UNET = dict(
    sample_size=8,
    block_out_channels=(8, 16),
    layers_per_block=1,
    norm_num_groups=4,
    attention_head_dim=2,
    cross_attention_dim=WIDTH,
    down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
    up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
)


def unet(seed=0, **config):
    return build(diffusers.UNet2DConditionModel, seed, **UNET | config)


def unet_inputs(dtype=torch.float32):
    return dict(
        sample=noise(1, 4, 8, 8, seed=1).to(dtype),
        timestep=torch.tensor([10]),
        encoder_hidden_states=noise(1, 8, WIDTH, seed=2).to(dtype),
    )


def vae(seed=0, **config):
    """Turns 16 x 16 pixels into latents of 4 x 8 x 8."""
    defaults = dict(
        sample_size=16,
        block_out_channels=(8, 16),
        norm_num_groups=4,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )
    return build(diffusers.AutoencoderKL, seed, **defaults | config)


def t5(seed=0, cls=transformers.T5EncoderModel, **config):
    defaults = dict(vocab_size=VOCABULARY, d_model=WIDTH, d_kv=8, d_ff=48, num_layers=2, num_heads=4)
    return build(cls, seed, **defaults | config)


CLIP_TEXT = dict(
    vocab_size=VOCABULARY,
    hidden_size=WIDTH,
    projection_dim=WIDTH,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=MAX_LENGTH,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)


def clip(seed=0, cls=transformers.CLIPTextModel, **config):
    return build(cls, seed, **CLIP_TEXT | config)


def wan(seed=0, **config):
    defaults = dict(
        num_attention_heads=2,
        attention_head_dim=12,
        text_dim=WIDTH,
        freq_dim=32,
        ffn_dim=32,
        num_layers=2,
        rope_max_seq_len=32,
    )
    return build(diffusers.WanTransformer3DModel, seed, **defaults | config)


def wan_vae(seed=0, **config):
    return build(diffusers.AutoencoderKLWan, seed, **dict(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1) | config)


def assemble(cls, **components):
    """A pipeline without progress bars. Components that it requires and that are not given are None."""
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    pipe = cls(**{p.name: None for p in parameters if p.default is p.empty} | components)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def flux_pipeline(seed=0, cls=diffusers.FluxPipeline, **components):
    defaults = dict(
        transformer=flux(seed),
        vae=vae(seed, shift_factor=0.1),
        text_encoder=clip(seed),
        text_encoder_2=t5(seed),
        tokenizer=clip_tokenizer(),
        tokenizer_2=t5_tokenizer(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )
    return assemble(cls, **defaults | components)


def sd_pipeline(seed=0, cls=diffusers.StableDiffusionPipeline, **components):
    defaults = dict(
        unet=unet(seed),
        vae=vae(seed),
        text_encoder=clip(seed),
        tokenizer=clip_tokenizer(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
    )
    if "requires_safety_checker" in inspect.signature(cls.__init__).parameters:
        defaults["requires_safety_checker"] = False
    return assemble(cls, **defaults | components)


def sdxl_pipeline(seed=0, cls=diffusers.StableDiffusionXLPipeline, **components):
    defaults = dict(
        unet=unet(
            seed,
            cross_attention_dim=2 * WIDTH,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=8,
            projection_class_embeddings_input_dim=6 * 8 + WIDTH,
        ),
        vae=vae(seed),
        text_encoder=clip(seed),
        text_encoder_2=clip(seed + 1, transformers.CLIPTextModelWithProjection),
        tokenizer=clip_tokenizer(),
        tokenizer_2=clip_tokenizer(),
        scheduler=diffusers.EulerDiscreteScheduler(steps_offset=1),
    )
    return assemble(cls, **defaults | components)


def wan_pipeline(seed=0, cls=diffusers.WanPipeline, **components):
    defaults = dict(
        transformer=wan(seed),
        vae=wan_vae(seed),
        text_encoder=t5(seed, transformers.UMT5EncoderModel),
        tokenizer=t5_tokenizer(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )
    return assemble(cls, **defaults | components)


def generate(pipe, **overrides):
    """The pipeline's images or frames, from a fixed seed, in two steps, at the smallest size."""
    defaults = dict(
        prompt="a lighthouse",
        num_inference_steps=2,
        height=16,
        width=16,
        num_frames=5,
        max_sequence_length=MAX_LENGTH,
        output_type="pt",
        generator=torch.Generator().manual_seed(0),
    )
    accepted = inspect.signature(pipe.__call__).parameters
    pipe.set_progress_bar_config(disable=True)
    output = pipe(**{name: value for name, value in defaults.items() if name in accepted} | overrides)
    return torch.as_tensor(output[0])
