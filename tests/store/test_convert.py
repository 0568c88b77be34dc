import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from offload_disk.errors import OffloadError, OffloadWarning
from offload_disk.io import drive_of
from offload_disk.store import map_checkpoint, staging
from tests.support.stores import awkward_weights, checkpoint, extents_of, holds, noise, overwrite, spill_files, weights

BF16 = [torch.bfloat16]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def cast(tensors, dtypes):
    for dtype in dtypes:
        tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    return tensors


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("dtypes", [[], BF16, [torch.float32], [torch.float8_e4m3fn, torch.float64]], ids=str)
@pytest.mark.parametrize("from_file", [False, True])
def test_a_conversion_has_the_bits_and_strides_of_to(store, dtypes, from_file):
    tensors = awkward_weights() | weights() | {"permuted gaps": noise(4, 6, 8).permute(2, 0, 1)[::2]}
    extents = store.spill(extents_of(tensors)) if from_file else extents_of(tensors)
    converted, expected = store.convert(extents, dtypes), cast(tensors, dtypes)
    assert holds(store, converted, expected)
    assert all(extent.strides == expected[name].stride() for name, extent in converted.items())
    assert all(extent.alignment_offset == extent.offset % 512 == 0 for extent in converted.values())


def test_a_large_weight_at_an_odd_offset_is_converted_piece_by_piece(store, path):
    tensor = noise(5_000_003)
    path.write_bytes(b"x" + tensor.numpy().tobytes())
    storage = map_checkpoint(path)[1:]
    located = store.locate({"w": torch.empty(0).set_(storage, 0, tensor.shape)})
    assert holds(store, store.convert(located, BF16), {"w": tensor.bfloat16()})


def test_a_repeat_reads_and_writes_nothing(new_store, path):
    tensors = checkpoint(path)
    first, second = new_store(), new_store()
    first.convert(first.locate(tensors), BF16)
    first.reclaim([])
    converted = second.convert(second.locate(tensors), BF16)
    assert (second.bytes_read, second.bytes_written) == (0, 0)
    assert holds(second, converted, cast(tensors, BF16))


def test_other_casts_and_a_changed_source_are_not_served_the_old_conversion(store, path):
    tensors = checkpoint(path)
    located = store.locate(tensors)
    store.convert(located, BF16)
    through_fp8 = [torch.float8_e5m2, torch.bfloat16]
    assert holds(store, store.convert(located, through_fp8), cast(tensors, through_fp8))
    overwrite(path, located["large"].offset)
    with pytest.raises(OffloadError, match=path.name):
        store.convert(located, BF16)
    tensors = load_file(path)
    assert holds(store, store.convert(store.locate(tensors, [path]), BF16), cast(tensors, BF16))


@pytest.mark.parametrize(
    ("offset", "files_written"), [(None, 0), (80, 1), (20_000, 1)], ids=["touched", "checksum", "data"]
)
def test_a_conversion_that_was_touched_is_verified_and_redone_if_damaged(
    new_store, path, folder, offset, files_written
):
    tensors = checkpoint(path)
    first, second = new_store(), new_store()
    first.convert(first.locate(tensors), BF16)
    (file,) = spill_files(folder)
    os.utime(file) if offset is None else overwrite(file, offset, b"0123456789abcdef")
    assert holds(second, second.convert(second.locate(tensors), BF16), cast(tensors, BF16))
    assert second.files_written == files_written


def test_forced_staging_copies_checkpoints_only_and_only_once(new_store, path):
    first, second = new_store(), new_store()
    located = first.locate(checkpoint(path))
    others = extents_of({"memory": noise(3)}) | first.spill(extents_of({"spilled": noise(3)}))
    first.stage(located | others, force=True)
    staged = second.stage(located | others, force=True)
    assert (second.bytes_read, second.bytes_written) == (0, 0)
    assert all(
        extent.source.spilled and extent.alignment_offset == located[name].alignment_offset
        for name, extent in staged.items()
    )
    assert holds(second, staged, weights())


def test_a_checkpoint_on_the_folders_own_drive_is_not_staged(store, path, folder):
    assert store.stage(store.locate(checkpoint(path)), force=False) == {}
    assert not folder.exists()


class TestOnAnotherDrive:
    @pytest.fixture
    def speeds(self, monkeypatch, path, folder):
        speeds = {path: 1e8, folder: 3e9}
        drive = drive_of(path)
        monkeypatch.setattr(
            staging, "drive_of", lambda place: type("Drive", (), {"key": (drive.key, place), "kind": "ssd"})
        )
        monkeypatch.setattr(staging, "read_speed", speeds.get)
        monkeypatch.setattr(staging, "MIN_BYTES", 0)
        return speeds

    @pytest.mark.parametrize(("speed", "staged"), [(1e8, 3), (2e9, 0)])
    def test_only_a_much_slower_one_is_staged(self, store, path, speeds, speed, staged):
        speeds[path] = speed
        assert len(store.stage(store.locate(checkpoint(path)), force=False)) == staged

    def test_lack_of_space_is_a_warning_unless_staging_was_asked_for(self, store, path, speeds, monkeypatch):
        located = store.locate(checkpoint(path))
        full = shutil.disk_usage(path)._replace(free=0)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
        with pytest.warns(OffloadWarning, match="slow drive"):
            assert store.stage(located, force=False) == {}
        with pytest.raises(OffloadError, match="too little space"):
            store.stage(located, force=True)
