import json
import shutil
import sys

import pytest
from typer.testing import CliRunner

from offload_disk.bench import floor, io
from offload_disk.cli import app
from offload_disk.errors import OffloadError
from tests.support.portable import take_facilities_away


@pytest.fixture(autouse=True)
def no_deepspeed(monkeypatch):
    """It would compile for minutes."""
    monkeypatch.setitem(sys.modules, "deepspeed", None)


def bench(folder, *options):
    return CliRunner().invoke(app, ["bench", "io", "--folder", str(folder), "--size", "8MiB", *options])


def test_rounds_are_interleaved_and_a_failing_peer_is_only_a_note(tmp_path, monkeypatch):
    order = []

    def fio_speed(path, write, engine, request, depth):
        if write or engine != "libaio":
            raise OffloadError("blocked")
        order.append(request)
        return {"1M": 1.0, "8M": 1e15}[request]

    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(io, "fio_speed", fio_speed)
    result = bench(tmp_path, "--repeats", "2", "--json")
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    cases = report["tables"]["engines"]
    assert order == ["1M", "8M", "8M", "1M"] and all(len(case["speed"]["values"]) == 2 for case in cases)
    variants = {case["variant"] for case in cases if case["tool"] == "threads"}
    assert variants >= {"pageable", "huge pages", "huge pages, busy interpreter"}
    assert report["targets"] and not any(target["met"] for target in report["targets"])  # against fio's best
    assert sum("blocked" in note for note in report["notes"]) == 2 and not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore::offload_disk.errors.OffloadWarning")
def test_it_runs_on_a_bare_system_and_says_what_is_missing(tmp_path, monkeypatch):
    take_facilities_away(monkeypatch)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    result = bench(tmp_path, "--repeats", "1")
    assert result.exit_code == 0, result.output
    assert all(text in result.stdout for text in ("threads", "The aio engine", "fio is not", "DeepSpeed is not"))


@pytest.mark.skipif(not shutil.which("fio") or sys.platform != "linux", reason="needs fio")
def test_fio_is_read_whatever_the_folders_name(tmp_path):
    (path := tmp_path / "a:b c" / "file").parent.mkdir()
    path.write_bytes(bytes(2 << 20))  # fio refuses a file that is smaller than one request
    assert floor.fio_speed(path, False) > 0
    with pytest.raises(OffloadError):
        floor.fio_speed(path, False, "no-such-engine", "1M", 1)


def test_a_size_that_is_too_small_gets_one_line(tmp_path):
    result = bench(tmp_path, "--size", "1MB")
    assert result.exit_code == 2 and result.stderr.count("\n") == 1
