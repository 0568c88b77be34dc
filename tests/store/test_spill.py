import os
import stat

import pytest
import torch
from safetensors.torch import load_file

from offload_disk.errors import ArgumentError, Fallbacks, OffloadError
from offload_disk.io import File, open_engine
from offload_disk.store import Extent, Store, alignment_offset_of, check_folder, layout
from tests.support.portable import deletes_open_files, linux_only
from tests.support.stores import (
    awkward_weights,
    checkpoint,
    extents_of,
    holds,
    noise,
    overwrite,
    same,
    spill_files,
    weights,
)


@pytest.mark.parametrize("backend", ["auto", "threads"])
@pytest.mark.parametrize("staging_bytes", [0, 100_000, 64 << 20])
def test_every_layout_comes_back_with_its_strides_and_alignment(store, backend, staging_bytes):
    tensors = awkward_weights() | weights()
    with open_engine(backend) as store.engine:
        store.staging_bytes = staging_bytes
        spilled = store.spill(extents_of(tensors))
        assert (store.files_written, store.syncs) == (1, 1)
        assert list(spilled) == list(tensors)
        assert holds(store, spilled, tensors)
        for name, tensor in tensors.items():
            copy = store.read(spilled[name])
            assert spilled[name].offset % 512 == spilled[name].alignment_offset
            assert not tensor.numel() or (copy.stride(), alignment_offset_of(copy)) == (
                tensor.stride(),
                alignment_offset_of(tensor),
            )


def test_a_spill_file_is_valid_safetensors(store, folder):
    tensors = awkward_weights()
    store.spill(extents_of(tensors))
    (path,) = spill_files(folder)
    loaded = load_file(path)
    assert all(same(loaded[name], tensors[name]) for name in ("plain", "scalar", "bool", "fp8", "off_phase"))
    assert (int.from_bytes(path.read_bytes()[:8], "little") + 8) % 4096 == 0
    assert path.stat().st_size == store.bytes_written


def test_a_lazy_conjugate_is_spilled_by_value(store):
    tensor = torch.complex(noise(5), noise(5, seed=1)).conj()
    assert torch.equal(store.read(store.spill({"w": Extent.of(tensor)})["w"]), tensor)


def test_nothing_but_empty_weights_is_fine(store):
    tensors = {"w": torch.empty(0)}
    assert store.spill({}) == {}
    assert holds(store, store.spill(extents_of(tensors)), tensors)


def test_files_and_memory_spill_together_across_many_pieces(store, tmp_path):
    tensors = checkpoint(tmp_path / "model.safetensors", {"a": noise(5_000_001), "b": noise(3)})
    extents = store.locate(tensors) | extents_of(weights())
    assert holds(store, store.spill(extents), tensors | weights())


def test_a_tied_weight_is_written_once(store):
    extent = Extent.of(noise(1000))
    spilled = store.spill({"a": extent, "b": extent})
    assert spilled["a"] is spilled["b"]


@pytest.mark.parametrize("elements", [100, 5_000_000], ids=["hashed first", "hashed while written"])
def test_a_second_run_writes_and_reads_nothing_and_other_weights_do_not_collide(new_store, elements):
    tensors, others = {"w": noise(elements)}, {"w": noise(elements)}
    others["w"][-1] += 1
    new_store().spill(extents_of(tensors))
    second = new_store()
    spilled = second.spill(extents_of(tensors))
    assert (second.bytes_written, second.bytes_read) == (0, 0)
    assert holds(second, second.spill(extents_of(others)), others)
    assert holds(second, spilled, tensors)


def _keeping_mtime(path):
    def change_time():
        return File(path).change_time()

    before, changed = path.stat(), change_time()
    overwrite(path, 20_000)
    while change_time() == changed or path.stat().st_mtime_ns != before.st_mtime_ns:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGE = {
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "grown": lambda path: overwrite(path, path.stat().st_size),
    "data": lambda path: overwrite(path, path.stat().st_size // 2),
    "header": lambda path: overwrite(path, 200),
    "mtime kept": _keeping_mtime,
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_file_damaged_between_runs_is_written_again(new_store, folder, damage):
    new_store().spill(extents_of(weights()))
    DAMAGE[damage](*spill_files(folder))
    store = new_store()
    assert holds(store, store.spill(extents_of(weights())), weights())
    assert store.files_written == 1


def test_a_valid_file_under_another_name_is_not_believed(new_store):
    first, second = (new_store().spill(extents_of(weights(seed)))["bias"].source.path for seed in (0, 5))
    first.write_bytes(second.read_bytes())
    store = new_store()
    assert holds(store, store.spill(extents_of(weights())), weights())


@pytest.mark.parametrize(
    "record", [b"", b"[]", b'{"verified": 3, "model": 4}', b"\xff" * 99, b"[" * 50_000], ids=range(5)
)
def test_a_damaged_record_costs_one_verification(new_store, folder, record):
    new_store().spill(extents_of(weights()))
    next(folder.glob("*.json")).write_bytes(record)
    second, third = new_store(), new_store()
    second.spill(extents_of(weights()))
    third.spill(extents_of(weights()))
    assert (second.bytes_written, second.bytes_read) == (0, spill_files(folder)[0].stat().st_size)
    assert third.bytes_read == 0


def test_a_file_damaged_during_a_run_is_an_error_that_names_it(store, folder):
    spilled = store.spill(extents_of(weights()))
    (path,) = spill_files(folder)
    with open(path, "r+b") as file:  # at once, within the clock's tick
        file.write(b"x")
    with pytest.raises(OffloadError, match=path.name):
        store.read(spilled["large"])


@deletes_open_files
def test_a_folder_removed_during_a_run_is_made_again(store, folder):
    spilled = store.spill(extents_of(weights()))
    for path in folder.iterdir():
        path.unlink()
    folder.rmdir()
    assert holds(store, store.spill(spilled), weights())


@linux_only
def test_files_and_folders_are_private_and_no_name_becomes_a_path(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    store = Store("~/mö dels/spill", "../../model", engine, Fallbacks())
    store.spill(extents_of(awkward_weights()))
    modes = {path.relative_to(tmp_path): stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert sorted(modes.values()) == [0o600, 0o600, 0o700, 0o700]
    assert {str(path.parent) for path, mode in modes.items() if mode == 0o600} == {"mö dels/spill"}


def test_the_default_folder_is_in_the_home_folder(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("OFFLOAD_DISK_HOME", str(tmp_path))
    Store(None, "model", engine, Fallbacks()).spill(extents_of(weights()))
    assert len(spill_files(tmp_path / "spill")) == 1


@pytest.mark.parametrize("name", ["file", "file/below", "nul\0"])
def test_an_unusable_folder_is_refused_by_name(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(ArgumentError, match=f"{tmp_path.name}.*offload_to_disk_path"):
        check_folder(tmp_path / name)


def test_too_many_weights_and_too_large_a_header_are_refused_before_writing(store, folder, monkeypatch):
    extent = Extent.of(noise(1))
    with pytest.raises(OffloadError, match="limit is 200,000"):
        layout.SpillLayout(dict.fromkeys(map(str, range(200_001)), extent))
    monkeypatch.setattr(layout, "MAX_HEADER_BYTES", 10_000)
    with pytest.raises(OffloadError, match="limit is 10,000"):
        store.spill({"w" * 10_000: extent})
    assert not folder.exists()
