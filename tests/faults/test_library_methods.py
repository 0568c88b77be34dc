"""What diffusers, transformers and peft do to a model outside `forward`, done to an offloaded one and to its twin."""

import copy
import pickle
from types import MethodType

import diffusers
import peft
import pytest
import torch
import transformers
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from diffusers.models.attention_processor import AttnProcessor, CustomDiffusionAttnProcessor2_0
from diffusers.training_utils import EMAModel
from torch import nn

import offload_disk
from tests.support import models
from tests.support.models import WIDTH, generate, noise

METHODS = []
"""Each takes a twin and a folder, and yields what must be the same for both."""


def method(make):
    def register(function):
        METHODS.append(pytest.param(make, function, id=function.__name__))

    return register


def denoise(model):
    inputs = models.unet_inputs() if isinstance(model, diffusers.UNet2DConditionModel) else models.flux_inputs()
    return model(**inputs)[0]


def encode(model):
    return model(torch.tensor([[3, 4, 5, 2]]))[0]


def language_model():
    config = dict(vocab_size=50, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
    return models.build(transformers.LlamaForCausalLM, tie_word_embeddings=True, **config)


@method(models.sd_pipeline)
def from_pipe(pipe, folder):
    other = diffusers.StableDiffusionImg2ImgPipeline.from_pipe(pipe)
    yield generate(other, image=noise(1, 3, 16, 16).sigmoid())
    yield generate(diffusers.AutoPipelineForText2Image.from_pipe(other))
    yield generate(pipe)


@method(models.sd_pipeline)
def textual_inversion(pipe, folder):
    pipe.load_textual_inversion({"<beacon>": noise(2, WIDTH)})
    yield generate(pipe, prompt="a <beacon>")
    pipe.unload_textual_inversion()
    yield generate(pipe)


@method(models.sd_pipeline)
def ip_adapter(pipe, folder):
    cross = [name.removesuffix(".processor") for name in pipe.unet.attn_processors if "attn2" in name]
    state = {
        "image_proj": {
            "proj.weight": noise(4 * WIDTH, 8),
            "proj.bias": noise(4 * WIDTH),
            "norm.weight": noise(WIDTH),
            "norm.bias": noise(WIDTH),
        },
        "ip_adapter": {
            f"{2 * index + 1}.to_{part}_ip.weight": noise(pipe.unet.get_submodule(name).inner_dim, WIDTH, seed=index)
            for index, name in enumerate(cross)
            for part in "kv"
        },
    }
    pipe.load_ip_adapter(state, subfolder="", weight_name="", image_encoder_folder=None)
    pipe.set_ip_adapter_scale(0.7)
    yield generate(pipe, ip_adapter_image_embeds=[noise(2, 1, 8)])
    pipe.unload_ip_adapter()
    yield generate(pipe)


@method(models.sd_pipeline)
def freeu_and_slicing(pipe, folder):
    pipe.enable_freeu(0.9, 0.2, 1.2, 1.4)
    pipe.enable_attention_slicing(1)
    pipe.vae.enable_slicing()
    yield generate(pipe)
    pipe.disable_freeu()
    pipe.disable_attention_slicing()
    yield generate(pipe)


@method(models.sd_pipeline)
def another_component(pipe, folder):
    pipe.vae = models.vae(seed=1)
    yield generate(pipe)


@method(models.sd_pipeline)
def questions(pipe, folder):
    unet, encoder = pipe.unet, pipe.text_encoder
    yield pipe.device, pipe.dtype, pipe._execution_device, unet.device, unet.dtype, encoder.device, encoder.dtype
    yield unet.num_parameters(), unet.num_parameters(only_trainable=True), unet.get_memory_footprint()
    yield encoder.num_parameters(exclude_embeddings=True), encoder.get_memory_footprint()
    yield repr(pipe), repr(unet), list(pipe.components), list(unet.attn_processors)
    pipe.to("cpu").remove_all_hooks()
    pipe.reset_device_map()
    yield denoise(unet.train().eval().requires_grad_(False))


@method(models.sd_pipeline)
def copies(pipe, folder):
    yield generate(copy.deepcopy(pipe))
    yield denoise(pickle.loads(pickle.dumps(pipe.unet)))
    yield denoise(copy.copy(pipe.unet))
    yield denoise(pipe.unet)


@method(models.unet)
def attention_processors(unet, folder):
    unet.set_attn_processor(AttnProcessor())
    yield denoise(unet)
    attention = unet.mid_block.attentions[0].transformer_blocks[0].attn2
    attention.set_processor(CustomDiffusionAttnProcessor2_0(hidden_size=16, cross_attention_dim=WIDTH))
    yield denoise(unet)
    unet.set_attn_processor(AttnProcessor())
    yield denoise(unet)


@method(models.unet)
def a_model_made_from_another(unet, folder):
    controlnet = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4, 8))
    yield list(controlnet.state_dict().values())
    yield denoise(unet)


@method(models.unet)
def a_layer_replaced_by_a_wider_one(unet, folder):
    wider = nn.Conv2d(8, 8, 3, padding=1)
    wider.weight[:, :4].copy_(unet.conv_in.weight)
    unet.conv_in = wider
    yield unet(**models.unet_inputs() | {"sample": noise(1, 8, 8, 8)})[0]


@method(models.flux)
def moving_average(model, folder):
    average = EMAModel(models.flux(seed=1).parameters(), decay=0.5)
    for _ in range(3):
        average.step(model.parameters())
    average.store(model.parameters())
    average.copy_to(model.parameters())
    yield denoise(model)
    average.restore(model.parameters())
    yield denoise(model)


@method(models.flux)
def a_skipped_layer_and_another_attention_backend(model, folder):
    apply_layer_skip(model, LayerSkipConfig([0], fqn="transformer_blocks"))
    model.set_attention_backend("_native_math")
    yield denoise(model)
    model.set_attention_backend("native")
    model.reset_attention_backend()
    for block in model.transformer_blocks[:1]:
        block._diffusers_hook.remove_hook("layer_skip_hook")
    yield denoise(model)


@method(models.flux)
def blocks_removed_and_reordered(model, folder):
    del model.transformer_blocks[0]
    model.single_transformer_blocks = nn.ModuleList([*reversed(model.single_transformer_blocks)] * 2)
    yield denoise(model)


@method(models.flux)
def a_forward_replaced_on_the_object(model, folder):
    for module in (model.transformer_blocks[0], model.proj_out, model):
        module.forward = MethodType(type(module).forward, module)
        yield denoise(model)


@method(models.flux)
def torch_hooks_that_read_weights(model, folder):
    layer = model.transformer_blocks[1].attn.to_q
    layer.register_forward_pre_hook(lambda module, args: args[0] + module.bias)
    model.transformer_blocks[0].register_forward_hook(lambda module, args, out: (out[0], out[1] * layer.weight[0]))
    yield denoise(model)
    nn.utils.parametrizations.weight_norm(layer)
    yield denoise(model)
    nn.utils.parametrize.remove_parametrizations(layer, "weight")
    yield denoise(model)


def cache(make_config):
    def use(pipe, folder):
        pipe.transformer.enable_cache(make_config(lambda: pipe.current_timestep))
        yield generate(pipe, num_inference_steps=4)
        pipe.transformer.disable_cache()
        yield generate(pipe)

    return use


CACHES = {
    "first_block_cache": lambda timestep: diffusers.FirstBlockCacheConfig(threshold=10.0),
    "taylor_cache": lambda timestep: diffusers.TaylorSeerCacheConfig(2, 1, taylor_factors_dtype=torch.float32),
    "attention_broadcast": lambda timestep: diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2, current_timestep_callback=timestep
    ),
}
METHODS += [pytest.param(models.flux_pipeline, cache(config), id=name) for name, config in CACHES.items()]


@method(models.t5)
def resized_embeddings(model, folder):
    model.resize_token_embeddings(model.config.vocab_size + 3)
    yield model(torch.tensor([[3, model.config.vocab_size - 1]]))[0]
    model.set_input_embeddings(nn.Embedding(9, WIDTH))
    yield encode(model)


@method(language_model)
def tied_embeddings_and_generation(model, folder):
    model.resize_token_embeddings(60, pad_to_multiple_of=8)
    model.tie_weights()
    yield model.lm_head.weight is model.get_input_embeddings().weight
    model.set_attn_implementation("eager")
    yield model.generate(torch.tensor([[3, 4]]), max_new_tokens=4, do_sample=False)
    model.save_pretrained(folder)
    yield list(type(model).from_pretrained(folder).state_dict().values())


@method(models.clip)
def weights_initialized_again(model, folder):
    model.apply(lambda module: isinstance(module, nn.Linear) and module.reset_parameters())
    yield encode(model)


@method(language_model)
def wrapped_by_peft_and_merged(model, folder):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, use_dora=True)
    config.modules_to_save = ["norm"]
    wrapped = peft.get_peft_model(model, config)
    yield encode(wrapped)
    with wrapped.disable_adapter():
        yield encode(wrapped)
    yield encode(wrapped.merge_and_unload())


def same(left, right):
    if isinstance(left, list | tuple):
        return len(left) == len(right) and all(map(same, left, right))
    return torch.equal(left, right) if isinstance(left, torch.Tensor) else left == right


@pytest.mark.parametrize("level", ["block_level", pytest.param("leaf_level", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(("make", "use"), METHODS)
def test_it_does_what_it_does_to_the_plain_twin(make, use, level, tmp_path):
    def results(twin, name):
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            return list(use(twin, tmp_path / name))

    expected, twin = results(make(), "plain"), make()
    offload = offload_disk.enable_group_offload(
        twin, "cpu", offload_type=level, persistence_threshold=0, offload_to_disk_path=tmp_path / "spill"
    )
    for step, (found, wanted) in enumerate(zip(results(twin, "offloaded"), expected, strict=True)):
        assert same(found, wanted), f"result {step} differs"
    assert offload.stats().bytes_read > 0 and not offload.stats().fallbacks
    offload.close()
