"""`plan` takes the line of a `run`, and says what that run then reports."""

import json
import re
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from offload_disk.plan import parse_size
from offload_disk.store import read_header
from tests.support import models
from tests.support.commands import SHORT, SMALL, invoke, pixels, plain, sd3_pipeline
from tests.support.loras import lora_for
from tests.support.quantized_files import save_quantized
from tests.support.single_files import original_sd3, save_gguf, save_t5_gguf, sd3

pytestmark = pytest.mark.usefixtures("workplace")
# Wide enough that the padding of a file is under 5% of it, as in a real model.
WIDE = dict(num_attention_heads=16, num_layers=2, num_single_layers=2)
LINE = f"{SMALL} {SHORT} --device cpu --max-host-memory 1.7MB --persistence-threshold 0"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    t5 = models.t5(feed_forward_proj="gated-gelu", d_ff=64)
    pipe = models.flux_pipeline(transformer=models.flux(**WIDE), text_encoder_2=t5)
    pipe.save_pretrained(folder / "folder")
    fused = sd3_pipeline(sd3(heads=20))
    fused.save_pretrained(folder / "sd3")
    save_file(original_sd3(fused.transformer), folder / "fused.safetensors")
    save_gguf(pipe.transformer, folder / "q8.gguf")
    save_t5_gguf(t5, folder / "t5.gguf")
    save_file(pipe.text_encoder.state_dict(), folder / "clip.safetensors")
    save_file(pipe.vae.state_dict(), folder / "ae.sft")
    save_quantized(pipe.transformer.state_dict(), folder / "scaled.safetensors", "scale_weight")
    save_quantized(pipe.transformer.state_dict(), folder / "fp8.safetensors", "fp8")
    save_quantized(pipe.transformer.state_dict(), folder / "bfl.safetensors", "bfl-fp8")
    save_file(lora_for(pipe.transformer, "transformer"), folder / "lora.safetensors")
    return folder


def read_in_a_step(flags):
    """From the disk's count, where the summary's own figure for a step is the planner's.

    The runs differ by enough steps that what each has read ahead in vain does not count.
    """
    outputs = (invoke(f"{LINE} {flags} --no-reuse-results --steps {steps} -o b.png").stdout for steps in (11, 31))
    fewer, more = (parse_size(re.search(r"Disk +(\S+ \S+)", output)[1], None, "size") for output in outputs)
    return (more - fewer) / 20


def plan_and_run(files, flags):
    """Bytes per step and bytes spilled, as planned and as reported."""
    line = f"{LINE} {flags.format(files)}"
    plan = json.loads(invoke(f"{line} --json --disk-speed 1GB/s", "plan").stdout)
    result = invoke(line)
    assert result.exit_code == 0, result.output
    step, spilled = re.search(r"Weights +(.*) from disk in a step; (.*) in converted", result.stdout).groups()
    reported = [0 if size == "nothing" else parse_size(size, None, "size") for size in (step, spilled)]
    return [plan["bytes_per_step"], sum(each["spill_bytes"] for each in plan["components"].values())], reported


@pytest.mark.parametrize(
    "flags",
    [
        "{0}/folder --dtype bf16 --lora {0}/lora.safetensors",
        "{0}/sd3 --denoiser {0}/fused.safetensors",
        "{0}/folder --denoiser {0}/q8.gguf",
        pytest.param("{0}/folder", marks=pytest.mark.exhaustive),
        pytest.param("{0}/folder --fp8", marks=pytest.mark.exhaustive),
        pytest.param("{0}/folder --stage-checkpoint", marks=pytest.mark.exhaustive),
    ],
)
def test_the_plan_is_within_5_percent_of_the_run(files, flags):
    planned, reported = plan_and_run(files, flags)
    assert planned[0] > 0 and planned == pytest.approx(reported, rel=0.05)


@pytest.mark.slow
def test_the_plan_holds_when_every_component_is_a_single_file(files):
    flags = "{0}/folder --denoiser {0}/scaled.safetensors --component text_encoder={0}/clip.safetensors "
    flags += "--component text_encoder_2={0}/t5.gguf --component vae={0}/ae.sft --offload-to-disk-path spill"
    planned, (step, _) = plan_and_run(files, flags)
    # The spills of such small tensors are a third header and padding.
    entries = [entry for file in Path("spill").glob("*.safetensors") for entry in read_header(file).items()]
    spilled = sum(entry.length for name, entry in entries if not name.startswith("__padding__"))
    assert spilled > 0 and planned == pytest.approx([step, spilled], rel=0.05)


@pytest.mark.parametrize("name", ["scaled", "fp8", pytest.param("bfl", marks=pytest.mark.exhaustive)])
def test_an_fp8_denoiser_gives_the_picture_of_its_values_and_streams_as_it_is_stored(files, name):
    file = files / f"{name}.safetensors"
    planned, (step, spilled) = plan_and_run(files, f"{files}/folder --denoiser {file} --dtype fp32")
    assert planned == pytest.approx([step, spilled], rel=0.05, abs=30_000)  # a spill of biases is much header
    assert 0.7 * file.stat().st_size < step < 1.1 * file.stat().st_size and spilled < 0.05 * file.stat().st_size
    values = diffusers.FluxTransformer2DModel.from_single_file(
        str(file.with_stem(f"{name}-values")), config=str(files / "folder/transformer"), dtype=torch.float32
    )
    expected = pixels(plain(files / "folder", transformer=values))[0]
    assert np.abs(np.asarray(Image.open("output.png"), int) - expected).max() <= 1


@pytest.mark.parametrize("name", ["scaled.safetensors", pytest.param("q8.gguf", marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_a_step_really_reads_what_is_planned_and_about_the_files_size(files, name):
    flags = f"{files}/folder --denoiser {files / name} --dtype fp32"
    planned = json.loads(invoke(f"{LINE} {flags} --json --disk-speed 1GB/s", "plan").stdout)["bytes_per_step"]
    read = read_in_a_step(flags)
    assert read == pytest.approx(planned, rel=0.05) and 0.7 < read / (files / name).stat().st_size < 1.1
