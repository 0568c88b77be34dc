"""Each how-to page runs from top to bottom, on tiny models that lie under the names which the page uses."""

import re
import shlex
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import diffusers
import huggingface_hub
import pytest
from safetensors.torch import save_file

import offload_disk
from tests.support import models
from tests.support.commands import SHORT, STREAMED, args, invoke, run, sd3_pipeline, twin
from tests.support.loras import lora_for
from tests.support.media import ffmpeg, sound_of
from tests.support.quantized_files import save_quantized
from tests.support.serving import serving
from tests.support.single_files import original_sd3, original_vae, save_t5_gguf, sd3
from tests.support.twins.encoders import encoder
from tests.support.twins.tasks import load_ip_adapter
from tests.support.twins.twin import picture

PAGES = sorted((Path(__file__).parent.parent / "docs/how-to").glob("[a-z]*.md"))
FLUX, SD = "black-forest-labs/FLUX.1-dev", "stable-diffusion-v1-5/stable-diffusion-v1-5"
SDXL = "stabilityai/stable-diffusion-xl-base-1.0"
SD3_FILE = "models/checkpoints/sd3_medium_incl_clips_t5xxlfp8.safetensors"


def flux(cls=diffusers.FluxPipeline, **config):
    transformer = models.flux(guidance_embeds=True, num_layers=1, num_single_layers=1, **config)
    return models.flux_pipeline(
        cls=cls, transformer=transformer, text_encoder_2=models.t5(feed_forward_proj="gated-gelu")
    )


def saved(build):
    return lambda path: build().save_pretrained(path)


def save_whole_sd3(path):
    pipe = sd3_pipeline(sd3())
    weights = original_sd3(pipe.transformer)
    for prefix, model in ("clip_l", pipe.text_encoder), ("t5xxl", pipe.text_encoder_3):
        weights |= {f"text_encoders.{prefix}.transformer.{name}": w for name, w in model.state_dict().items()}
    save_quantized(weights, path, "fp8")


def save_ip_adapter(path):
    encoder("CLIPVisionModelWithProjection").save_pretrained(path.parent / "image_encoder")
    parts = {}
    load_ip_adapter(SimpleNamespace(unet=models.unet(), load_ip_adapter=lambda state, **_: parts.update(state)))
    save_file({f"{part}.{name}": w for part, weights in parts.items() for name, w in weights.items()}, path)


def scaled(build):
    return lambda path: save_quantized(build().state_dict(), path, "scale_weight")


# How to make each model or file that a page names.
MAKERS = {
    FLUX: saved(flux),
    SD: saved(models.sd_pipeline),
    "black-forest-labs/FLUX.1-Fill-dev": saved(
        lambda: flux(diffusers.FluxFillPipeline, in_channels=48, out_channels=16)
    ),
    "black-forest-labs/FLUX.2-klein-4B": saved(twin("Flux 2 Klein").build),
    "InstantX/FLUX.1-dev-Controlnet-Canny": saved(lambda: twin("Flux ControlNet").build().controlnet),
    "lllyasviel/control_v11p_sd15_canny": saved(lambda: twin("ControlNet").build().controlnet),
    "lllyasviel/control_v11f1p_sd15_depth": saved(lambda: twin("ControlNet").build().controlnet),
    "h94/IP-Adapter/models/ip-adapter_sd15.safetensors": save_ip_adapter,
    "Qwen/Qwen-Image": saved(twin("Qwen-Image").build),
    "lightx2v/Qwen-Image-Lightning/Qwen-Image-Lightning-4steps-V1.0.safetensors": lambda path: save_file(
        lora_for(twin("Qwen-Image").build().transformer, "transformer"), path
    ),
    **dict.fromkeys(
        ["high_noise_model.safetensors", "low_noise_model.safetensors"],
        lambda path: save_file(lora_for(models.wan(), "transformer"), path),
    ),
    SDXL: lambda path: models.sdxl_pipeline().save_pretrained(path, variant="fp16"),
    "ByteDance/SDXL-Lightning/sdxl_lightning_4step_lora.safetensors": lambda path: save_file(
        lora_for(models.sdxl_pipeline().unet, "unet"), path
    ),
    "Lightricks/LTX-2": saved(twin("LTX-2").build),
    "Wan-AI/Wan2.1-T2V-14B-Diffusers": saved(models.wan_pipeline),
    "Wan-AI/Wan2.2-T2V-A14B-Diffusers": saved(twin("Wan with two experts").build),
    "stabilityai/stable-audio-open-1.0": saved(twin("Stable Audio").build),
    "stabilityai/stable-diffusion-3-medium-diffusers": saved(lambda: sd3_pipeline(sd3())),
    SD3_FILE: save_whole_sd3,
    "models/diffusion_models/flux1-dev-fp8-scaled.safetensors": scaled(lambda: flux().transformer),
    "models/diffusion_models/wan2.2_high_noise_fp8_scaled.safetensors": scaled(models.wan),
    "models/diffusion_models/wan2.2_low_noise_fp8_scaled.safetensors": scaled(lambda: models.wan(1)),
    "models/text_encoders/clip_l.safetensors": lambda path: save_file(models.clip().state_dict(), path),
    "models/text_encoders/t5xxl-Q8_0.gguf": lambda path: save_t5_gguf(flux().text_encoder_2, path),
    "models/vae/ae.safetensors": lambda path: save_file(original_vae(models.vae()), path),
    "watercolor.safetensors": lambda path: save_file(lora_for(flux().transformer, "transformer"), path),
    "models/loras/watercolor.safetensors": lambda path: save_file(lora_for(flux().transformer, "transformer"), path),
    "models/loras/detail_low_noise.safetensors": lambda path: save_file(lora_for(models.wan(), "transformer"), path),
    **dict.fromkeys(
        ["street.png", "door.png", "fox.png", "edges.png", "depth.png"],
        lambda path: picture(len(path.name)).resize((64, 64)).save(path),
    ),
    "sea.mp4": lambda path: ffmpeg(f"-f lavfi -i testsrc=16x16:r=10:d=0.9 -f lavfi -i sine=440:d=0.9 {path}"),
    "prompts.txt": lambda path: path.write_text("a fox\nan owl\na hare\n"),
}

# A later flag wins, so these are put at the end of a line. They go by the start of the model's name.
TINY = {
    "black-forest-labs/FLUX.1": f"--size 16 {SHORT}",
    "black-forest-labs/FLUX.2": f"--size 16 {SHORT} {args(text_encoder_out_layers=[1, 2])}",
    "Lightricks": f"--size 32 --frames 5 --max-host-memory 150kB {SHORT} {args(spatio_temporal_guidance_blocks=[1])}",
    "Wan-AI": f"--size 16 --frames 5 {SHORT}",
    "stabilityai/stable-audio": args(audio_end_in_s=None),
    SD: "--size 16",
    SDXL: "--size 16",
    "Qwen": f"--size 16 {SHORT}",
    SD3_FILE: f"--size 16 {SHORT}",
}
TINY_IN_PYTHON = {
    r"\b(512|1024)\b": "16",
    "1024x1024": "16x16",
    r"num_inference_steps=\d+": "num_inference_steps=2, max_sequence_length=16",
    r"range\(\d{3,}\)": "range(2)",
    r'max_device_memory="\w+", max_host_memory="\w+"': 'max_host_memory="150kB", persistence_threshold=0',
    '"cuda"': '"cpu"',
}


def run_command(line, servers):
    """Returns the address of a server that it has started."""
    program, command, *words = shlex.split(line.replace("/nvme/", ""))
    assert program == "offload-disk"
    line = shlex.join(words)
    tiny = next((flags for start, flags in TINY.items() if words and words[0].startswith(start)), "")
    if command == "serve":
        return servers.enter_context(serving(f"{line} --steps 2 {tiny}")).url
    if command == "run":
        saved = re.findall(r"Saved (.*)", run(f"{line} {STREAMED} --max-device-memory auto --steps 2 {tiny}").stdout)
        assert saved and all(Path(file).stat().st_size for file in saved)
    else:
        quick = {"plan": "--disk-speed 1GB/s", "tune": "--seconds 1 --size 4MiB"}.get(command, "")
        result = invoke(f"{line} {quick}", command)
        assert result.exit_code == 0, result.output


def run_python(code, names):
    for pattern, replacement in TINY_IN_PYTHON.items():
        code = re.sub(pattern, replacement, code)
    exec(code, names)


def videos_have_sound(names):
    assert all(sound_of(file, 48000).std() > 0 for file in ("waves.mp4", "fox.mp4", "watercolor.mp4"))


def the_lora_has_learned(names):
    assert all(weight.any() for name, weight in names["model"].named_parameters() if "lora_B" in name)


def the_server_has_saved_its_answer(names):
    assert Path("fox.png").read_bytes() == Path("outputs/output.png").read_bytes()


CHECKS = {
    "video": videos_have_sound,
    "server": the_server_has_saved_its_answer,
    "train-a-lora": the_lora_has_learned,
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
@pytest.mark.slow
def test_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    Path(".cache/huggingface").mkdir(parents=True)
    samples = re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL)
    for name in MAKERS.keys() & re.findall(r"[\w./-]+", "".join(code for _, code in samples)):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        MAKERS[name](Path(name))
    assert samples
    names, url = {}, ""
    with ExitStack() as servers:
        for language, code in samples:
            if language == "python":
                run_python(code.replace("http://127.0.0.1:8000", url), names)
            for line in code.replace("\\\n", "").splitlines() if language == "sh" else ():
                url = run_command(line, servers) or url
    if "pipe" in names:
        assert offload_disk.offload_of(names["pipe"]).stats().bytes_read > 0
    if page.stem in CHECKS:
        CHECKS[page.stem](names)
