"""Which way the bytes go on the CPU, and what happens to slots that someone holds."""

import sys

import psutil
import pytest
import torch
from torch import nn

import offload_disk
from offload_disk.errors import OffloadWarning
from offload_disk.io import Engine
from tests.support.routes import WIDTH, Case, on_route
from tests.support.stacks import Stack, rows

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what is in the page cache")


@pytest.fixture
def reads(monkeypatch):
    """For each read of a group, whether it was out of the page cache."""
    seen, submit = [], Engine.submit

    def watch(*arguments, cached=False):
        seen.append(cached)
        return submit(*arguments, cached=cached)

    monkeypatch.setattr(Engine, "submit", watch)
    return seen


def mapped_bytes(path):
    return sum(region.rss for region in psutil.Process().memory_maps() if region.path == str(path))


def test_a_cold_file_is_read_directly_and_a_small_cached_one_is_copied(tmp_path, reads):
    case = Case("direct", tmp_path)
    case.check()
    assert reads and not any(reads)
    case.file.read_bytes()
    case.check()  # a cold file is looked at once in each pass
    reads.clear()
    case.check()
    assert reads and all(reads)


def test_a_large_cached_file_is_mapped_and_no_more_of_it_than_the_slots_hold(tmp_path, reads):
    with on_route("mapped"):
        case, most = Case("mapped", tmp_path, blocks=40), 0

        def measure(module, args):
            nonlocal most
            most = max(most, mapped_bytes(case.file))

        case.check()
        case.check()
        read = case.offload.stats().bytes_read
        for index in (0, 39):
            case.model.blocks[index].linear.register_forward_pre_hook(measure)
        case.check()
    plan, stats = case.offload.plan, case.offload.stats()
    assert not reads and stats.bytes_mapped == stats.bytes_read >= read + 40 * 4 * WIDTH * WIDTH
    assert 0 < stats.peak_host_bytes <= plan.slots * plan.slot_bytes
    assert 0 < most <= plan.slots * plan.slot_bytes


def test_the_route_follows_the_page_cache_both_ways(tmp_path, reads):
    with on_route("mapped"):
        case = Case("direct", tmp_path, blocks=12)
        held = case.offload._session.counters.host

        def never_both(module, args):
            address, arena = module.weight.data_ptr(), case.offload._session.fetcher.transport._arena
            assert arena is None or 0 <= address - arena.data_ptr() < arena.numel()

        for block in case.model.blocks:
            block.linear.register_forward_pre_hook(never_both)
        for case.route in ("direct", "mapped", "direct", "mapped"):
            if case.route == "direct":  # the kernel's readahead for one mapped group would bring so small a file back
                case.offload.release()
            case.prepare_page_cache()
            for _ in range(3):
                reads.clear()
                case.check()
            assert bool(reads) == bool(held.now) == (case.route == "direct")
    assert case.offload.stats().peak_host_bytes <= case.offload.plan.host_bytes


@pytest.mark.parametrize("route", ["direct", "mapped"])
def test_weights_that_are_kept_after_forward_stay_true_and_their_slots_come_back(tmp_path, route, recwarn):
    with on_route(route):
        case, kept = Case(route, tmp_path, blocks=12), []
        hooks = [
            block.linear.register_forward_hook(lambda module, args, output: kept.append(module.weight.t()))
            for block in case.model.blocks
        ]
        case.check()
        case.check()
        case.offload.release()
        case.check()
        assert all(map(torch.equal, kept, [weight.t() for weight in case.weights.values()] * 3))
        assert sum(warning.category is OffloadWarning for warning in recwarn) == (route == "direct")
        kept.clear()
        for hook in hooks:
            hook.remove()
        case.check()
        misses = case.offload.stats().prefetch_misses
        case.check()
    assert case.offload.stats().prefetch_misses == misses
    assert case.offload._session.counters.host.now <= case.offload.plan.host_bytes


def test_nested_groups_of_any_sizes_stay_within_the_plan(tmp_path):
    class Scaled(nn.Module):
        def __init__(self, count, inner):
            super().__init__()
            self.scale, self.inner = nn.Parameter(torch.ones(count, 128)), inner

        def forward(self, x):
            return self.inner(x) * self.scale[-1]

    model = nn.Sequential(Scaled(64, Scaled(512, Stack(1))), Scaled(256, Stack(1)))
    expected = model(rows())
    offload = offload_disk.enable_group_offload(
        model, "cpu", offload_type="leaf_level", persistence_threshold=0, offload_to_disk_path=tmp_path
    )
    with torch.no_grad():
        assert all(torch.equal(model(rows()), expected) for _ in range(4))
    assert offload.stats().peak_host_bytes <= offload.plan.host_bytes and not offload.stats().fallbacks
