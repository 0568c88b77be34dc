"""cuFile for a machine without a GPU: a strict imitation, or NVIDIA's library reading into host memory.

The real one needs a process that was started for it. So a test calls `use_cufile`, which gives the imitation, and
another test runs the same test again through `run_on_real_cufile`.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from functools import partial
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.version import Version

from offload_disk.io import gds
from offload_disk.io.cufile import CuFile, Status
from offload_disk.io.gds_probe import GdsSupport, find_library
from offload_disk.io.platform.descriptors import Descriptor
from tests.support.native import compile_library, require

REAL = os.environ.get("OFFLOAD_DISK_TEST_CUFILE") == "real"
_ROOT = Path(__file__).parents[2]


class SimulatedCuFile:
    """Answers as libcufile does, and refuses what its documentation forbids."""

    def __init__(self):
        self.files = {}  # handle -> Descriptor
        self.buffers = {}  # base -> length
        self.transfers = []  # (base, at, length)
        self.refusals = {}  # function -> the code, or the count, that it returns instead

    def as_library(self):
        names = (name for name in dir(self) if name.startswith("cuFile"))
        return SimpleNamespace(**{name: partial(self._call, name) for name in names})

    def _call(self, name, *arguments):
        result = self.refusals[name] if name in self.refusals else getattr(self, name)(*arguments)
        return result if name in ("cuFileRead", "cuFileWrite") else Status(result or 0)

    def cuFileDriverOpen(self):
        pass

    def cuFileDriverGetProperties(self, properties):
        properties.supported_storage = 1 << 4  # NVMe

    def cuFileHandleRegister(self, handle, description):
        fd = handle.value = description.handle.fd
        if fd in self.files:
            return 5028
        if not os.fstat(fd).st_nlink:
            return 5031
        # Opened again without O_DIRECT, since cuFile takes any alignment.
        path = f"/proc/self/fd/{fd}"
        self.files[fd] = Descriptor(os.open(path, os.O_RDWR if os.lstat(path).st_mode & 0o200 else os.O_RDONLY))

    def cuFileHandleDeregister(self, handle):
        os.fstat(handle.value)  # must still be open
        del self.files[handle.value]

    def cuFileBufRegister(self, base, length, flags):
        if base in self.buffers:
            return 5023
        self.buffers[base] = length

    def cuFileBufDeregister(self, base):
        return 0 if self.buffers.pop(base, None) else 5024

    def cuFileRead(self, *arguments):
        return self._transfer(False, *arguments)

    def cuFileWrite(self, *arguments):
        return self._transfer(True, *arguments)

    def _transfer(self, write, handle, base, length, offset, at):
        if at + length > self.buffers.get(base, length):
            return -5017
        self.transfers.append((base, at, length))
        try:
            return self.files[handle.value].move(write, base + at, length, offset)
        except OSError as error:
            ctypes.set_errno(error.errno)
            return -1


def use_cufile(monkeypatch):
    """Lets the gds engine open, without a warning. Returns the imitation, or None on the real library.

    Of CPU tensors, only those in a registered buffer go through cuFile.
    """
    require(sys.platform == "linux", "cuFile needs Linux")
    library = gds.probe_gds().library if REAL else "simulated"
    monkeypatch.setattr(gds, "probe_gds", lambda: GdsSupport(library, direct=True))
    if REAL:
        return None
    simulated = SimulatedCuFile()
    driver = gds._Driver(CuFile(simulated.as_library()))
    monkeypatch.setattr(gds, "_open_driver", lambda: driver)
    return simulated


def run_on_real_cufile(*pytest_arguments):
    """Without a GPU the library works in compatibility mode, on tmpfs, if it sees a list of kernel modules."""
    require(os.path.exists(find_library()), "needs the nvidia-cufile package")
    if any(Version(wheel.version) < Version("1.20") for wheel in islice(distributions(name="nvidia-cufile"), 1)):
        pytest.skip("the older cuFile that comes with this torch does not start without a GPU")
    with tempfile.TemporaryDirectory() as build, tempfile.TemporaryDirectory(dir="/dev/shm") as tmpfs:
        shim = compile_library(Path(build, "shim.so"), Path(__file__).with_name("empty_modules.c"), "-ldl")
        env = {"LD_PRELOAD": str(shim), "CUFILE_FORCE_COMPAT_MODE": "true", "OFFLOAD_DISK_TEST_CUFILE": "real"}
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmpfs}/tests"]
        done = subprocess.run(
            [*command, *pytest_arguments], cwd=_ROOT, env=os.environ | env, capture_output=True, text=True
        )
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
