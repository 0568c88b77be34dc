import ctypes
import errno
import importlib.util
import os
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import offload_disk.io
from offload_disk.io import File, gds, open_engine
from offload_disk.io.cufile import CuFile
from offload_disk.io.platform.descriptors import Descriptor
from tests.support.cufile import use_cufile
from tests.support.native import compile_library, require
from tests.support.portable import take_facilities_away


@pytest.fixture(params=["aio", "threads", "portable", "gds"])
def backend(request, monkeypatch):
    """Each engine's name, with the machine made ready for it. "portable" is `threads` on a bare system."""
    if request.param == "aio":
        require(importlib.util.find_spec("offload_disk.io._aio"), "the native engine was not built")
    elif request.param == "portable":
        take_facilities_away(monkeypatch)
        return "threads"
    elif request.param == "gds":
        use_cufile(monkeypatch)
        # CPU tensors play the part of device memory.
        registered = gds._Buffers._base_of
        monkeypatch.setattr(gds._Buffers, "_base_of", lambda self, call: registered(self, call) or call.address)
    return request.param


@pytest.fixture
def engine(backend):
    """With small requests and a shallow queue, so that small files take many of them."""
    with open_engine(backend, request_bytes=16384, queue_depth=4, workers=2) as opened:
        yield opened


@pytest.fixture
def make_file(tmp_path):
    """Gives an open file of random bytes that is not in the page cache, and those bytes."""

    def make(nbytes, name="weights.bin", mode="r"):
        content = torch.randint(1, 256, (nbytes,), dtype=torch.uint8)
        (tmp_path / name).write_bytes(content.numpy().tobytes())
        with File(tmp_path / name, "r+") as file:
            file.sync()
            file.evict()
        return File(tmp_path / name, mode), content

    return make


class Faults(ctypes.Structure):
    """How the drive misbehaves. `failing_call` counts from 1; the three errors are for kernel AIO's own calls."""

    _fields_ = tuple(
        (name, ctypes.c_long)
        for name in "calls failing_call most_bytes held waiting setup_error submit_error collect_error".split()  # noqa: SIM905
    )

    def wait_until_stalled(self):
        while not self.waiting:
            time.sleep(0.001)


@pytest.fixture(scope="session")
def faulty_aio(tmp_path_factory):
    sources = Path(offload_disk.io.__file__).with_name("_aio.c"), Path(__file__).with_name("faulty_drive.c")
    wraps = "-Wl,--wrap=syscall,--wrap=pread64,--wrap=pwrite64"
    path = compile_library(tmp_path_factory.mktemp("faulty") / "_aio.abi3.so", *sources, wraps)
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("faulty._aio", path))
    return module, Faults.in_dll(ctypes.CDLL(str(path)), "faults")


@pytest.fixture
def faults(backend, request, monkeypatch):
    """Puts a drive that can be made to misbehave under the engines that are opened from now on."""
    if backend == "aio":
        module, state = request.getfixturevalue("faulty_aio")
        ctypes.memset(ctypes.byref(state), 0, ctypes.sizeof(state))
        monkeypatch.setitem(sys.modules, "offload_disk.io._aio", module)
        return state

    state, lock = Faults(), threading.Lock()
    owner = CuFile if backend == "gds" else Descriptor
    real = owner.move

    def move(*arguments):
        *leading, length, offset = arguments
        with lock:
            state.waiting += 1
        while state.held:
            time.sleep(0.001)
        with lock:
            state.waiting -= 1
            state.calls += 1
            if state.calls == state.failing_call:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(*leading, min(length, state.most_bytes or length), offset)

    monkeypatch.setattr(owner, "move", move)
    return state


@pytest.fixture
def faulty_engine(backend, faults):
    with open_engine(backend, request_bytes=16384, queue_depth=4, workers=2) as opened:
        yield opened
        faults.held = False
