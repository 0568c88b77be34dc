"""Make the libraries map their checkpoints instead of reading them, and do so on the calling thread."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import safe_open

from offload_disk.errors import OffloadError
from offload_disk.integrations.internals import internals_of, replaced
from offload_disk.integrations.loading import mapped_safetensors
from offload_disk.integrations.loading.gguf_header import read_gguf_header
from offload_disk.integrations.loading.state_dicts import StateDict
from offload_disk.integrations.loading.storages import tensor_on
from offload_disk.io.platform.mappings import has_page_tables
from offload_disk.store import map_checkpoint
from offload_disk.torch_private import DisableTorchDispatch, DisableTorchFunction

_from_file: Any = torch.UntypedStorage.from_file


@contextmanager
def mapped_reading() -> Iterator[None]:
    with internals_of("diffusers"):
        from diffusers.models import model_loading_utils
        from diffusers.models import modeling_utils as diffusers_modeling
    with internals_of("transformers"):
        from transformers import core_model_loading
        from transformers import modeling_utils as transformers_modeling

        is_true = core_model_loading.is_env_variable_true

    def is_true_or_synchronous(name: str) -> bool:
        return name == "HF_DEACTIVATE_ASYNC_LOAD" or is_true(name)

    with ExitStack() as stack:
        for owner, name, value in (
            (torch.UntypedStorage, "from_file", staticmethod(_map_file)),
            (model_loading_utils, "load_gguf_checkpoint", _map_gguf),
            (transformers_modeling, "safe_open", _open_always_mapped),
            (safetensors, "safe_open", _open),
            (safetensors.torch, "safe_open", _open),
            # A dispatch mode sees only the thread that entered it.
            (core_model_loading, "is_env_variable_true", is_true_or_synchronous),
            (diffusers_modeling, "HF_ENABLE_PARALLEL_LOADING", False),
        ):
            stack.enter_context(replaced(owner, name, value))
        yield


def _map_file(filename: str, shared: bool = False, nbytes: int = 0) -> torch.UntypedStorage:
    """How safetensors and `torch.load` map a file, but also for one larger than RAM, and so that the store finds it.

    Linux refuses torch's mapping of such a file, because it would have to reserve memory for every page written.
    """
    if shared or not nbytes or nbytes != os.path.getsize(filename):
        return _from_file(filename, shared, nbytes)
    if has_page_tables():  # they find torch's mapping too, which holds no descriptor
        with suppress(RuntimeError):
            return _from_file(filename, shared, nbytes)
    return _map_whole(Path(filename))


def _map_whole(path: Path) -> torch.UntypedStorage:
    # To `copies_on_disk` the mapping would look like an array that the loader has computed.
    with DisableTorchFunction(), DisableTorchDispatch():
        return map_checkpoint(path)


def _open(filename: str, framework: str, device: Any = "cpu", backend: str = "mmap") -> Any:
    if (framework, device, backend) == ("pt", "cpu", "mmap"):
        return mapped_safetensors.open_mapped(
            Path(filename), lambda path: _map_file(str(path), False, path.stat().st_size)
        )
    return safe_open(filename, framework, device, backend=backend)


def _open_always_mapped(filename: str, framework: str, device: Any = "cpu", backend: str = "mmap") -> Any:
    """transformers asks for copies on Windows."""
    return _open(filename, framework, device, "mmap" if device == "cpu" else backend)


def _map_gguf(path: str | os.PathLike[str]) -> StateDict:
    """The state dict that diffusers makes of a GGUF file, as views of the file."""
    import gguf

    with internals_of("diffusers"):
        from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES, GGUFParameter

    unquantized = {gguf.GGMLQuantizationType.F32: torch.float32, gguf.GGMLQuantizationType.F16: torch.float16}
    header = read_gguf_header(Path(path))
    file = _map_file(os.fspath(path), False, os.path.getsize(path))
    weights = StateDict({}, header.metadata)
    for name, (number, shape, offset) in header.tensors.items():
        kind = gguf.GGMLQuantizationType(number)
        if kind not in unquantized and kind not in SUPPORTED_GGUF_QUANT_TYPES:
            raise OffloadError(f"{path} stores {name} as {kind.name}, which diffusers cannot run.")
        dtype = unquantized.get(kind, torch.uint8)
        shape = shape if kind in unquantized else gguf.quant_shape_to_byte_shape(shape, kind)
        end = offset + math.prod(shape) * dtype.itemsize
        if max(end, *shape, 0) > file.nbytes():
            raise OffloadError(f"Cannot read {path}: {name} lies outside the file. Download or save it again.")
        weight = tensor_on(file[offset:end], dtype, shape)
        weights[name] = weight if kind in unquantized else GGUFParameter(weight, quant_type=kind)
    return weights
