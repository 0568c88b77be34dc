"""The runtime over the gds engine: disk to device with no stop in RAM."""

import pytest
import torch

from offload_disk import OffloadError
from offload_disk.io.gds_probe import probe_gds
from offload_disk.runtime.transfer.streams import StreamDevice
from tests.support.cufile import REAL, run_on_real_cufile, use_cufile
from tests.support.rigs import rig_on
from tests.support.simulated_cuda import RaceError
from tests.support.simulated_memory import Kind
from tests.support.stacks import BLOCK_BYTES, Stack, mapped, rows, wander

pytestmark = pytest.mark.filterwarnings("ignore:cuFile runs in compatibility mode")


@pytest.fixture(autouse=True)
def cufile(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        return use_cufile(monkeypatch)
    try:
        probe_gds()
    except OffloadError as error:
        pytest.skip(str(error))


def stack_from(source, folder):
    """A spill file aligns every weight for the device. A checkpoint's header leaves them anywhere."""
    model = Stack()
    if source == "checkpoint":
        assert mapped(model, folder).blocks[0].linear.weight.data_ptr() % 512
    return model


@pytest.mark.parametrize("source", ["spill", "checkpoint"])
@pytest.mark.parametrize(
    "options",
    [{}, {"use_stream": False}, {"max_device_memory": 7 * BLOCK_BYTES, "max_host_memory": 3 * BLOCK_BYTES}],
    ids=["two slots", "one slot", "three tiers"],
)
def test_gds_gives_the_same_bits(rig, tmp_path, source, options):
    model, expected = stack_from(source, tmp_path), rig.plain(Stack())(rows().to(rig.device))
    offload = rig.enable(model, io_backend="gds", **options)
    for _ in range(3):
        assert torch.equal(model(rows()), expected)
    stats = offload.stats()
    assert stats.io_backend == "gds" and stats.bytes_read > 0
    assert stats.peak_device_bytes == offload.plan.device_bytes


@pytest.mark.parametrize(("source", "copies"), [("spill", set()), ("checkpoint", {"a copy device from device"})])
def test_no_byte_stops_in_ram_and_only_misaligned_weights_are_copied(simulated, tmp_path, source, copies):
    model, gpu = stack_from(source, tmp_path), simulated.gpu
    offload = simulated.enable(model, io_backend="gds")
    for _ in range(2):
        model(rows())
    assert {step.name for step in gpu.steps("copy")} == copies
    assert gpu.buffers.bytes_of(Kind.PINNED) == gpu.buffers.bytes_of(Kind.PAGEABLE) == 0
    assert offload.stats().peak_host_bytes == 0
    offload.release()
    gpu.check()
    assert gpu.buffer_bytes == 0


@pytest.mark.parametrize(
    ("source", "wait"),
    [("spill", "wait_read"), ("spill", "wait_free"), ("spill", "wait_allocator"), ("checkpoint", "wait_host_free")],
)
def test_no_wait_can_be_removed(tmp_path, monkeypatch, source, wait):
    model = stack_from(source, tmp_path)
    monkeypatch.setattr(StreamDevice, wait, lambda *args, **kwargs: None)
    with pytest.raises(RaceError, match="a read on the disk"), rig_on("simulated", tmp_path / "spill") as rig:
        rig.enable(model, io_backend="gds")
        model(rows())


@pytest.mark.filterwarnings("ignore:No slot was free")
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 25))])
@pytest.mark.parametrize("source", ["spill", "checkpoint"])
def test_wrong_guesses_cost_no_bits(rig, tmp_path, source, seed):
    wander(rig, stack_from(source, tmp_path), seed, io_backend="gds")


@pytest.mark.skipif(REAL, reason="this is that run")
@pytest.mark.slow
def test_the_same_holds_on_nvidias_own_library():
    run_on_real_cufile(__file__, "-m", "not gpu", "-k", "same_bits or stops_in_ram")


@pytest.mark.parametrize("source", ["spill", "checkpoint"])
def test_reads_land_on_whole_blocks_though_the_allocator_aligns_to_less(simulated, tmp_path, cufile, source):
    model = stack_from(source, tmp_path)
    simulated.enable(model, io_backend="gds")
    model(rows())
    if cufile is None:
        pytest.skip("only the imitation of cuFile lists its transfers")
    assert {(base + at) % 4096 for base, at, _ in cufile.transfers} == {0}
