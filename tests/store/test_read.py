import gc
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from offload_disk.errors import OffloadError
from offload_disk.store import Extent, alignment_offset_of
from offload_disk.store.mapping import own_mappings
from tests.support.portable import linux_only
from tests.support.stores import awkward_weights, checkpoint, extents_of, holds, noise, overwrite, same, weights


@pytest.fixture(params=["with proc", "without proc"])
def either_system(request):
    if request.param == "without proc":
        request.getfixturevalue("without_proc")


def test_a_read_is_a_writable_copy_even_from_inference_mode(store, tmp_path):
    tensor = noise(400_001)
    (on_disk,) = store.locate(checkpoint(tmp_path / "model.safetensors", {"w": tensor})).values()
    for extent in Extent.of(tensor), on_disk, replace(on_disk, alignment_offset=(on_disk.alignment_offset + 4) % 64):
        with torch.inference_mode():
            copy = store.read(extent)
        assert alignment_offset_of(copy) == extent.alignment_offset
        copy.zero_()
        assert same(store.read(extent), noise(400_001))


@pytest.mark.parametrize("shape", [(5000, 3), (300, 1500)])
@pytest.mark.parametrize("where", ["checkpoint", "memory", "transposed"])
def test_rows_come_in_the_order_asked_for(store, tmp_path, shape, where):
    table = noise(*shape, dtype=torch.bfloat16)
    if where == "checkpoint":
        extent = store.locate(checkpoint(tmp_path / "model.safetensors", {"w": table}))["w"]
    else:
        extent = (
            Extent.of(table) if where == "memory" else store.spill({"w": Extent.of(table.t().contiguous().t())})["w"]
        )
    rows = [shape[0] - 1, 7, 0, 7, 8, 150]
    assert same(store.read_rows(extent, rows), table[rows])
    assert where == "transposed" or store.bytes_read < 6 * 8192
    assert store.read_rows(extent, []).shape == (0, shape[1])
    for row in -1, shape[0]:
        with pytest.raises(IndexError):
            store.read_rows(extent, [0, row])


@pytest.mark.usefixtures("either_system")
def test_mapped_tensors_keep_their_layout_and_their_writes_to_themselves(store):
    tensors = awkward_weights()
    spilled = store.spill(extents_of(tensors))
    for name, tensor in tensors.items():
        mapped = store.map(spilled[name])
        assert same(mapped, tensor)
        assert mapped.untyped_storage().nbytes() == spilled[name].length
        assert not tensor.numel() or (mapped.stride(), alignment_offset_of(mapped)) == (
            tensor.stride(),
            alignment_offset_of(tensor),
        )
    changed = store.map(spilled["plain"]).zero_()
    assert same(store.map(spilled["plain"]), tensors["plain"]) and not changed.any()
    assert holds(store, spilled, tensors)


@linux_only
@pytest.mark.usefixtures("either_system")
def test_mappings_share_their_files_descriptors_and_end_with_their_tensors(store):
    gc.collect()
    descriptors, mappings = len(os.listdir("/proc/self/fd")), len(own_mappings())
    extent = store.spill(extents_of(weights()))["bias"]
    name = extent.source.path.name
    mapped = [store.map(extent)[1:] for _ in range(1500)]
    del extent
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 2
    assert len(own_mappings()) == mappings + 1500
    assert same(mapped[-1], weights()["bias"][1:])
    del mapped
    assert (len(os.listdir("/proc/self/fd")), len(own_mappings())) == (descriptors, mappings)
    with open("/proc/self/maps") as maps:
        assert name not in maps.read()


def test_mapped_tensors_outlive_their_store_and_their_file_and_are_found_in_place_by_the_next(new_store, folder):
    loader = new_store()
    mapped = {name: loader.map(extent) for name, extent in loader.spill(extents_of(weights())).items()}
    loader.close()
    for path in folder.iterdir():
        path.unlink()
    store = new_store()
    assert holds(store, store.locate(mapped), weights())


def test_a_file_changed_under_mapped_tensors_is_an_error_when_they_are_located(store):
    extent = store.spill(extents_of(weights()))["large"]
    mapped, path = {"w": store.map(extent)}, extent.source.path
    del extent
    overwrite(path, 20_000)
    path.unlink()
    with pytest.raises(OffloadError, match=path.name):
        store.locate(mapped)


def test_a_mapped_copy_is_file_backed_nameless_and_independent(store, folder):
    for tensor in awkward_weights().values():
        copy = store.map_copy(tensor)
        assert same(copy, tensor)
        assert not tensor.numel() or (copy.stride(), alignment_offset_of(copy)) == (
            tensor.stride(),
            alignment_offset_of(tensor),
        )
    tensor = noise(5000)
    copy = store.map_copy(tensor)
    if sys.platform == "linux":
        assert str(folder) in Path("/proc/self/maps").read_text() and os.listdir(folder) == []
    copy += 1
    assert same(tensor, noise(5000))
    del copy
    assert os.listdir(folder) == []
