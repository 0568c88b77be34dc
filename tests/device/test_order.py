"""The waits that keep the ring right, and the absence of any that would keep it slow."""

import threading

import pytest
import torch
from torch import nn

from offload_disk import OffloadError
from offload_disk.plan import Tier
from offload_disk.runtime.transfer.streams import StreamDevice
from offload_disk.runtime.transfer.workers import DeviceTransfer
from tests.support.rigs import rig_on
from tests.support.simulated_cuda import RaceError
from tests.support.stacks import BLOCK_BYTES, BLOCKS, Stack, eventually, mapped, rows

WAITS = {
    "wait_read": "a copy .* reads pinned .* after a read on the disk",
    "wait_copied": "aten.* reads device .* after a copy",
    "wait_free": "a copy .* writes device",
    "wait_host_free": "a read on the disk writes pinned .* after a copy",
    "wait_allocator": "a copy .* writes device .* after the memory's previous use",
    "wait_idle": "freed memory .* after a copy",
}


def copied(gpu, since=0):
    return sum(step.nbytes for step in gpu.steps("copy", since))


def two_steps_and_release(folder, disk):
    model = Stack()
    with rig_on("simulated", folder) as rig:
        offload = rig.enable(model, disk=disk)
        model(rows())
        model(rows())
        eventually(lambda: copied(rig.gpu) > 2 * BLOCKS * BLOCK_BYTES)
        offload.release()


def test_the_list_of_waits_is_whole_and_they_are_enough(tmp_path):
    assert set(WAITS) == {name for name in vars(StreamDevice) if name.startswith("wait_")}
    two_steps_and_release(tmp_path, disk=True)
    two_steps_and_release(tmp_path, disk=False)


@pytest.mark.parametrize("wait", WAITS)
def test_no_wait_can_be_removed(tmp_path, monkeypatch, wait):
    monkeypatch.setattr(StreamDevice, wait, lambda *args, **kwargs: None)
    with pytest.raises(RaceError, match=WAITS[wait]):
        # From disk, the wait for a staging range may happen to cover a copy's other waits too.
        two_steps_and_release(tmp_path, disk=wait not in ("wait_copied", "wait_idle"))


def test_while_a_block_computes_the_next_is_copied_and_the_one_after_is_read(simulated):
    model, gpu = Stack(), simulated.gpu
    simulated.enable(model)
    ran = 0

    def linger(module, args, output):
        """Inside the block, so that no later hook can be what issues the work."""
        nonlocal ran
        ran += 1
        eventually(lambda: copied(gpu) >= (ran + 1) * BLOCK_BYTES)
        eventually(lambda: sum(step.nbytes for step in gpu.steps("read")) >= (ran + 2) * BLOCK_BYTES)

    model(rows())
    ran = BLOCKS
    for block in model.blocks:
        block.linear.register_forward_hook(linger)
    model(rows())  # its last block sees the next step's first arrive
    kernels, copies = gpu.steps("kernel"), gpu.steps("copy")
    assert {step.nbytes for step in copies} == {BLOCK_BYTES}
    for index in range(BLOCKS, 2 * BLOCKS):
        kernel, own, following = kernels[index], copies[index], copies[index + 1]
        assert kernel.follows(own)
        assert not kernel.follows(following) and not following.follows(kernel)


def test_without_use_stream_a_copy_waits_for_the_block_before_it_but_reads_run_ahead(simulated):
    model, gpu = Stack(), simulated.gpu
    simulated.enable(model, use_stream=False)
    model.blocks[0].linear.register_forward_hook(lambda *_: eventually(lambda: len(gpu.steps("read")) >= 2))
    model(rows())
    kernels, copies = gpu.steps("kernel"), gpu.steps("copy")
    assert all(copies[index + 1].follows(kernels[index]) for index in range(BLOCKS - 1))


def test_reads_run_ahead_past_groups_that_rest_in_ram(simulated):
    model, gpu = Stack(), simulated.gpu
    offload = simulated.enable(model, max_host_memory=9 * BLOCK_BYTES)
    assert [index for index, placed in enumerate(offload.plan.groups) if placed.tier is Tier.DISK] == [7]
    model(rows())
    model(rows())
    eventually(lambda: len(gpu.steps("read")) == 3)  # the last block, for the third call


@pytest.mark.parametrize("options", [{}, {"disk": False}, {"max_device_memory": 5 * BLOCK_BYTES}], ids=str)
def test_a_steady_step_allocates_nothing_and_never_waits_for_the_compute_stream(simulated, options):
    model, gpu = Stack(), simulated.gpu
    offload = simulated.enable(model, **options)
    for _ in range(2):
        model(rows())
    logged, waited, misses = len(gpu.log), len(gpu.host_waits), offload.stats().prefetch_misses
    for _ in range(3):
        model(rows())
    assert {step.kind for step in gpu.log[logged:]} <= {"read", "copy", "kernel"}
    assert {step.name for step in gpu.steps("copy", logged)} == {"a copy device from pinned"}
    for thread, stream in gpu.host_waits[waited:]:
        assert thread is not threading.current_thread() and stream is not gpu.default_stream
    assert offload.stats().prefetch_misses == misses


@pytest.mark.gpu
@pytest.mark.parametrize("disk", [True, False])
def test_on_a_gpu_a_steady_step_allocates_only_activations_and_never_synchronizes(tmp_path, disk):
    def allocations(model):
        for _ in range(3):
            before = torch.cuda.memory_stats()["allocation.all.allocated"]
            model(x)
        return torch.cuda.memory_stats()["allocation.all.allocated"] - before

    model, x = Stack(), rows().cuda()
    with rig_on("cuda", tmp_path) as rig:
        plain = rig.plain(model)
        rig.enable(model, disk=disk)
        assert allocations(model) == allocations(plain)
        torch.cuda.set_sync_debug_mode("error")
        try:
            model(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")


class Layers(nn.Module):
    """One block of several weights, whose sizes in floats are given."""

    def __init__(self, sizes):
        super().__init__()
        self.weights = nn.ParameterDict({f"w{index}": torch.randn(size) for index, size in enumerate(sizes)})

    def forward(self, x):
        return x + sum(weight.sum() for weight in self.weights.values())


@pytest.mark.parametrize(
    ("sizes", "copies"),
    [([128] * 6, 1), ([128, 128, 100, 128, 128], 2), ([100, 100, 100], 3)],
    ids=["aligned", "one odd size", "all odd"],
)
def test_neighbours_in_a_checkpoint_travel_in_one_copy_until_a_size_breaks_the_alignment(
    simulated, tmp_path, sizes, copies
):
    model = mapped(nn.Sequential(nn.Sequential(Layers(sizes))), tmp_path)
    offload = simulated.enable(model)
    model(rows())
    assert offload.plan.chunk_bytes >= (tmp_path / "model.safetensors").stat().st_size  # else a chunk ends a copy
    assert len(simulated.gpu.steps("copy")) == copies
    assert offload.stats().bytes_written == 0


def test_a_large_group_goes_in_chunks_and_each_is_copied_as_soon_as_it_is_read(simulated, monkeypatch):
    def wait_read(device, ticket):
        copies_before.append(len(gpu.steps("copy")))
        ticket.wait()

    model, gpu, copies_before = Stack(blocks=3, width=1024), simulated.gpu, []
    monkeypatch.setattr(StreamDevice, "wait_read", wait_read)
    plan = simulated.enable(model).plan
    model(rows(width=1024))
    chunks = plan.slot_bytes // plan.chunk_bytes
    assert chunks > 1 and copies_before[:chunks] == list(range(chunks))
    assert [step.nbytes for step in gpu.steps("copy")][: 3 * chunks] == [plan.chunk_bytes] * 3 * chunks


def test_a_group_in_pinned_ram_goes_in_one_copy_once_it_has_been_read(simulated, tmp_path):
    model, gpu = mapped(Stack(blocks=3, width=1024), tmp_path), simulated.gpu
    expected = Stack(blocks=3, width=1024)(rows(width=1024))
    plan = simulated.enable(model, max_host_memory="1GB").plan
    model(rows(width=1024))
    model(rows(width=1024))
    since = len(gpu.log)
    assert torch.equal(model(rows(width=1024)), expected)
    assert {step.nbytes for step in gpu.steps("copy", since)} == {4 * 1024 * 1024} != {plan.chunk_bytes}


def test_a_ram_resident_whose_first_fill_is_dropped_halfway_is_not_read_again_under_its_copies(
    simulated, tmp_path, monkeypatch
):
    def wait_read(device, ticket):
        if copied(gpu) > block_bytes:  # part of the second block is on its way
            dropped.wait(30)
        ticket.wait()

    def cancel(fill, original=DeviceTransfer.cancel):
        original(fill)
        dropped.set()

    def linger(index, x):
        eventually(lambda: copied(gpu) > block_bytes)
        return x

    model, gpu, dropped, block_bytes = Stack(blocks=3, width=1024), simulated.gpu, threading.Event(), 4 << 20
    expected = model(rows(width=1024), [0, 2, 1])
    monkeypatch.setattr(StreamDevice, "wait_read", wait_read)
    monkeypatch.setattr(DeviceTransfer, "cancel", cancel)
    simulated.enable(mapped(model, tmp_path), disk=False)
    assert torch.equal(model(rows(width=1024), [0, 2, 1], linger), expected)


def test_capturing_a_graph_is_refused_by_name_and_the_next_call_is_right(simulated):
    model = Stack()
    expected = model(rows())
    simulated.enable(model)
    model(rows())
    simulated.gpu.capturing = True
    with pytest.raises(OffloadError, match="cannot be captured in a CUDA graph"):
        model(rows())
    simulated.gpu.capturing = False
    assert torch.equal(model(rows()), expected)
