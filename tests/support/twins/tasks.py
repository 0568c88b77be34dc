"""Pipelines that add something to a base model: a control, an adapter or an input image."""

import diffusers
import transformers
from diffusers.pipelines.flux.modeling_flux import ReduxImageEncoder
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

from tests.support.models import (
    CLIP_TEXT,
    UNET,
    WIDTH,
    assemble,
    build,
    flux_pipeline,
    noise,
    sd_pipeline,
    sdxl_pipeline,
    unet,
)
from tests.support.twins import encoders
from tests.support.twins.autoencoders import autoencoder
from tests.support.twins.encoders import encoder
from tests.support.twins.images import clip_image_processor
from tests.support.twins.twin import Twin, generating, picture


def _controlnet(seed=1):
    config = {name: value for name, value in UNET.items() if name not in ("sample_size", "up_block_types")}
    return build(diffusers.ControlNetModel, seed, conditioning_embedding_out_channels=(4, 8), **config)


def controlnet_pipeline():
    return sd_pipeline(cls=diffusers.StableDiffusionControlNetPipeline, controlnet=_controlnet())


def _two_controlnets():
    return sd_pipeline(cls=diffusers.StableDiffusionControlNetPipeline, controlnet=[_controlnet(1), _controlnet(2)])


def flux_controlnet():
    controlnet = build(
        diffusers.FluxControlNetModel,
        seed=1,
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        axes_dims_rope=(4, 4, 8),
    )
    return flux_pipeline(cls=diffusers.FluxControlNetPipeline, controlnet=controlnet)


def _flux_redux():
    return assemble(
        diffusers.FluxPriorReduxPipeline,
        image_encoder=encoder("SiglipVisionModel"),
        feature_extractor=transformers.SiglipImageProcessorPil(size=dict(height=16, width=16)),
        image_embedder=build(ReduxImageEncoder, redux_dim=WIDTH, txt_in_features=WIDTH),
        **{name: part for name, part in flux_pipeline().components.items() if name.startswith(("text", "token"))},
    )


def _t2i_adapter():
    adapter = build(diffusers.T2IAdapter, channels=UNET["block_out_channels"], num_res_blocks=1, downscale_factor=2)
    denoiser = unet(down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"))
    return sd_pipeline(cls=diffusers.StableDiffusionAdapterPipeline, unet=denoiser, adapter=adapter)


def _with_image_encoder():
    return sd_pipeline(image_encoder=encoder("CLIPVisionModelWithProjection"), feature_extractor=clip_image_processor())


def load_ip_adapter(pipe):
    """Loads an IP-Adapter in the layout in which they are published."""
    weights = {}
    cross_attentions = [name for name in pipe.unet.attn_processors if ".attn2." in name]
    for index, name in enumerate(cross_attentions):
        width = pipe.unet.get_submodule(name.removesuffix(".processor")).to_k.out_features
        for seed, projection in enumerate(("to_k_ip", "to_v_ip")):
            weights[f"{2 * index + 1}.{projection}.weight"] = noise(width, WIDTH, seed=2 * index + seed)
    projection = {
        "proj.weight": noise(4 * WIDTH, WIDTH),
        "proj.bias": noise(4 * WIDTH),
        "norm.weight": noise(WIDTH, seed=1),
        "norm.bias": noise(WIDTH, seed=2),
    }
    pipe.load_ip_adapter(dict(image_proj=projection, ip_adapter=weights), subfolder="", weight_name="")
    pipe.unet.eval()


def _safety_checker():
    vision = encoders.CONFIGS["CLIPVisionModel"][1]
    checker = build(StableDiffusionSafetyChecker, text_config=CLIP_TEXT, vision_config=vision, projection_dim=WIDTH)
    return sd_pipeline(safety_checker=checker, feature_extractor=clip_image_processor())


def _inpainting():
    return sd_pipeline(
        cls=diffusers.StableDiffusionInpaintPipeline,
        unet=unet(in_channels=9),
        vae=autoencoder("AsymmetricAutoencoderKL"),
    )


def _marigold():
    return sd_pipeline(cls=diffusers.MarigoldDepthPipeline, unet=unet(in_channels=8), prediction_type="depth")


TASKS = [
    Twin("ControlNet", controlnet_pipeline, generating(image=picture())),
    Twin("Two ControlNets", _two_controlnets, generating(image=[picture(), picture(1)])),
    Twin("Flux ControlNet", flux_controlnet, generating(control_image=picture())),
    Twin("T2I-Adapter", _t2i_adapter, generating(image=picture(), output_type="np")),
    Twin("IP-Adapter", _with_image_encoder, generating(ip_adapter_image=picture()), finish=load_ip_adapter),
    Twin("Flux Redux", _flux_redux, lambda pipe: pipe(picture(), prompt="a lighthouse")),
    Twin("Safety checker", _safety_checker),
    Twin(
        "SDXL image-to-image",
        lambda: sdxl_pipeline(cls=diffusers.StableDiffusionXLImg2ImgPipeline),
        generating(image=picture(), num_inference_steps=4, strength=0.5),
    ),
    Twin(
        "Flux Kontext",
        lambda: flux_pipeline(cls=diffusers.FluxKontextPipeline),
        generating(image=picture(), max_area=16 * 16, _auto_resize=False),
    ),
    Twin(
        "Perturbed-attention guidance",
        lambda: sd_pipeline(cls=diffusers.StableDiffusionPAGPipeline),
        generating(pag_scale=3.0),
    ),
    Twin("Marigold depth", _marigold, lambda pipe: pipe(picture(), 2, processing_resolution=16)),
    Twin("Inpainting", _inpainting, generating(image=picture(), mask_image=picture(1))),
]
