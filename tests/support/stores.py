"""Tensors, checkpoints and a child process for the tests of the store."""

import multiprocessing
import os
import sys

import torch
from safetensors.torch import load_file, save_file

from offload_disk.errors import Fallbacks
from offload_disk.integrations.loading.mapped_safetensors import open_mapped
from offload_disk.io import open_engine
from offload_disk.store import Extent, Store, map_checkpoint


def noise(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def weights(seed=0):
    return {
        "large": noise(300, 211, seed=seed),
        "bias": noise(7, seed=seed + 1),
        "half": noise(33, 65, seed=seed).half(),
    }


def awkward_weights():
    """One of each layout and dtype that is easy to get wrong. Exact in every dtype, so the same on every machine."""
    values = torch.arange(720, dtype=torch.float32) % 61 - 30
    return {
        "plain": values.view(24, 30),
        "scalar": torch.tensor(3.5),
        "empty": torch.empty(0, 4),
        "channels_last": values.view(2, 6, 6, 10).contiguous(memory_format=torch.channels_last),
        "transposed": values.view(24, 30).t(),
        "gaps": values.view(24, 30)[::2, 3:9],
        "expanded": values[:5].expand(4, 5),
        "off_phase": values[3:],  # the stored fixture has this name
        "bool": values[:13] > -25,
        "bf16": values.bfloat16(),
        "fp8": (values[:77] % 8).to(torch.float8_e4m3fn),
        "complex128": torch.complex(values[:9], values[9:18]).to(torch.complex128),
        "__metadata__": values[:3].long(),
        "../ü ber/\n": values[:2],
    }


def extents_of(tensors):
    return {name: Extent.of(tensor) for name, tensor in tensors.items()}


def checkpoint(path, tensors=None):
    """Saves the tensors and returns them as `from_pretrained` would: as views of the mapped file."""
    save_file(weights() if tensors is None else tensors, path)
    if sys.platform == "win32":  # there only our own mapping is found without reading
        return open_mapped(path, map_checkpoint).get_tensors()
    return load_file(path)


def same(left, right):
    def raw(tensor):
        return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)

    return left.dtype == right.dtype and left.shape == right.shape and torch.equal(raw(left), raw(right))


def holds(store, extents, tensors):
    return extents.keys() == tensors.keys() and all(same(store.read(extents[name]), tensors[name]) for name in tensors)


def spill_files(folder):
    return sorted(folder.glob("*.safetensors"))


def overwrite(path, offset, data=b"\xa5" * 16):
    """Changes the file in place, late enough that a coarse clock shows it."""
    before = path.stat()
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)
    if path.stat().st_mtime_ns == before.st_mtime_ns:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 10**9))


def in_child(folder, work):
    """Starts a forked process that calls `work` with a store of its own."""

    def run():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        with open_engine() as engine:
            work(Store(folder, "child", engine, Fallbacks()))

    process = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    process.start()
    return process
