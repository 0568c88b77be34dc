"""Move tensors to other memory without knowing who holds them."""

import gc
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from offload_disk.torch_private import has_storage

_CAN_SWAP = hasattr(UntypedStorage, "_swap_data_ptr_")  # since torch 2.12


def is_plain(tensor: Any) -> bool:
    """Whether this is a CPU tensor whose bytes are those of its own storage."""
    return (
        issubclass(type(tensor), Tensor)  # `isinstance` would wake a lazy object
        and not has_own_dispatch(type(tensor))
        and tensor.is_cpu
        and has_storage(tensor)
    )


def has_own_dispatch(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def tensor_on(storage: UntypedStorage, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, tuple(shape))  # type: ignore[call-overload]


def redirect(moves: Mapping[UntypedStorage, UntypedStorage]) -> None:
    """Give every tensor on a key the bytes of its value, which is as long. The values are used up."""
    if _CAN_SWAP:
        for old, new in moves.items():
            old._swap_data_ptr_(new)  # type: ignore[attr-defined]
        return
    for tensor in filter(is_plain, gc.get_objects()):
        if (target := moves.get(tensor.untyped_storage())) is not None:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.set_(target, tensor.storage_offset(), tensor.shape, tensor.stride())
