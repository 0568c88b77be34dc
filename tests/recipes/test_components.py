"""What a user puts into a pipeline gives the picture of the same thing done by hand."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from offload_disk.errors import ArgumentError, OffloadWarning
from offload_disk.recipes.schedulers import converted, find_scheduler
from tests.support import models
from tests.support.commands import SHORT, SMALL, args, assert_saved, invoke, pixels, plain, refusal, run, twin
from tests.support.loras import lora_for
from tests.support.models import WIDTH, noise
from tests.support.quantized_files import save_quantized
from tests.support.single_files import original_vae
from tests.support.twins.encoders import encoder
from tests.support.twins.tasks import load_ip_adapter
from tests.support.twins.twin import picture

pytestmark = pytest.mark.usefixtures("workplace")


@pytest.fixture(autouse=True)
def pictures(workplace):
    for seed, name in enumerate("ab"):
        picture(seed).save(f"{name}.png")


def test_a_vae_of_another_class_from_a_folder_or_a_file():
    sizes = {f"{side}_block_out_channels": (8, 8) for side in ("encoder", "decoder")}
    tiny = models.build(diffusers.AutoencoderTiny, num_encoder_blocks=(1, 1), num_decoder_blocks=(1, 1), **sizes)
    tiny.save_pretrained("taesd")
    shutil.copy("taesd/diffusion_pytorch_model.safetensors", "taesd.safetensors")
    run(f"sd {SMALL} --component vae=taesd")
    run(f"sd {SMALL} --component vae=taesd.safetensors --config vae=taesd -o file.png")
    for name in "output.png", "file.png":
        assert_saved(name, pixels(plain("sd", vae=type(tiny).from_pretrained("taesd")))[0])


def test_a_vae_under_its_original_names():
    vae = models.vae(1)
    save_file(original_vae(vae), "ae.safetensors")
    run(f"sd {SMALL} --component vae=ae.safetensors")
    by_hand = diffusers.AutoencoderKL.from_single_file("ae.safetensors", config="sd/vae")
    assert all(torch.equal(weight, vae.state_dict()[name]) for name, weight in by_hand.state_dict().items())
    assert_saved("output.png", pixels(plain("sd", vae=by_hand))[0])


def test_a_lora_of_a_web_ui_on_a_scaled_fp8_denoiser():
    values = save_quantized(models.unet(1).state_dict(), Path("unet.safetensors"), "scale_weight")
    lora = {}
    for name, weight in lora_for(models.unet(), "lora_unet").items():
        layer, side = name.removesuffix(".weight").replace(".", "_").rsplit("_lora_")
        lora |= {f"{layer}.lora_{'down' if side == 'A' else 'up'}.weight": weight, f"{layer}.alpha": torch.tensor(2.0)}
    save_file(lora, "style.safetensors")
    run(f"sd {SMALL} --denoiser unet.safetensors --dtype fp32 --lora style.safetensors:3")
    pipe = plain("sd", unet=diffusers.UNet2DConditionModel.from_single_file(str(values), config="sd/unet"))
    without = pixels(pipe)[0]
    pipe.load_lora_weights("style.safetensors", adapter_name="style")
    pipe.set_adapters("style", 3.0)
    saved = np.asarray(Image.open("output.png"), int)
    assert np.abs(saved - pixels(pipe)[0]).max() <= 1 < np.abs(saved - without).max()


@pytest.mark.exhaustive
def test_components_of_another_pipeline():
    models.sd_pipeline(2, scheduler=diffusers.EulerDiscreteScheduler()).save_pretrained("other")
    run(f"sd {SMALL} --component text_encoder=other --component scheduler=other --component tokenizer=other/tokenizer")
    other = plain("other")
    assert_saved("output.png", pixels(plain("sd", text_encoder=other.text_encoder, scheduler=other.scheduler))[0])


def test_a_component_is_left_out():
    twin("Safety checker").build().save_pretrained("checked")
    shutil.rmtree("checked/safety_checker")
    run(f"checked {SMALL} --component safety_checker=none")
    assert_saved("output.png", pixels(plain("sd"))[0])


@pytest.mark.slow
def test_controlnets_choose_the_class():
    for seed, net in enumerate(twin("Two ControlNets").build().controlnet.nets):
        net.save_pretrained(f"net{seed}")
    nets = [diffusers.ControlNetModel.from_pretrained(f"net{seed}") for seed in range(2)]
    run(f"sd {SMALL} --component controlnet=net0 --component controlnet=net1 --image a.png --image b.png")
    pipe = plain("sd", diffusers.StableDiffusionControlNetPipeline, controlnet=nets)
    assert_saved("output.png", pixels(pipe, image=[picture(), picture(1)])[0])

    file = "net0/diffusion_pytorch_model.safetensors"
    run(f"sd {SMALL} --component controlnet={file} --image a.png {args(control_image='b.png')} -o output.png")
    pipe = plain("sd", diffusers.StableDiffusionControlNetImg2ImgPipeline, controlnet=nets[0])
    assert_saved("output.png", pixels(pipe, image=picture(), control_image=picture(1))[0])


@pytest.mark.exhaustive
def test_a_flux_controlnet_follows_the_image():
    twin("Flux ControlNet").build().controlnet.save_pretrained("net")
    run(f"flux {SMALL} {SHORT} --component controlnet=net --image a.png")
    pipe = plain(
        "flux", diffusers.FluxControlNetPipeline, controlnet=diffusers.FluxControlNetModel.from_pretrained("net")
    )
    assert_saved("output.png", pixels(pipe, control_image=picture())[0])


@pytest.mark.exhaustive
def test_a_single_file_is_the_denoiser_of_a_class_that_loads_none_whole():
    shutil.copy("wan/transformer_2/diffusion_pytorch_model.safetensors", "expert.safetensors")
    run(f"expert.safetensors --config wan {SMALL} {SHORT} --frames 1")
    expert = diffusers.WanTransformer3DModel.from_single_file("expert.safetensors", config="wan/transformer")
    pipe = plain("wan", diffusers.WanPipeline, transformer=expert)
    assert_saved("output.png", pixels(pipe, num_frames=1)[0, 0])


def test_another_scheduler_keeps_the_settings_and_what_the_model_predicts():
    run(f"sd {SMALL} --scheduler EulerAncestralDiscrete")
    pipe = plain("sd")
    pipe.scheduler = diffusers.EulerAncestralDiscreteScheduler.from_config(pipe.scheduler.config)
    assert_saved("output.png", pixels(pipe)[0])

    run(f"wan {SMALL} {SHORT} --frames 1 --scheduler UniPCMultistepScheduler -o output.png")
    flow = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    assert_saved("output.png", pixels(plain("wan", scheduler=flow), num_frames=1)[0, 0])


@pytest.mark.parametrize(
    ("own", "other"),
    [
        (diffusers.DDIMScheduler(), "EDMEuler"),
        (diffusers.EDMDPMSolverMultistepScheduler(), "EulerDiscrete"),
        (diffusers.EulerDiscreteScheduler(prediction_type="v_prediction", timestep_type="continuous"), "DDIM"),
    ],
)
def test_a_scheduler_that_gives_the_noise_level_in_other_terms_is_refused(own, other):
    assert type(converted(own, type(own))) is type(own)
    with pytest.raises(ArgumentError, match="noise level in other terms"):
        converted(own, find_scheduler(other))


def test_a_scheduler_that_the_pipeline_fails_on_is_named():
    error = invoke(f"sd {SMALL} --scheduler RePaint").stderr
    assert "StableDiffusionPipeline failed" in error and "--scheduler" in error


def test_an_ip_adapter_with_its_encoder_beside_it():
    pipe = plain("sd")
    encoder("CLIPVisionModelWithProjection").save_pretrained("ip/image_encoder")
    published = {}
    load_ip_adapter(SimpleNamespace(unet=pipe.unet, load_ip_adapter=lambda state, **_: published.update(state)))
    parts = published.items()
    save_file({f"{part}.{name}": w for part, weights in parts for name, w in weights.items()}, "ip/a.safetensors")
    run(f"sd {SMALL} --ip-adapter ip/a.safetensors:0.5 --image a.png")
    pipe.load_ip_adapter("ip", subfolder="", weight_name="a.safetensors")
    pipe.set_ip_adapter_scale(0.5)
    assert_saved("output.png", pixels(pipe, ip_adapter_image=picture())[0])
    assert "needs --image" in refusal(f"sd {SMALL} --ip-adapter ip/a.safetensors")
    Path("ip/image_encoder").rename("clip")
    assert "--component image_encoder=" in refusal(f"sd {SMALL} --ip-adapter ip/a.safetensors --image a.png")


VECTORS = noise(2, WIDTH)
EMBEDDINGS = {
    "diffusers": ("learned_embeds.safetensors", {"<toy>": VECTORS}, "<toy>"),
    "web UI": ("mytoy.safetensors", {"emb_params": VECTORS}, "mytoy"),
    "web UI pickle": ("mytoy.pt", {"string_to_param": {"*": VECTORS}, "name": "step-500"}, "mytoy"),
}


@pytest.mark.parametrize(("name", "content", "token"), EMBEDDINGS.values(), ids=EMBEDDINGS)
def test_a_textual_inversion(name, content, token):
    (torch.save if name.endswith(".pt") else save_file)(content, name)
    run(f"sd -p 'a {token}' --steps 2 --size 16 --textual-inversion {name}")
    pipe = plain("sd")
    pipe.load_textual_inversion(name, token=token)
    assert_saved("output.png", pixels(pipe, prompt=f"a {token}")[0])


@pytest.mark.exhaustive
def test_a_textual_inversion_for_two_encoders_under_a_token_of_the_users():
    models.sdxl_pipeline().save_pretrained("xl")
    save_file({"clip_l": VECTORS, "clip_g": -VECTORS}, "style.safetensors")
    run("xl -p 'a <s1>' --steps 2 --size 16 --textual-inversion '<s1>=style.safetensors'")
    pipe = plain("xl")
    pipe.load_textual_inversion({"<s1>": VECTORS})
    pipe.load_textual_inversion({"<s1>": -VECTORS}, text_encoder=pipe.text_encoder_2, tokenizer=pipe.tokenizer_2)
    assert_saved("output.png", pixels(pipe, prompt="a <s1>")[0])
    with pytest.warns(OffloadWarning, match="No prompt has the token style"):
        run("xl -p a --steps 1 --size 16 --textual-inversion style.safetensors")


def test_an_adapter_that_diffusers_would_take_for_a_pickle_is_refused():
    save_file({"emb_params": VECTORS}, "toy.sft")
    assert "Rename it to .safetensors" in refusal(f"sd {SMALL} --textual-inversion toy.sft")
