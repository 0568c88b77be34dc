"""Modular pipelines give the results of their blocks run by hand, and load only what those blocks use."""

import json
import shutil
from pathlib import Path

import diffusers
import imageio.v3 as imageio
import numpy as np
import pytest
import torch

from offload_disk.generation.media import Clip
from offload_disk.generation.sounds import Sound
from offload_disk.generation.writing import write
from tests.support.commands import SHORT, SMALL, args, assert_saved, invoke, refusal, run, saved_twin
from tests.support.media import sound_of
from tests.support.tokenizers import MAX_LENGTH
from tests.support.twins.twin import picture

pytestmark = pytest.mark.usefixtures("workplace")


def by_hand(pipe, output="images", **keywords):
    defaults = dict(prompt="a lighthouse", num_inference_steps=2, height=16, width=16)
    return pipe(generator=torch.Generator().manual_seed(0), output=output, **defaults | keywords)


def planned(line):
    return json.loads(invoke(f"{line} --json --disk-speed 1GB/s", "plan").stdout)["components"]


def test_a_copy_runs_from_its_own_folders_and_guidance_sets_its_guider():
    pipe = saved_twin("Modular SDXL", "first")
    shutil.copytree("first", "copy")
    Path("first").rename("gone")
    result = run(f"copy {SMALL} --guidance 2,9")
    assert "4/4" in result.stderr and "2/2" not in result.stderr
    for scale in 2, 9:
        pipe.update_components(guider=diffusers.ClassifierFreeGuidance(guidance_scale=scale))
        assert_saved(next(Path("outputs").glob(f"*-guidance-{scale}-*")), by_hand(pipe)[0])


@pytest.mark.exhaustive
def test_the_inputs_choose_the_blocks_and_so_the_components():
    pipe = saved_twin("Modular SDXL", "xl")
    net = diffusers.ControlNetModel.from_unet(pipe.unet, conditioning_embedding_out_channels=(4, 8))
    net.save_pretrained("net")
    picture().save("a.png")
    control = """--args '{"control_image": "a.png"}'"""
    assert "controlnet" in planned(f"xl {control} --component controlnet=net")
    assert "does not use its controlnet" in refusal(f"xl {SMALL} --component controlnet=net")
    assert "it has no controlnet" in invoke(f"xl {SMALL} {control}").stderr
    run(f"xl {SMALL} --steps 4 --image a.png --mask a.png")
    assert_saved("output.png", by_hand(pipe, image=picture(), mask_image=picture(), num_inference_steps=4)[0])


@pytest.mark.slow
def test_an_index_may_place_components_elsewhere_and_a_classic_folder_may_run_modular(tmp_path):
    pipe = saved_twin("Modular Flux", str(tmp_path / "parts"))
    Path("index").mkdir()
    shutil.copy("parts/modular_model_index.json", "index")
    assert planned("index") == planned("flux")
    run(f"index {SMALL} {SHORT}")
    run(f"flux --pipeline FluxModularPipeline {SMALL} {SHORT} -o classic.png")
    run(f"index --pipeline FluxPipeline {SMALL} {SHORT} -o back.png")
    for name in "output.png", "classic.png", "back.png":
        assert_saved(name, by_hand(pipe, max_sequence_length=MAX_LENGTH)[0])


def test_flux_3_goes_without_the_model_that_rewrites_its_prompt():
    pipe = saved_twin("FLUX.3", "flux3")
    others = dict(text_encoder_out_layers=[1, 2], max_sequence_length=MAX_LENGTH)
    run(f"flux3 {SMALL} {args(**others)}")
    assert_saved("output.png", by_hand(pipe, **others)[0])


@pytest.mark.slow
def test_minimax_h3_keeps_its_sound_and_needs_one_of_its_denoisers():
    pipe = saved_twin("MiniMax-H3", "h3")
    index = json.loads(Path("h3/modular_model_index.json").read_text())
    Path("h3/modular_model_index.json").write_text(json.dumps(index | {"transformer_ref": index["transformer"]}))
    picture().save("a.png")
    assert {"transformer", "transformer_ref"} & planned("h3").keys() == {"transformer"}
    assert {"transformer", "transformer_ref"} & planned(f"h3 {args(references=['a.png'])}").keys() == {
        "transformer_ref"
    }
    assert "24 frames per second" in refusal(f"h3 {SMALL} --fps 30")
    assert "refuses these arguments" in refusal(f"h3 {SMALL} --size 7 --frames 124 {args(references=['a.png'])}")

    run(f"h3 {SMALL} --size 8")
    made = by_hand(pipe, ["videos", "audio", "sampling_rate"], height=8, width=8)
    assert_video("output.mp4", made["videos"][0], 24, made["audio"][0], made["sampling_rate"])


@pytest.mark.parametrize("name", ["LTX-2", pytest.param("Modular LTX-2", marks=pytest.mark.exhaustive)])
def test_ltx_2_keeps_its_sound(name):
    pipe = saved_twin(name, "ltx")
    others = dict(max_sequence_length=MAX_LENGTH) | (
        {} if "Modular" in name else {"spatio_temporal_guidance_blocks": [1]}
    )
    run(f"ltx {SMALL} --max-host-memory 150kB --size 32 --frames 5 {args(**others)} -o a.mkv")
    keywords = dict(prompt="a lighthouse", num_inference_steps=2, height=32, width=32, num_frames=5, **others)
    made = pipe(**keywords, generator=torch.Generator().manual_seed(0))
    frames = made.videos if "Modular" in name else made.frames
    assert_video("a.mkv", frames[0], 24, made.audio[0], pipe.vocoder.config.output_sampling_rate)


def assert_video(file, frames, fps, sound, rate):
    """The file is what the command writes for the frames and the sound that were made by hand."""
    expected = Path(f"expected{Path(file).suffix}")
    write(Clip(frames, fps, Sound(sound.float().numpy(), rate)), expected, "")
    assert np.array_equal(imageio.imread(file, plugin="FFMPEG"), imageio.imread(expected, plugin="FFMPEG"))
    assert imageio.immeta(file, plugin="FFMPEG")["fps"] == fps
    heard = sound_of(file, 48000, 2)
    assert heard.std() > 0 and np.array_equal(heard, sound_of(expected, 48000, 2))
