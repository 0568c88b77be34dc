import json
import shutil
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from offload_disk.cli import app
from offload_disk.integrations.tested import TESTED
from offload_disk.io import Drive, HostBuffer, diagnosis
from offload_disk.io.gds_probe import GdsSupport
from offload_disk.io.profile import profile_path
from tests.support.portable import take_facilities_away

CHECKS = ["native engine", "direct I/O", "file system", "model cache", "free space", "tuning", "memory"]
CHECKS += ["huge pages", "memlock", "pinning", "GDS", "torch", "diffusers"]


@pytest.fixture(autouse=True)
def small_trial(monkeypatch):
    monkeypatch.setattr(diagnosis, "_TRIAL_BYTES", 8192)


def findings(path):
    result = CliRunner().invoke(app, ["doctor", str(path), "--json"])
    assert result.exit_code == 0, result.output
    found = {finding["check"]: SimpleNamespace(**finding) for finding in json.loads(result.stdout)["findings"]}
    assert all(finding.fix for finding in found.values() if finding.status == "warning")
    return found


def test_every_check_fits_on_one_screen():
    result = CliRunner().invoke(app, ["doctor"], env={"COLUMNS": "120"})
    assert result.exit_code == 0 and all(check in result.stdout for check in CHECKS)
    assert result.stdout.count("\n") <= 30


def test_a_file_a_folder_or_a_future_folder_is_examined_and_left_as_it_was(tmp_path):
    (tmp_path / "model [v2].bin").write_bytes(b"weights")
    for path in (tmp_path / "model [v2].bin", tmp_path, tmp_path / "not/yet"):
        assert list(found := findings(path))[: len(CHECKS)] == CHECKS and found["direct I/O"].status == "ok"
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("kind", ["network", "fuse", "windows-mount", "memory", "rotating", "nvme", "ssd", "unknown"])
def test_only_slow_kinds_of_drive_are_warned_of(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(diagnosis, "drive_of", lambda path: Drive("key", "somefs", kind))
    assert (findings(tmp_path)["file system"].status == "ok") == (kind in ("nvme", "ssd", "unknown"))


def test_a_model_cache_on_a_slow_drive_suggests_staging(tmp_path, monkeypatch):
    fast, slow = Drive("fast", "ext4", "nvme"), Drive("slow", "nfs", "network")
    monkeypatch.setattr(diagnosis, "drive_of", lambda path: fast if path == tmp_path.resolve() else slow)
    assert "stage_checkpoint" in findings(tmp_path)["model cache"].fix


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="imitates a Linux without a GPU")
def test_each_fault_of_a_poor_machine_comes_with_its_fix(tmp_path, monkeypatch):
    take_facilities_away(monkeypatch)
    monkeypatch.delattr("os.O_DIRECT")
    monkeypatch.setattr(diagnosis, "huge_page_mode", lambda: "never")
    monkeypatch.setattr(diagnosis, "lock_limit", lambda: 65536)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**9))
    monkeypatch.setattr(metadata, "version", lambda name: "0.1")
    monkeypatch.setattr(metadata, "requires", lambda name: ["torch>=2.11", "diffusers>=0.1"])
    profile_path(tmp_path).parent.mkdir()
    profile_path(tmp_path).write_text("{")
    found = findings(tmp_path)
    for check, fix in {
        "native engine": "C compiler",
        "direct I/O": "ext4",
        "free space": "offload-disk clean",
        "tuning": "offload-disk tune",
        "huge pages": "madvise",
        "memlock": "ulimit -l",
        "torch": "torch>=2.11",
    }.items():
        assert found[check].status == "warning" and fix in found[check].fix
    assert found["diffusers"].status == "ok"


def test_a_release_newer_than_the_tested_one_is_named(tmp_path, monkeypatch):
    versions = TESTED | {"diffusers": "99.0.0.dev0", "peft": "99.1", "torch": f"{TESTED['torch']}+cu130"}
    monkeypatch.setattr(metadata, "version", versions.get)
    found = findings(tmp_path)
    assert found["torch"].status == "ok" and "transformers" not in found
    for name in "diffusers", "peft":
        assert found[name].status == "warning" and f"{name}=={TESTED[name]}" in found[name].fix


def test_the_tested_releases_are_the_pinned_ones():
    pinned = (Path(__file__).parents[2] / "constraints.txt").read_text().lower().replace("_", "-").split()
    assert {f"{name}=={version}" for name, version in TESTED.items()} <= set(pinned)


@pytest.mark.parametrize("healthy", [True, False])
def test_with_a_gpu_pinning_and_the_mode_of_gds_are_told(tmp_path, monkeypatch, healthy):
    def host_buffer(nbytes, fallbacks, device=None):
        if not healthy:
            fallbacks.note("pinning", "Cannot pin memory. Pin less.")
        return HostBuffer(torch.empty(0), pinned=healthy, locked=healthy)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6) if healthy else (7, 5))
    monkeypatch.setattr(diagnosis, "host_buffer", host_buffer)
    monkeypatch.setattr(diagnosis, "probe_gds", lambda: GdsSupport("library", direct=healthy))
    found = findings(tmp_path)
    assert "bf16" not in found if healthy else "--dtype fp16" in found["bf16"].fix
    assert found["pinning"].status == ("ok" if healthy else "warning")
    assert ("true GPUDirect" if healthy else "compatibility mode") in found["GDS"].detail
