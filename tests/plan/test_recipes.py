"""The figures in docs/budgets.md are the planner's. After a change, paste in the lines that a failure shows."""

import ctypes
import json
import os
import re
import sys
from pathlib import Path

import diffusers
import pytest
import torch
from typer.testing import CliRunner

from offload_disk.api import dry_plan
from offload_disk.cli import app
from offload_disk.cli.plan.forecast import Forecast, Speeds
from offload_disk.cli.spellings import parse_dtypes
from offload_disk.plan import format_size
from offload_disk.recipes.choices import Choices
from offload_disk.recipes.recipe import resolve
from offload_disk.recipes.skeletons import skeletons_as_run
from tests.support.architectures import FLUX_DEV, LTX_2, MINIMAX_H3, QWEN_IMAGE, WAN_14B, write_configs
from tests.support.tokenizers import chat_processor, chat_tokenizer, t5_tokenizer

PAGE = (Path(__file__).parents[2] / "docs" / "budgets.md").read_text()
M_PERTURB = -6  # of glibc
SPEEDS = Speeds(disk=3e9, bus=12e9, compute_seconds=None)


@pytest.fixture(autouse=True)
def untouched_allocations():
    """A skeleton allocates each weight and drops it unused. Under MALLOC_PERTURB_ that would fill 200 GB."""
    if perturb := int(os.environ.get("MALLOC_PERTURB_", 0)) if sys.platform == "linux" else 0:
        ctypes.CDLL(None).mallopt(M_PERTURB, 0)
    yield
    if perturb:
        ctypes.CDLL(None).mallopt(M_PERTURB, perturb)


@pytest.mark.parametrize(
    ("heading", "pipeline"),
    [("FLUX.1-dev", FLUX_DEV), ("Wan 2.1 14B", WAN_14B), ("MiniMax-H3", MINIMAX_H3)],
    ids=["flux", "wan", "h3"],
)
def test_the_recipes_are_what_the_planner_gives(heading, pipeline, tmp_path):
    section = PAGE.split(f"### {heading}\n")[1].split("\n#")[0]
    folder = str(write_configs(pipeline, tmp_path))
    dtypes = parse_dtypes(re.findall(r"--dtype (\S+)", section))
    skeletons = {
        fp8: skeletons_as_run(resolve(Choices(folder, dtypes=dtypes, fp8=fp8), for_plan=True)) for fp8 in (False, True)
    }

    rows = [line.strip("| ").split(" | ") for line in section.splitlines() if re.match(r"\| \d+ GB \|", line)]
    assert "12 GB" in {row[0] for row in rows}
    expected = []
    for card, device, host, flag, *_ in rows:
        modules = {name: skeleton.module for name, skeleton in skeletons[flag == "`--fp8`"].items()}
        options = dict(max_device_memory=device, max_host_memory=host, compress=flag == "`--compress`")
        plans = [dry_plan(modules, "cuda", later_step=later, **options) for later in (False, True)]
        figures = [
            [format_size(plan.bytes_per_step) for plan in plans],
            [format_size(plan.bus_bytes_per_step) for plan in plans],
            [f"{Forecast(plan, SPEEDS).least_step_seconds:.1f} s" for plan in plans],
        ]
        expected.append([card, device, host, flag, *map(", then ".join, figures)])
    assert rows == expected, "\n".join(f"| {' | '.join(row)} |" for row in expected)


@pytest.mark.parametrize(
    ("pipeline", "published"),
    [
        (FLUX_DEV, {"transformer": 11_901_408_320, "text_encoder_2": 4_762_310_656}),
        (WAN_14B, {"transformer": 14_288_491_584, "text_encoder": 5_680_910_336, "vae": 126_892_531}),
    ],
    ids=["flux", "wan"],
)
def test_the_configs_have_as_many_parameters_as_the_published_checkpoints(pipeline, published, tmp_path):
    skeletons = skeletons_as_run(resolve(Choices(str(write_configs(pipeline, tmp_path))), for_plan=True))
    assert {name: sum(map(torch.numel, skeletons[name].module.parameters())) for name in published} == published


def test_the_example_is_what_the_command_prints(tmp_path):
    flags, shown = re.search(r"\$ offload-disk plan \S+ (.*?[^\\])\n(.*?)```", PAGE, re.DOTALL).groups()
    arguments = ["plan", str(write_configs(FLUX_DEV, tmp_path)), *flags.replace("\\", "").split()]
    printed = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    # The configs come without weights, so the page leaves out what would spill.
    assert re.sub(r"writes .*", "", printed) == re.sub(r"writes .*", "", shown), printed


def callable_pipeline(name, folder):
    flow, h3 = diffusers.FlowMatchEulerDiscreteScheduler, diffusers.MiniMaxH3Scheduler
    pipeline, others = {
        "Wan": (WAN_14B, dict(tokenizer=t5_tokenizer, scheduler=flow)),
        "MiniMax": (
            MINIMAX_H3,
            dict(tokenizer=chat_tokenizer, processor=chat_processor, scheduler=h3, audio_scheduler=h3),
        ),
        "LTX": (LTX_2, dict(tokenizer=chat_tokenizer, scheduler=flow)),
        "Qwen": (QWEN_IMAGE, dict(tokenizer=chat_tokenizer, scheduler=flow)),
    }[name]
    return str(write_configs(pipeline, folder, **{name: make() for name, make in others.items()}))


@pytest.mark.parametrize(
    "name", ["Qwen", *(pytest.param(name, marks=pytest.mark.slow) for name in ("Wan", "MiniMax", "LTX"))]
)
@pytest.mark.slow
def test_the_recipes_for_a_small_card_fit_it(name, tmp_path):
    section = PAGE.split("### On an 8 GB card\n")[1].split("\n#")[0]
    [row] = [line.strip("| ").split(" | ") for line in section.splitlines() if re.match(rf"\| `[^`]*{name}", line)]
    flags = [
        *row[1].strip("`").split(),
        "--card",
        "8GB",
        "--max-host-memory",
        "10GB",
        "--disk-speed",
        "3GB/s",
        "--json",
    ]
    result = CliRunner().invoke(app, ["plan", callable_pipeline(name, tmp_path), *flags], catch_exceptions=False)
    activations = json.loads(result.stdout)["activations"]
    assert activations["fits"] is True, activations
    calls = [activations["calls"][component] for component in ("transformer", "vae.decode")]
    cells = [
        format_size(call["plain_bytes"]) + (f", in chunks {format_size(call['bytes'])}" if call["chunks"] else "")
        for call in calls
    ]
    in_ram = max(call["ram_bytes"] for call in calls)
    assert row[2:] == [*cells, format_size(in_ram) if in_ram else "-"]
