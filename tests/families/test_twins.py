"""Every twin gives the bits of its plain self while all of its weights stream from disk."""

import contextlib
import itertools

import pytest

import offload_disk
from offload_disk.plan import Tier
from offload_disk.runtime.transfer.fetcher import Fetcher
from tests.support.offloading import stream
from tests.support.simulated_gpu import simulated_gpu
from tests.support.twins import PIPELINES, TWINS
from tests.support.twins.twin import align_weights, assert_same_bits, models_in, run

DEVICES = {"cpu": contextlib.nullcontext, "simulated": simulated_gpu}
SETTINGS = list(itertools.product(["block_level", "leaf_level"], ["checkpoint", "memory"], DEVICES))


def matrix():
    """The twins take the settings in turn. Every pipeline runs on the CPU, and every third on both devices."""
    for index, twin in enumerate(TWINS):
        turn = index % len(SETTINGS)
        chosen = [SETTINGS[turn]]
        if twin in PIPELINES:
            chosen = [each for each in (SETTINGS[turn], SETTINGS[-1 - turn]) if "cpu" in each or index % 3 == 0]
        for setting in SETTINGS:
            marks = () if setting in chosen and not twin.slow else pytest.mark.exhaustive
            yield pytest.param(twin, *setting, marks=marks, id="-".join([twin.name.replace(" ", "_"), *setting]))


@pytest.fixture
def plans(monkeypatch):
    """Every plan that comes into force. Finding reusable layers makes a new one."""
    followed, follow = [], Fetcher.apply_plan

    def record(fetcher, plan, *rest):
        followed.append(plan)
        return follow(fetcher, plan, *rest)

    monkeypatch.setattr(Fetcher, "apply_plan", record)
    return followed


@pytest.mark.parametrize(("twin", "level", "source", "device"), list(matrix()))
def test_an_offloaded_twin_gives_the_same_bits(twin, level, source, device, tmp_path, plans):
    if source == "checkpoint":
        # Both come from the file: kernels choose their path by alignment, so loading can change the bits.
        original, folder = twin.build(), str(tmp_path / "checkpoint")
        original.save_pretrained(folder)
        plain, target = (twin.load(original, folder) for _ in range(2))
    else:
        plain, target = twin.build(), twin.build()
    twin.finish(plain)
    twin.finish(target)
    if device == "simulated":
        align_weights(plain)
    expected = run(twin.use, plain)

    with DEVICES[device]():
        offload = stream(target, tmp_path / "spill", level, share_passes=False)  # "auto" would go by the clock
        with contextlib.closing(offload):
            assert all(offload_disk.offload_of(model) is not None for model in models_in(target).values())
            for _ in range(twin.warm_ups):
                assert_same_bits(run(twin.use, target), expected)
            warm = offload.stats()
            assert_same_bits(run(twin.use, target), expected)
            steady, plan = offload.stats(), offload.plan

    assert {group.tier for group in plan.groups} <= {Tier.DISK, Tier.ROWS}
    assert steady.bytes_read > 0
    assert steady.stand_in_reads == warm.stand_in_reads
    assert steady.bytes_written == warm.bytes_written
    # With no budget set, the results of a first call come on top of its plan.
    results = sum(group.nbytes for group in plan.groups) // 16
    assert steady.peak_host_bytes <= max(each.host_bytes for each in plans) + results
    assert steady.peak_device_bytes <= max(each.device_bytes for each in plans) + results
