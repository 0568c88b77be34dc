import json

import pytest
import torch
from typer.testing import CliRunner

from offload_disk.bench.checkpoint import provide_checkpoint
from offload_disk.bench.models import Flux
from offload_disk.bench.runner import Setup
from offload_disk.cli import app


@pytest.fixture(scope="session")
def kept(tmp_path_factory):
    """Holds the checkpoints. fio splits file names at colons."""
    return tmp_path_factory.mktemp("bench") / "a drive: é"


@pytest.fixture(scope="session")
def bench(kept):
    def run(*arguments):
        options = ["--small", "--json", "--folder", str(kept), *["--repeats", "1"] * (arguments[0] != "accelerators")]
        command = () if arguments[0].startswith("--") else arguments[:1]
        result = CliRunner().invoke(app, ["bench", *command, *options, *arguments[len(command) :]])
        assert result.exit_code == 0, (result.stderr, result.exception)
        return json.loads(result.stdout)

    return run


@pytest.fixture
def setup(kept, tmp_path):
    kept.mkdir(exist_ok=True)
    model = Flux("flux", small=True)
    return Setup(model, torch.device("cpu"), provide_checkpoint(model, kept, copies=0), tmp_path, repeats=1)
