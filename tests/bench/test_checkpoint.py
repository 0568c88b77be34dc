import shutil
from types import SimpleNamespace

import pytest
import torch

from offload_disk.bench import checkpoint
from offload_disk.bench.checkpoint import provide_checkpoint
from offload_disk.bench.models import Flux, UNet
from offload_disk.errors import OffloadError

MODEL = Flux("flux", small=True)


def test_the_weights_are_the_same_however_they_are_sharded(setup, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_SHARD_BYTES", 2**25)
    sharded = provide_checkpoint(MODEL, tmp_path, copies=0)
    assert len(list(sharded.rglob("*.safetensors"))) > 2
    first, second = (MODEL.load(folder)["transformer"].state_dict() for folder in (setup.checkpoint, sharded))
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_a_hollow_checkpoint_loads_and_takes_no_space(tmp_path):
    [shard] = provide_checkpoint(MODEL, tmp_path, hollow=True).rglob("*.safetensors")
    assert 512 * shard.stat().st_blocks < shard.stat().st_size / 100
    assert not MODEL.load(shard.parents[1])["transformer"].proj_out.weight.any()


def test_a_kept_checkpoint_is_not_written_again(setup, kept):
    before = [shard.stat().st_mtime_ns for shard in setup.shards]
    assert provide_checkpoint(MODEL, kept, copies=0) == setup.checkpoint
    assert [shard.stat().st_mtime_ns for shard in setup.shards] == before


def test_the_room_for_the_peers_copies_is_checked_first(setup, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=2 * setup.model_bytes))
    with pytest.raises(OffloadError, match=f"needs .* in {tmp_path}"):
        provide_checkpoint(MODEL, tmp_path, copies=2)
    assert not list(tmp_path.iterdir())


def test_an_interrupted_checkpoint_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(paths):
        raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint.machine, "sync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        provide_checkpoint(UNet("unet", small=True), tmp_path, copies=0)
    assert not list(tmp_path.iterdir())
