"""Images, videos and sound go in as files and come out as files."""

from pathlib import Path
from types import SimpleNamespace

import diffusers
import imageio.v3 as imageio
import numpy as np
import pytest
import torch
from PIL import Image

from offload_disk.cli.options import GenerationFlags, ModelFlags, OutputFlags
from offload_disk.cli.request import read_request
from offload_disk.errors import ArgumentError
from offload_disk.generation import file_arguments
from offload_disk.generation.arguments import Calls
from offload_disk.generation.file_arguments import Inputs
from offload_disk.generation.media import Clip
from offload_disk.generation.sizes import size_for_inputs
from offload_disk.generation.sounds import Sound
from offload_disk.generation.writing import write
from offload_disk.recipes.interfaces import Input, classic_interface
from offload_disk.recipes.recipe import resolve
from tests.support import models
from tests.support.commands import (
    SHORT,
    SMALL,
    args,
    assert_saved,
    invoke,
    pixels,
    plain,
    refusal,
    run,
    saved_twin,
    twin,
)
from tests.support.media import ffmpeg, sound_of
from tests.support.twins.twin import picture

pytestmark = pytest.mark.usefixtures("workplace")


@pytest.fixture(autouse=True)
def pictures(workplace):
    for seed, name in enumerate("ab"):
        picture(seed).save(f"{name}.png")


@pytest.mark.parametrize("mask", ["--mask b.png", args(strength=1.0, mask_image="b.png")])
def test_a_mask_chooses_the_inpainting_class(mask):
    run(f"sd {SMALL} --image a.png {mask}")
    pipe = plain("sd", diffusers.StableDiffusionInpaintPipeline)
    assert_saved("output.png", pixels(pipe, image=picture(), mask_image=picture(1))[0])
    assert "needs --image" in refusal(f"sd {SMALL} --mask b.png")


@pytest.mark.exhaustive
def test_several_images_are_the_references_of_an_editing_model():
    pipe = saved_twin("Flux 2 Klein", "klein")
    references = [picture(seed).resize((64, 64)) for seed in range(2)]
    for name, image in zip("ab", references, strict=True):
        image.save(f"{name}.png")
    layers = {"text_encoder_out_layers": [1, 2]}
    run(f"klein {SMALL} {SHORT} {args(**layers)} --image a.png --image b.png")
    assert_saved("output.png", pixels(pipe, image=references, **layers)[0])


def test_a_start_image_takes_the_size_also_where_the_pipeline_would_not_resize_it():
    saved_twin("Z-Image", "z")
    run(f"z {SMALL} {SHORT} --size 32 --image a.png --max-host-memory 1.2MB")
    pipe = plain("z", diffusers.ZImageImg2ImgPipeline)
    assert_saved("output.png", pixels(pipe, image=picture().resize((32, 32), Image.LANCZOS), height=32, width=32)[0])


def test_guidance_sets_the_scale_that_guides_qwen_image():
    pipe = saved_twin("Qwen-Image", "qwen")
    whole = {"max_sequence_length": 512}  # the prompt comes after a long template
    run(f"qwen {SMALL} {args(**whole)} --guidance 6")
    assert_saved("output.png", pixels(pipe, true_cfg_scale=6, negative_prompt=" ", **whole)[0])
    assert not np.array_equal(Image.open("output.png"), pixels(pipe, **whole)[0])
    run(f"qwen {SMALL} {args(**whole)} -o output.png")
    assert_saved("output.png", pixels(pipe, true_cfg_scale=4, negative_prompt=" ", **whole)[0])
    assert "CFG scale: 4," in Image.open("output.png").info["parameters"]


@pytest.mark.exhaustive
def test_a_still_mask_serves_every_frame_of_a_video():
    pipe = saved_twin("Wan VACE", "vace")
    frames = [picture(seed) for seed in range(5)]
    frames[0].save("in.webp", save_all=True, append_images=frames[1:], lossless=True)
    run(f"vace {SMALL} {SHORT} --frames 5 --video in.webp --mask a.png --image b.png -o out.gif")
    expected = pixels(pipe, video=frames, mask=[picture()] * 5, reference_images=[picture(1)])[0]
    assert np.array_equal(imageio.imread("out.gif"), expected)


def test_weights_that_take_no_image_are_named_as_the_likely_cause():
    result = invoke(f"wan {SMALL} {SHORT} --frames 5 --image a.png")
    assert result.exit_code == 1 and "is a WanPipeline, whose weights may not take an image" in result.stderr


def test_an_input_is_overwritten_only_if_it_is_named_as_the_output():
    picture().save("output.png")
    run(f"sd {SMALL} --image ./output.png")
    picture().save("b-1.png")
    assert "would overwrite the input b-1.png" in refusal(f"sd {SMALL} --image b-1.png --count 2 -o b.png")
    assert_saved("output.png", picture())
    run(f"sd {SMALL} --image output.png -o output.png")


@pytest.mark.slow
def test_a_video_is_repainted_and_keeps_its_rate_and_its_sound():
    models.wan_pipeline().save_pretrained("wan21")
    ffmpeg("-f lavfi -i testsrc=16x16:r=10:d=0.9 -f lavfi -i sine=440:r=8000:d=0.9 -c:v png -c:a flac file:in:1.mkv")
    line = f"wan21 {SMALL} {SHORT} --video in:1.mkv --frames 5"
    run(f"{line} -o out:1.mp4")
    with pytest.warns(UserWarning, match="has lost its sound"):
        run(f"{line} -o out.gif")
    with pytest.warns(UserWarning, match="is left out: the result has 24 frames per second, not 10"):
        run(f"{line} --fps 24")
    ffmpeg("-i file:in:1.mkv -frames:v 5 frame%d.png")
    pipe = plain("wan21", diffusers.WanVideoToVideoPipeline)
    expected = pixels(pipe, video=[Image.open(f"frame{number}.png") for number in range(1, 6)])[0]
    assert np.array_equal(imageio.imread("out.gif"), expected)  # 256 pixels fit a palette
    Path("out:1.mp4").rename("out.mp4")
    assert imageio.immeta("out.mp4", plugin="FFMPEG")["fps"] == 10
    assert np.corrcoef(sound_of("out.mp4", 8000)[0, :4000], sound_of("file:in:1.mkv", 8000)[0, :4000])[0, 1] > 0.95


@pytest.mark.parametrize(
    ("name", "suffix", "others"),
    [
        ("Stable Audio", ".wav", {}),
        ("AudioLDM 2", ".flac", {"audio_length_in_s": 0.004, "max_new_tokens": 2}),
        pytest.param("LongCat Audio", ".wav", {"audio_duration_s": 1}, marks=pytest.mark.exhaustive),
    ],
)
def test_an_audio_pipeline_writes_its_samples(name, suffix, others):
    pipe = saved_twin(name, "audio")
    run(f"audio -p 'a lighthouse' --steps 2 {args(**others)} -o a{suffix}")
    expected = torch.atleast_2d(models.generate(pipe, **others)[0]).clamp(-1, 1)
    rate = getattr(pipe, "sample_rate", None) or getattr(pipe, "vocoder", pipe.vae).config.sampling_rate
    assert expected.std() > 2**-12
    np.testing.assert_allclose(sound_of(f"a{suffix}", rate, len(expected)), expected, atol=2**-15)


def test_sound_goes_in_at_the_models_own_rate():
    pipe = saved_twin("Stable Audio", "audio")
    rate, channels = pipe.vae.config.sampling_rate, pipe.vae.config.audio_channels
    ffmpeg(f"-f lavfi -i anoisesrc=r={rate}:d=1 -af atrim=end_sample=32 -ac {channels} in.wav")
    run(f"audio -p 'a lighthouse' --steps 2 {args(initial_audio_waveforms='in.wav')}")
    start = torch.from_numpy(sound_of("in.wav", rate, channels))[None]
    expected = models.generate(pipe, initial_audio_waveforms=start, initial_audio_sampling_rate=rate)[0].clamp(-1, 1)
    np.testing.assert_allclose(sound_of("output.wav", rate, channels), expected, atol=2**-15)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".mov", ".webm", ".wav", ".flac"])
def test_each_container_keeps_both_channels_and_the_settings(suffix):
    time = np.arange(16000, dtype=np.float32) / 32000
    sound = Sound(0.5 * np.sin(2 * np.pi * np.array([[440], [660]], np.float32) * time), 32000)
    frames = [] if suffix in (".wav", ".flac") else [Image.new("RGB", (15, 16), (20 * n, 90, 200)) for n in range(12)]
    write(Clip(frames, 24, sound), file := Path(f"a{suffix}"), "un café\nSteps: 2")
    spectra = np.abs(np.fft.rfft(sound_of(file, 32000, 2), n=32000))
    assert spectra.argmax(axis=1).tolist() == [440, 660]
    assert "comment=un café\\\nsteps: 2" in ffmpeg(f"-i {file} -f ffmetadata -").decode().lower()
    if frames:
        colours = imageio.imread(file, plugin="FFMPEG")[:, 0, 0].astype(int)
        assert np.abs(colours - [frame.getpixel((0, 0)) for frame in frames]).max() < 6


def test_records_of_references_and_conditions_are_made_from_files():
    from diffusers.modular_pipelines.minimax_h3.references import MiniMaxH3Reference
    from diffusers.pipelines.ltx2.pipeline_ltx2_condition import LTX2VideoCondition

    ffmpeg("-f lavfi -i testsrc=16x16:r=10:d=0.5 -f lavfi -i sine=440:r=8000:d=0.5 clip.mp4")
    ffmpeg("-i clip.mp4 voice.mp3")
    files = ["a.png", "clip.mp4", "voice.mp3"]
    references = Inputs().from_json("references", Input(None, True, (MiniMaxH3Reference,)), files)
    for reference, file in zip(references, files, strict=True):
        theirs = type(reference).from_file(file)
        assert all(np.array_equal(value, getattr(reference, name)) for name, value in vars(theirs).items())
    assert [reference.kind for reference in references] == ["image", "video", "audio"]

    described = Input(None, True, (LTX2VideoCondition,))
    assert Inputs().from_json("conditions", described, {"file": "a.png", "index": -1}) == LTX2VideoCondition(
        picture(), -1
    )
    with pytest.raises(ArgumentError, match=r"cannot take voice\.mp3, which is sound"):
        Inputs().from_json("conditions", described, "voice.mp3")


@pytest.mark.parametrize(
    "line",
    [
        "sd --mask a.png",
        f"flux {SHORT}",
        pytest.param(f"flux {SHORT} --pipeline FluxModularPipeline", marks=pytest.mark.exhaustive),
    ],
)
def test_a_result_has_the_proportions_of_its_image(line):
    picture().resize((96, 48)).save("a.png")
    run(f"{line} -p fox --steps 2 --image a.png")
    width, height = Image.open("output.png").size
    assert width / height == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize(
    ("cls", "name", "size", "expected"),
    [
        ("WanImageToVideoPipeline", "image", (1080, 1920), (480, 848)),
        ("WanVACEPipeline", "video", (1664, 960), None),
        ("FluxInpaintPipeline", "image", (1216, 832), (1216, 832)),
        ("FluxInpaintPipeline", "image", (4000, 3000), (1168, 880)),
        ("FluxInpaintPipeline", "image", (300, 300), None),
        ("FluxControlPipeline", "control_image", (96, 48), (1440, 720)),
        ("FluxKontextPipeline", "image", (96, 48), (1440, 720)),
        ("QwenImageEditPipeline", "image", (96, 48), None),
        ("StableDiffusionControlNetPipeline", "image", (96, 48), None),
    ],
)
def test_the_size_has_the_models_area_unless_the_pipeline_follows_the_input(cls, name, size, expected):
    pipe = SimpleNamespace(default_sample_size=128, vae_scale_factor=8)
    interface = classic_interface(getattr(diffusers, cls))
    assert size_for_inputs({name: [Image.new("1", size)]}, pipe, interface) == expected


def test_a_model_of_one_size_gets_the_middle_of_its_image():
    pipe = twin("CogVideoX").build()
    pipe.save_pretrained("cog")
    pipe.transformer.register_to_config(use_learned_positional_embeddings=True)
    wide = Image.new("RGB", (48, 16))
    wide.paste(picture(), (16, 0))
    wide.save("a.png")
    request = read_request("cog", GenerationFlags(prompt=["fox"], image=[Path("a.png")]), OutputFlags(), ModelFlags())
    calls = Calls(resolve(request.choices), request, (notes := []).append)
    assert np.array_equal(calls.keywords(calls.jobs[0], pipe)["image"], picture())
    assert notes == ["This model makes only 16x16, so the input is cropped to that shape."]


def test_a_model_that_takes_rgba_gets_it():
    pipe = saved_twin("Qwen-Image 2.1", "qwen")
    erased = picture().convert("RGBA")
    erased.paste((0, 0, 0, 0), (0, 0, 8, 8))
    erased.save("a.png")
    request = read_request("qwen", GenerationFlags(prompt=["fox"], image=[Path("a.png")]), OutputFlags(), ModelFlags())
    calls = Calls(resolve(request.choices), request)
    assert np.array_equal(calls.keywords(calls.jobs[0], pipe)["image"], erased)


def test_one_photo_is_resized_and_hashed_once_for_all_prompts(monkeypatch):
    flags = GenerationFlags(prompt=[f"fox {number}" for number in range(200)], image=[Path("a.png")], size="32")
    request, work = read_request("sd", flags, OutputFlags(), ModelFlags()), []
    for owner, name in (Image.Image, "resize"), (file_arguments, "fingerprint"):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, f=function: work.append(f.__name__) or f(*args))
    calls = Calls(resolve(request.choices), request)
    for job in calls.jobs:
        assert calls.keywords(job, None)["image"].size == (32, 32) and calls.identity(job)
    assert work == ["resize", "fingerprint"]
