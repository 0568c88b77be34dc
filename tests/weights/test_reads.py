"""Reads of an offloaded tensor, also by the routes that pass by torch's operators."""

import copy
import ctypes
import io
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from offload_disk import OffloadError
from tests.support.models import noise
from tests.support.pairs import WIDTH, sampled


def saved(item):
    torch.save(item, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def through_storage(weight):
    return torch.empty(0).set_(weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride())


READS = {
    "arithmetic": lambda w: (w * 2 + 1, 1 - w, -w, w**2, w > 0),
    "matmul": lambda w: (noise(5, 2 * WIDTH) @ w, w @ noise(WIDTH), nn.functional.linear(noise(3, 4, WIDTH), w)),
    "reductions": lambda w: (w.sum(), w.norm(), *w.max(1), torch.linalg.svdvals(w)),
    "lists": lambda w: (torch.cat([w, w]), torch.stack([w[0], w[1]])),
    "indexing": lambda w: (w[3], w[[1, 4]], w[w > 0], w[None, ..., 2]),
    "casts": lambda w: (w.half(), w.double().sum(), w.to(torch.int8), w.type(torch.float64), noise(2).half().to(w)),
    "likes": lambda w: (torch.zeros_like(w), w.new_ones(3), w.new_tensor([1.0]), torch.full_like(w, 2)),
    "constructors": lambda w: (torch.as_tensor(w), torch.asarray(w.data, copy=True), torch.tensor([w[0, 0], w[0, 1]])),
    "copy_ into a plain tensor": lambda w: torch.empty(w.shape).copy_(w),
    "numbers": lambda w: (w[0, 0].item(), float(w[1, 1]), bool(w[2, 2]), f"{w[0, 0]:.4f}", w.equal(w)),
    "metadata": lambda w: (w.device, w.is_cpu, w.is_meta, w.is_cuda, w.type(), w.nbytes, w.get_device(), w.is_leaf),
    "identity": lambda w: (isinstance(w, nn.Parameter), w.requires_grad, w.data.is_set_to(w), w.cpu() is w),
    "tolist": lambda w: w[1:3].tolist(),
    "numpy": lambda w: torch.tensor(w.detach().t().numpy()),
    "array": lambda w: torch.tensor(np.asarray(w.data) + np.array(w.data, dtype=np.float64)),
    "dlpack": lambda w: torch.from_dlpack(w.data[2:]).clone(),
    "data_ptr": lambda w: ctypes.string_at(w[1].data_ptr(), 4 * WIDTH),
    "same data_ptr": lambda w: w[1].data_ptr() - w.data_ptr(),
    "untyped_storage": lambda w: through_storage(w[3:]).clone(),
    "storage": lambda w: w.storage()[w.storage_offset()],
    "copy": lambda w: copy.copy(w),
    "deepcopy": lambda w: (twin := copy.deepcopy(w), type(twin), twin.requires_grad),
    "pickle": lambda w: (twin := pickle.loads(pickle.dumps(w)), type(twin), twin.requires_grad),
    "torch.save": lambda w: saved([w, w.data[2:4]]),
    "safetensors": lambda w: safetensors.torch.save({"weight": w.data}),
    "sparse": lambda w: w.data.to_sparse().to_dense(),
}


@pytest.mark.filterwarnings("ignore:TypedStorage", "ignore:Converting a tensor", "ignore:__array__")
@pytest.mark.parametrize(("read", "setup"), sampled(READS))
def test_a_read_gives_the_true_value(pair, read):
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        pair.agree(lambda model: read(model.blocks[0].up.weight), mode)
        pair.both(lambda model: model.blocks[0].up.weight.add_(0.125))
        pair.agree(pair.run)


def test_autocast_applies_to_an_offloaded_tensor(pair):
    with torch.autocast("cpu", torch.bfloat16):
        pair.agree(lambda model: nn.functional.linear(noise(3, WIDTH), model.blocks[0].up.weight))
        pair.agree(lambda model: noise(3, WIDTH) @ model.blocks[0].up.weight.T)
        pair.check()


def test_looking_at_a_weight_reads_nothing(disk_pair):
    def look(model):
        for weight in model.parameters():
            repr(weight), weight.view(-1)[1:].shape, weight.double().dtype, torch.empty_like(weight)

    assert disk_pair.growth(look, "bytes_read") == 0
    assert "blocks.0.up.weight" in repr(disk_pair.model.blocks[0].up.weight)


def test_an_array_of_a_weight_refuses_writes(disk_pair):
    for weight in (disk_pair.model.shift.data, disk_pair.model.state_dict()["shift"]):
        for array in (weight.numpy(), np.asarray(weight)):
            with pytest.raises(ValueError, match="read-only"):
                array[0] = 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("make", [torch.clone, nn.Parameter])
def test_a_plain_tensor_refuses_an_offloaded_tensor_as_its_data(disk_pair, make, mode):
    plain = make(noise(WIDTH))
    with pytest.raises(OffloadError, match=r"shift.*clone\(\)"), mode():
        plain.data = disk_pair.model.shift.data
    assert torch.equal(plain, noise(WIDTH))
    plain.data = disk_pair.model.shift.data.clone()
    assert torch.equal(plain, disk_pair.plain.shift)


def test_sharing_a_weight_between_processes_is_refused(disk_pair):
    with pytest.raises(OffloadError, match="cannot be shared"):
        disk_pair.model.share_memory()
    disk_pair.check()


def test_a_weight_of_a_closed_model_raises(disk_pair):
    weight = disk_pair.model.shift
    disk_pair.offload.close()
    for use in (torch.sum, torch.Tensor.data_ptr, copy.deepcopy, lambda w: w.data.zero_()):
        with pytest.raises(OffloadError, match="closed"):
            use(weight)
