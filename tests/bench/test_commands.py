"""The benchmarks from end to end, on narrow models. Counts and bits are asserted; times never are."""

import json
import runpy
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from typer.testing import CliRunner

from offload_disk.cli import app
from offload_disk.io import drive_of, home_folder

PLOT = Path(__file__).parents[2] / "scripts" / "plot-benchmarks"


@pytest.fixture(scope="module")
def steps(bench):
    return bench("--tokens", "8", "--repeats", "2", "--starts", "2")


@pytest.fixture(scope="module")
def budgets(bench):
    return bench("budgets", "--percent", "5", "--percent", "60", "--percent", "110")


@pytest.fixture(scope="module")
def generation(bench):
    return bench("generation", "--no-peers")


def target(report, words):
    [found] = [target for target in report["targets"] if words in target["case"]]
    return found


@pytest.mark.slow
def test_every_mode_is_sampled_in_every_round(steps):
    rows = steps["tables"]["steps"]
    peers = {(mode, cache) for mode in ("offload-disk", "diffusers", "accelerate") for cache in ("cold", "warm")}
    peers |= {("diffsynth", cache) for cache in ("cold", "warm") if find_spec("diffsynth")}
    others = {("offload-disk-leaf", "cold"), ("resident", None), ("resident-huge", None)}
    assert {(row["mode"], row["cache"]) for row in rows} == peers | others
    assert {len(row["step_seconds"]["values"]) for row in rows} == {2}
    assert all(row["same_bits"] for row in rows if row["mode"].startswith("offload-disk"))
    assert steps["same_bits"] is True


def test_cold_steps_read_the_model_from_the_disk_and_warm_ones_do_not(steps, kept):
    if drive_of(kept).kind == "memory":
        pytest.skip("the temporary folder is not on a disk")
    for row in steps["tables"]["steps"]:
        share = row["read_bytes"] / steps["model"]["bytes"]
        assert share > 0.9 if row["cache"] == "cold" else share < 0.1, row


def test_the_peers_write_the_model_and_we_write_nothing(steps):
    starts = {row["mode"]: row for row in steps["tables"]["starts"]}
    assert starts["offload-disk"]["written_bytes"] == 0
    assert starts["diffusers"]["written_bytes"] > 0.99 * steps["model"]["bytes"]
    assert len(starts["diffusers"]["first_output_seconds"]["values"]) == 2


def test_the_limits_are_the_faster_reader_and_the_faster_resident(steps):
    tables = steps["tables"]
    assert len(tables["disk"]) == (2 if shutil.which("fio") else 1)
    [limits] = tables["limits"]
    resident = [row["step_seconds"]["median"] for row in tables["steps"] if row["cache"] is None]
    assert limits["resident_seconds"] == min(resident)
    assert limits["floor_seconds"] <= steps["model"]["bytes"] / max(row["speed"]["median"] for row in tables["disk"])


def test_only_checkpoints_stay_in_a_given_folder(steps, kept):
    assert all(list(path.glob("*/config.json")) for path in kept.iterdir())


def test_nothing_stays_without_a_folder_and_fio_is_optional(monkeypatch):
    monkeypatch.setenv("PATH", "")
    result = CliRunner().invoke(app, ["bench", "--small", "--modes", "floor", "--repeats", "1"])
    assert result.exit_code == 0, result.stderr
    assert "direct reads" in result.stdout and "fio" not in result.stdout
    assert not list(home_folder().iterdir())


@pytest.mark.parametrize("model", [pytest.param("unet", marks=pytest.mark.exhaustive), "pipeline"])
def test_the_other_models_stream_with_the_same_bits(bench, model):
    report = bench("--model", model, "--modes", "resident,offload-disk", "--cache", "cold")
    assert report["same_bits"] is True
    assert target(report, "hook time")["value"] > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", ["flux", "unet", "pipeline"])
def test_the_default_run_finds_its_token_counts_and_loses_no_peer(bench, model):
    report = bench("--model", model)
    assert report["same_bits"] is True
    assert not [note for note in report["notes"] if "failed" in note]


@pytest.mark.exhaustive
def test_a_compressed_step_is_counted_beside_the_codecs_speed(bench):
    report = bench("--model", "flux-bf16", "--modes", "resident,offload-disk-compressed", "--cache", "cold")
    assert report["same_bits"] is True
    [start] = report["tables"]["starts"]
    assert 0.65 < start["written_bytes"] / report["model"]["bytes"] < 0.73
    assert target(report, "decoding")["value"] > 0 and target(report, "compressing")["value"] > 0


@pytest.mark.gpu
def test_the_benchmark_runs_on_a_gpu(bench):
    report = bench("--device", "cuda", "--modes", "floor,resident,offload-disk", "--tokens", "8", "--cache", "cold")
    assert report["same_bits"] is True


@pytest.mark.slow
def test_more_budget_means_fewer_reads_and_the_same_bits(budgets):
    rows = {row["percent"]: row for row in budgets["tables"]["budgets"]}
    assert all(row["same_bits"] for row in rows.values())
    assert rows[5]["predicted_seconds"] and rows[60]["predicted_seconds"]
    assert 0.4 < target(budgets, "read in a step")["value"] < 0.9
    assert rows[110]["read_bytes"] < 0.1 * budgets["model"]["bytes"]
    assert target(budgets, "all weights in the budget")["value"] > 0


@pytest.mark.slow
def test_weights_are_counted_as_they_are_spilled_and_changed(bench):
    report = bench("weights")
    assert target(report, "second run")["value"] == 0
    assert target(report, "files written")["value"] == target(report, "syncs")["value"] == 1
    assert target(report, "unfused LoRA")["met"]
    written = {row["change"]: row["written_bytes"] / report["model"]["bytes"] for row in report["tables"]["changes"]}
    assert written["fuse_lora and a step"] > 0.8
    assert written["first load as bf16"] > 0.4
    assert written["second load as bf16"] == 0


@pytest.mark.slow
def test_a_generation_streams_in_every_mode_with_the_same_bits(generation):
    read = {row["mode"]: row["read_bytes"] for row in generation["tables"]["generations"]}
    assert read["savings off"] > 20 * generation["model"]["bytes"] / 2
    assert all(0 < read[mode] < read["savings off"] for mode in ("offload-disk", "offload-disk, compressed"))
    assert generation["same_bits"] is True


@pytest.mark.exhaustive
def test_the_savings_are_measured_for_each_case(bench):
    report = bench("savings", "--model", "flux")
    alone, together, compressed = (each["value"] for each in report["targets"] if ": read" in each["case"])
    assert 0 < together < alone < 1 and 0 < compressed < alone
    assert report["same_bits"] is True


@pytest.mark.slow
def test_pictures_are_counted_beside_the_least_that_they_must_read(bench):
    report = bench("pictures", "--no-peers", "--tokens", "1")
    first, new_prompt, new_seed = reads = report["tables"]["reads"]
    assert first["least_bytes"] > 0.95 * report["model"]["bytes"] > 0
    assert first["least_bytes"] > new_prompt["least_bytes"] > new_seed["least_bytes"] > 0
    assert all(0.9 < row["streamed_bytes"] / row["least_bytes"] < 1.2 for row in reads)
    assert target(report, "cold start")["value"] > 0 and report["same_bits"] is True


@pytest.mark.parametrize(
    "name",
    [pytest.param("flux", marks=pytest.mark.exhaustive), "wan", pytest.param("qwen-image", marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_a_real_architecture_runs_at_a_tiny_size(bench, name):
    report = bench("generation", "--real", name, "--no-peers")
    assert [row["mode"] for row in report["tables"]["pictures"]] == ["offload-disk", "resident"]
    assert all(row[key] for row in report["tables"]["pictures"] for key in row if key.endswith("_seconds"))
    assert report["tables"]["limits"][0]["disk_seconds"] > 0 and report["same_bits"] is True


@pytest.mark.slow
def test_each_accelerator_is_counted_with_its_own_plain_model(bench):
    report = bench("accelerators")
    assert [0.9 < each["value"] <= 1.05 for each in report["targets"]] == [True] * 3
    assert report["same_bits"] is True


@pytest.mark.exhaustive
def test_activations_are_counted_at_real_sizes_and_measured_on_a_narrow_model(bench):
    report = bench("activations")
    assert [row["whole_bytes"] > 6e9 for row in report["tables"]["counted at real sizes"]] == [True] * 2
    whole, chunked = report["tables"]["narrow models on the CPU"]
    assert 0 < chunked["peak_bytes"] < whole["peak_bytes"]


def test_the_reports_become_two_pictures(generation, budgets, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    for name, report in (("generation", generation), ("budgets", budgets)):
        (tmp_path / f"{name}.json").write_text(json.dumps(report))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(PLOT), "generation.json", "budgets.json"])
    runpy.run_path(str(PLOT), run_name="__main__")
    assert "savings off" in (tmp_path / "generation.svg").read_text()
    assert "predicted" in (tmp_path / "budgets.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--modes floor,deepspeed", "'deepspeed'"),
        ("--modes offload-disk-compressed", "--model flux-bf16"),
        ("--cache hot", "cold,warm"),
        ("--tokens many", "'many'"),
        ("--tokens 0", "'0'"),
        ("--tokens 2x --modes offload-disk", "needs floor and resident"),
        ("--device gpu", "such as cpu"),
        ("--device cuda:99", "no device cuda:99"),
        ("--small budgets", "after `budgets`"),
        ("generation --real flux --device cpu", "--real needs a CUDA device"),
        ("budgets --percent 0", "--percent"),
    ],
)
def test_a_wrong_argument_gets_one_line_before_anything_is_written(arguments, words):
    result = CliRunner().invoke(app, ["bench", *arguments.split()])
    assert result.exit_code == 2
    [line] = result.stderr.splitlines()
    assert words in line
    assert not list(home_folder().iterdir())
