"""What is read and written, and whether the counters say so."""

import os
import random
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from torch import nn

import offload_disk
from offload_disk.cli.run.summary import summarize
from offload_disk.io import File
from offload_disk.runtime.weights import spilling
from offload_disk.store import compaction
from tests.support.forking import in_forked_child
from tests.support.routes import WIDTH
from tests.support.stacks import BLOCK_BYTES, Stack, mapped, rows


def read_from_drives():
    return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Stack(32, seed=seed) for seed in range(6))

    def forward(self, x, choices):
        for layer in self.layers:
            x = layer(x, choices.sample(range(32), 2))
        return x


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("offload_type", ["leaf_level", "block_level"])
def test_experts_that_are_chosen_anew_cost_at_most_twice_their_bytes_by_the_kernels_count(tmp_path, offload_type):
    model, steps = mapped(Experts(), tmp_path), 20
    expected = [model(rows(), random.Random(step)) for step in range(steps)]
    options = {"offload_type": offload_type, "persistence_threshold": 0, "offload_to_disk_path": tmp_path}
    with closing(offload_disk.enable_group_offload(model, "cpu", **options)) as offload:
        with File(tmp_path / "model.safetensors") as file:
            file.sync()
            file.evict()
        kernel, counted = read_from_drives(), offload.stats().bytes_read
        for step in range(steps):
            assert torch.equal(model(rows(), random.Random(step)), expected[step])
        offload.release()
        kernel, counted = read_from_drives() - kernel, offload.stats().bytes_read - counted
        needed = steps * 6 * 2 * BLOCK_BYTES
        assert needed <= counted <= 2 * needed
        if not kernel:
            pytest.skip("the kernel counts no reads for this file system")
        assert counted == pytest.approx(kernel, rel=0.05)

        for _ in range(6):  # an order that repeats is foreseen again
            misses = offload.stats().prefetch_misses
            model(rows(), random.Random(0))
        assert offload.stats().prefetch_misses == misses


@pytest.mark.parametrize("source", ["checkpoint", "spill file"])
def test_editing_every_weight_under_a_small_budget_writes_the_model_once(tmp_path, monkeypatch, source):
    monkeypatch.setattr(compaction, "MIN_DEAD_BYTES", 0)
    monkeypatch.setattr(spilling, "SMALL", BLOCK_BYTES)  # each weight fills the backlog
    model, plain = mapped(Stack(80), tmp_path) if source == "checkpoint" else Stack(80), Stack(80)
    options = {"persistence_threshold": 0, "max_host_memory": 8 * BLOCK_BYTES, "offload_to_disk_path": tmp_path}
    with closing(offload_disk.enable_group_offload(model, "cpu", **options)) as offload:
        before = offload.stats().bytes_written
        for weight in (*model.parameters(), *plain.parameters()):
            weight.mul_(0.5)
        assert torch.allclose(model(rows()), plain(rows()), atol=1e-4)
        assert 80 * BLOCK_BYTES <= offload.stats().bytes_written - before <= 1.5 * 80 * BLOCK_BYTES
        assert all(map(torch.equal, model.state_dict().values(), plain.parameters()))


def write_inside_a_block(case):
    with case.model.blocks[1].linear.register_forward_pre_hook(lambda module, args: (module.weight.mul_(1), None)[1]):
        case.run()


@pytest.mark.parametrize(
    "write",
    [
        lambda case: case.model.load_state_dict(case.weights),
        lambda case: case.model.load_state_dict(case.model.state_dict()),
        lambda case: case.offload.update(case.weights),
        lambda case: [weight.mul_(1) for weight in case.model.parameters()],
        write_inside_a_block,
    ],
)
def test_a_write_that_changes_nothing_writes_nothing(make_case, write):
    case = make_case()
    write(case)
    case.check()
    assert case.offload.stats().bytes_written == 0


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize("route", ["direct"], indirect=True)
def test_wrapping_in_ddp_writes_nothing(make_case, tmp_path):
    def child():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", (tmp_path / "ranks").as_uri(), rank=0, world_size=1)
        case = make_case()
        case.model.adapter = nn.Linear(2, 2)
        case.check()
        written = case.offload.stats().bytes_written
        nn.parallel.DistributedDataParallel(case.model)
        case.check()
        assert case.offload.stats().bytes_written - written < 4 * WIDTH * WIDTH

    in_forked_child(child)


@pytest.mark.parametrize("route", ["direct"], indirect=True)
def test_a_write_that_changes_only_the_last_bit_is_kept(make_case):
    case = make_case()
    case.weights["blocks.1.linear.weight"].view(torch.int32)[-1, -1] ^= 1
    case.model.load_state_dict(case.weights)
    case.check_weights()
    assert 0 < case.offload.stats().bytes_written < 2 * 4 * WIDTH * WIDTH


@pytest.mark.parametrize("route", ["mapped"], indirect=True)
def test_mapped_bytes_are_counted_and_called_mapped(make_case):
    case, block = make_case(), 4 * WIDTH * WIDTH
    before = case.offload.stats()
    case.check()
    case.check()
    stats = case.offload.stats()
    assert block <= stats.peak_host_bytes < 6 * block
    assert stats.bytes_read - before.bytes_read == stats.bytes_mapped == pytest.approx(12 * block, rel=0.2)
    assert "mapped from the page cache" in summarize(case.offload, torch.device("cpu"), 1, 1.0, 1.0, 0)
