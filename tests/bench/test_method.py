"""What keeps the figures honest. The clock in these tests is one that only the test moves."""

import inspect
import sys
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from offload_disk.bench import floor, machine
from offload_disk.bench import runner as runner_module
from offload_disk.bench.choices import FEWEST_TOKENS, MODES
from offload_disk.bench.models import Job
from offload_disk.bench.modes import (
    CACHE_DIT,
    DIFFSYNTH,
    DIFFUSERS,
    DIFFUSERS_LEAF,
    FROM_DISK,
    FROM_RAM,
    OURS,
    RESIDENT,
    available_peers,
)
from offload_disk.bench.pictures import REAL
from offload_disk.bench.race import COLD, WARM, Case, Race
from offload_disk.bench.report import Report
from offload_disk.bench.runner import Runner, Sample
from offload_disk.bench.steps import tokens_for
from offload_disk.errors import OffloadError
from offload_disk.io import File, drive_of

EVICTION_SECONDS = 0.5
JOB = Job(FEWEST_TOKENS)


@pytest.fixture
def seconds_of_a_turn(setup, monkeypatch):
    def measure(mode, durations):
        runner = Runner(setup, mode, setup.scratch)
        with torch.no_grad():
            runner.once(JOB, cold=False)
        clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now, sleep=lambda seconds: None)

        def forward(**inputs):
            clock.now += durations.pop(0)
            return [torch.zeros(1)]

        def evict(paths):
            clock.now += EVICTION_SECONDS

        monkeypatch.setattr(runner.target, "forward", forward)
        monkeypatch.setattr(runner_module, "time", clock)
        monkeypatch.setattr(machine, "time", clock)
        monkeypatch.setattr(machine, "evict", evict)
        return runner.turn(JOB, cold=True).seconds

    return measure


def test_our_step_after_a_rest_is_not_counted_and_no_pause_is_free(seconds_of_a_turn):
    assert seconds_of_a_turn(OURS, [3.0, 4.0]) == 4.0 + EVICTION_SECONDS


def test_a_peer_is_not_charged_for_emptying_the_cache(seconds_of_a_turn):
    assert seconds_of_a_turn(DIFFUSERS, [3.0]) == 3.0


def test_short_steps_are_averaged_after_a_warm_up(seconds_of_a_turn):
    assert seconds_of_a_turn(DIFFUSERS, [0.04, 0.02, 0.04]) == pytest.approx(0.03)


def test_no_step_repeats_an_input_and_the_plain_model_can_take_any_of_them(setup):
    runner = Runner(setup, RESIDENT, setup.scratch)
    calls = []
    with torch.no_grad():
        runner.once(JOB, cold=False)
        runner.target.register_forward_pre_hook(lambda _, __, inputs: calls.append(inputs), with_kwargs=True)
        turns = [runner.turn(job, cold=False) for job in (JOB, Job(9), JOB)]
        for name in ("hidden_states", "timestep"):
            assert len({call[name].flatten()[0].item() for call in calls}) == len(calls) >= 3
        assert runner.digests(turns[2].digests) == turns[2].digests


def test_the_floor_reads_every_byte_from_the_disk_and_past_the_page_cache(setup):
    [shard] = setup.shards
    with File(shard) as file:
        if not file.direct or drive_of(shard).kind == "memory":
            pytest.skip("the temporary folder has no direct reads")
        before = machine.disk_bytes()
        floor.direct_read_speed([shard])
        assert machine.disk_bytes() - before >= file.stat().st_size
        assert not file.cached(0, file.stat().st_size)


@pytest.fixture
def race(setup):
    with Race(setup, Report("steps", {}, {})) as race:
        yield race


def report_of(setup, *turns):
    """Each turn is a mode, the state of its cache, its digest, and the share of the model that the kernel read."""
    with Race(setup, Report("steps", {}, {})) as race:
        for mode, kind, digest, share_read in turns:
            sample = Sample(1.0, share_read * setup.model_bytes, setup.model_bytes, 0.0, 0, {JOB: digest})
            race.workers[mode] = SimpleNamespace(call=lambda method, sample=sample: sample)
            race.take(Case(mode, JOB, kind), Runner.turn)
        race.workers.clear()
    return race.report


def test_one_wrong_output_of_ours_fails_the_run(setup):
    turns = [(RESIDENT, WARM, "same", 0), (DIFFUSERS, COLD, "other", 1), (OURS, COLD, "same", 1)]
    report = report_of(setup, *turns)
    assert report.same_bits is True and not report.notes
    assert report_of(setup, *turns, (OURS, COLD, "other", 1), (OURS, WARM, "same", 0)).same_bits is False


@pytest.mark.parametrize(("kind", "share_read", "words"), [(COLD, 0, "not have run cold"), (WARM, 1, "from RAM")])
def test_a_cache_that_was_not_as_claimed_is_noted(setup, kind, share_read, words):
    [note] = report_of(setup, (DIFFUSERS, kind, "same", share_read)).notes
    assert words in note


def test_a_peer_that_cannot_run_here_is_left_out_with_a_note(setup, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffsynth", None)
    report = Report("steps", {}, {})
    assert [mode.name for mode in available_peers(setup, report)] == ["accelerate", "diffusers"]
    assert "diffsynth was left out: it is not installed." in report.notes and len(report.notes) == 3
    assert {mode.name for mode in FROM_DISK + FROM_RAM} < set(MODES)


@pytest.mark.parametrize(("package", "mode"), [("diffsynth", DIFFSYNTH), ("diffusers", DIFFUSERS_LEAF)])
def test_a_peer_computes_what_the_plain_model_does(setup, package, mode):
    if not find_spec(package):
        pytest.skip(f"needs {package}")
    plain, peer = (Runner(setup, each, setup.scratch) for each in (RESIDENT, mode))
    with torch.no_grad():
        for runner in (plain, peer):
            runner.once(JOB, cold=True)
        torch.testing.assert_close(peer.output(JOB), plain.output(JOB))


@pytest.mark.slow
def test_cache_dit_takes_the_options_that_it_is_given():
    """It cannot run without a GPU."""
    enable = pytest.importorskip("cache_dit").layerwise_cpu_offload
    assert {"onload_device", *CACHE_DIT.options} <= inspect.signature(enable).parameters.keys()


@pytest.mark.parametrize(
    ("name", "billions", "total"), [("flux", 11.9, 34), ("wan", 14.3, 40), ("qwen-image", 20.4, 55)]
)
def test_a_real_model_has_the_published_size(name, billions, total):
    sizes = {each.name: sum(map(torch.numel, each.build_empty().parameters())) for each in REAL[name].components}
    assert round(sizes["transformer"] / 1e9, 1) == billions and round(2 * sum(sizes.values()) / 1e9) == total


def test_a_peer_that_fails_is_noted_and_a_failure_of_ours_ends_the_run(race):
    race.enter(replace(DIFFUSERS, enable=len), JOB)
    assert race.report.notes[0].startswith("diffusers failed with TypeError") and not race.workers
    with pytest.raises(OffloadError, match="offload-disk failed with ArgumentError"):
        race.enter(replace(OURS, options={"offload_type": "no such level"}), JOB)


def test_a_worker_that_dies_is_an_error_and_not_a_hang(setup):
    with Runner.in_worker(setup, replace(OURS, name="a mode"), setup.scratch) as worker:
        worker.process.kill()
        with pytest.raises(OffloadError, match=r"a mode .* out of memory"):
            worker.call(Runner.load, watch=worker.process.memory_info)


@pytest.mark.parametrize(("goal", "expected"), [(0.1, FEWEST_TOKENS), (8.7, 800), (20.7, 2000), (1e6, 16384)])
def test_token_counts_are_found_without_running_a_long_step(goal, expected):
    def seconds_at(tokens):
        seconds = 0.7 + tokens / 100
        assert seconds < max(2, 0.7 * goal)
        return seconds

    assert tokens_for(goal, seconds_at) == expected
