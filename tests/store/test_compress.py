"""Compressed spill files."""

import json
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import torch
from safetensors import safe_open

from offload_disk.codec.format import SEGMENT_VALUES
from offload_disk.errors import OffloadError
from offload_disk.store import Original, SpillFolder, compression
from offload_disk.store.writer import Writer
from tests.support import encoded
from tests.support.pairs import fill_disk
from tests.support.portable import deletes_open_files
from tests.support.stores import checkpoint, extents_of, holds, in_child, noise, overwrite, same, spill_files

FIXTURE = Path(__file__).parent / "version_2"


def awkward_weights():
    """The same on every machine. The first six shrink."""
    values = encoded.weights(9000).clone()  # aligned
    return {
        "plain": values.view(90, 100),
        "transposed": values.view(90, 100).t(),
        "gaps": values.view(90, 100)[::2, 3:90],
        "off_phase": values[3:],  # the stored fixture has this name
        "fp32": values[:5000].float(),
        "../ü ber/\n": values[:2000],
        "short": values[:7],
        "noise": encoded.noise(3000).clone(),
        "true fp32": torch.arange(1, 800) / 1024 + 1,
    }


def trained():
    return {"large": encoded.weights(2 * SEGMENT_VALUES + 1000).view(-1, 8), "small": encoded.weights(5000)}


def originals(extents, *casts):
    return {name: Original(extent, casts) for name, extent in extents.items()}


def test_every_layout_survives(store):
    tensors = awkward_weights()
    copies = store.compress(originals(extents_of(tensors)))
    assert holds(store, copies, tensors)
    assert [name for name in tensors if copies[name].encoding] == list(tensors)[:6]
    for name, tensor in tensors.items():
        for read in (store.read(copies[name]), store.map(copies[name])):
            assert same(read, tensor) and read.stride() == tensor.stride()
            assert read.data_ptr() % 64 == tensor.data_ptr() % 64


def test_a_folder_of_format_version_2_opens(store, folder):
    """The fixture is never written again: a change that fails here would orphan every user's files."""
    shutil.copytree(FIXTURE, folder)
    assert [file.model for file in SpillFolder(folder).files()] == ["version 2"]
    copies = store.compress(originals(extents_of(awkward_weights())))
    assert store.bytes_written == 0
    assert holds(store, copies, awkward_weights())


def test_the_fixture_is_what_the_manual_describes():
    with safe_open(spill_files(FIXTURE)[0], "pt") as file:
        assert file.metadata()["offload_disk"] == "2"
        data, index = file.get_tensor("weights"), json.loads(file.get_tensor("index").numpy().tobytes())
    assert index["short"] == dict(
        dtype="bfloat16", shape=[7], strides=[1], offset=index["short"]["offset"], encoding=None
    )
    assert same(data[index["short"]["offset"] :][:14].view(torch.bfloat16), awkward_weights()["short"])
    encoding, stored = encoded.encoded(awkward_weights()["plain"].flatten())
    assert index["plain"]["encoding"] == encoding.to_json()
    assert torch.equal(data[index["plain"]["offset"] :][: len(stored)], stored)


@pytest.mark.parametrize("casts", [(), (torch.bfloat16,)], ids=["as stored", "converted"])
def test_one_file_is_written_and_the_next_run_reads_only_its_index(new_store, folder, tmp_path, casts):
    wanted = trained()
    tensors = checkpoint(
        tmp_path / "model.safetensors", {n: t.float() * 1.001 if casts else t for n, t in wanted.items()}
    )
    first, second = new_store(), new_store()
    assert holds(first, first.compress(originals(first.locate(tensors), *casts)), wanted)
    [file] = spill_files(folder)
    assert first.bytes_written == file.stat().st_size < 0.72 * sum(tensor.nbytes for tensor in wanted.values())
    located = second.locate(tensors)
    before = second.bytes_read
    copies = second.compress(originals(located, *casts))
    assert (second.bytes_written, second.bytes_read - before) == (0, 8192)
    assert holds(second, copies, wanted)


def test_large_weights_that_do_not_shrink_stay_in_their_checkpoint(store, tmp_path):
    zeros_first = torch.cat([torch.zeros(SEGMENT_VALUES + 5), noise(1000)])
    large = {"fp32": noise(4_000_000), "noise": encoded.noise(600_000), "zeros first": zeros_first}
    tensors = checkpoint(tmp_path / "model.safetensors", large | {"small": encoded.weights(5000)})
    located = store.locate(tensors)
    before = store.bytes_read
    copies = store.compress(originals(located))
    assert store.bytes_read - before < large["fp32"].nbytes
    assert holds(store, copies, {"small": tensors["small"]})
    assert not any(store.originals.is_worth_trying(Original(located[name])) for name in large)


def test_a_weight_in_ram_that_stops_shrinking_is_stored_as_it_is(store):
    tensors = {"zeros first": torch.cat([torch.zeros(SEGMENT_VALUES + 5), noise(1000)])} | trained()
    copies = store.compress(originals(extents_of(tensors)))
    assert holds(store, copies, tensors) and copies["zeros first"].encoding is None


def test_weights_in_a_mapping_whose_file_has_changed_are_refused(store, tmp_path):
    located = store.locate(checkpoint(tmp_path / "model.safetensors", trained()))
    snapshot = {name: store.map(extent) for name, extent in located.items()}
    overwrite(tmp_path / "model.safetensors", 5000)
    with pytest.raises(OffloadError, match="changed while"):
        store.compress(originals(extents_of(snapshot)))


def test_rows_pieces_and_casts_are_decoded(store):
    table = trained()["large"]
    extent = store.compress(originals(extents_of({"table": table})))["table"]
    rows, before = [len(table) - 1, 3, SEGMENT_VALUES // 8, 3], store.bytes_read
    assert same(store.read_rows(extent, rows), table[rows])
    assert store.bytes_read - before < 50_000
    assert store.equals(extent, table.view(torch.uint8).flatten())
    assert holds(store, store.convert({"table": extent}, [torch.float16]), {"table": table.half()})


@deletes_open_files
def test_a_compressed_weight_moves_as_it_is_when_its_file_is_mostly_dead(store, folder, monkeypatch):
    monkeypatch.setattr("offload_disk.store.compaction.MIN_DEAD_BYTES", 0)
    small = store.compress(originals(extents_of(trained())))["small"]
    moved = store.reclaim([small])[small]
    assert moved.encoding == small.encoding and same(store.read(moved), trained()["small"])
    assert [file.stat().st_size < 20_000 for file in spill_files(folder)] == [True]


@pytest.mark.parametrize("where", [3, 70, 4096 + 9, -5000, -4090, "cut"])
def test_a_damaged_copy_is_written_again(new_store, folder, tmp_path, where):
    tensors = checkpoint(tmp_path / "model.safetensors", trained())
    first, second = new_store(), new_store()
    first.compress(originals(first.locate(tensors)))
    [file] = spill_files(folder)
    intact, times = file.read_bytes(), file.stat()
    first.close()
    if where == "cut":
        os.truncate(file, len(intact) - 4096)
    else:
        overwrite(file, where % len(intact))
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert holds(second, second.compress(originals(second.locate(tensors))), tensors)
    assert second.files_written == 1 and file.read_bytes() == intact


def test_the_free_space_is_checked_before_anything_is_read(store, folder, tmp_path, monkeypatch):
    located = store.locate(checkpoint(tmp_path / "model.safetensors", trained()))
    before = store.bytes_read
    fill_disk(monkeypatch, free=1_000_000)
    with pytest.raises(OffloadError, match=r"too little space: 3,0\d\d,\d\d\d bytes are needed"):
        store.compress(originals(located))
    assert store.bytes_read == before and not os.listdir(folder)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_killed_run_leaves_nothing_that_the_next_one_trusts(store, folder):
    def work(child):
        Writer._submit = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
        child.compress(originals(extents_of(trained())))

    child = in_child(folder, work)
    child.join()
    assert child.exitcode == -signal.SIGKILL and not spill_files(folder) and list(folder.glob("*.partial"))
    assert holds(store, store.compress(originals(extents_of(trained()))), trained())
    assert len(os.listdir(folder)) == 2


def test_memory_does_not_grow_with_the_weights_and_progress_is_shown(store, tmp_path, monkeypatch, capsys):
    located = store.locate(checkpoint(tmp_path / "model.safetensors", {"w": encoded.weights(1 << 20).repeat(64)}))
    store.staging_bytes, seen, submit = 4 << 20, [psutil.Process().memory_info().rss], Writer._submit

    def watched(*arguments):
        seen.append(psutil.Process().memory_info().rss)
        return submit(*arguments)

    monkeypatch.setattr(Writer, "_submit", watched)
    monkeypatch.setattr(compression, "PROGRESS_DELAY", 0)
    store.compress(originals(located))
    assert max(seen) - seen[0] < located["w"].length / 2
    assert "Compressing model: 100%" in capsys.readouterr().err
