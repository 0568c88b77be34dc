"""Input past a limit gets one short line, before the model is looked for and without memory in proportion to it."""

import re
import tracemalloc
from pathlib import Path

import pytest
from typer.testing import CliRunner

from offload_disk.cli import app
from offload_disk.cli.options import GenerationFlags, ModelFlags, OutputFlags
from offload_disk.cli.request import read_request
from offload_disk.errors import ArgumentError
from offload_disk.generation import limits
from tests.support.commands import refusal

pytestmark = pytest.mark.usefixtures("workplace")
MANY = ",".join(map(str, range(5000)))
LONG = "9" * 5000

PAST_A_LIMIT = {
    "sweep": (["--seed", MANY, "--guidance", MANY], "25,000,000 results, and the limit is 100,000"),
    "scales of many LoRAs": (["--lora", "a:0.5,1"] * 100, "too many results"),
    "sweep of batches": (["--seed", MANY, "--args", '{"batch_size": 1000}'], "5,000,000 results"),
    "steps": (["--steps", "1000000000"], "--steps has 1,000,000,000 steps, and the limit is 10,000"),
    "steps of 400 digits": (["--steps", LONG[:400]], "--steps has 400 digits"),
    "steps of 5,000 digits": (["--steps", LONG], "--steps"),
    "count": (["--count", "1000000000"], "the limit is 1,024"),
    "frames": (["--frames", "1000000000"], "the limit is 20,000"),
    "fps": (["--fps", "1000000000"], "the limit is 1,000"),
    "together": (["--together", "999999"], "the limit is 1,024"),
    "size": (["--size", "16x1000000"], "the limit is 16,384"),
    "size of 5,000 digits": (["--size", LONG], "5,000 digits in a number"),
    "seed of 5,000 digits": (["--seed", LONG], "--seed"),
    "guidance of 5,000 digits": (["--guidance", LONG], "give a number"),
    "prompt": (["-p", "a" * 60_000], "the limit is 50,000"),
    "negative prompt": (["--negative-prompt", "a" * 60_000], "the limit is 50,000"),
    "nested 50,000 deep": (["--args", "[" * 50_000], "limit of 32 levels"),
    "nested 500 deep": (["--args", '{"a": ' * 500 + "1" + "}" * 500], "limit of 32 levels"),
    "number in --args": (["--args", f'{{"eta": {LONG}}}'], "5,000 digits in a number"),
    "steps in --args": (["--args", '{"prior_num_inference_steps": [1, 1e9]}'], "the limit is 10,000"),
    "count in --args": (["--args", '{"num_images_per_prompt": 1000000000}'], "the limit is 1,024"),
    "height in --args": (["--args", '{"height": Infinity}'], "the limit is 16,384"),
    "NaN in --args": (["--args", '{"height": [NaN, 1e9]}'], "not a number"),
    "area in --args": (["--args", '{"max_area": 1e12}'], "the limit is 268,435,456"),
    "seconds in --args": (["--args", '{"audio_end_in_s": 1e9}'], "the limit is 3,600"),
    "tokens in --args": (["--args", '{"max_sequence_length": 1000000000}'], "the limit is 100,000"),
}


@pytest.mark.parametrize(("flags", "message"), PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
@pytest.mark.parametrize("command", ["run", "plan"])
def test_a_flag_past_its_limit_is_refused(command, flags, message):
    result = CliRunner().invoke(app, [command, "no-such-model", "-p", "a", *flags], catch_exceptions=False)
    assert result.exit_code == 2 and re.fullmatch(r"error: .{,500}\n", result.output), result.output[:600]
    assert message in result.output


@pytest.mark.parametrize("line", ["--tokens", "--repeats", "budgets --percent", "savings --heavy-tokens"])
def test_a_benchmark_past_its_limits_is_refused(line):
    assert line.split()[-1] in refusal(f"{line} 1000000000", "bench")


def test_flags_at_their_limits_are_taken():
    seeds, prompts = ",".join(map(str, range(50))), ["a" * 50_000, "b"]
    nested = '{"a": ' * 32 + "1" + "}" * 32
    flags = GenerationFlags(prompts, steps="10000", size="16384", frames=20_000, count=1000, seed=seeds, args=[nested])
    assert len(read_request("sd", flags, OutputFlags(), ModelFlags()).jobs(takes_one_image=True)) == 100


def test_images_multiply_a_sweep_only_where_each_starts_a_generation():
    flags = GenerationFlags(["a"], image=[Path(f"{number}.png") for number in range(21)], seed=MANY)
    sweep = read_request("sd", flags, OutputFlags(), ModelFlags())
    assert len(sweep.jobs(takes_one_image=False)) == 5000
    with pytest.raises(ArgumentError, match="105,000 results"):
        sweep.jobs(takes_one_image=True)


def test_a_large_file_of_prompts_is_not_read_to_its_end():
    with open("prompts.txt", "wb") as file:
        file.truncate(8 * limits.PROMPTS_FILE_BYTES)
    refusal("sd --prompts missing.txt")  # which imports the command
    tracemalloc.start()
    try:
        assert "larger than the limit of 32 MiB" in refusal("sd --prompts prompts.txt")
        assert tracemalloc.get_traced_memory()[1] < 2 * limits.PROMPTS_FILE_BYTES
    finally:
        tracemalloc.stop()
        Path("prompts.txt").unlink()


def test_the_prompts_of_all_files_count_together_and_each_has_a_length():
    Path("many.txt").write_text("a\n" * 60_000)
    Path("long.txt").write_text("a\n" + "b" * 60_000)
    assert "more prompts than the limit of 100,000" in refusal("sd --prompts many.txt --prompts many.txt")
    assert "Prompt 2 of long.txt has 60,000 characters" in refusal("sd --prompts long.txt")


def test_a_grid_has_a_limit_of_its_own():
    assert "The grid has 2,000 cells" in refusal("ddpm --seed 1,2 --count 1000 --grid")


def test_the_reference_states_every_limit(pytestconfig):
    table = (pytestconfig.rootpath / "docs/commands.md").read_text("utf-8").partition("## Limits")[2]
    stated = [limit for limit in vars(limits).values() if isinstance(limit, limits.Limit)]
    assert stated and [limit for limit in stated if f"{limit.most:,} {limit.unit}" not in table] == []
