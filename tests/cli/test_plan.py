import json
import re
import shutil

import pytest
import torch
from diffusers import DiffusionPipeline
from huggingface_hub import constants
from safetensors.torch import save_file
from transformers import BitsAndBytesConfig, T5EncoderModel
from typer.testing import CliRunner

import offload_disk
from offload_disk.activations.peaks import PeakCounter
from offload_disk.cli import app
from offload_disk.integrations.methods import intercepted
from offload_disk.plan import bytes_by_place
from offload_disk.store import read_header
from tests.support import models


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("flux")
    pipe = models.flux_pipeline()
    pipe.save_pretrained(path, max_shard_size="200KB")
    pipe.transformer.to(torch.float16).save_pretrained(path / "transformer", variant="fp16", max_shard_size="100KB")
    return path


def invoke(model, flags=""):
    return CliRunner().invoke(
        app, ["plan", str(model), "--disk-speed", "1MB/s", *flags.split()], catch_exceptions=False
    )


def planned(model, flags=""):
    result = invoke(model, f"--json {flags}")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def size_of(component):
    return sum(component[f"{place}_bytes"] for place in ("device", "ram", "disk", "rows"))


def test_the_dry_run_agrees_with_the_plan_of_the_loaded_pipeline(folder, tmp_path):
    dry = planned(folder, "--device cpu --max-host-memory 600kB --persistence-threshold 0")
    pipe = DiffusionPipeline.from_pretrained(folder)
    offload = offload_disk.enable_group_offload(
        pipe, "cpu", offload_to_disk_path=tmp_path, max_host_memory="600kB", persistence_threshold=0
    )
    real = offload.plan
    offload.close()
    assert {name: size_of(part) for name, part in dry["components"].items()} == {
        name: sum(places.values()) for name, places in bytes_by_place(real).items()
    }
    assert 0 < dry["bytes_per_step"] <= real.bytes_per_step  # the real one also counts the padding of tiny weights
    assert dry["host_bytes"] <= dry["max_host_memory"] == 600_000


def test_the_text_shows_tiers_spills_speed_and_what_more_memory_buys(folder):
    text = invoke(folder, "--device cpu --max-host-memory 400kB --compute-seconds 0.1").stdout
    assert re.search(r"transformer +\[=+\.+\]", text)
    for expected in "read in place", "disk 1 MB/s", "s predicted", "--max-host-memory":
        assert expected in text


def test_a_step_takes_at_least_its_reads_and_at_most_reads_plus_compute(folder):
    plan = planned(folder, "--device cpu --max-host-memory 300kB --compute-seconds 0.3")
    assert plan["least_step_seconds"] == plan["bytes_per_step"] / 1e6 > 0
    assert max(plan["least_step_seconds"], 0.3) <= plan["predicted_step_seconds"] < plan["least_step_seconds"] + 0.3


def test_each_larger_budget_buys_what_is_promised(folder):
    plan = planned(folder, "--device cuda --max-device-memory 300kB --max-host-memory 400kB")
    assert {more["max_host_memory"] > 400_000 for more in plan["more_memory"]} == {True, False}
    for more in plan["more_memory"][0], plan["more_memory"][-1]:
        budgets = f"--max-device-memory {more['max_device_memory']} --max-host-memory {more['max_host_memory']}"
        assert planned(folder, f"--device cuda {budgets}")["bytes_per_step"] == more["bytes_per_step"]
        assert more["bytes_per_step"] < plan["bytes_per_step"]


def test_a_device_budget_plans_for_a_gpu_even_without_one(folder):
    plan = planned(folder, "--max-device-memory 300kB")
    assert plan["device"] != "cpu" and 0 < plan["device_bytes"] <= 300_000 and plan["bus_bytes_per_step"] > 0


def test_a_dtype_spills_only_the_components_that_it_converts(folder):
    plain, narrow = planned(folder)["components"], planned(folder, "--dtype bf16 --dtype vae=fp32")["components"]
    assert not any(component["spill_bytes"] for component in plain.values())
    assert narrow["vae"] == plain["vae"]
    for name in "transformer", "text_encoder_2":  # the second has a tied weight, which is stored once
        assert narrow[name]["spill_bytes"] == size_of(narrow[name]) == size_of(plain[name]) // 2


def test_layers_that_loading_keeps_in_fp32_are_planned_so(tmp_path):
    model = models.wan()
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16).state_dict().values()
    component = planned(tmp_path, "--dtype bf16")["components"]["model"]
    assert size_of(component) == sum(weight.nbytes for weight in loaded)
    assert component["spill_bytes"] == sum(weight.nbytes for weight in loaded if weight.dtype == torch.bfloat16)


def test_fp8_shrinks_the_denoiser_alone(folder):
    plain, fp8 = planned(folder)["components"], planned(folder, "--fp8")["components"]
    assert size_of(fp8["transformer"]) < 0.6 * size_of(plain["transformer"]) and fp8["transformer"]["spill_bytes"]
    assert size_of(fp8["vae"]) == size_of(plain["vae"])


def test_a_variant_is_taken_where_a_component_has_it(folder):
    components = planned(folder, "--variant fp16 --dtype fp16")["components"]
    assert components["transformer"]["spill_bytes"] == 0 < components["vae"]["spill_bytes"]


def test_a_single_file_is_planned_in_its_own_dtype(folder, tmp_path):
    file = tmp_path / "whole.safetensors"
    save_file(models.flux().to(torch.bfloat16).state_dict(), file)
    components = planned(file, f"--config {folder}")["components"]
    expected = planned(folder, "--dtype bf16")["components"]
    assert {name: size_of(part) for name, part in components.items()} == {n: size_of(p) for n, p in expected.items()}
    assert components["transformer"]["spill_bytes"] == 0 < components["vae"]["spill_bytes"]  # which the folder gives
    assert "is a single file" in invoke(file, f"--config {folder} --variant fp16").stderr


def test_a_quantized_checkpoint_is_planned_at_its_packed_size(folder, tmp_path):
    config = BitsAndBytesConfig(load_in_4bit=True)
    T5EncoderModel.from_pretrained(folder / "text_encoder_2", quantization_config=config).save_pretrained(tmp_path)
    component = planned(tmp_path)["components"]["model"]
    stored = read_header(tmp_path / "model.safetensors").values()
    assert size_of(component) == sum(entry.length for entry in stored)
    assert component["spill_bytes"] == 0


def test_without_safetensors_files_the_spill_is_unknown(folder, tmp_path):
    shutil.copy(folder / "text_encoder_2" / "config.json", tmp_path)
    assert "not known for model" in invoke(tmp_path).stdout


def test_the_disk_is_measured_unless_its_speed_is_given(folder):
    result = CliRunner().invoke(app, ["plan", str(folder / "vae"), "--json"], catch_exceptions=False)
    assert json.loads(result.stdout)["disk_speed"] > 0


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--max-host-memory 8", '"8GB"'),
        ("--device cpu --max-host-memory 1kB", "the least that can work"),
        ("--max-device-memory lots", "not a size"),
        ("--device cuda:99 --max-device-memory 50%", "Give a size"),
        ("--device abacus", "such as 'cuda'"),
        ("--dtype vea=fp32", "Did you mean 'vae'"),
        ("--variant bf16", "no variant 'bf16'"),
        ("--offload-type blocks", "block_level"),
        ("--bus-speed 0", "above zero"),
        ("--compute-seconds inf", "number of seconds"),
    ],
)
def test_a_wrong_flag_gets_one_line(folder, flags, advice):
    result = invoke(folder, flags)
    assert result.exit_code == 2
    assert advice in result.stderr and result.stderr.count("\n") == 1


def test_a_renamed_processor_is_accepted_but_an_unknown_model_is_not(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "old")
    index = json.loads((copy / "model_index.json").read_text())
    index["feature_extractor"] = ["transformers", "CLIPFeatureExtractor"]
    (copy / "model_index.json").write_text(json.dumps(index))
    assert "vae" in planned(copy)["components"]
    (copy / "model_index.json").write_text(json.dumps(index | {"vae": ["diffusers", "FutureAutoencoder"]}))
    assert "Cannot find the class of vae" in invoke(copy).stderr


def test_what_is_no_model_gets_one_line(folder, tmp_path):
    assert "no file or folder" in invoke(tmp_path / "missing").stderr
    assert "no model_index.json and no config.json" in invoke(tmp_path).stderr
    (tmp_path / "config.json").write_text("{")
    assert re.search("Cannot read .*config.json", invoke(tmp_path).stderr)
    shutil.copy(folder / "vae" / "config.json", tmp_path)
    (tmp_path / "diffusion_pytorch_model.safetensors").write_bytes(b"cut short")
    assert "diffusion_pytorch_model.safetensors" in invoke(tmp_path).stderr


@pytest.mark.hub
def test_a_model_on_the_hub_is_planned_without_downloading_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    unet = planned("google/ddpm-cifar10-32", "--dtype fp16")["components"]["unet"]
    assert unet["spill_bytes"] == size_of(unet) == pytest.approx(71.5e6, rel=0.01)
    assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 100_000


def test_the_activations_are_those_of_a_real_run(folder):
    calls = planned(folder, "--device cpu --size 64x64")["activations"]["calls"]
    assert calls.keys() == {"text_encoder", "text_encoder_2", "transformer", "vae.decode"}
    pipe, peaks = DiffusionPipeline.from_pretrained(folder), []

    def measure(forward, *args, **kwargs):
        with PeakCounter() as counter:
            result = forward(*args, **kwargs)
        peaks.append(counter.peak.device)
        return result

    with intercepted(pipe.transformer, "forward", measure):
        pipe("a fox", height=64, width=64, num_inference_steps=1, output_type="latent")
    assert calls["transformer"]["plain_bytes"] == pytest.approx(peaks[0], rel=0.02)
    assert calls["transformer"]["chunks"] is None


@pytest.mark.slow
def test_a_card_says_whether_the_job_fits_and_in_what_chunks(folder):
    large = planned(folder, "--size 256x256 --card 8GB")
    assert large["device"] == "cuda" and large["activations"]["fits"] is True
    assert 7e9 < large["activations"]["room_bytes"] < 7.8e9
    budget = large["activations"]["calls"]["transformer"]["plain_bytes"] // 2
    halved = planned(folder, f"--size 256x256 --card 8GB --max-activation-memory {budget}")["activations"]["calls"]
    assert halved["transformer"]["bytes"] <= budget and "tokens" in halved["transformer"]["chunks"]
    assert "It does not fit" in invoke(folder, "--size 256x256 --card 1MB --max-activation-memory none").stdout


def test_what_cannot_be_predicted_is_said(folder):
    text = invoke(folder / "transformer", "--card 8GB").stdout
    assert "Not known" in text and "It is not known whether it fits" in text


@pytest.mark.parametrize("flags", ["--card lots", "--card 8", "--card 50%", "--card 8GB --device cpu"])
def test_a_bad_card_is_refused(folder, flags):
    result = invoke(folder, flags)
    assert result.exit_code != 0 and "--card" in result.stderr
