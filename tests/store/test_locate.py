import gc
import mmap
import os
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from offload_disk.errors import OffloadError, OffloadWarning
from offload_disk.io.platform import mappings
from offload_disk.store import read_header
from tests.support.portable import linux_only
from tests.support.stores import checkpoint, extents_of, holds, noise, overwrite, same, weights


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_mapped_weights_are_found_without_reading_or_writing(store, path, folder):
    tensors = checkpoint(path)
    located = store.locate(tensors)
    assert store.bytes_read == 0
    assert not folder.exists()
    for name, entry in read_header(path).items():
        extent = located[name]
        assert (extent.offset, extent.length, extent.alignment_offset) == (
            entry.offset,
            entry.length,
            entry.offset % 64,
        )
    assert holds(store, located, weights())


def test_weights_that_were_read_or_made_parameters_are_still_found(store, path):
    tensors = {name: torch.nn.Parameter(tensor) for name, tensor in checkpoint(path).items()}
    assert all(tensor.sum().isfinite() for tensor in tensors.values())
    assert store.locate(tensors).keys() == tensors.keys()


@pytest.mark.parametrize("index", [0, 1500, 2048, -1], ids=["first", "second page", "middle", "last"])
def test_one_changed_element_loses_that_weight_and_not_its_neighbours(store, path, index):
    tensors = checkpoint(path, {name: noise(5000, seed=seed) for seed, name in enumerate("abc")})
    tensors["b"][index] += 1
    assert store.locate(tensors).keys() == {"a", "c"}


def test_views_of_a_mapped_weight_are_found_with_their_strides(store, path):
    large = checkpoint(path)["large"]
    views = {"t": large.t(), "rows": large[100:], "gaps": large[::3, 5:9], "one": large[4, 4], "none": large[:0]}
    views["bytes"] = large.view(torch.uint8)
    located = store.locate(views)
    assert holds(store, located, views)
    assert store.read(located["gaps"]).stride() == views["gaps"].stride()


def test_what_is_not_plain_bytes_of_a_file_is_not_found(store, path):
    tensors = checkpoint(path, {"real": noise(8), "complex": noise(8).to(torch.complex64)})
    others = {"changed": tensors["real"] + 1, "meta": tensors["real"].to("meta"), "conj": tensors["complex"].conj()}
    assert store.locate({**others, "sparse": tensors["real"].to_sparse()}) == {}
    assert sys.platform != "linux" or store.locate({"copy": tensors["real"].clone()}) == {}


def test_weights_of_a_mapped_pickle_are_found(store, tmp_path):
    torch.save(weights(), tmp_path / "model.bin")
    assert holds(store, store.locate(torch.load(tmp_path / "model.bin", mmap=True)), weights())


@linux_only
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize(("mode", "found"), [("r", True), ("c", True), ("r+", False)])
def test_a_mapping_that_writes_through_to_its_file_is_not_trusted(store, path, mode, found):
    path.write_bytes(bytes(range(256)) * 100)
    assert bool(store.locate({"w": torch.from_numpy(np.memmap(path, mode=mode))[100:]})) == found


@linux_only
def test_a_mapping_that_the_kernel_split_is_one_range(store, path):
    path.write_bytes(bytes(range(256)) * 16 * 64)
    with open(path, "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    mapping.madvise(mmap.MADV_DONTFORK, mmap.PAGESIZE, mmap.PAGESIZE)
    tensors = {"w": torch.frombuffer(mapping, dtype=torch.uint8)}
    assert holds(store, store.locate(tensors), tensors)


@linux_only
def test_a_checkpoint_replaced_or_unlinked_since_loading_is_not_mistaken_for_its_successor(store, path, tmp_path):
    tensors = checkpoint(path)
    save_file(weights(seed=5), tmp_path / "new")
    (tmp_path / "new").replace(path)
    assert store.locate(tensors) == {}
    save_file(weights(seed=6), f"{path} (deleted)")  # what the kernel now calls the old file
    path.unlink()
    assert store.locate(tensors) == {}


def test_a_checkpoint_renamed_since_loading_is_found(store, path, tmp_path):
    tensors = checkpoint(path)
    path.rename(tmp_path / "other")
    assert holds(store, store.locate(tensors), weights())


@linux_only
def test_a_checkpoint_overwritten_since_loading_gives_what_the_tensors_now_hold(store, path):
    tensors = checkpoint(path)
    stale = store.locate(tensors)
    overwrite(path, stale["large"].offset + 9000)
    assert holds(store, store.locate(tensors), tensors)


@linux_only
def test_a_checkpoint_cut_since_loading_is_an_error_and_no_crash(store, path):
    tensors = checkpoint(path)
    os.truncate(path, 5000)
    with pytest.raises(OffloadError, match=r"model\.safetensors changed"):
        store.locate(tensors)


@pytest.mark.parametrize("damage", [lambda path: overwrite(path, 9000), lambda path: os.truncate(path, 9000)])
def test_a_checkpoint_changed_after_locating_is_an_error_that_names_it(store, path, damage):
    located = store.locate(checkpoint(path))
    damage(path)
    for use in store.read, store.map, lambda extent: store.spill({"w": extent}):
        with pytest.raises(OffloadError, match=r"model\.safetensors"):
            use(located["large"])


def test_a_checkpoint_unlinked_after_locating_stays_readable(store, path):
    located = store.locate(checkpoint(path))
    path.unlink()
    assert holds(store, located, weights())


@linux_only
def test_odd_paths_symlinks_and_a_read_only_folder_work(store, tmp_path):
    blobs = tmp_path / "mö dels ~ \n"
    blobs.mkdir()
    save_file(weights(), blobs / "0a1b")
    (tmp_path / "link.safetensors").symlink_to(blobs / "0a1b")
    (blobs / "0a1b").chmod(0o400)
    blobs.chmod(0o500)
    assert holds(store, store.locate(load_file(tmp_path / "link.safetensors")), weights())
    assert os.listdir(blobs) == ["0a1b"]
    blobs.chmod(0o700)


@linux_only
def test_a_file_is_opened_once_and_closed_with_its_last_extent(new_store, path):
    tensors = checkpoint(path)
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    first, second = new_store().locate(tensors), new_store().locate(tensors)
    assert len({extent.source for extent in [*first.values(), *second.values()]}) == 1
    del first, second
    assert len(os.listdir("/proc/self/fd")) == before


@linux_only
def test_more_shards_than_descriptors_are_left_to_be_spilled(store, tmp_path):
    import resource

    tensors = {str(n): checkpoint(tmp_path / str(n), {"w": noise(4)})["w"] for n in range(200)}
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        with pytest.warns(OffloadWarning, match="ulimit -n"):
            assert len(store.locate(tensors)) == 32
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@linux_only
def test_a_file_is_recognized_where_stat_and_the_page_tables_number_it_differently(store, path, monkeypatch):
    monkeypatch.setattr(os, "makedev", lambda major, minor: -1)  # as on btrfs
    assert holds(store, store.locate(checkpoint(path)), weights())


@linux_only
def test_page_tables_that_say_nothing_are_not_believed(store, path, tmp_path, monkeypatch):
    (tmp_path / "maps").symlink_to("/proc/self/maps")
    (tmp_path / "pagemap").symlink_to("/dev/zero")
    monkeypatch.setattr(mappings, "PROC", tmp_path)
    tensors = checkpoint(path)
    tensors["large"][150, 0] += 1
    assert store.locate(tensors).keys() == {"bias", "half"}  # by comparison with the files that are mapped


@pytest.mark.usefixtures("without_proc")
class TestWithoutProc:
    @pytest.fixture(autouse=True)
    def without_fcntl(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "fcntl", None)

    def test_weights_are_compared_with_the_hinted_files(self, store, path, folder):
        save_file(weights(), path)
        tensors = load_file(path)
        (path.parent / "broken.safetensors").write_bytes(b"junk")
        assert store.locate(tensors) == {}
        for hint in path, path.parent:
            assert holds(store, store.locate(tensors, [hint, path.parent / "missing"]), weights())
        assert not folder.exists()

    def test_a_changed_weight_is_told_from_its_file(self, store, path):
        tensors = checkpoint(path)
        tensors["large"][-1, -1] += 1
        assert store.locate(tensors, [path]).keys() == {"bias", "half"}

    def test_renamed_weights_are_found_without_comparing_every_pair(self, store, path):
        tensors = checkpoint(path, {f"old.{n}": noise(1024, seed=n) for n in range(100)})
        renamed = {f"new.{name}": tensor for name, tensor in tensors.items()}
        located = store.locate(renamed, [path])
        assert store.bytes_read < 1.1 * path.stat().st_size
        assert holds(store, located, renamed)

    def test_copies_are_found_and_keep_their_own_alignment(self, store, path):
        save_file(weights(), path)
        located = store.locate(weights(), [path])
        assert holds(store, located, weights())
        assert {extent.alignment_offset for extent in located.values()} == {0}
        assert all(store.map(extent).data_ptr() % 64 == 0 for extent in located.values())

    def test_a_variant_with_the_same_names_is_not_taken_for_the_file(self, store, path, tmp_path):
        save_file(weights(seed=9), tmp_path / "a_variant.safetensors")
        located = store.locate(checkpoint(path), [tmp_path])
        assert {extent.source.path for extent in located.values()} == {path}

    def test_weights_of_a_pickle_are_found(self, store, tmp_path):
        torch.save(weights(), tmp_path / "model.bin")
        (tmp_path / "junk.bin").write_bytes(b"PK junk")
        assert holds(store, store.locate(torch.load(tmp_path / "model.bin"), [tmp_path]), weights())

    def test_what_the_store_mapped_needs_no_hint(self, new_store):
        loader = new_store()
        mapped = {name: loader.map(extent) for name, extent in loader.spill(extents_of(weights())).items()}
        loader.close()
        mapped["bias"] += 1
        store = new_store()
        located = store.locate(mapped)
        assert located.keys() == {"large", "half"}
        assert same(store.read(located["large"]), weights()["large"])
