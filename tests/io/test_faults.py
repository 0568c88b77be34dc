"""Every engine under a drive that fails, stops short or stalls, and in a process that forks, is interrupted or ends."""

import errno
import os
import signal
import subprocess
import sys
import threading
import weakref

import pytest
import torch

from offload_disk.alignment import BLOCK
from offload_disk.errors import Fallbacks, OffloadError, OffloadWarning
from offload_disk.io import File, host_buffer, open_engine
from tests.support.forking import in_forked_child

if sys.platform != "win32":
    import resource

SIZE = 100_001
aio_only = pytest.mark.parametrize("backend", ["aio"], indirect=True)
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, signals or rlimits")


def zeros(nbytes=SIZE):
    return host_buffer(nbytes, lock=False).data[:nbytes]


def release_soon(faults):
    threading.Timer(0.02, setattr, (faults, "held", False)).start()


@pytest.mark.parametrize("direction", ["read", "write"])
def test_eio_at_any_call_names_the_file_and_spoils_no_later_request(faulty_engine, faults, make_file, direction):
    file, content = make_file(SIZE, mode="r+")
    move, buffer = getattr(faulty_engine, direction), zeros().copy_(content)
    move(file, 0, buffer).wait()
    assert faults.calls > 5
    for call in range(faults.calls):
        faults.calls, faults.failing_call = 0, call + 1
        with pytest.raises(OffloadError, match=rf"Cannot {direction} .*weights\.bin: Input/output error"):
            move(file, 0, buffer).wait()
    faults.failing_call = 0
    faulty_engine.read(file, 0, buffer.zero_()).wait()
    assert torch.equal(buffer, content)


def test_short_transfers_are_continued(faulty_engine, faults, tmp_path):
    faults.most_bytes = BLOCK
    content = zeros().random_()
    with File(tmp_path / "weights", "w") as file:
        faulty_engine.write(file, 0, content).wait()
        faulty_engine.read(file, 0, copy := zeros()).wait()
    assert torch.equal(copy, content) and faults.calls >= 2 * SIZE // BLOCK


@posix_only
def test_a_write_that_runs_out_of_room_is_an_error(engine, tmp_path):
    far = 1 << 28  # the limit binds log files too
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with File(tmp_path / "full", "w") as file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (far + 5 * BLOCK, before[1]))
        try:
            with pytest.raises(OffloadError, match=r"Cannot write .*full"):
                engine.write(file, far, zeros()).wait()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_ticket_waits_for_its_own_request_only(faulty_engine, faults, make_file):
    file, _ = make_file(SIZE)
    first = faulty_engine.read(file, 0, zeros())
    while not first.done():
        pass
    faults.held = True
    second = faulty_engine.read(file, 0, zeros())
    faults.wait_until_stalled()
    first.wait()
    assert not second.done()


def test_cancel_drops_what_has_not_started_and_waits_for_what_has(faulty_engine, faults, make_file):
    file, content = make_file(SIZE)
    faults.held = True
    buffers = [zeros() for _ in range(4)]
    running, middle, kept, last = (faulty_engine.read(file, 0, buffer) for buffer in buffers)
    faults.wait_until_stalled()
    for ticket in (middle, last, last):
        ticket.cancel()
    later = faulty_engine.read(file, 0, zeros())
    release_soon(faults)
    running.cancel()
    assert not faults.held and running.done()
    for ticket in (kept, later):
        ticket.wait()
    assert torch.equal(buffers[2], content) and not buffers[1].any() and not buffers[3].any()
    with pytest.raises(OffloadError, match="cancelled"):
        middle.wait()


def test_buffer_and_file_outlive_their_owner_until_the_request_ends(faulty_engine, faults, make_file):
    file, _ = make_file(SIZE)
    faults.held = True
    buffer = zeros()
    storage = weakref.ref(buffer.untyped_storage())
    ticket = faulty_engine.read(file, 0, buffer)
    file.close()
    del buffer
    assert storage() is not None
    faults.held = False
    ticket.wait()
    assert storage() is None


def test_an_exception_in_a_with_block_drops_reads_but_finishes_writes(backend, faults, make_file, tmp_path):
    file, content = make_file(SIZE)
    faults.held = True
    with pytest.raises(KeyError), open_engine(backend, request_bytes=BLOCK, queue_depth=1, workers=1) as engine:
        read = engine.read(file, 0, zeros())
        engine.write(File(tmp_path / "copy", "w"), 0, content)
        release_soon(faults)
        raise KeyError
    with pytest.raises(OffloadError, match="cancelled"):
        read.wait()
    assert (tmp_path / "copy").read_bytes() == file.path.read_bytes()


@posix_only
def test_ctrl_c_ends_a_wait_and_the_request_goes_on(faulty_engine, faults, make_file):
    file, content = make_file(SIZE)
    faults.held = True
    ticket = faulty_engine.read(file, 0, buffer := zeros())
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
            ticket.wait()
    finally:
        signal.signal(signal.SIGINT, before)
    faults.held = False
    ticket.wait()
    assert torch.equal(buffer, content)


@posix_only
def test_a_fork_with_reads_in_flight_harms_neither_side(faulty_engine, faults, make_file):
    file, content = make_file(SIZE)
    faults.held = True
    ticket = faulty_engine.read(file, 0, buffer := zeros())
    faults.wait_until_stalled()

    def child():
        faults.held = False
        assert ticket.done()
        ticket.cancel()
        with pytest.raises(OffloadError, match="before a fork"):
            ticket.wait()
        again = faulty_engine.read(file, 0, own := zeros())
        if faulty_engine.name == "gds":
            with pytest.raises(OffloadError, match="forked child"):
                again.wait()
        else:
            again.wait()
            assert own.numpy().tobytes() == file.path.read_bytes()
        faulty_engine.close()

    in_forked_child(child)
    faults.held = False
    ticket.wait()
    assert torch.equal(buffer, content)


EXITS_WITH_REQUESTS_IN_FLIGHT = """
import os, sys, threading
from offload_disk.io import File, host_buffer, open_engine

def leave(name, ending):
    source, copy = File(sys.argv[1]), File(f"{sys.argv[1]}.{name}.{ending}", "w")
    engine = open_engine(name, request_bytes=4096, workers=2)
    content = host_buffer(1 << 20, lock=False).data
    engine.read(source, 0, content).wait()
    tickets = [engine.read(source, 0, host_buffer(1 << 20, lock=False).data) for _ in range(50)]
    engine.write(copy, 0, content)
    threading.Thread(target=lambda: tickets[-1].cancel(), daemon=True).start()
    return tickets

kept = [leave(name, "kept") for name in sys.argv[2:]]
for name in sys.argv[2:]:
    leave(name, "dropped")
if hasattr(os, "fork"):
    if os.fork() == 0:
        sys.exit(0)
    assert os.wait()[1] == 0
sys.exit(7)
"""


@aio_only
@pytest.mark.slow
def test_the_interpreter_exits_cleanly_with_requests_in_flight_and_loses_no_write(backend, make_file):
    file, _ = make_file(1 << 20)
    script = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", EXITS_WITH_REQUESTS_IN_FLIGHT]
    done = subprocess.run([*script, file.path, "aio", "threads"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (7, "")
    assert [copy.read_bytes() == file.path.read_bytes() for copy in file.path.parent.glob("*.bin.*")] == [True] * 4


@aio_only
@pytest.mark.parametrize(("call", "code"), [("submit_error", errno.EAGAIN), ("collect_error", errno.EINTR)])
def test_passing_refusals_of_the_kernel_go_unnoticed(faulty_engine, faults, make_file, call, code):
    file, content = make_file(SIZE)
    setattr(faults, call, code)
    faulty_engine.read(file, 0, buffer := zeros()).wait()
    assert torch.equal(buffer, content) and getattr(faults, call) == 0


@aio_only
@pytest.mark.parametrize("call", ["submit_error", "collect_error"])
def test_other_refusals_of_the_kernel_are_errors(faulty_engine, faults, make_file, call):
    file, _ = make_file(SIZE)
    setattr(faults, call, errno.EINVAL)
    with pytest.raises(OffloadError, match="Invalid argument"):
        faulty_engine.read(file, 0, zeros()).wait()


@aio_only
@pytest.mark.parametrize(("code", "advice"), [(errno.EAGAIN, "aio-max-nr"), (errno.ENOSYS, "Allow the io_setup")])
def test_without_an_aio_context_auto_warns_once_and_a_named_backend_raises(faults, code, advice):
    faults.setup_error, fallbacks = code, Fallbacks()
    unusual = {"queue_depth": 77, "workers": 1}  # so that no idle context serves
    with pytest.raises(OffloadError, match=advice):
        open_engine("aio", **unusual)
    with pytest.warns(OffloadWarning, match=advice) as caught:
        assert [open_engine(fallbacks=fallbacks, **unusual).name for _ in range(2)] == ["threads"] * 2
    assert len(caught) == 1
