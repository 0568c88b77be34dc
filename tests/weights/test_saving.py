"""`state_dict`, `save_pretrained`, pickles and copies."""

import copy
import io
import pickle

import pytest
import torch
import transformers

from offload_disk import OffloadError, enable_group_offload, offload_of
from tests.support import models
from tests.support.pairs import Net, assert_same

UP = "blocks.0.up.weight"
TOKENS = torch.arange(3, 11)[None]
PRETRAINED = {
    "flux": (models.flux, lambda model: model(**models.flux_inputs())[0]),
    "t5": (models.t5, lambda model: model(TOKENS)[0]),
    "tied head": (
        lambda: models.t5(cls=transformers.T5ForConditionalGeneration),
        lambda model: model(TOKENS, decoder_input_ids=TOKENS).logits,
    ),
}


def through_torch_save(item):
    torch.save(item, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=isinstance(item, dict))


def last_weight(model):
    return list(model.parameters())[-1]


def test_a_state_dict_reads_nothing_and_keeps_ties(disk_pair):
    assert disk_pair.growth(lambda model: model.state_dict(), "bytes_read") == 0
    state = disk_pair.model.state_dict()
    assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()
    assert disk_pair.model.state_dict(keep_vars=True)[UP] is disk_pair.model.get_parameter(UP)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", [lambda w: w.mul_(2), lambda w: w.data[3].zero_(), lambda w: w.T.copy_(w.T + 1)])
def test_a_write_to_a_state_dict_reaches_the_model(pair, write, mode):
    def write_twice(model):
        weight = model.state_dict()[UP]
        write(weight)
        write(weight)

    pair.agree(pair.run)
    pair.both(write_twice, mode)
    pair.check()


def test_an_outdated_state_dict_keeps_its_values_and_refuses_writes(pair):
    state = pair.model.state_dict()
    pair.model.get_parameter(UP).data.zero_()
    assert_same(state[UP], pair.plain.get_parameter(UP))
    pair.plain.get_parameter(UP).data.zero_()
    with pytest.raises(OffloadError, match=f"{UP} has changed"):
        state[UP].add_(1)
    pair.check()


def test_a_write_to_a_state_dict_does_not_reach_an_earlier_cast(pair):
    def cast_then_write(model):
        wide, weight = model.get_parameter(UP).double(), model.state_dict()[UP]
        row = weight[2]
        weight.zero_()
        return wide, row

    pair.agree(cast_then_write)


def test_a_state_dict_outlives_its_model_and_its_files(disk_pair):
    state = disk_pair.model.state_dict()
    disk_pair.model.load_state_dict(Net(seed=1).state_dict())
    disk_pair.offload.close()
    assert_same(state, disk_pair.plain.state_dict())


def test_a_saved_state_dict_holds_plain_tensors(pair):
    for select in (lambda model: model, lambda model: model.blocks[1], lambda model: torch.nn.Sequential(model)):
        state = through_torch_save(select(pair.model).state_dict())
        assert {type(tensor) for tensor in state.values()} == {torch.Tensor}
        assert_same(state, select(pair.plain).state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save])
def test_a_copy_is_a_plain_model_of_its_own(pair, duplicate):
    pair.agree(pair.run)
    expected, twin = pair.both(duplicate)
    assert offload_of(twin) is None and twin.head.weight is twin.embed.weight
    assert {type(weight) for weight in twin.parameters()} == {torch.nn.Parameter}
    assert_same(twin(), expected())
    for weight in twin.parameters():
        weight.data.zero_()
    pair.check()


def test_a_deep_copy_of_large_weights_can_be_offloaded_itself(make_pair, tmp_path):
    pair = make_pair("checkpoint-block", lambda: Net(width=384, blocks=2))
    expected, twin = pair.both(copy.deepcopy)
    assert not twin.get_parameter(UP).untyped_storage().resizable(), "it should be backed by a file"
    assert twin.get_parameter(UP).data_ptr() % 64 == 0
    offload = enable_group_offload(twin, "cpu", offload_to_disk_path=tmp_path)
    assert_same(twin(), expected())
    offload.close()


@pytest.mark.parametrize("name", PRETRAINED)
def test_save_pretrained_writes_what_the_plain_model_writes(make_pair, disk_setup, name, tmp_path):
    pair = make_pair(disk_setup, *PRETRAINED[name])
    pair.both(lambda model: last_weight(model).mul_(2))
    files = []
    for model, folder in ((pair.plain, tmp_path / "plain"), (pair.model, tmp_path / "offloaded")):
        model.save_pretrained(folder, max_shard_size="40KB")
        files.append({path.name: path.read_bytes() for path in folder.iterdir()})
    assert files[0] == files[1]
    pair.check()


@pytest.mark.parametrize(
    ("name", "options"),
    [("flux", {}), ("flux", dict(max_shard_size="100KB")), ("flux", dict(safe_serialization=False)), ("t5", {})],
)
def test_saving_onto_the_checkpoint_that_is_being_read(name, options, tmp_path):
    build, run = PRETRAINED[name]
    plain = build()
    plain.save_pretrained(tmp_path / "model", **options)
    model = type(plain).from_pretrained(tmp_path / "model")
    staged = "safe_serialization" in options  # torch.save empties its file before it looks at a tensor
    offload = enable_group_offload(
        model, "cpu", offload_to_disk_path=tmp_path / "spill", persistence_threshold=0, stage_checkpoint=staged
    )
    assert staged or offload.stats().bytes_written == 0
    with torch.no_grad():
        for each in (plain, model):
            last_weight(each).mul_(2)
        before = run(model)
        model.save_pretrained(tmp_path / "model", **options)
        assert_same(run(model), before)
    assert_same(type(plain).from_pretrained(tmp_path / "model").state_dict(), plain.state_dict())
    offload.close()


@pytest.mark.parametrize("how", ["save_pretrained", "legacy format", "symlink", "hard link", "other data"])
def test_torch_save_refuses_to_open_the_checkpoint_that_is_being_read(how, tmp_path):
    build, run = PRETRAINED["flux"]
    plain = build()
    plain.save_pretrained(tmp_path, safe_serialization=False)
    model, [path] = type(plain).from_pretrained(tmp_path, use_safetensors=False), tmp_path.glob("*.bin")
    before, link = path.read_bytes(), tmp_path / "verknüpft.pt"
    offload = enable_group_offload(model, "cpu", offload_to_disk_path=tmp_path / "spill", persistence_threshold=0)
    if "link" in how:
        (link.symlink_to if how == "symlink" else link.hardlink_to)(path)
    with pytest.raises(OffloadError, match="would destroy"):
        if how == "save_pretrained":
            model.save_pretrained(tmp_path, safe_serialization=False)
        state = {} if how == "other data" else model.state_dict()
        torch.save(state, link if "link" in how else str(path), _use_new_zipfile_serialization=how != "legacy format")
    assert path.read_bytes() == before
    assert_same(torch.load(path), plain.state_dict())
    with torch.no_grad():
        assert_same(run(model), run(type(plain).from_pretrained(tmp_path, use_safetensors=False)))
    assert offload.stats().bytes_read and not offload.stats().bytes_written
    offload.close()


def test_a_pipeline_is_saved_and_copied(make_pair, tmp_path):
    pair = make_pair("memory-leaf", models.sd_pipeline, models.generate)
    pair.model.save_pretrained(tmp_path / "saved")
    for twin in (type(pair.model).from_pretrained(tmp_path / "saved"), copy.deepcopy(pair.model)):
        assert offload_of(twin) is None
        for name in ("unet", "vae", "text_encoder"):
            assert_same(getattr(twin, name).state_dict(), getattr(pair.plain, name).state_dict())
