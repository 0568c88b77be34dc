"""Make the libraries map their checkpoints instead of reading them, and do so on the calling thread."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from offload_disk.errors import OffloadError
from offload_disk.integrations.loading.storages import tensor_on
from offload_disk.io import File, map_guarded

_from_file: Any = torch.UntypedStorage.from_file


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of a class or a module for a while."""
    getattr(owner, name)  # a seam that has moved must fail here, and not go unused
    original = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if original is None:
            delattr(owner, name)  # it was inherited
        else:
            setattr(owner, name, original)


@contextmanager
def mapped_reading() -> Iterator[None]:
    from diffusers.models import model_loading_utils
    from diffusers.models import modeling_utils as diffusers_modeling
    from transformers import core_model_loading
    from transformers import modeling_utils as transformers_modeling

    is_true = core_model_loading.is_env_variable_true

    def is_true_or_synchronous(name: str) -> bool:
        return name == "HF_DEACTIVATE_ASYNC_LOAD" or is_true(name)

    with ExitStack() as stack:
        for owner, name, value in (
            (torch.UntypedStorage, "from_file", staticmethod(_map_file)),
            (model_loading_utils, "load_gguf_checkpoint", _map_gguf),
            (transformers_modeling, "safe_open", _open_mapped),
            # A dispatch mode sees only the thread that entered it.
            (core_model_loading, "is_env_variable_true", is_true_or_synchronous),
            (diffusers_modeling, "HF_ENABLE_PARALLEL_LOADING", False),
        ):
            stack.enter_context(replaced(owner, name, value))
        yield


def _map_file(filename: str, shared: bool = False, nbytes: int = 0) -> torch.UntypedStorage:
    """How safetensors and `torch.load` map a file, but also for one larger than RAM.

    Linux refuses torch's mapping of such a file, because it would have to reserve memory for every page written.
    """
    try:
        return _from_file(filename, shared, nbytes)
    except RuntimeError:
        if shared or nbytes != os.path.getsize(filename):
            raise
        with File(filename) as file:
            mapping = map_guarded(file, 0, nbytes)
        if mapping is None:
            raise
        return mapping.data.untyped_storage()


def _open_mapped(filename: str, framework: str, device: str = "cpu", backend: str = "mmap") -> Any:
    """transformers asks for copies on Windows."""
    from safetensors import safe_open

    return safe_open(filename, framework, device, backend="mmap" if device == "cpu" else backend)


def _map_gguf(path: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    """The state dict that diffusers makes of a GGUF file, as views of the file."""
    import gguf
    from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES, GGUFParameter

    unquantized = {gguf.GGMLQuantizationType.F32: torch.float32, gguf.GGMLQuantizationType.F16: torch.float16}
    entries = gguf.GGUFReader(path).tensors
    file = _map_file(os.fspath(path), False, os.path.getsize(path))
    weights = {}
    for entry in entries:
        kind = entry.tensor_type
        if kind not in unquantized and kind not in SUPPORTED_GGUF_QUANT_TYPES:
            raise OffloadError(f"{path} stores {entry.name} as {kind.name}, which diffusers cannot run.")
        storage = file[entry.data_offset : entry.data_offset + entry.data.nbytes]
        weight = tensor_on(storage, unquantized.get(kind, torch.uint8), entry.data.shape)
        weights[entry.name] = weight if kind in unquantized else GGUFParameter(weight, quant_type=kind)
    return weights
