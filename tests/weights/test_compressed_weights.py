"""All that can be done to weights, done to compressed ones."""

import contextlib
import os
import threading

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import offload_disk
from offload_disk.errors import OffloadError, OffloadWarning
from offload_disk.plan import Tier
from tests.support import denoisers
from tests.support.compressible import Model, in_checkpoint, nbytes_of, read_by
from tests.support.denoisers import denoise
from tests.support.loras import lora_for
from tests.support.offloading import stream
from tests.support.pairs import assert_same, fill_disk
from tests.support.stores import overwrite, spill_files

PLAIN_BYTES = nbytes_of(Model())
UP = "blocks.1.up.weight"


@pytest.fixture(params=[None, int(1.2 * PLAIN_BYTES)], ids=["disk", "packed"])
def budget(request):
    return request.param


@pytest.fixture
def twins(tmp_path, budget):
    plain, model = in_checkpoint(tmp_path), in_checkpoint(tmp_path)
    with contextlib.closing(stream(model, tmp_path / "spill", compress=True, max_host_memory=budget)) as offload:
        assert any(placed.packed if budget else placed.tier is Tier.DISK for placed in offload.plan.groups)
        assert_same(model(), plain())
        yield plain, model, offload


def test_reads_and_saving_write_nothing(twins, tmp_path, monkeypatch):
    plain, model, offload = twins
    fill_disk(monkeypatch)
    assert_same(offload.get(UP), plain.get_parameter(UP))
    assert_same(model.get_parameter(UP)[3] * 2, plain.get_parameter(UP)[3] * 2)
    save_file(model.state_dict(), tmp_path / "saved.safetensors")
    assert_same(load_file(tmp_path / "saved.safetensors"), load_file(tmp_path / "model.safetensors"))
    offload.close(restore=True)
    assert_same(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.get_parameter(UP).mul_(2),
        lambda model: model.blocks[2].gain.add_(1),
        lambda model: model.state_dict()[UP].zero_(),
        lambda model: model.load_state_dict({name: -weight for name, weight in Model().state_dict().items()}),
        lambda model: model.blocks[3].up.register_forward_hook(lambda up, *_: up.bias.mul_(2).sum() is None or None),
        lambda model: model.to(torch.float16),
        lambda model: model.to(torch.float32),
    ],
    ids=["in place", "a plain member", "through state_dict", "load_state_dict", "in forward", "narrower", "wider"],
)
def test_an_edit_is_kept(twins, edit):
    plain, model, _ = twins
    for each in (plain, model):
        edit(each)
    for _ in range(2):
        assert_same(model(), plain())
    assert_same(model.state_dict(), plain.state_dict())


def test_edited_weights_are_compressed_again(tmp_path):
    model = in_checkpoint(tmp_path)
    offload = stream(model, tmp_path / "spill", compress=True)
    for _ in range(3):
        offload.update({name: weight * 2 for name, weight in model.named_parameters()})
        model()
    assert offload.plan.bytes_per_step < 0.72 * PLAIN_BYTES
    assert sum(file.stat().st_size for file in spill_files(tmp_path / "spill")) < 2 * 0.74 * PLAIN_BYTES


def test_a_small_edit_of_a_resident_writes_nothing(tmp_path):
    plain, model = in_checkpoint(tmp_path), in_checkpoint(tmp_path)
    offload = stream(model, tmp_path / "spill", compress=True, max_host_memory=3 * PLAIN_BYTES)
    written = offload.stats().bytes_written
    for each in (plain, model):
        each.blocks[1].up.bias.mul_(2)
    assert_same(model(), plain())
    assert offload.stats().bytes_written == written


def test_backward_fetches_them_again(twins):
    plain, model, _ = twins
    inputs = [plain.embed.weight[:3].clone().requires_grad_() for _ in range(2)]
    for each, x in zip((plain, model), inputs, strict=True):
        for _ in range(2):
            y = x
            for block in each.blocks:
                y = block(y)
            y.sum().backward()
    assert_same(inputs[1].grad, inputs[0].grad)


def test_rows_are_decoded_from_the_copy(tmp_path):
    plain, model = (in_checkpoint(tmp_path, blocks=2, vocabulary=8000) for _ in range(2))
    offload = stream(model, tmp_path / "spill", compress=True, max_host_memory="4MB")
    assert [placed.tier for placed in offload.plan.groups if placed.name == "embed"] == [Tier.ROWS]
    assert_same(model((7999, 0, 4096, 0)), plain((7999, 0, 4096, 0)))
    assert 0 < read_by(offload, model) < plain.embed.weight.nbytes / 2


def test_a_cast_after_enabling_writes_one_copy(tmp_path):
    plain, model = Model(), in_checkpoint(tmp_path, dtype=torch.float32)
    offload = stream(model, tmp_path / "spill", compress=True)
    assert_same(model.to(torch.bfloat16)(), plain())
    assert offload.plan.bytes_per_step < 0.72 * PLAIN_BYTES
    assert offload.stats().bytes_written < 0.74 * PLAIN_BYTES


def test_the_next_run_finds_the_copy_whatever_its_budget(tmp_path):
    stream(in_checkpoint(tmp_path), tmp_path / "spill", compress=True).close()
    for options in (dict(max_host_memory="100MB", persistence_threshold=None), dict(level="leaf_level")):
        with contextlib.closing(
            stream(in_checkpoint(tmp_path), tmp_path / "spill", compress=True, **options)
        ) as offload:
            assert offload.stats().bytes_written == 0
            assert offload.stats().bytes_read < 0.03 * PLAIN_BYTES


def test_a_full_disk_leaves_the_model_as_it_was(tmp_path, monkeypatch):
    plain, model = in_checkpoint(tmp_path), in_checkpoint(tmp_path)
    fill_disk(monkeypatch)
    with pytest.raises(OffloadError, match="too little space"):
        stream(model, tmp_path / "spill", compress=True)
    assert offload_disk.offload_of(model) is None
    assert_same(model(), plain())


@pytest.mark.parametrize("damage", [lambda file: overwrite(file, 3_000_000), lambda file: os.truncate(file, 100_000)])
def test_a_copy_that_is_damaged_between_calls_is_written_again(twins, tmp_path, damage):
    plain, model, _ = twins
    [file] = spill_files(tmp_path / "spill")
    intact = file.read_bytes()
    damage(file)
    with pytest.warns(OffloadWarning, match="compressed copy"):
        assert_same(model(), plain())
    assert file.read_bytes() == intact


@pytest.mark.skipif(os.name == "nt", reason="a file in use cannot be removed")
def test_a_copy_that_is_damaged_under_its_old_mtime_and_then_removed_is_not_trusted(twins, tmp_path):
    plain, model, _ = twins
    [file] = spill_files(tmp_path / "spill")
    before = file.stat()
    overwrite(file, 3_000_000)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    file.unlink()
    with pytest.warns(OffloadWarning, match="compressed copy"):
        assert_same(model(), plain())


def test_saving_goes_back_to_the_checkpoint_of_a_converted_copy_that_is_damaged(tmp_path):
    plain, model = (in_checkpoint(tmp_path, dtype=torch.float32) for _ in range(2))
    stream(model, tmp_path / "spill", compress=True)
    model.bfloat16()()
    overwrite(max(spill_files(tmp_path / "spill"), key=os.path.getsize), 3_000_000)
    with pytest.warns(OffloadWarning, match="compressed copy"):
        save_file(model.state_dict(), tmp_path / "saved")
    assert_same(
        dict(sorted(load_file(tmp_path / "saved").items())), dict(sorted(plain.bfloat16().state_dict().items()))
    )


@pytest.mark.parametrize("use", ["cast", "restore"])
def test_a_damaged_copy_stops_neither_a_cast_nor_closing(tmp_path, use):
    plain, model = in_checkpoint(tmp_path), in_checkpoint(tmp_path)
    offload = stream(model, tmp_path / "spill", compress=True)
    overwrite(*spill_files(tmp_path / "spill"), 3_000_000)
    with pytest.warns(OffloadWarning, match="compressed copy"):
        model.half() if use == "cast" else offload.close(restore=True)
    assert_same(model.state_dict(), plain.to(model.embed.weight.dtype).state_dict())


@pytest.mark.filterwarnings("ignore:The compressed copy")
def test_damage_within_a_call_is_an_error_and_the_next_call_is_right(tmp_path):
    plain, model = in_checkpoint(tmp_path), in_checkpoint(tmp_path)
    stream(model, tmp_path / "spill", compress=True)
    [file] = spill_files(tmp_path / "spill")
    hook = model.blocks[0].register_forward_hook(lambda *_: overwrite(file, 4_000_000))
    with hook, pytest.raises(OffloadError, match="changed while"):
        model()
    assert_same(model(), plain())


def test_closing_ends_the_decoding_thread(tmp_path):
    def decoders():
        return {thread for thread in threading.enumerate() if thread.name == "offload-disk-decoder"}

    others, model = decoders(), Model(blocks=2)
    offload = stream(model, tmp_path, compress=True)
    model()
    assert decoders() - others
    offload.close()
    assert not decoders() - others


def test_install_compresses(tmp_path):
    plain, pipe = (denoisers.flux().to(torch.bfloat16) for _ in range(2))
    offload_disk.install(compress=True)
    try:
        pipe.transformer.enable_group_offload(
            torch.device("cpu"), num_blocks_per_group=1, offload_to_disk_path=str(tmp_path)
        )
    finally:
        offload_disk.uninstall()
    assert_same(denoise(pipe, steps=1), denoise(plain, steps=1))
    assert offload_disk.offload_of(pipe.transformer).plan.bytes_per_step < 0.75 * nbytes_of(plain.transformer)


@pytest.mark.parametrize("share", [0.6, pytest.param(None, marks=pytest.mark.exhaustive)])
def test_with_reused_results_shared_passes_and_a_lora(tmp_path, share):
    plain, pipe = (denoisers.qwen_image().to(torch.bfloat16) for _ in range(2))
    nbytes, lora = nbytes_of(plain.transformer), lora_for(plain.transformer, "transformer")
    offload = stream(pipe, tmp_path, compress=True, share_passes=True, max_host_memory=share and int(share * nbytes))
    assert_same(denoise(pipe, guided=True, steps=3), denoise(plain, guided=True, steps=3))
    assert offload.stats().results_reused and offload.plan.reused_bytes
    assert offload.plan.bytes_per_step < 0.72 * 0.72 * nbytes
    for step in (lambda each: each.load_lora_weights(dict(lora)), lambda each: each.fuse_lora()):
        step(plain), step(pipe)
        assert_same(denoise(pipe, guided=True, steps=2), denoise(plain, guided=True, steps=2))


def flan_t5():
    tokens = transformers.AutoTokenizer.from_pretrained("google/flan-t5-base")("a lighthouse", return_tensors="pt")
    return transformers.T5EncoderModel.from_pretrained("google/flan-t5-base", dtype=torch.bfloat16), tokens


def ddpm():
    sample = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    unet = diffusers.UNet2DModel.from_pretrained("google/ddpm-cifar10-32", dtype=torch.bfloat16)
    return unet, dict(sample=sample, timestep=500)


@pytest.mark.hub
@pytest.mark.parametrize("load", [pytest.param(flan_t5, marks=pytest.mark.exhaustive), ddpm])
@torch.no_grad()
@pytest.mark.slow
def test_real_weights_take_at_most_72_percent_with_the_same_bits(tmp_path, load):
    model, inputs = load()
    expected, nbytes = model(**inputs)[0], sum(weight.nbytes for weight in model.parameters())
    with contextlib.closing(stream(model, tmp_path, compress=True)) as offload:
        assert torch.equal(model(**inputs)[0], expected)
        assert offload.stats().bytes_read > nbytes / 2
        assert offload.stats().bytes_written <= 0.72 * nbytes
