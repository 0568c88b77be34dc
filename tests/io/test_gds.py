import errno
import sys

import pytest
import torch

from offload_disk.alignment import BLOCK
from offload_disk.errors import Fallbacks, OffloadError, OffloadWarning
from offload_disk.io import File, Segment, gds, gds_probe, host_buffer, open_engine
from offload_disk.io.gds_probe import GdsSupport, probe_gds
from tests.support.cufile import REAL, run_on_real_cufile, use_cufile

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cuFile needs Linux")


@pytest.fixture
def library(monkeypatch):
    return use_cufile(monkeypatch)


@pytest.fixture
def arena():
    return host_buffer(8 * BLOCK, lock=False).data


@pytest.mark.slow
def test_the_contract_holds_on_nvidias_library():
    suites = ("tests/io/test_contract.py", "tests/io/test_faults.py", "tests/io/test_gds.py::test_the_real_mode")
    run_on_real_cufile(*suites, "-k", "gds")


@pytest.mark.skipif(not REAL, reason="runs inside test_the_contract_holds_on_nvidias_library")
def test_the_real_mode(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.warns(OffloadWarning, match="compatibility mode"):
        open_engine("gds").close()
    assert not list(tmp_path.iterdir())  # no cufile.log


def test_a_registered_buffer_is_addressed_by_its_base_and_an_offset(library, arena, make_file):
    file, content = make_file(BLOCK)
    with open_engine("gds") as engine:
        engine.register(arena)
        engine.submit(engine.prepare([Segment(file, 0, BLOCK, BLOCK, BLOCK)]), arena[BLOCK:], BLOCK).wait()
    assert library.transfers == [(arena.data_ptr(), 3 * BLOCK, BLOCK)]
    assert torch.equal(arena[3 * BLOCK : 4 * BLOCK], content)


def test_ordinary_host_memory_does_not_go_through_cufile(library, arena, make_file):
    file, content = make_file(8 * BLOCK)
    with open_engine("gds") as engine:
        engine.read(file, 0, arena).wait()
    assert torch.equal(arena, content) and not library.transfers


@pytest.mark.parametrize("ending", ["unregister", "close"])
def test_buffers_and_files_are_deregistered(library, arena, make_file, ending):
    file, _ = make_file(8 * BLOCK)
    engine = open_engine("gds")
    engine.register(arena)
    engine.register(arena)
    engine.read(file, 0, arena).wait()
    assert library.files and library.buffers
    file.close()
    engine.unregister(arena) if ending == "unregister" else engine.close()
    assert not library.files and not library.buffers


def test_a_buffer_that_cannot_be_registered_is_read_with_a_warning(library, arena, make_file):
    file, content = make_file(8 * BLOCK)
    library.refusals["cuFileBufRegister"] = 5016
    with open_engine("gds") as engine:
        with pytest.warns(OffloadWarning, match="5016"):
            engine.register(arena)
        library.buffers[arena.data_ptr()] = arena.nbytes  # the imitation has no buffers of its own
        engine.read(file, 0, arena).wait()
    assert torch.equal(arena, content) and library.transfers


@pytest.mark.parametrize(
    ("function", "result", "message"),
    [
        ("cuFileHandleRegister", 5027, "does not recognize the file's drive"),
        ("cuFileRead", -5008, "this file system has no GPUDirect Storage"),
        ("cuFileRead", -5999, "error 5999"),
        ("cuFileRead", -errno.EIO, "Input/output error"),
        ("cuFileRead", -1, "error -1"),
    ],
)
def test_cufiles_errors_name_the_file_and_the_cause(library, arena, make_file, function, result, message):
    file, _ = make_file(8 * BLOCK)
    library.refusals[function] = result
    with open_engine("gds") as engine, pytest.raises(OffloadError, match=rf"weights\.bin: .*{message}"):
        engine.register(arena)
        engine.read(file, 0, arena).wait()


def test_compatibility_mode_is_a_noted_fallback(library, monkeypatch):
    monkeypatch.setattr(gds, "probe_gds", lambda: GdsSupport("simulated", direct=False))
    with pytest.warns(OffloadWarning, match="compatibility mode"):
        open_engine("gds", fallbacks=(fallbacks := Fallbacks())).close()
    assert len(fallbacks.messages) == 1


@pytest.fixture
def probe(monkeypatch, tmp_path):
    monkeypatch.setenv("CUFILE_LOGFILE_PATH", str(tmp_path / "cufile.log"))
    monkeypatch.setattr(gds_probe, "lists_kernel_modules", lambda: True)
    return probe_gds.__wrapped__


def test_a_missing_library_is_an_error_that_says_where_to_get_it(probe, monkeypatch):
    monkeypatch.setattr(gds_probe, "find_library", lambda: "/nowhere/libcufile.so.0")
    with pytest.raises(OffloadError, match=r"cannot open shared object.*nvidia-cufile"):
        probe()


@pytest.mark.parametrize(
    ("script", "message"), [("import time; time.sleep(60)", "did not start"), ("import os; os._exit(9)", "status 9")]
)
def test_a_library_that_hangs_or_ends_its_process_is_an_error(probe, monkeypatch, tmp_path, script, message):
    (tmp_path / "probe.py").write_text(script)
    monkeypatch.setattr(gds_probe.cufile, "__file__", str(tmp_path / "probe.py"))
    monkeypatch.setattr(gds_probe, "_TIMEOUT_SECONDS", 0.2 if "sleep" in script else 60)
    with pytest.raises(OffloadError, match=message):
        probe()


def test_a_kernel_without_modules_is_refused_without_trying(probe, monkeypatch):
    monkeypatch.setattr(gds_probe, "lists_kernel_modules", lambda: False)
    with pytest.raises(OffloadError, match="/proc/modules"):
        probe()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::offload_disk.errors.OffloadWarning")
@pytest.mark.parametrize("registered", [True, False])
def test_device_memory_goes_to_a_file_and_back(tmp_path, registered):
    try:
        engine = open_engine("gds")
    except OffloadError as error:
        pytest.skip(str(error))
    original = torch.randint(256, (40_000_003,), dtype=torch.uint8, device="cuda")
    copy = torch.zeros_like(original)
    with engine, File(tmp_path / "tensor", "w") as file:
        if registered:
            engine.register(copy)
        engine.write(file, 0, original).wait()
        engine.read(file, 8, copy[8:]).wait()
    assert torch.equal(copy[8:], original[8:])
    assert file.path.read_bytes() == original.cpu().numpy().tobytes()
