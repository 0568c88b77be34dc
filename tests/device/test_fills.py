"""Residents that are pinned or read ahead of their first use, and what may happen meanwhile."""

import gc
import threading

import pytest
import torch

from offload_disk import OffloadError
from offload_disk.plan import Tier
from offload_disk.runtime import OffloadedModel
from offload_disk.runtime.transfer.host_copies import HostCopy, Pinner
from offload_disk.runtime.transfer.streams import StreamDevice
from tests.support.stacks import BLOCK_BYTES, Stack, eventually, mapped, rows

pytestmark = pytest.mark.filterwarnings("error::offload_disk.errors.OffloadWarning")
BLOCKS = 24


def blocks_in(offload, tier):
    return [int(placed.name.split(".")[1]) for placed in offload.plan.groups if placed.tier is tier]


def test_a_fill_that_is_needed_before_the_reads_ahead_of_it_takes_no_memory_outside_the_plan(simulated, tmp_path):
    def fill(index, x):
        """As a text encoder's call does for the denoiser."""
        OffloadedModel.of(model).fill([f"blocks.{resident}"] if index == streamed[0] else [])
        return x

    model = mapped(Stack(BLOCKS), tmp_path)
    offload = simulated.enable(model, max_device_memory=6 * BLOCK_BYTES)
    resident, streamed = blocks_in(offload, Tier.DEVICE)[-1], blocks_in(offload, Tier.DISK)
    for order in ([resident, *streamed[2:]], streamed, streamed):
        model(rows(), order)
    offload.release()
    model(rows(), streamed)
    order = [*streamed[:2], resident, *streamed[2:]]
    assert torch.equal(model(rows(), order, fill), Stack(BLOCKS)(rows(), order))
    assert offload.stats().bytes_read > 0 and offload.stats().peak_device_bytes <= offload.plan.device_bytes


@pytest.mark.parametrize("calls", [2, 4])
def test_a_resident_that_has_arrived_early_is_not_allocated_again(simulated, tmp_path, calls):
    def wait_for_copies(index, x):
        transfers = offload._session.prefetcher._transfers.values()
        eventually(lambda: all(each.has_arrived for each in transfers if each.placed.is_set))
        return x

    model = mapped(Stack(BLOCKS), tmp_path)
    offload = simulated.enable(model, max_device_memory=12 * BLOCK_BYTES)
    model(rows(), range(calls), wait_for_copies)
    offload._session.fetcher.transport.allocate_planned()  # as "auto" does before a call of a new size
    assert offload.stats().bytes_read > 0 and offload.stats().peak_device_bytes <= offload.plan.device_bytes


def test_a_group_whose_fill_has_failed_is_read_again_by_its_first_use(simulated, tmp_path, monkeypatch):
    def fail(device, ticket):
        raise OffloadError("a bad sector")

    model = mapped(Stack(), tmp_path)
    offload = simulated.enable(model, max_host_memory="1GB")
    transport = offload._session.fetcher.transport
    with monkeypatch.context() as patch:
        patch.setattr(StreamDevice, "wait_read", fail)
        fills = list(filter(None, map(transport.fill, transport.groups)))
        eventually(lambda: all(each.has_arrived for each in fills))
    assert fills and all(each.error for each in fills)
    assert torch.equal(model(rows()), Stack()(rows())) and offload.stats().bytes_read >= len(fills) * BLOCK_BYTES


def test_pinning_goes_on_after_a_new_plan_has_cancelled_it(simulated, tmp_path, monkeypatch):
    model = mapped(Stack(), tmp_path)
    offload = simulated.enable(model, max_host_memory="1GB")
    transport = offload._session.fetcher.transport
    with monkeypatch.context() as patch:
        patch.setattr(Pinner, "submit", lambda *_: None)
        transport.prepare(transport.groups)
        transport.drop_slots()
    transport.prepare(transport.groups)
    eventually(lambda: all(each.buffer for each in transport._host_copies.values()))
    assert torch.equal(model(rows()), Stack()(rows())) and offload.stats().bytes_read > 0


@pytest.mark.parametrize("first", ["pinner", "reader"])
def test_a_dropped_model_may_be_collected_by_a_thread_that_pins_while_the_other_waits(
    simulated, tmp_path, monkeypatch, first
):
    def allocate(*args):
        threads_that_ask.append(threading.current_thread())
        if not threading.current_thread().name.endswith(first):
            pinning.wait()
        return real_allocate(*args)

    def host_buffer(device, nbytes, lock, staging=False):
        if not staging:
            pinning.set()
            dropped.wait()
            gc.collect()
        return real_host_buffer(device, nbytes, lock, staging)

    real_allocate, real_host_buffer = HostCopy.allocate, StreamDevice.host_buffer
    monkeypatch.setattr(HostCopy, "allocate", allocate)
    monkeypatch.setattr(StreamDevice, "host_buffer", host_buffer)
    before, threads_that_ask, pinning, dropped = set(threading.enumerate()), [], threading.Event(), threading.Event()
    transport = simulated.enable(mapped(Stack(), tmp_path), max_host_memory="1GB")._session.fetcher.transport
    group = next(each for each in transport.groups if each.tier is Tier.HOST)
    transport.prepare([group])
    transport.fill(group)
    eventually(lambda: len(threads_that_ask) == 2)
    simulated.offloads.clear()
    dropped.set()
    eventually(lambda: set(threading.enumerate()) <= before)
