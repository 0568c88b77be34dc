"""Compressed weights rest in every tier, and are decoded into the slots."""

import contextlib
import itertools
import random
import threading

import pytest
import torch

from offload_disk.codec import Decoder
from offload_disk.io import Engine
from offload_disk.plan import Tier
from offload_disk.runtime.transfer.host import HostTransport
from offload_disk.runtime.transfer.streams import StreamDevice
from tests.faults.test_interrupts import interrupted
from tests.support.compressible import Model, in_checkpoint, nbytes_of, read_by
from tests.support.cufile import use_cufile
from tests.support.offloading import both_levels, stream
from tests.support.rigs import rig_on
from tests.support.routes import on_route
from tests.support.simulated_cuda import RaceError
from tests.support.stores import spill_files

PLAIN_BYTES = nbytes_of(Model())


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def rig(request, tmp_path):
    with rig_on(request.param, tmp_path / "spill") as rig:
        yield rig


def slots_of(plan):
    return plan.slots * plan.slot_bytes + plan.outer_bytes


def assert_same_steps(model, plain):
    """In order, and then in orders that the prefetcher does not foresee."""
    choices = random.Random(0)
    for order in [None, None, *(choices.choices(range(8), k=5) for _ in range(4)), None, None]:
        assert torch.equal(model(order=order), plain(order=order))


@both_levels
@pytest.mark.parametrize("width", [256, pytest.param(1000, marks=pytest.mark.exhaustive)])
def test_a_step_reads_the_compressed_bytes(tmp_path, level, width):
    plain, model = (in_checkpoint(tmp_path, blocks=3, width=width) for _ in range(2))
    offload = stream(model, tmp_path / "spill", level, compress=True)
    for _ in range(2):
        assert torch.equal(model(), plain())
    assert 0.65 < read_by(offload, model) / nbytes_of(plain) < 0.76
    assert 0.65 < offload.plan.bytes_per_step / nbytes_of(plain) < 0.72
    assert len(spill_files(tmp_path / "spill")) == 1
    assert offload.stats().peak_host_bytes <= offload.plan.host_bytes
    assert not offload.stats().fallbacks


def test_a_slot_is_hardly_larger_than_a_plain_block(tmp_path):
    plain = Model(blocks=1, width=1500)
    model = torch.nn.ModuleDict({"blocks": Model(blocks=1, width=1500).blocks})
    offload = stream(model, tmp_path, compress=True, num_blocks_per_group=1)
    x = plain.embed.weight[:2]
    assert torch.equal(model["blocks"][0](x), plain.blocks[0](x))
    assert 1 < offload.plan.slot_bytes / nbytes_of(plain.blocks) < 1.12


def test_with_72_percent_and_the_slots_in_ram_a_step_reads_nothing(tmp_path):
    plain, model = (in_checkpoint(tmp_path, width=512) for _ in range(2))
    options = dict(compress=True, num_blocks_per_group=1)
    budget = int(0.72 * nbytes_of(plain)) + slots_of(stream(model, tmp_path / "spill", **options).plan)
    offload = stream(model, tmp_path / "spill", max_host_memory=budget, **options)
    assert_same_steps(model, plain)
    assert read_by(offload, model) == 0
    assert any(placed.packed for placed in offload.plan.groups)
    assert offload.stats().peak_host_bytes <= budget


@pytest.mark.parametrize("share", [0.3, 0.6, 0.9, 1.3, 1.6, 2])
def test_any_budget_gives_the_same_bits_within_it(tmp_path, share):
    plain, model, budget = in_checkpoint(tmp_path), in_checkpoint(tmp_path), int(share * PLAIN_BYTES)
    offload = stream(model, tmp_path / "spill", compress=True, max_host_memory=budget)
    assert_same_steps(model, plain)
    assert offload.stats().peak_host_bytes <= offload.plan.host_bytes <= budget
    offload.release()
    assert_same_steps(model, plain)


def test_what_fits_decoded_is_decoded_once(tmp_path):
    plain, model = in_checkpoint(tmp_path), in_checkpoint(tmp_path)
    offload = stream(model, tmp_path / "spill", compress=True, max_host_memory=3 * PLAIN_BYTES)
    assert_same_steps(model, plain)
    assert not offload.plan.slots and not any(placed.packed for placed in offload.plan.groups)


@pytest.mark.parametrize(
    ("device", "host", "tiers"),
    [
        (None, None, {Tier.DISK}),
        (None, 2.0, {Tier.HOST}),
        (0.7, 0.6, {Tier.DEVICE, Tier.HOST, Tier.DISK}),
        (1.3, None, {Tier.DEVICE}),
        (3.0, None, {Tier.DEVICE}),
    ],
)
def test_on_a_device_every_tier_holds_compressed_bytes(rig, device, host, tiers):
    model = Model()
    plain = rig.plain(model)
    budgets = dict(
        max_device_memory=device and int(device * PLAIN_BYTES), max_host_memory=host and int(host * PLAIN_BYTES)
    )
    offload = rig.enable(model, compress=True, **budgets)
    assert {placed.tier for placed in offload.plan.groups if "blocks" in placed.name} == tiers
    assert_same_steps(model, plain)
    assert offload.stats().peak_device_bytes <= offload.plan.device_bytes
    assert offload.stats().peak_host_bytes <= offload.plan.host_bytes + 4096
    counters = offload._session.counters
    model()
    copied = counters.bytes_copied
    for _ in range(10):
        model()
    assert counters.bytes_copied - copied <= (0 if tiers == {Tier.DEVICE} else 10 * 0.78 * PLAIN_BYTES)
    offload.release()
    assert_same_steps(model, plain)


PLACES = {
    "disk": {},
    "packed": {"max_device_memory": int(1.3 * PLAIN_BYTES), "max_host_memory": int(1.2 * PLAIN_BYTES)},
}
each_place = pytest.mark.parametrize("budgets", PLACES.values(), ids=PLACES)


@each_place
def test_a_steady_step_on_the_cpu_allocates_nothing(tmp_path, monkeypatch, budgets):
    model = Model()
    offload = stream(model, tmp_path, compress=True, **budgets)
    model(), model()
    for owner, name in ((HostTransport, "_allocate"), (Decoder, "prepare"), (Engine, "prepare")):
        monkeypatch.setattr(owner, name, lambda *arguments, name=name, **keywords: pytest.fail(name))
    model(), model()
    assert offload.stats().prefetch_hits > 16


@each_place
def test_a_device_decodes_on_its_copy_stream_and_allocates_nothing(tmp_path, budgets):
    model = Model()
    with rig_on("simulated", tmp_path) as rig:
        rig.enable(model, compress=True, **budgets)
        model(), model()
        since, waits = len(rig.gpu.log), len(rig.gpu.host_waits)
        model(), model()
        decodes = [step for step in rig.gpu.steps("kernel", since) if step.name == "decoding"]
        assert decodes and all(step.timeline is not rig.gpu.default_stream for step in decodes)
        assert not rig.gpu.steps("allocate", since)
        assert all(wait.thread is not threading.main_thread() for wait in rig.gpu.host_waits[waits:])


def test_decoding_a_packed_group_needs_its_wait_for_the_slot(tmp_path, monkeypatch):
    model = Model()
    with pytest.raises(RaceError, match="decoding"), rig_on("simulated", tmp_path) as rig:
        rig.enable(model, compress=True, **PLACES["packed"])
        model(), model()
        monkeypatch.setattr(StreamDevice, "wait_free", lambda *arguments, **keywords: None)
        model(), model()


@pytest.mark.filterwarnings("ignore:cuFile runs in compatibility mode")
@each_place
def test_gds_reads_compressed_bytes(tmp_path, monkeypatch, budgets):
    use_cufile(monkeypatch)
    model, plain = Model(), Model()
    with rig_on("simulated", tmp_path) as rig:
        offload = rig.enable(model, compress=True, io_backend="gds", **budgets)
        assert_same_steps(model, plain)
        assert offload.stats().io_backend == "gds" and offload.stats().bytes_read > 0


@pytest.mark.parametrize("share", [None, 1.6])
@pytest.mark.parametrize("route", ["direct", "gpu"])
@pytest.mark.parametrize("stride", [401, pytest.param(23, marks=pytest.mark.exhaustive)])
def test_ctrl_c_at_any_moment_leaves_a_model_that_works(tmp_path, route, share, stride):
    plain, model = Model(blocks=4, width=64), Model(blocks=4, width=64)
    budget = {"max_device_memory" if route == "gpu" else "max_host_memory": share and int(share * nbytes_of(plain))}
    with on_route(route), contextlib.closing(stream(model, tmp_path, compress=True, **budget)) as offload:
        for moment in itertools.count(0, stride):
            if not interrupted(lambda: (model(), offload.release()), moment):
                break
            assert torch.equal(model(), plain())
            offload.release()
    assert moment > stride
