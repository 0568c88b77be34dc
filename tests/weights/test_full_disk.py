"""A full disk is an error that names the folder and the bytes, and the model keeps its old weights."""

import errno
import os
import re

import pytest
import torch

from offload_disk import OffloadError, io
from offload_disk.errors import OffloadWarning
from tests.support.models import noise
from tests.support.pairs import WIDTH, Net, fill_disk

AT_ONCE = {
    "update": lambda pair: pair.offload.update(Net(seed=1).state_dict()),
    "load_state_dict": lambda pair: pair.model.load_state_dict(Net(seed=1).state_dict()),
    "assign": lambda pair: pair.model.load_state_dict(Net(seed=1).state_dict(), assign=True),
    "cast": lambda pair: pair.model.to(torch.bfloat16),
}
ONE_BY_ONE = {
    "in place": lambda pair: pair.model.blocks[0].up.weight.data.mul_(2),
    "data": lambda pair: setattr(pair.model.blocks[0].up.weight, "data", noise(2 * WIDTH, WIDTH)),
    "state_dict": lambda pair: pair.model.state_dict()["blocks.0.up.weight"].zero_(),
}


def fail_writes(monkeypatch):
    """Space that was there when it was checked is gone when it is needed."""

    def allocate(file, nbytes):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(io.File, "allocate", allocate)


def refused(pair, change):
    with pytest.raises(OffloadError, match=re.escape(str(pair.spill))) as caught:
        change(pair)
    assert re.search(r"[\d,]{3,} bytes", str(caught.value))
    pair.check()


@pytest.mark.parametrize("setup", ["checkpoint-block", "memory-leaf", "persisted"])
@pytest.mark.parametrize(
    ("name", "fault"), [(name, fill_disk) for name in AT_ONCE | ONE_BY_ONE] + [(name, fail_writes) for name in AT_ONCE]
)
def test_a_refused_change_leaves_the_old_weights(pair, monkeypatch, name, fault):
    pair.agree(pair.run)
    fault(monkeypatch)
    refused(pair, (AT_ONCE | ONE_BY_ONE)[name])


def test_a_load_that_fills_the_disk_halfway_is_undone(make_pair, disk_setup, monkeypatch):
    pair, allocate, calls = (
        make_pair(disk_setup, lambda: Net(width=192, blocks=6), max_host_memory="2MiB"),
        io.File.allocate,
        [],
    )

    def allocate_once(file, nbytes):
        calls.append(nbytes)
        if len(calls) > 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        allocate(file, nbytes)

    with monkeypatch.context() as patch, pytest.raises(OffloadError, match="No space"):
        patch.setattr(io.File, "allocate", allocate_once)
        pair.model.load_state_dict(Net(width=192, blocks=6, seed=1).state_dict())
    pair.check()


def test_a_write_that_was_accepted_stays_in_ram_with_a_warning(disk_pair, monkeypatch):
    disk_pair.both(lambda model: model.blocks[0].up.weight.mul_(2))
    fill_disk(monkeypatch)
    with pytest.warns(OffloadWarning, match="stay in RAM"):
        disk_pair.check()


def test_a_model_in_ram_needs_no_disk(make_pair, monkeypatch):
    pair = make_pair("ram")
    fill_disk(monkeypatch)
    pair.both(lambda model: model.load_state_dict(Net(seed=1).state_dict()))
    pair.both(lambda model: model.bfloat16())
    pair.check()
    assert pair.offload.stats().bytes_written == 0
