"""Every twin keeps its bits with all savings forced on, and reads less for it."""

import contextlib
import inspect
from functools import partial

import pytest
import torch

import offload_disk
from offload_disk.api import run_tasks, what_was_shared
from offload_disk.integrations.methods import intercepted_by_subclass
from offload_disk.integrations.purity import foreign_code
from tests.support.simulated_gpu import simulated_gpu
from tests.support.staggering import submit_a_step_apart
from tests.support.twins import PIPELINES, TWINS
from tests.support.twins.encoders import ENCODERS
from tests.support.twins.twin import assert_same_bits, models_in, picture, run, tensors_in

DEVICES = {"cpu": contextlib.nullcontext, "simulated": simulated_gpu}
BY_DEFAULT = {"Flux ControlNet", "Modular SDXL", "Qwen-Image 2.1"}
GUIDED_IN_PASSES = {"Flux 2 Klein", "Chroma", "CogView4", "Lumina 2", "Nucleus MoE", "LongCat Audio", "FLUX.3", "Wan"}
GUIDED_IN_PASSES |= {"Wan image-to-video", "Wan VACE", "Modular SDXL", "Modular LTX-2"}
ONE_BY_ONE = {"Perturbed-attention guidance"}  # it changes the processors for the length of a generation


def matrix():
    for twin in TWINS:
        if twin in PIPELINES or twin in ENCODERS:
            for level, device in (("block_level", "cpu"), ("leaf_level", "cpu"), ("block_level", "simulated")):
                usual = twin.name in BY_DEFAULT and (level, device) == ("block_level", "cpu")
                name = "-".join([twin.name.replace(" ", "_"), level, device])
                yield pytest.param(twin, level, device, marks=() if usual else pytest.mark.exhaustive, id=name)


@pytest.mark.filterwarnings("ignore::offload_disk.errors.OffloadWarning")
@pytest.mark.parametrize(("twin", "level", "device"), list(matrix()))
def test_twins_that_share_reads_give_the_same_bits(twin, level, device, tmp_path):
    def seeded_use(own):
        torch.manual_seed(0)
        return twin.use(own)

    plain, target, outcomes = twin.build(), twin.build(), {}
    twin.finish(plain)
    twin.finish(target)
    assert not any(foreign_code(model) for name, model in models_in(plain).items() if "text_encoder" in name)
    expected = run(twin.use, plain)
    options = dict(offload_type=level, offload_to_disk_path=tmp_path, persistence_threshold=0, share_passes=True)
    with DEVICES[device](), contextlib.closing(offload_disk.enable_group_offload(target, "cpu", **options)) as offload:
        assert_same_bits(run(twin.use, target), expected)
        alone = offload.stats()
        offload.release()
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            run_tasks(target, [seeded_use] * 2, 2, outcomes.__setitem__, seeded=True)
        both, shared = offload.stats(), what_was_shared(offload)
    for outcome in outcomes.values():
        if isinstance(outcome, Exception):
            raise outcome
        assert_same_bits(tensors_in(outcome), expected)
    assert alone.passes_shared > 0 or twin.name not in GUIDED_IN_PASSES
    assert not both.passes_discarded
    assert bool(both.fallbacks) == (twin.name in ONE_BY_ONE), both.fallbacks
    if twin.name not in ONE_BY_ONE:
        assert 0 < both.bytes_read - alone.bytes_read < 2 * alone.bytes_read
        assert shared.most_together == 2 or twin in ENCODERS or twin.name == "Flux Redux"


class Recorded(Exception):
    pass


def keywords_of(twin, target):
    """Those with which the twin's use calls its pipeline. None if it passes some by position."""

    def record(call, /, *args, **keywords):
        raise Recorded(None if args else keywords)

    with pytest.raises(Recorded) as raised, intercepted_by_subclass(target, "__call__", record):
        twin.use(target)
    return raised.value.args[0]


def calls_of(twin, target):
    """Prompts of unlike length, and the very same containers in each call."""
    keywords = keywords_of(twin, target) or BY_NAME[twin.name]
    takes = inspect.signature(target.__call__).parameters
    keywords = keywords | {name: {} for name in takes if name.endswith("attention_kwargs")}
    calls = [dict(keywords) for _ in range(2)]
    for number, call in enumerate(calls):
        call |= {"generator": torch.Generator().manual_seed(number)} if "generator" in call else {}
        call |= {"prompt": ("a lighthouse", "fox")[number]} if "prompt" in call else {}
    return calls


BY_NAME = {
    "Flux Redux": dict(image=picture(), prompt=""),
    "Marigold depth": dict(image=picture(), num_inference_steps=2, processing_resolution=16, generator=None),
}


@pytest.mark.filterwarnings("ignore::offload_disk.errors.OffloadWarning")
@pytest.mark.parametrize(
    "twin",
    [pytest.param(twin, marks=() if twin.name == "Z-Image" else pytest.mark.exhaustive) for twin in PIPELINES],
    ids=lambda twin: twin.name.replace(" ", "_"),
)
def test_many_calls_and_staggered_ones_equal_a_loop(twin, tmp_path):
    def outputs(results):
        return tensors_in([getattr(result, "values", result) if is_state(result) else result for result in results])

    def is_state(result):
        return type(result).__name__ == "PipelineState"

    target = twin.build()
    twin.finish(target)
    expected = run(lambda plain: outputs([plain(**call) for call in calls_of(twin, plain)]), target)
    options = dict(offload_to_disk_path=tmp_path, persistence_threshold=0, share_passes=True)
    with contextlib.closing(offload_disk.enable_group_offload(target, "cpu", **options)) as offload:
        for run_all in (offload.run_many, partial(submit_a_step_apart, offload)):
            before = offload.stats().bytes_read
            actual = run(lambda own, run_all=run_all: outputs(run_all(calls_of(twin, own))), target)
            assert_same_bits(actual, expected)
            assert offload.stats().bytes_read > before
        assert what_was_shared(offload).most_together == 2 or twin.name in (*ONE_BY_ONE, "Flux Redux")
