"""Which drive a path is on, and what kind of drive that is."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

Kind = Literal["nvme", "ssd", "rotating", "network", "fuse", "memory", "windows-mount", "unknown"]

_BLOCK_DEVICES = Path("/sys/dev/block")
_MEMORY = {"tmpfs", "ramfs", "devtmpfs"}
_NETWORK = {"nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "webdav", "afs", "ceph", "lustre", "beegfs", "gpfs"}
_NETWORK_FUSE = {"fuse.sshfs", "fuse.rclone", "fuse.s3fs", "fuse.gcsfuse", "fuse.glusterfs", "fuse.juicefs"}
# A hypervisor's disks claim to rotate, whatever is behind them.
_VIRTUAL_BUSES = ("virtio", "vbd-", "vmbus", "virtual")
_VIRTUAL_VENDORS = ("qemu", "vmware", "vbox", "msft", "virtual", "google", "amazon", "xen")
_SLOWEST_FIRST: tuple[Kind, ...] = ("rotating", "unknown", "ssd", "nvme")


@dataclass(frozen=True)
class Drive:
    key: str  # the same for every path on the drive and from one run to the next; fit for a file name
    filesystem: str
    kind: Kind


class _Mount(NamedTuple):
    device: str
    mountpoint: str
    fstype: str
    opts: str


def drive_of(path: str | os.PathLike[str]) -> Drive:
    """The drive that holds `path`, or would if it were created."""
    place = nearest_existing(path)
    mount = _mount_of(place)
    volume = (os.statvfs(place).f_fsid if hasattr(os, "statvfs") else 0) or place.stat().st_dev
    key = hashlib.sha256(f"{mount.fstype}:{volume}".encode()).hexdigest()[:16]
    return Drive(key, mount.fstype, _kind_of(mount, place))


def nearest_existing(path: str | os.PathLike[str]) -> Path:
    place = Path(os.path.realpath(os.path.expanduser(path)))
    return next((folder for folder in (place, *place.parents) if os.path.exists(folder)), place)


def lists_kernel_modules() -> bool:
    """A kernel built without modules, as in many small virtual machines, does not."""
    try:
        with open("/proc/modules", "rb"):
            return True
    except OSError:
        return False


def _mount_of(place: Path) -> _Mount:
    try:
        mounts = [_Mount(*mount[:4]) for mount in psutil.disk_partitions(all=True)]
    except OSError:
        mounts = []
    # Reversed, because the last of two mounts on one folder hides the first.
    above = [mount for mount in reversed(mounts) if place.is_relative_to(mount.mountpoint)]
    unlisted = _Mount("", "", "unknown", "remote" if place.drive.startswith("\\\\") else "")
    return max(above, key=lambda mount: len(mount.mountpoint), default=unlisted)


def _kind_of(mount: _Mount, place: Path) -> Kind:
    if mount.fstype in _MEMORY:
        return "memory"
    if mount.fstype == "drvfs" or "aname=drvfs" in mount.opts:
        return "windows-mount"
    if mount.fstype in _NETWORK | _NETWORK_FUSE or "remote" in mount.opts.split(","):
        return "network"
    if "fuse" in mount.fstype:
        return "fuse"
    if not hasattr(os, "major"):
        return "unknown"
    # btrfs gives its files a device number of no block device.
    has_node = mount.device.startswith("/dev/") and os.path.exists(mount.device)
    number = os.stat(mount.device).st_rdev if has_node else place.stat().st_dev
    try:
        return _kind_of_device(_BLOCK_DEVICES / f"{os.major(number)}:{os.minor(number)}")
    except OSError:
        return "unknown"


def _kind_of_device(link: Path) -> Kind:
    device = link.resolve()
    if (device / "partition").exists():
        device = device.parent
    if members := [_kind_of_device(member) for member in device.glob("slaves/*")]:  # LVM, LUKS or RAID
        return min(members, key=_SLOWEST_FIRST.index)
    if device.name.startswith("nvme"):
        return "nvme"
    if (device / "queue/rotational").read_text().strip() == "0":
        return "ssd"
    labels = [device / "device/vendor", device / "device/model"]
    maker = " ".join(label.read_text(errors="replace") for label in labels if label.exists()).lower()
    on_virtual_bus = any(part.lower().startswith(_VIRTUAL_BUSES) for part in device.parts)
    return "unknown" if on_virtual_bus or any(vendor in maker for vendor in _VIRTUAL_VENDORS) else "rotating"
