import os
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from offload_disk.errors import ArgumentError, OffloadError, OffloadWarning
from offload_disk.io import open_engine
from tests.support.native import require
from tests.support.portable import MISSING_FROM_OS, MISSING_MODULES, take_facilities_away

ROOT = Path(__file__).parents[2]


def test_the_native_code_was_built_and_is_the_default():
    require(find_spec("offload_disk.io._aio") and find_spec("offload_disk.io._guard"), "the C files were not built")
    with open_engine() as engine:
        assert engine.name == "aio"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has aio to miss")
def test_without_the_native_code_auto_warns_and_a_named_backend_raises(monkeypatch):
    take_facilities_away(monkeypatch)
    with pytest.warns(OffloadWarning, match="C compiler"):
        assert open_engine().name == "threads"
    with pytest.raises(OffloadError, match="was not built"):
        open_engine("aio")


@pytest.mark.filterwarnings("error")
def test_on_other_systems_threads_is_the_default_and_no_fallback(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert open_engine().name == "threads"


@pytest.mark.parametrize(
    "arguments",
    [{"backend": "uring"}, {"request_bytes": 5000}, {"request_bytes": 1 << 31}, {"queue_depth": 0}, {"workers": 1.5}],
)
def test_wrong_settings_are_refused(arguments):
    with pytest.raises(ArgumentError, match=next(iter(arguments))):
        open_engine(**arguments)


@pytest.mark.filterwarnings("ignore::offload_disk.errors.OffloadWarning")
def test_the_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["tensor_io.py", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples/tensor_io.py"), run_name="__main__")
    assert "came back" in capsys.readouterr().out and not list(tmp_path.iterdir())


def test_the_package_imports_and_runs_without_linuxs_facilities(tmp_path):
    script = f"""
import os, runpy, sys, filelock, numpy, psutil, torch
sys.modules.update(dict.fromkeys({MISSING_MODULES}))
for name in {(*MISSING_FROM_OS, "O_DIRECT", "register_at_fork", "fork")}:
    vars(os).pop(name, None)
runpy.run_path("examples/tensor_io.py", run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", script, os.fspath(tmp_path)], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "threads" in done.stdout
