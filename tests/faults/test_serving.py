"""The way a server uses a model: from several threads, for a long time, and one model after another."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil
import pytest
import torch

import offload_disk
from offload_disk import OffloadError
from offload_disk.runtime import process
from tests.support import models
from tests.support.routes import WIDTH
from tests.support.stacks import Stack

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="counts descriptors")


class Usage(NamedTuple):
    descriptors: int
    threads: int
    spill_bytes: int
    rss: int

    @classmethod
    def now(cls, folder):
        own, files = psutil.Process(), [path for path in folder.rglob("*") if path.is_file()]
        spill_bytes = sum(path.stat().st_size for path in files if path.suffix != ".json")
        return cls(own.num_fds(), own.num_threads(), spill_bytes, own.memory_info().rss)


def assert_flat(one_round, rounds, folder, slack=0):
    """The second half of the rounds needs no more than the first. RSS has the allocator's noise."""
    gc.collect()
    samples = []
    for _ in range(rounds):
        one_round()
        samples.append(Usage.now(folder))
    halves = samples[: rounds // 2], samples[rounds // 2 :]
    early, late = (Usage(*map(max, zip(*half, strict=True))) for half in halves)
    assert late.descriptors <= early.descriptors + slack and late.threads <= early.threads + slack, (early, late)
    assert late.spill_bytes <= early.spill_bytes and late.rss <= early.rss + (4 << 20), (early, late)


def counts(usual, full):
    return pytest.mark.parametrize("count", [usual, pytest.param(full, marks=pytest.mark.exhaustive)])


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_threads_call_read_release_and_replan_at_once(make_case, eager_switching):
    case = make_case()

    def call():
        assert torch.equal(case.run(), case.expected)

    def call_a_block():
        with torch.inference_mode():
            case.model.blocks[4](case.inputs)

    def read():
        assert torch.equal(case.model.blocks[2].linear.weight, case.weights["blocks.2.linear.weight"])

    jobs = [call, call, call, call_a_block, read, case.check_weights, case.offload.release, case.offload.stats]
    jobs += [case.enable] if case.route != "gpu" else []
    with ThreadPoolExecutor(4) as pool:
        for future in [pool.submit(job) for job in jobs * 12]:
            future.result()
    case.check()


@pytest.mark.parametrize("route", ["direct"], indirect=True)
def test_a_call_sees_all_of_an_update_or_none_of_it(make_case, eager_switching):
    case, other = make_case("spill"), Stack(6, WIDTH, seed=1)
    either, states = (case.expected, other(case.inputs)), [other.state_dict(), case.weights]
    with ThreadPoolExecutor(3) as pool:
        futures = [(pool.submit(case.offload.update, state), pool.submit(case.run)) for state in states * 5]
    for update, call in futures:
        update.result()
        assert any(torch.equal(call.result(), expected) for expected in either)


@pytest.mark.parametrize("route", ["direct"], indirect=True)
def test_threads_enable_the_same_model_at_once(make_case, eager_switching):
    case = make_case("spill", enable=False)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: case.enable(), range(4)))) == 1
    case.check()


def test_closing_waits_for_the_call_that_is_running(make_case):
    case = make_case()
    closer = threading.Thread(target=case.offload.close)

    def after(index, x):
        if index == 1:
            closer.start()
            closer.join(0.05)
        return x

    assert torch.equal(case.run(after=after), case.expected)
    closer.join()
    with pytest.raises(OffloadError, match="closed"):
        case.run()


@pytest.mark.parametrize("action", ["release", "close"])
def test_a_model_cannot_be_released_or_closed_from_inside_its_call(make_case, action):
    case = make_case()
    with pytest.raises(OffloadError, match="between calls"):
        case.run(after=lambda index, x: getattr(case.offload, action)())
    case.check()


@counts(10, 1000)
def test_generations_leave_nothing_behind(tmp_path, count):
    pipe = models.flux_pipeline()
    expected = models.generate(pipe)
    offload = offload_disk.enable_group_offload(pipe, "cpu", persistence_threshold=0, offload_to_disk_path=tmp_path)

    def generation():
        assert torch.equal(models.generate(pipe), expected)

    assert_flat(generation, count, tmp_path)
    assert offload.stats().bytes_read > 0 and not offload.stats().fallbacks


@counts(40, 200)
@pytest.mark.parametrize("closing", [True, False], ids=["closed", "dropped"])
@pytest.mark.parametrize(
    ("route", "source"),
    [("direct", "spill"), pytest.param("mapped", "checkpoint", marks=pytest.mark.exhaustive)],
    indirect=["route"],
)
@pytest.mark.slow
def test_models_that_come_and_go_leave_nothing_behind(make_case, tmp_path, source, closing, count):
    """With the collector off, since in a large process it seldom looks at objects as old as a model."""

    def serve():
        case = make_case(source)
        case.check()
        if closing:
            case.offload.close()
            del case
            gc.collect(0)  # a closed model holds little, and is left to the collector

    gc.disable()
    try:
        assert_flat(serve, count, tmp_path, slack=0 if closing else 2)
    finally:
        gc.enable()


@pytest.mark.parametrize("route", ["direct", "gpu"], indirect=True)
def test_a_large_model_that_was_dropped_is_freed_before_the_next_is_planned(make_case, monkeypatch):
    monkeypatch.setattr(process, "_COLLECT_FROM_BYTES", 1)
    gc.disable()
    try:
        case = make_case()
        case.check()
        model = weakref.ref(case.model)
        del case
        make_case()
        assert model() is None
    finally:
        gc.enable()


_watchers = []


def test_a_steady_step_opens_no_file_allocates_no_weight_memory_and_writes_nothing(make_case):
    case = make_case("spill", blocks=12)
    for _ in range(4):
        case.check()
    if not _watchers:  # an audit hook cannot be removed
        _watchers.append(None)
        sys.addaudithook(lambda event, _, watchers=_watchers: watchers[0] is None or watchers[0].append(event))
    before, usage, _watchers[0] = case.offload.stats(), Usage.now(case.folder), (events := [])
    try:
        with torch.profiler.profile(profile_memory=True) as profile:
            events.clear()
            for _ in range(3):
                case.run()
            opened = {event for event in events if event == "open" or event.startswith(("mmap.", "os."))}
    finally:
        _watchers[0] = None
    after = case.offload.stats()
    assert not opened and Usage.now(case.folder).spill_bytes == usage.spill_bytes
    assert max(event.cpu_memory_usage for event in profile.events()) < WIDTH * WIDTH
    assert after.bytes_read > before.bytes_read and after.bytes_written == before.bytes_written
    assert (after.prefetch_misses, after.peak_host_bytes) == (before.prefetch_misses, before.peak_host_bytes)
