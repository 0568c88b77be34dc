import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import diffusers
import huggingface_hub
import imageio.v3 as imageio
import numpy as np
import pytest
import torch
from diffusers.hooks.layerwise_casting import DEFAULT_SKIP_MODULES_PATTERN
from PIL import Image
from safetensors.torch import save_file

from offload_disk.activations.fakes import FakeTensor
from offload_disk.cli.spellings import parse_named, parse_scaled
from offload_disk.errors import OffloadWarning
from offload_disk.io.profile import Profile, save_profile
from offload_disk.recipes import loading
from tests.support import models
from tests.support.commands import (
    SHORT,
    SMALL,
    STREAMED,
    assert_saved,
    invoke,
    pixels,
    plain,
    refusal,
    run,
    sd3_pipeline,
)
from tests.support.loras import lora_for
from tests.support.single_files import original_sd3, save_gguf, sd3

pytestmark = pytest.mark.usefixtures("workplace")


def save_lora(file, component, layer, width, seed):
    weights = {"lora_A": models.noise(2, width, seed=seed), "lora_B": models.noise(width, 2, seed=seed + 1)}
    save_file({f"{component}.{layer}.{name}.weight": weight for name, weight in weights.items()}, file)


def test_the_image_is_the_plain_pipelines_and_the_summary_follows():
    result = run(f"""sd {SMALL} --negative-prompt fog --guidance 3 --seed 7 --args '{{"eta": 0.5}}' -o new/a.png""")
    keywords = {"negative_prompt": "fog", "guidance_scale": 3, "eta": 0.5}
    assert_saved("new/a.png", pixels(plain("sd"), generator=torch.Generator().manual_seed(7), **keywords)[0])
    assert re.findall(r"^\w+", result.stdout, re.MULTILINE) == [
        "Saved",
        "Time",
        "Disk",
        "Weights",
        "Savings",
        "Memory",
        "Bottleneck",
    ]
    assert "2/2" in result.stderr
    assert os.listdir("new") == ["a.png"]


def test_the_default_budgets_need_no_flag():
    assert invoke(f"sd/model_index.json {SMALL}").exit_code == 0
    assert Image.open("output.png").size == (16, 16)


def test_a_device_budget_on_the_cpu_is_not_ignored_in_silence():
    with pytest.warns(OffloadWarning, match="--max-device-memory is not used"):
        run("ddpm --steps 1 --max-device-memory 4GB")


def test_a_negative_prompt_that_has_no_effect_is_not_ignored_in_silence():
    with pytest.warns(OffloadWarning, match="ignores --negative-prompt"):
        run(f"flux {SMALL} {SHORT} --negative-prompt fog")


def test_a_guidance_scale_that_has_no_effect_is_not_ignored_in_silence():
    models.flux_pipeline(transformer=models.flux(guidance_embeds=False)).save_pretrained("schnell")
    run(f"schnell {SMALL} {SHORT} --guidance 0,3.5")  # the second is the default, which --like passes
    with pytest.warns(OffloadWarning, match="--guidance has no effect"):
        run(f"schnell {SMALL} {SHORT} --guidance 2,5")


def test_too_few_steps_for_the_strength_are_named():
    Image.new("RGB", (16, 16)).save("start.png")
    assert "leaves no whole step of --steps 1" in invoke("sd -p a --steps 1 --image start.png").stderr


def test_an_unconditional_batch_is_saved_one_by_one_or_as_a_grid():
    expected = pixels(plain("ddpm"), batch_size=3)
    run("ddpm --steps 2 --count 3")
    run("ddpm --steps 2 --count 3 --grid -o grid.png")
    for number, image in enumerate(expected, 1):
        assert_saved(f"output-{number}.png", image)
    assert_saved("grid.png", np.vstack([np.hstack(expected[:2]), np.hstack([expected[2], 0 * expected[2]])]))


def test_an_input_image_selects_the_image_to_image_class():
    start = Image.effect_mandelbrot((24, 24), (-2, -1, 1, 1), 20).convert("RGB")
    start.save("start.png")
    run("sd -p 'a lighthouse' --steps 3 --size 16 --image start.png")
    pipe = plain("sd", diffusers.StableDiffusionImg2ImgPipeline)
    assert_saved("output.png", pixels(pipe, image=start.resize((16, 16), Image.LANCZOS), num_inference_steps=3)[0])


def test_images_in_the_json_are_read_for_another_class():
    start, mask = Image.new("RGB", (16, 16), "teal"), Image.linear_gradient("L").resize((16, 16))
    start.save("start.png"), mask.save("mask.png")
    others = json.dumps({"mask_image": "mask.png"})
    run(f"sd {SMALL} --pipeline StableDiffusionInpaintPipeline --image start.png --args '{others}'")
    pipe = plain("sd", diffusers.StableDiffusionInpaintPipeline)
    assert_saved("output.png", pixels(pipe, image=start, mask_image=mask)[0])


@pytest.mark.slow
def test_a_video_with_its_vae_in_fp32_and_a_lora_on_the_second_expert():
    save_lora("low.safetensors", "transformer", "blocks.1.attn1.to_out.0", 24, seed=1)
    line = f"wan {SMALL} {SHORT} --frames 5 --fps 8 --dtype bf16 --dtype vae=fp32 --lora transformer_2=low.safetensors"
    run(f"{line} -o clip.mp4")
    run(f"{line} --frames 1 --steps 3 -o still.png")
    assert imageio.imread("clip.mp4").shape == (5, 16, 16, 3)
    assert imageio.immeta("clip.mp4")["fps"] == 8
    pipe = plain("wan", dtype={"default": torch.bfloat16, "vae": torch.float32})
    without_lora = pixels(pipe, num_frames=1, num_inference_steps=3)[0, 0]
    pipe.load_lora_weights("low.safetensors", load_into_transformer_2=True)
    assert_saved("still.png", pixels(pipe, num_frames=1, num_inference_steps=3)[0, 0])
    assert not np.array_equal(np.asarray(Image.open("still.png")), without_lora)


@pytest.mark.parametrize("suffix", [".gif", pytest.param(".webm", marks=pytest.mark.exhaustive)])
def test_the_suffix_chooses_the_format_of_a_video(suffix):
    run(f"wan {SMALL} {SHORT} --frames 5 --count 2 --grid -o clip{suffix}")
    assert imageio.imread(f"clip{suffix}").shape == (5, 16, 32, 3)


def test_loras_with_scales_and_fp8_storage(tmp_path):
    save_lora("a.safetensors", "transformer", "transformer_blocks.0.attn.to_q", 32, seed=1)
    save_lora("b.safetensors", "transformer", "single_transformer_blocks.1.attn.to_v", 32, seed=3)
    run(f"flux {SMALL} {SHORT} --lora a.safetensors:0.5 --lora b.safetensors --fp8 --offload-to-disk-path spill")
    assert len(list(tmp_path.glob("spill/*.safetensors"))) == 1
    pipe = plain("flux")
    for name in "ab":
        pipe.load_lora_weights(f"{name}.safetensors", adapter_name=name)
    pipe.set_adapters(["a", "b"], [0.5, 1.0])
    skipped = (*DEFAULT_SKIP_MODULES_PATTERN, *pipe.transformer._skip_layerwise_casting_patterns, "lora_")
    pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, skip_modules_pattern=skipped)
    assert_saved("output.png", pixels(pipe)[0])


def test_a_lora_that_matches_nothing_is_an_error():
    save_lora("other.safetensors", "unet", "down_blocks.0.to_q", 32, seed=1)
    result = invoke(f"flux {SMALL} --lora other.safetensors")
    assert result.exit_code == 1
    assert "error: The LoRA other.safetensors is for another model" in result.stderr
    assert result.stderr.endswith("The file seems to be for Stable Diffusion.\n")


def test_a_lora_of_which_only_a_part_fits_is_not_taken_in_silence():
    pipe = plain("flux")
    encoder = lora_for(pipe.text_encoder, "text_encoder")
    save_file(encoder | lora_for(models.unet(), "unet"), "sd.safetensors")
    assert "is for another model" in invoke(f"flux {SMALL} {SHORT} --lora sd.safetensors").stderr
    save_file(
        lora_for(pipe.transformer, "transformer") | lora_for(pipe.text_encoder, "text_encoder_3"), "t5.safetensors"
    )
    with pytest.warns(OffloadWarning, match="text_encoder_3 weights of the LoRA t5.safetensors are not used"):
        run(f"flux {SMALL} {SHORT} --lora t5.safetensors")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.safetensors:-0,5", ("a.safetensors", -0.5, None)),
        ("unet=a.safetensors:2", ("a.safetensors", 2, "unet")),
        ("epoch=3.safetensors:2", ("epoch=3.safetensors", 2, None)),
        ("owner/style:0.8", ("owner/style", 0.8, None)),
        ("https://huggingface.co/owner/style", ("https://huggingface.co/owner/style", 1, None)),
        ("a.safetensors:0.5,1", ("a.safetensors", 0.5, 1, None)),
    ],
)
@pytest.mark.filterwarnings("ignore:.* has the one scale")
def test_the_spellings_of_a_lora(text, expected, tmp_path):
    (tmp_path / "a.safetensors").touch(), (tmp_path / "epoch=3.safetensors").touch()
    source, scales = parse_scaled(text, "--lora")
    component, source = parse_named(source)
    assert (source, *scales, component) == expected


def test_a_gguf_denoiser_is_read_in_place(tmp_path):
    save_gguf(models.flux(5), "q8.gguf")
    run(f"flux {SMALL} {SHORT} --denoiser q8.gguf --offload-to-disk-path spill")
    quantization = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
    transformer = diffusers.FluxTransformer2DModel.from_single_file(
        "q8.gguf", config="flux/transformer", quantization_config=quantization
    )
    assert_saved("output.png", pixels(plain("flux", transformer=transformer))[0])
    assert not list((tmp_path / "spill").glob("*.safetensors"))


def test_a_single_file_checkpoint():
    pipe = sd3_pipeline(sd3())
    pipe.save_pretrained("sd3")
    weights = original_sd3(sd3(1))
    save_file(weights, "part.safetensors")
    for prefix, encoder in ("clip_l", pipe.text_encoder), ("t5xxl", pipe.text_encoder_3):
        weights |= {f"text_encoders.{prefix}.transformer.{k}": v.clone() for k, v in encoder.state_dict().items()}
    save_file(weights, "whole.safetensors")
    run(f"whole.safetensors --config sd3 {SMALL} {SHORT}")
    expected = diffusers.StableDiffusion3Pipeline.from_single_file("whole.safetensors", config="sd3")
    expected.text_encoder_3.eval()
    assert_saved("output.png", pixels(expected)[0])
    assert "use `run sd3 --denoiser part.safetensors`" in invoke(f"part.safetensors --config sd3 {SMALL}").stderr


def test_a_variant_runs_in_its_own_dtype_and_spills_only_when_staged(tmp_path):
    shutil.copytree("sd", "both")
    models.sd_pipeline(1).to(torch.bfloat16).save_pretrained("both", variant="bf16")
    run(f"both {SMALL} --variant bf16 --offload-to-disk-path spill")
    assert_saved("output.png", pixels(plain("both", variant="bf16", dtype=torch.bfloat16))[0])
    assert not list((tmp_path / "spill").glob("*.safetensors"))
    run(f"both {SMALL} --variant bf16 --offload-to-disk-path spill --stage-checkpoint -o staged.png")
    assert list((tmp_path / "spill").glob("*.safetensors"))
    assert_saved("staged.png", np.asarray(Image.open("output.png")))


def test_the_trace_has_events(tmp_path):
    run("ddpm --steps 2 --trace traces/run.json --offload-type leaf_level --io-backend threads")
    assert json.loads((tmp_path / "traces/run.json").read_text())["traceEvents"]


def tiled_pixels():
    pipe = plain("sd")
    pipe.vae.enable_tiling()
    return pixels(pipe, height=32, width=32)[0]


def test_vae_tiling():
    run(f"sd {SMALL} --size 32 --vae-tiling")
    assert_saved("output.png", tiled_pixels())


@pytest.fixture
def little_memory(monkeypatch):
    """The decoder cannot allocate in its first `failures` real calls. Returns that number, and the UNet's calls."""
    state = {"failures": 1, "steps": 0}
    decode, denoise = diffusers.models.autoencoders.vae.Decoder.forward, diffusers.UNet2DConditionModel.forward

    def limited(self, latents, *args):
        if state["failures"] and type(latents) is not FakeTensor and not latents.is_meta:
            state["failures"] -= 1
            torch.empty(2**60, dtype=torch.uint8)
        return decode(self, latents, *args)

    def counted(self, *args, **kwargs):
        state["steps"] += not self.conv_in.weight.is_meta and type(self.conv_in.weight) is not FakeTensor
        return denoise(self, *args, **kwargs)

    monkeypatch.setattr(diffusers.models.autoencoders.vae.Decoder, "forward", limited)
    monkeypatch.setattr(diffusers.UNet2DConditionModel, "forward", counted)
    return state


def test_a_decode_that_runs_out_of_memory_is_tried_again_in_strips(little_memory):
    with pytest.warns(OffloadWarning, match="vae ran out of memory, so such calls are now computed in smaller"):
        run(f"sd {SMALL} --size 32")
    assert little_memory["steps"] == 2
    expected = pixels(plain("sd"), height=32, width=32)[0]
    np.testing.assert_allclose(np.asarray(Image.open("output.png"), int), expected, rtol=0, atol=1)


@pytest.mark.filterwarnings("ignore:vae ran out")
def test_running_out_of_memory_in_strips_too_is_one_line(little_memory):
    little_memory["failures"] = 1000
    result = invoke(f"sd {SMALL} --device cpu")
    assert result.exit_code == 1
    assert result.stderr.splitlines()[-1].startswith("error: The generation ran out of memory.")


@pytest.mark.slow
def test_a_rerun_makes_only_the_outputs_that_are_missing_or_would_differ(tmp_path):
    (tmp_path / "prompts.txt").write_text("a lighthouse\n\n../thé sea/?\n", "utf-8")
    line = "sd --prompts prompts.txt --steps 2 --size 16"
    run(line)
    first, second = sorted((tmp_path / "outputs").iterdir())
    assert re.fullmatch(r"0002-the-sea-\w{8}\.png", second.name)
    assert_saved(first, pixels(plain("sd"))[0])
    assert_saved(second, pixels(plain("sd"), prompt="../thé sea/?")[0])

    assert run(line).stdout == "2 of 2 prompts are finished already.\n"
    content = second.read_bytes()
    second.unlink()
    assert run(line).stdout.count("Saved") == 1
    assert second.read_bytes() == content
    assert run(f"{line} --seed 1").stdout.count("Saved") == 2


def test_a_rerun_goes_by_the_weights_and_not_by_their_names(tmp_path):
    (tmp_path / "prompts.txt").write_text("a lighthouse\n")
    flags = f"--prompts prompts.txt --steps 1 --size 16 {SHORT} --lora mine.safetensors"
    for seed in range(2):
        save_file(lora_for(models.flux(), "transformer", seed), "mine.safetensors")
        assert run(f"flux {flags}").stdout.count("Saved") == 1
    assert run(f"./flux/ {flags}").stdout == "1 of 1 prompts are finished already.\n"


@pytest.mark.parametrize("flag", ["--fp8", "--stage-checkpoint", "--compress --dtype bf16"])
@pytest.mark.slow
def test_a_lora_does_not_make_another_copy_of_the_base_weights(tmp_path, flag):
    save_file(lora_for(models.flux(), "transformer"), "mine.safetensors")
    line = f"flux {SMALL} {SHORT} {flag} --offload-to-disk-path spill"
    run(line)
    spilled = set(tmp_path.glob("spill/*.safetensors"))
    run(f"{line} --lora mine.safetensors")
    assert spilled and set(tmp_path.glob("spill/*.safetensors")) == spilled


def test_a_run_without_a_spill_folder_uses_the_tuning_profile():
    save_profile("ddpm", Profile("threads", {}, 1e9, 1e9))
    assert "with threads" in run("ddpm --steps 1").stdout


def test_ctrl_c_while_saving_leaves_no_file_that_looks_finished(monkeypatch):
    def interrupted(self, file, **options):
        file.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(Image.Image, "save", interrupted)
    result = invoke("ddpm --steps 1 -o out/a.png")
    assert (result.exit_code, result.stderr.splitlines()[-1]) == (130, "error: interrupted")
    assert os.listdir("out") == []


@pytest.mark.slow
def test_two_ranks_write_the_files_of_one_process_and_each_spill_once(tmp_path, request):
    (tmp_path / "prompts.txt").write_text("a lighthouse\nthe sea\na boat\n")
    line = "sd --prompts prompts.txt --steps 2 --size 16 --dtype bf16"
    launcher = "torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = f"-m {launcher} --local-addr 127.0.0.1 -m offload_disk run {STREAMED} {line}"
    command += " -o two --offload-to-disk-path spill --trace trace.json"
    environment = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
        "PYTHONPATH": str(request.config.rootpath),
    }
    ranks = subprocess.run(
        [sys.executable, *shlex.split(command)], env=os.environ | environment, capture_output=True, text=True
    )
    assert ranks.returncode == 0, ranks.stderr
    assert ranks.stdout.count("Saved") == 3
    assert re.findall(r"Rank \d", ranks.stdout) == ["Rank 0", "Rank 1"]
    assert len(list(tmp_path.glob("trace-rank?.json"))) == 2
    assert len(list(tmp_path.glob("spill/*.safetensors"))) == 3

    run(f"{line} -o one")
    one, two = ({file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("one", "two"))
    assert one == two


MISTAKES = {
    "": "Missing argument",
    "nowhere -p a": "'nowhere' is no file or folder",
    "models/missing.safetensors -p a": "is no file or folder",
    "sd/missing -p a": "is no file or folder",
    "owner/missing -p a": "the hub cannot be reached",
    "~no-such-user/sd -p a": "is no file or folder",
    "sd/unet/diffusion_pytorch_model.safetensors -p a": "see --config",
    "sd/unet -p a": "has no model_index.json",
    "bad.safetensors -p a": "bad.safetensors",
    "sd": "needs --prompt or --prompts",
    "ddpm -p a": "takes no prompt",
    "sd -p a --prompts file": "either --prompt or --prompts",
    "sd --prompts missing.txt": "Cannot read the prompts in missing.txt",
    "sd --prompts file -o a.png": "name a folder",
    "sd -p a --stpes 2": "--steps",
    "sd -p a --steps 0": "--steps",
    "sd -p a --size wide": "WIDTHxHEIGHT",
    "sd -p a --size 17": "divisible by 8",
    "wan -p a --size 17": "divisible by 16",
    "sd -p a --seed -1": "--seed must be from 0",
    "sd -p a --frames 5": "takes no --frames",
    "sd -p a --fps 5": "makes still images",
    "ddpm --size 8": "takes no --size",
    "ddpm --guidance 2": "takes no --guidance",
    "ddpm --vae-tiling": "no VAE that decodes in tiles",
    "sd -p a --args {eta}": "not JSON",
    "sd -p a --args [1]": "must name each argument",
    """sd -p a --args '{"guidance_scal": 1}'""": "Did you mean 'guidance_scale'?",
    """sd -p a --args '{"eta": "0.5"}'""": "not the text '0.5'",
    """sd -p a --args '{"generator": 1}'""": "Use --seed",
    """sd -p a --steps 2 --args '{"num_inference_steps": 3}'""": "so does a flag",
    """sd -p a --args '{"num_images_per_prompt": 1.5}'""": "a whole number from 1 up, not 1.5",
    "sd -p a --image file": "Cannot read the image file",
    "sd -p a --dtype int8": "use bf16, fp16 or fp32",
    "sd -p a --dtype vea=fp32": "no model 'vea'. Did you mean 'vae'?",
    "sd -p a --dtype scheduler=fp32": "no model 'scheduler'",
    "sd -p a --guidance nan": "give a number",
    "sd -p a --pipeline FluxPipeline": "needs text_encoder_2, tokenizer_2, transformer",
    "sd -p a --device cpu --max-host-memory 1kB": "the least that can work",
    "half -p a": "Use --variant fp16",
    "sd -p a --exclude-modules vae,unte": "Did you mean 'unet'?",
    "sd -p a --variant fp16": "fp16",
    "sd -p a --config flux": "--config is for a single-file",
    "sd -p a --pipeline FluxPipline": "Did you mean 'FluxPipeline'?",
    "sd -p a --pipeline AudioLDM2Pipeline": "needs language_model",
    "sd -p a -p b -o a.png": "name a folder, or add --grid",
    "sd -p a --seed 1,two": "give a whole number",
    "sd -p a --video file": "takes no --video",
    "wan -p a --pipeline WanVideoToVideoPipeline --video file": "Cannot read the video file",
    "sd -p a --component vae": "write NAME=SOURCE",
    "sd -p a --component vea=sd/vae": "Did you mean 'vae'?",
    "sd -p a --component vae=sd --component vae=flux": "vae is given twice",
    "sd -p a --component tokenizer=bad.safetensors": "comes from a folder",
    "sd -p a --config vae=sd": "no single file is given for 'vae'",
    "sd -p a --scheduler eulr": "Did you mean 'euler'",
    "sd -p a --scheduler FlowMatchEulerDiscreteScheduler": "trained for diffusion",
    "flux -p a --scheduler DDIM": "trained for flow matching",
    "ddpm --ip-adapter bad.safetensors": "takes no --ip-adapter",
    "sd -p a --textual-inversion bad.safetensors": "Cannot read the textual inversion",
    "sd -p a --lora missing.safetensors": "is no file or folder",
    "sd -p a --lora bad.safetensors": "Cannot read the LoRA",
    "sd -p a --lora bad.safetensors:much": "must be a number",
    "sd -p a --lora vae=bad.safetensors": "takes a LoRA is called 'vae'",
    "ddpm --lora bad.safetensors": "takes no --lora",
    "flux -p a --denoiser sd": "name one file",
    "flux -p a --denoiser q8.gguf --fp8": "quantized already",
    "sd -p a -o clip.mp4": "the result is an image",
    "wan -p a -o still.png": "the result is a video",
    "sd -p a -o file/a.png": "Cannot write in file",
    "sd -p a --trace sd": "name a file",
    "sd -p a --offload-to-disk-path file/spill": "as the spill folder",
    "sd -p a --max-host-memory 8": "--max-host-memory='8' has no unit",
    "sd -p a --offload-type block": "block_level",
    "sd -p a --io-backend uring": "threads",
    "sd -p a --device gpu": "--device must be a device",
}


@pytest.mark.parametrize(("line", "message"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_gets_one_line_before_any_weight_is_loaded(line, message, tmp_path, monkeypatch):
    for name in ("file", "bad.safetensors", "q8.gguf"):
        (tmp_path / name).write_text("a few words")
    monkeypatch.setattr(loading, "load", lambda *_: pytest.fail("the weights were loaded"))
    assert message in refusal(line)


def test_a_world_size_that_is_no_number_gets_one_line(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "many")
    assert re.fullmatch(r"error: WORLD_SIZE is set.*\n", invoke("ddpm").output)


@pytest.mark.hub
@pytest.mark.slow
def test_a_model_on_the_hub(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    run("google/ddpm-cifar10-32 --revision main --steps 2 --max-host-memory 48MB")
    assert_saved("output.png", pixels(plain("google/ddpm-cifar10-32"))[0])
