"""Drives and memory limits, on copies of the kernel's files for machines that this one is not."""

import os
import sys

import psutil
import pytest

from offload_disk.io import available_memory, drive_of, home_folder, peak_memory, total_memory
from offload_disk.io.platform import drives, memory
from tests.support.portable import take_facilities_away

GIB = 1 << 30


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def mount(monkeypatch, folder, filesystem, options="rw"):
    mounts = [
        ("root", "/", "ext4", "rw"),
        ("hidden", str(folder), "xfs", "rw"),
        ("x", str(folder), filesystem, options),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)


def test_every_path_on_a_drive_has_its_key_whether_or_not_it_exists(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path.parent)
    assert drive_of(tmp_path) == drive_of(tmp_path / "not/yet") == drive_of(tmp_path / "link")
    assert drive_of(tmp_path).key.isalnum()


@pytest.mark.parametrize(
    ("filesystem", "options", "kind"),
    [
        ("nfs4", "rw", "network"),
        ("fuse.sshfs", "rw", "network"),
        ("NTFS", "rw,remote", "network"),
        ("fuseblk", "rw", "fuse"),
        ("tmpfs", "rw", "memory"),
        ("9p", "rw,aname=drvfs;path=C:\\;uid=1000", "windows-mount"),
    ],
)
def test_a_file_system_tells_its_kind(tmp_path, monkeypatch, filesystem, options, kind):
    mount(monkeypatch, tmp_path, filesystem, options)
    drive = drive_of(tmp_path / "models")
    assert (drive.filesystem, drive.kind) == (filesystem, kind)


@pytest.mark.skipif(sys.platform != "linux", reason="imitates /sys")
@pytest.mark.parametrize(
    ("device", "kind"),
    [
        ("pci/nvme0/nvme0n1/nvme0n1p2", "nvme"),
        ("pci/ata1/sda/sda1", "rotating"),
        ("pci/ata2/sdb", "ssd"),
        ("pci/virtio1/vda", "unknown"),
        ("pci/host3/sdc", "unknown"),
        ("virtual/dm-0", "rotating"),
        ("gone", "unknown"),
    ],
)
def test_a_block_device_tells_its_kind_unless_it_is_virtual(tmp_path, monkeypatch, device, kind):
    files = {
        "pci/nvme0/nvme0n1/nvme0n1p2/partition": 2,
        "pci/ata1/sda/sda1/partition": 1,
        "pci/ata1/sda/queue/rotational": 1,
        "pci/ata1/sda/device/vendor": "ATA",
        "pci/ata2/sdb/queue/rotational": 0,
        "pci/virtio1/vda/queue/rotational": 1,
        "pci/host3/sdc/queue/rotational": 1,
        "pci/host3/sdc/device/vendor": "Msft",
    }
    write_tree(tmp_path, files)
    (members := tmp_path / "virtual/dm-0/slaves").mkdir(parents=True)
    for member in ("pci/ata1/sda/sda1", "pci/ata2/sdb"):
        (members / os.path.basename(member)).symlink_to(tmp_path / member)
    number = tmp_path.stat().st_dev
    (tmp_path / f"{os.major(number)}:{os.minor(number)}").symlink_to(tmp_path / device)
    monkeypatch.setattr(drives, "_BLOCK_DEVICES", tmp_path)
    mount(monkeypatch, tmp_path, "ext4")
    assert drive_of(tmp_path).kind == kind


@pytest.mark.parametrize(
    "files",
    [
        {
            "membership": "0::/pod/box",
            "pod/memory.max": GIB,
            "pod/memory.high": "max",
            "pod/memory.current": GIB,
            "pod/memory.stat": f"anon 5\nactive_file {GIB // 8}\ninactive_file {GIB // 8}",
            "pod/box/memory.max": "max",
            "pod/box/memory.high": "max",
            "pod/box/memory.current": 5,
            "pod/box/memory.stat": "anon 5",
        },
        {
            "membership": "5:cpu,cpuacct:/\n4:memory:/docker/not-visible\n0::/",
            "memory/memory.limit_in_bytes": GIB,
            "memory/memory.usage_in_bytes": GIB,
            "memory/memory.stat": f"total_inactive_file {GIB // 4}",
        },
    ],
    ids=["v2, limited by a parent", "v1, in a container"],
)
def test_a_cgroup_limits_memory_and_its_page_cache_counts_as_available(tmp_path, monkeypatch, files):
    write_tree(tmp_path, files)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert (total_memory(), available_memory()) == (GIB, GIB // 4)


def test_a_bare_system_still_knows_its_memory_and_drives(tmp_path, monkeypatch):
    take_facilities_away(monkeypatch)
    assert 0 < available_memory() <= total_memory() == psutil.virtual_memory().total
    assert drive_of(tmp_path).key and peak_memory() > 0


def test_the_peak_of_memory_outlasts_its_use():
    ballast = b"x" * (64 << 20)
    with_ballast = psutil.Process().memory_info().rss
    del ballast
    assert peak_memory() > with_ballast - (16 << 20)


def test_the_home_folder_follows_the_environment(monkeypatch):
    monkeypatch.setenv("OFFLOAD_DISK_HOME", "~/fast")
    assert str(home_folder()) == os.path.normpath(os.path.expanduser("~/fast"))
    monkeypatch.setenv("OFFLOAD_DISK_HOME", "")
    assert "offload-disk" in home_folder().parts
