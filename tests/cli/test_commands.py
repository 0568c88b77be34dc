"""Flags can never be taken back. A change to this table is a change to the public interface."""

import io
import re
import shlex
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import typer
from typer.testing import CliRunner

from offload_disk import cli
from offload_disk.errors import OffloadWarning

RUN = """
    MODEL --variant --revision --dtype --fp8 --config --device --max-device-memory --max-host-memory
    --offload-to-disk-path --offload-type --num-blocks-per-group --persistence-threshold
    --prompt -p --prompts --negative-prompt --image --guidance --steps --size --frames --count --seed
    --args --vae-tiling --output -o --fps --grid --trace --lora --denoiser --pipeline --exclude-modules
    --stage-checkpoint --no-stage-checkpoint --io-backend
    --reuse-results --no-reuse-results --share-passes --no-share-passes --compress --together
    --video --mask --component --scheduler --ip-adapter --textual-inversion
    --sigmas --shift --prediction --upscale --upscale-strength --literal-prompts --like --without
    --max-activation-memory
    --attention --cache --compile
"""
FLAGS = {
    "run": RUN,
    "serve": f"{re.sub('--grid|--trace', '', RUN)} --host --port --api-key --idle-release",
    "plan": f"{RUN} --compute-seconds --disk-speed --bus-speed --card --json",
    "doctor": "PATH --json",
    "tune": "PATH --seconds --size",
    "clean": "PATH --model --older-than --all",
    "bench": "--model --small --device --tokens --modes --cache --repeats --starts --folder --json",
    "bench budgets": "--model --small --device --percent --tokens --repeats --folder --json",
    "bench pictures": "--small --tokens --peers --no-peers --repeats --folder --json",
    "bench accelerators": "--small --folder --json",
    "bench generation": "--real --small --device --tokens --peers --no-peers --repeats --folder --json",
    "bench savings": "--model --small --device --tokens --heavy-tokens --repeats --folder --json",
    "bench weights": "--small --device --repeats --folder --json",
    "bench activations": "--small --repeats --folder --json",
    "bench io": "--folder --size --repeats --gds --json",
}


def commands_below(group):
    found = {}
    for name in group.list_commands(None) if hasattr(group, "list_commands") else ():
        found[name] = group.get_command(None, name)
        found |= {f"{name} {inner}": command for inner, command in commands_below(found[name]).items()}
    return found


@pytest.fixture(scope="module")
def commands():
    return commands_below(typer.main.get_command(cli.app))


@pytest.fixture(scope="module")
def sections(pytestconfig):
    parts = re.split(r"^## (.*)\n", (pytestconfig.rootpath / "docs/commands.md").read_text("utf-8"), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def test_the_commands_and_their_flags_are_these(commands):
    def flags(command):
        names = (name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts))
        return {name if name.startswith("-") else name.upper() for name in names}

    assert {name: flags(command) for name, command in commands.items()} == {
        name: set(text.split()) for name, text in FLAGS.items()
    }


@pytest.mark.parametrize("name", FLAGS)
def test_the_reference_has_every_flag_and_no_other(name, sections):
    documented = set(re.findall(r"`(--?[a-z][\w-]*|MODEL|PATH)[ `]", sections[name]))
    described_under_run = set(RUN.split()) & set(FLAGS[name].split()) if name in ("plan", "serve") else set()
    assert documented - {"--help"} | described_under_run == set(FLAGS[name].split())


@pytest.mark.parametrize("name", FLAGS)
def test_every_flag_has_help_within_80_columns(name, commands):
    assert all(parameter.help for parameter in commands[name].params)
    result = CliRunner().invoke(cli.app, [*name.split(), "--help"])
    assert result.exit_code == 0 and max(map(len, result.output.splitlines())) <= 80
    assert all(flag in result.output for flag in FLAGS[name].split() if flag[0] == "-")


def test_the_examples_in_the_reference_parse(commands, sections):
    examples = re.findall(r"^(?:offload-disk|.* -m offload_disk) (\w+)(.*)", "".join(sections.values()), re.MULTILINE)
    assert {name for name, _ in examples} == {name for name in FLAGS if " " not in name}
    for name, rest in examples:
        commands[name].make_context(name, shlex.split(rest))


def test_a_mistyped_command_gets_one_line():
    result = CliRunner().invoke(cli.app, ["docter"])
    assert (result.exit_code, result.output) == (2, "error: No such command 'docter'. Did you mean 'doctor'?\n")


def test_a_flag_before_the_command_gets_one_line_and_no_argument_gets_the_help():
    result = CliRunner().invoke(cli.app, ["--all", "clean"])
    assert (result.exit_code, result.output) == (2, "error: No such option: --all\n")
    output = CliRunner().invoke(cli.app, []).output
    assert "doctor" in output and "error" not in output


@pytest.mark.parametrize("name", ["plan", "tune", "clean"])
def test_the_home_of_an_unknown_user_gets_one_line(name):
    result = CliRunner().invoke(cli.app, [name, "~no-such-user/folder"], catch_exceptions=False)
    assert result.exit_code == 2 and re.fullmatch(r"error: .*~no-such-user.*\n", result.output)


def test_a_slow_path_is_one_line_without_source(monkeypatch, capsys):
    monkeypatch.setattr(cli, "app", lambda **_: warnings.warn("No AIO.", OffloadWarning, stacklevel=1))
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        cli.main()
    assert capsys.readouterr().err == "warning: No AIO.\n"


def main(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["offload-disk", *arguments])
    with warnings.catch_warnings(), pytest.raises(SystemExit) as ended:
        cli.main()
    return ended.value.code


def test_wildcards_in_an_argument_stay_text_on_windows(monkeypatch, tmp_path, capsys):
    (tmp_path / "a folder").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(typer.core, "os", SimpleNamespace(**vars(typer.core.os) | {"name": "nt"}))
    assert main(monkeypatch, "clean", "a *") == 2
    assert "a * is not a folder" in capsys.readouterr().err


def test_a_path_outside_the_code_page_is_printed(monkeypatch, tmp_path):
    (tmp_path / "狐").mkdir()
    monkeypatch.setattr(sys, "stdout", redirected := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(monkeypatch, "clean", str(tmp_path / "狐")) == 0
    assert rb"\u72d0" in redirected.buffer.getvalue()


def test_help_version_and_clean_do_not_wait_for_torch():
    lines = ["--help", "--version", "clean", *(f"{name} --help" for name in FLAGS)]
    program = "import sys; from offload_disk.cli import app\n"
    program += f"for line in {lines}: app(line.split(), standalone_mode=False)\nprint(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert re.search(r"^offload-disk \S+", printed, re.MULTILINE) and "No spill files" in printed
    assert {"torch", "numpy", "huggingface_hub"}.isdisjoint(printed.splitlines()[-1].split())
