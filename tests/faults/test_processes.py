"""Forks, exits and poor systems, with reads in flight."""

import errno
import gc
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import offload_disk
from offload_disk import OffloadError
from offload_disk.errors import OffloadWarning
from offload_disk.store import folder as folder_module
from tests.io.conftest import faults, faulty_aio  # noqa: F401
from tests.support import models
from tests.support.forking import in_forked_child
from tests.support.portable import take_facilities_away
from tests.support.routes import Case, on_route
from tests.support.stacks import Stack, rows

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, rlimits or kernel AIO")
on_the_cpu = pytest.mark.parametrize("route", ["direct", "mapped"], indirect=True)
NOBODY = 65534


def use_in_child(case):
    torch.set_num_threads(1)  # torch's own thread pool does not survive a fork
    assert torch.allclose(case.run(), case.expected, atol=1e-5)
    case.check_weights()
    case.offload.close()
    gc.collect()


@linux_only
@pytest.mark.parametrize("backend", ["aio", "threads"])
@pytest.mark.parametrize("route", ["direct"], indirect=True)
def test_a_child_forked_with_reads_in_flight_can_use_the_model(faults, make_case, backend):  # noqa: F811
    case = make_case(io_backend=backend)
    case.check()

    def child():
        faults.held = False
        use_in_child(case)

    case.offload.release()
    faults.held = True
    with ThreadPoolExecutor() as pool:
        call = pool.submit(case.run)
        try:
            faults.wait_until_stalled()
            in_forked_child(child)
        finally:
            faults.held = False
    assert torch.equal(call.result(), case.expected)


@linux_only
@on_the_cpu
@pytest.mark.parametrize("options", [{}, {"max_host_memory": "300KB"}], ids=["streamed", "with residents"])
@pytest.mark.parametrize("source", ["checkpoint", "spill"])
@pytest.mark.slow
def test_a_child_forked_between_calls_can_use_the_model_and_spoils_nothing(make_case, source, options):
    case = make_case(source, **options)
    case.check()

    def child():
        case.model.load_state_dict(case.weights)
        use_in_child(case)

    in_forked_child(child)
    case.check()
    assert case.file.exists()


@linux_only
@on_the_cpu
def test_a_child_forked_inside_a_block_can_use_the_model(make_case):
    case = make_case()

    def fork(module, args):
        hook.remove()
        in_forked_child(lambda: use_in_child(case))

    hook = case.model.blocks[2].linear.register_forward_pre_hook(fork)
    case.check()


@linux_only
@pytest.mark.parametrize("route", ["gpu"], indirect=True)
def test_a_forked_child_is_told_that_the_device_is_the_parents(make_case):
    case = make_case()
    case.check()
    offload = case.offload

    def child():
        with pytest.raises(OffloadError, match="fork"):
            case.run()
        offload.release()
        offload.close()

    in_forked_child(child)
    case.check()


@linux_only
@pytest.mark.parametrize("backend", ["threads"])
@pytest.mark.parametrize("route", ["direct"], indirect=True)
@pytest.mark.parametrize("action", ["set", "enable"])
@pytest.mark.parametrize("moment", [(folder_module, "check_writable"), (folder_module.SpillFolder, "partial_path")])
def test_a_child_forked_while_another_thread_spills_can_spill(make_case, monkeypatch, backend, action, moment):
    case, name = make_case(io_backend=backend), "blocks.0.linear.weight"
    new, parent, inside, forked = case.weights[name] * 2, os.getpid(), threading.Event(), threading.Event()
    step = getattr(*moment)

    def wait_for_the_fork(*arguments):
        if os.getpid() == parent:
            inside.set()
            forked.wait()
        return step(*arguments)

    def spill():
        if action == "enable":
            return offload_disk.enable_group_offload(Stack(3), "cpu", **case.options).close()
        case.offload.set(name, new)
        assert torch.equal(case.offload.get(name), new)

    def child():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(10)
        spill()

    shutil.rmtree(case.folder / "spill", ignore_errors=True)
    monkeypatch.setattr(*moment, wait_for_the_fork)
    os.register_at_fork(after_in_parent=forked.set)
    with ThreadPoolExecutor() as pool:
        spilling = pool.submit(spill)
        try:
            assert inside.wait(30)
            in_forked_child(child)
        finally:
            forked.set()
    spilling.result()


@linux_only
@on_the_cpu
@pytest.mark.parametrize("options", [{}, {"max_host_memory": "300KB"}], ids=["streamed", "with residents"])
@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.slow
def test_a_forked_child_reads_outputs_that_are_views_of_weights(make_case, options, closed):
    case, outputs = make_case(**options), []
    for block in case.model.blocks:
        block.linear.register_forward_hook(lambda module, args, output: outputs.append(module.weight[3:]))
    with warnings.catch_warnings(action="ignore"):
        case.check()
    if closed:
        case.offload.close()

    def child():
        assert all(torch.equal(out, weight[3:]) for out, weight in zip(outputs, case.weights.values(), strict=True))
        if not closed:
            with warnings.catch_warnings(action="ignore"):
                use_in_child(case)

    in_forked_child(child)
    in_forked_child(child)


@linux_only
@pytest.mark.parametrize("route", ["direct"], indirect=True)
@pytest.mark.filterwarnings("ignore:No slot was free")
def test_a_data_loaders_worker_reads_an_output_that_is_a_view_of_a_weight(make_case):
    case = make_case()
    layer = case.model.blocks[2].linear
    layer.register_forward_hook(lambda module, args, output: module.weight[:5])
    with torch.no_grad():
        output = layer(case.inputs)
    loader = torch.utils.data.DataLoader(output, batch_size=5, num_workers=1, multiprocessing_context="fork")
    assert torch.equal(next(iter(loader)), case.weights["blocks.2.linear.weight"][:5])


@linux_only
@on_the_cpu
def test_a_child_forked_inside_a_block_reads_the_weight_that_it_has_in_hand(make_case):
    case = make_case()

    def fork(module, args):
        def child():
            assert torch.equal(weight, case.weights["blocks.2.linear.weight"])

        weight = module.weight
        in_forked_child(child)

    case.model.blocks[2].linear.register_forward_pre_hook(fork)
    case.check()


@pytest.mark.parametrize("route", ["direct"], indirect=True)
def test_a_model_is_an_argument_of_a_spawned_process(make_case, tmp_path):
    case = make_case()
    arguments = (case.model, case.model.state_dict()), tmp_path / "received.pt"
    (process := multiprocessing.get_context("spawn").Process(target=torch.save, args=arguments)).start()
    process.join()
    model, state = torch.load(arguments[1], weights_only=False)
    for received in (model.state_dict(), state):
        assert all(torch.equal(received[name], weight) for name, weight in case.weights.items())
    case.check()


EXITING = """
import os, sys, threading, time
import torch
import offload_disk
from tests.support.stacks import Stack, rows

def serve(model):
    while True:
        model(inputs)

def between_calls(model):
    model(inputs)

def exit_inside_a_block(model):
    model.blocks[1].linear.register_forward_hook(lambda *call: sys.exit(0))
    model(inputs)

def while_a_daemon_is_in_a_call(model):
    inside = threading.Event()
    model.blocks[1].register_forward_hook(lambda *call: inside.set() or time.sleep(60))
    threading.Thread(target=serve, args=(model,), daemon=True).start()
    inside.wait()

torch.set_num_threads(1)
inputs, model = rows(width=1024), Stack(6, 1024)
offload_disk.enable_group_offload(model, "cpu", offload_to_disk_path=sys.argv[1])
endings = {"aio": [between_calls, while_a_daemon_is_in_a_call], "threads": [exit_inside_a_block]}
for backend in endings:
    for ending in endings[backend]:
        if (pid := os.fork()) == 0:
            offload_disk.enable_group_offload(model, "cpu", offload_to_disk_path=sys.argv[1], io_backend=backend)
            ending(model)
            sys.exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
os._exit(0)
"""


@linux_only
@pytest.mark.slow
def test_the_interpreter_exits_cleanly_with_reads_in_flight(tmp_path, pytestconfig):
    command = [sys.executable, "-W", "ignore", "-c", EXITING, str(tmp_path)]
    ended = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=200)
    assert (ended.returncode, ended.stdout.split(), ended.stderr) == (0, ["0"] * 3, "")


def causes(caught):
    return sorted(str(warning.message) for warning in caught if warning.category is OffloadWarning)


@linux_only
@pytest.mark.parametrize("backend", ["aio"])
def test_an_ordinary_user_without_aio_gets_the_same_bits_and_one_warning_for_each_cause(faults, monkeypatch):  # noqa: F811
    """With a container's 8 MiB of lockable memory, and a checkpoint in a folder that is read-only."""
    import resource

    def child():
        torch.set_num_threads(1)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (min(8 << 20, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]),) * 2)
        if os.geteuid() == 0:
            os.setgid(NOBODY)
            os.setuid(NOBODY)
        model.load_state_dict(load_file(folder / "models" / "model.safetensors"), assign=True)
        expected = model(inputs)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            offload = offload_disk.enable_group_offload(model, "cpu", offload_to_disk_path=folder / "user" / "spill")
            for _ in range(3):
                assert torch.equal(model(inputs), expected)
                offload.release()
        stats = offload.stats()
        assert stats.io_backend == "threads" and stats.bytes_read > 0 and stats.bytes_written == 0
        assert causes(caught) == sorted(stats.fallbacks), causes(caught)
        memlock, aio = causes(caught)
        assert "ulimit -l" in memlock and "io_setup" in aio

    Case("direct", Path(tempfile.mkdtemp(dir=os.environ["OFFLOAD_DISK_HOME"]))).check()  # imports all, while it can
    faults.setup_error = errno.EPERM
    model, inputs = Stack(4, 1200), rows(width=1200)
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are private
        (folder := Path(name)).chmod(0o755)
        monkeypatch.setenv("OFFLOAD_DISK_HOME", str(folder / "models" / "home"))
        for part in ("models", "user"):
            (folder / part).mkdir()
        save_file(model.state_dict(), folder / "models" / "model.safetensors")
        for part, mode in (("models/model.safetensors", 0o444), ("models", 0o555), ("user", 0o777)):
            (folder / part).chmod(mode)
        in_forked_child(child)


@pytest.mark.parametrize("make", [models.flux, models.t5])
@torch.no_grad()
def test_without_proc_fcntl_preadv_or_native_code_a_checkpoint_is_still_read_in_place(make, tmp_path, monkeypatch):
    make().save_pretrained(tmp_path / "model")
    model = type(make()).from_pretrained(tmp_path / "model")
    inputs = models.flux_inputs() if make is models.flux else {"input_ids": torch.tensor([[3, 4, 2]])}
    expected = model(**inputs)[0]
    take_facilities_away(monkeypatch)
    with warnings.catch_warnings(record=True) as caught, on_route("mapped"):
        warnings.simplefilter("always")
        offload = offload_disk.enable_group_offload(
            model, "cpu", persistence_threshold=0, offload_to_disk_path=tmp_path / "spill"
        )
        assert torch.equal(model(**inputs)[0], expected) and torch.equal(model(**inputs)[0], expected)
        stats = offload.stats()
        assert stats.io_backend == "threads" and stats.bytes_read > 0 and stats.bytes_written == 0
        model.load_state_dict(make(seed=1).state_dict())
        assert torch.allclose(model(**inputs)[0], make(seed=1)(**inputs)[0], atol=1e-5)
    assert causes(caught) == sorted(offload.stats().fallbacks)
    offload.close()
