import copy
import gc
import os
import weakref

import diffusers
import pytest
import torch
from torch import nn

import offload_disk
from offload_disk import OffloadError, enable_group_offload, offload_of
from offload_disk.plan import Tier
from tests.support import models
from tests.support.offloading import assert_same_outputs, stream
from tests.support.stacks import BLOCK_BYTES, BLOCKS, Stack, rows


def is_plain(model):
    wrapped = any(name in vars(module) for module in model.modules() for name in ("forward", "_apply", "state_dict"))
    return not wrapped and all(type(weight) is nn.Parameter for weight in model.parameters())


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (dict(onload_device="nonsense"), "onload_device"),
        (dict(onload_device="cuda:99"), "not available"),
        (dict(onload_device="meta"), "meta"),
        (dict(offload_device="cuda"), "offload_device"),
        (dict(offload_type="block"), "block_level"),
        (dict(num_blocks_per_group=0), "num_blocks_per_group"),
        (dict(num_blocks_per_group="2"), "num_blocks_per_group"),
        (dict(use_stream="no"), "use_stream"),
        (dict(exclude_modules=[1]), "exclude_modules"),
        (dict(max_host_memory=8), "max_host_memory"),
        (dict(max_host_memory="2kB"), "max_host_memory"),
        (dict(max_device_memory="lots"), "max_device_memory"),
        (dict(persistence_threshold=-1), "persistence_threshold"),
        (dict(io_backend="uring"), "io_backend"),
        (dict(io_backend="gds"), "gds"),
        (dict(offload_to_disk_path=3), "offload_to_disk_path"),
        (dict(offload_to_disk_path=os.devnull + "/spill"), "spill"),
    ],
)
def test_a_call_that_raises_names_the_cause_and_leaves_the_model_as_it_was(arguments, named):
    model = Stack()
    with pytest.raises(OffloadError, match=named):
        enable_group_offload(model, **dict(onload_device="cpu") | arguments)
    assert is_plain(model)
    assert offload_of(model) is None
    assert torch.equal(model(rows()), Stack()(rows()))


def test_a_second_call_that_raises_leaves_the_first_in_force(tmp_path):
    model = Stack()
    offload = stream(model, tmp_path)
    plan = offload.plan
    with pytest.raises(OffloadError, match="max_host_memory"):
        stream(model, tmp_path, "leaf_level", max_host_memory="2kB")
    assert offload.plan == plan
    assert torch.equal(model(rows()), Stack()(rows()))


def test_one_bad_component_leaves_the_whole_pipeline_as_it_was(tmp_path):
    pipe = models.sd_pipeline()
    pipe.vae.decoder.conv_out.to("meta")
    with pytest.raises(OffloadError, match=r"decoder\.conv_out"):
        stream(pipe, tmp_path)
    assert is_plain(pipe.unet) and is_plain(pipe.text_encoder)


def test_what_is_no_model_is_refused():
    with pytest.raises(OffloadError, match="pipeline"):
        enable_group_offload("black-forest-labs/FLUX.1-dev")


@pytest.mark.parametrize(
    "arguments",
    [
        dict(use_stream=True, record_stream=True, non_blocking=True, low_cpu_mem_usage=True),
        dict(use_stream=False, num_blocks_per_group=2, block_modules="time_text_embed", exclude_kwargs="img_ids"),
        dict(offload_type=diffusers.hooks.group_offloading.GroupOffloadingType.LEAF_LEVEL, num_blocks_per_group=3),
        dict(offload_device=torch.device("cpu"), num_blocks_per_group=99, io_backend="threads"),
    ],
)
def test_diffusers_arguments_are_accepted(tmp_path, arguments):
    model = models.flux()
    stream(model, tmp_path, **arguments)
    assert_same_outputs(models.flux(), model, models.flux_inputs())


def test_enabling_on_a_checkpoint_reads_and_writes_nothing(tmp_path):
    models.flux_pipeline().save_pretrained(tmp_path / "model")
    pipe = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "model")
    stats = stream(pipe, tmp_path / "spill").stats()
    assert (stats.bytes_read, stats.bytes_written) == (0, 0)
    assert not list((tmp_path / "spill").iterdir())


def test_stage_checkpoint_frees_the_model_from_its_file(tmp_path):
    models.flux().save_pretrained(tmp_path / "model")
    model = diffusers.FluxTransformer2DModel.from_pretrained(tmp_path / "model")
    plain = diffusers.FluxTransformer2DModel.from_pretrained(tmp_path / "model")
    expected = plain(**models.flux_inputs())[0]
    offload = stream(model, tmp_path / "spill", stage_checkpoint=True)
    os.truncate(next((tmp_path / "model").glob("*.safetensors")), 0)
    assert torch.equal(model(**models.flux_inputs())[0], expected)
    assert offload.stats().bytes_read > 0


def test_enabling_again_plans_anew_from_the_same_store(tmp_path):
    model = models.flux()
    offload = stream(model, tmp_path)
    groups, written = len(offload.plan.groups), offload.stats().bytes_written
    assert stream(model, tmp_path, "leaf_level", io_backend="threads") is offload
    assert len(offload.plan.groups) > groups
    assert_same_outputs(models.flux(), model, models.flux_inputs())
    assert (offload.stats().bytes_written, offload.stats().io_backend) == (written, "threads")


def test_small_groups_stay_plain_unless_told_otherwise(tmp_path):
    model = models.flux()
    offload = stream(model, tmp_path, persistence_threshold=20_000)
    assert type(model.proj_out.weight) is nn.Parameter
    assert all((group.tier is Tier.PERSISTED) == (group.nbytes < 20_000) for group in offload.plan.groups)
    assert_same_outputs(models.flux(), model, models.flux_inputs())
    stream(model, tmp_path)
    assert type(model.proj_out.weight) is not nn.Parameter
    assert_same_outputs(models.flux(), model, models.flux_inputs())


def test_without_a_disk_path_the_weights_rest_in_ram(tmp_path):
    model = Stack()
    offload = stream(model, None)
    assert torch.equal(model(rows()), Stack()(rows()))
    assert {group.tier for group in offload.plan.groups} == {Tier.HOST}
    assert offload.stats().bytes_written == 0


def test_what_does_not_fit_in_ram_streams_with_one_warning(tmp_path, monkeypatch):
    models.flux().save_pretrained(tmp_path)
    plain, model = (diffusers.FluxTransformer2DModel.from_pretrained(tmp_path) for _ in range(2))
    monkeypatch.setattr("offload_disk.runtime.budgets.available_memory", lambda: 700_000)
    with pytest.warns(UserWarning, match="do not all fit") as warned:
        stream(model, None)
        assert_same_outputs(plain, model, models.flux_inputs())
    assert len(warned) == 1


def test_a_budget_keeps_residents_and_release_gives_them_back(tmp_path):
    model = Stack()
    stream(model, tmp_path)
    offload = stream(model, tmp_path, max_host_memory=6 * BLOCK_BYTES, num_blocks_per_group=1)

    def read_by_a_step():
        before = offload.stats().bytes_read
        assert torch.equal(model(rows()), Stack()(rows()))
        return (offload.stats().bytes_read - before) // BLOCK_BYTES

    assert [read_by_a_step(), read_by_a_step()] == [BLOCKS, 4]
    offload.release()
    assert offload._session.counters.host.now == 0
    assert [read_by_a_step(), read_by_a_step()] == [BLOCKS, 4]
    assert offload.stats().peak_host_bytes <= 6 * BLOCK_BYTES


def test_a_table_that_is_larger_than_the_budget_is_read_by_row(tmp_path):
    plain, model, ids = models.t5(vocab_size=40_000), models.t5(vocab_size=40_000), torch.tensor([[5, 39_999, 5, 0]])
    offload = stream(model, tmp_path, max_host_memory="200kB")
    assert_same_outputs(plain, model, dict(input_ids=ids))
    assert offload.stats().bytes_read < plain.shared.weight.nbytes / 4
    with pytest.raises(IndexError):
        model(input_ids=ids + 1)


def test_excluded_components_stay_plain(tmp_path):
    pipe = models.sd_pipeline()
    offload = stream(pipe, tmp_path, exclude_modules=["vae", "absent"])
    assert is_plain(pipe.vae) and not is_plain(pipe.text_encoder)
    assert stream(pipe, tmp_path, exclude_modules="text_encoder") is offload
    assert is_plain(pipe.text_encoder) and not is_plain(pipe.vae)
    assert torch.equal(models.generate(pipe), models.generate(models.sd_pipeline()))
    assert offload.stats().bytes_read > 0


def test_excluded_submodules_of_a_lone_model_stay_plain(tmp_path):
    model = Stack()
    stream(model, tmp_path, exclude_modules="blocks.1")
    assert [type(block.linear.weight) is nn.Parameter for block in model.blocks[:3]] == [False, True, False]


@pytest.mark.parametrize("reuse_results", [False, True])
def test_a_whole_generation_is_prefetched_from_component_to_component(tmp_path, reuse_results):
    """An encoder that may be answered from a result is not read before it is called, which is one miss."""
    pipe = models.flux_pipeline()
    offload = stream(pipe, tmp_path, reuse_results=reuse_results)
    for _ in range(2):
        models.generate(pipe)
    before = offload.stats()
    models.generate(pipe)
    assert offload.stats().prefetch_misses == before.prefetch_misses + reuse_results
    assert offload.stats().prefetch_hits > before.prefetch_hits


def test_offload_of(tmp_path):
    pipe = models.sd_pipeline()
    assert offload_of(pipe) is None
    offload = weakref.ref(stream(pipe, tmp_path))
    gc.collect()
    assert offload_of(pipe) is offload_of(pipe.unet) is offload() is not None
    assert offload_of(copy.deepcopy(pipe)) is None


def test_a_component_that_is_dropped_leaves_the_plan(tmp_path):
    pipe = models.sd_pipeline()
    offload, encoder = stream(pipe, tmp_path), weakref.ref(pipe.text_encoder)
    pipe.text_encoder = None
    gc.collect()
    assert encoder() is None
    assert {group.component for group in offload.plan.groups} == {"unet", "vae"}


def test_pipelines_share_a_component_and_its_store(tmp_path):
    first = models.sd_pipeline()
    second = models.sd_pipeline(unet=first.unet, vae=first.vae, text_encoder=models.clip(seed=3))
    first_offload = stream(first, tmp_path)
    written = first_offload.stats().bytes_written
    second_offload = stream(second, tmp_path)
    assert second_offload.stats().bytes_written - written < written / 3
    first_offload.close()
    assert torch.equal(models.generate(second), models.generate(models.sd_pipeline(text_encoder=models.clip(seed=3))))
    with pytest.raises(OffloadError, match="closed"):
        models.generate(first)


def test_close_reads_nothing_and_later_use_raises(tmp_path):
    model = Stack()
    offload = stream(model, tmp_path)
    offload.close()
    offload.close()
    assert offload.stats().bytes_read == 0
    assert offload_of(model) is None
    uses = (model.state_dict, model.blocks[0].linear.weight.sum, lambda: model(rows()), lambda: stream(model, tmp_path))
    for use in (*uses, lambda: offload.get("blocks.0.linear.weight")):
        with pytest.raises(OffloadError, match="closed"):
            use()


def test_close_can_restore_plain_weights(tmp_path):
    model = models.t5()
    weight, ids = model.shared.weight, torch.tensor([[3, 4]])
    stream(model, tmp_path).close(restore=True)
    assert is_plain(model)
    assert model.encoder.embed_tokens.weight is model.shared.weight is weight
    assert torch.equal(model(ids)[0], models.t5()(ids)[0])
    stream(model, tmp_path)
    assert_same_outputs(models.t5(), model, dict(input_ids=ids))


def test_a_module_without_weights_is_fine(tmp_path):
    assert offload_disk.enable_group_offload(model := nn.ReLU(), "cpu").plan.groups == ()
    assert model(torch.tensor(-1.0)) == 0
