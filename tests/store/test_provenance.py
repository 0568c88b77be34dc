"""A copy of a checkpoint is found again for as long as the checkpoint's bytes are the same, and no longer."""

import os

import pytest
import torch

from offload_disk.store import Original
from tests.support import encoded
from tests.support.stores import checkpoint, holds, overwrite, spill_files

pytestmark = pytest.mark.skipif(os.name != "posix", reason="changes a file that is mapped")

COPIES = {
    "compressed": lambda store, located: store.compress({name: Original(each) for name, each in located.items()}),
    "converted": lambda store, located: store.convert(located, [torch.float32, torch.bfloat16]),
    "staged": lambda store, located: store.stage(located, force=True),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture(params=COPIES)
def run(request, new_store, path):
    """Copies the checkpoint as a new run would, and returns the bytes read and written for that."""
    tensors = checkpoint(path, {"a": encoded.weights(100_000), "b": encoded.weights(5000)})

    def run():
        store = new_store()
        located = store.locate(tensors)
        before = store.bytes_read
        copies = COPIES[request.param](store, located)
        moved = store.bytes_read - before, store.bytes_written
        assert copies.keys() == tensors.keys() and holds(store, copies, tensors)
        return moved

    return run


def change_ctime(path):
    before = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == before:  # the file system's clock is coarse
        path.chmod(path.stat().st_mode ^ 0o040)


def test_chmod_costs_one_read_and_no_copy(run, path, folder):
    assert run()[1] > 0
    for _ in range(2):
        change_ctime(path)
        read, written = run()
        assert 200_000 < read < 300_000 and written == 0
        read, written = run()
        assert read <= 8192 and written == 0
    assert len(spill_files(folder)) == 1


def test_a_write_that_puts_the_mtime_back_makes_a_new_copy(run, path):
    run()
    change_ctime(path)
    run()
    times = path.stat()
    overwrite(path, times.st_size - 16, b"0123456789abcd3?")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    change_ctime(path)
    assert run()[1] > 0
    assert run()[1] == 0


def test_a_damaged_copy_is_not_taken_after_chmod(run, path, folder):
    run()
    [file] = spill_files(folder)
    overwrite(file, 8192, b"0123456789abcdef")
    change_ctime(path)
    assert run()[1] > 0
    assert run()[1] == 0
