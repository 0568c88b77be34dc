"""Move tensors to other memory without knowing who holds them."""

import gc
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, UntypedStorage

_CAN_SWAP = hasattr(UntypedStorage, "_swap_data_ptr_")  # since torch 2.12


def tensor_on(storage: UntypedStorage, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, tuple(shape))  # type: ignore[call-overload]


def redirect(moves: Mapping[UntypedStorage, UntypedStorage]) -> None:
    """Give every tensor on a key the bytes of its value, which is as long. The values are used up."""
    if _CAN_SWAP:
        for old, new in moves.items():
            old._swap_data_ptr_(new)  # type: ignore[attr-defined]
        return
    for tensor in gc.get_objects():
        # Not `isinstance`, which would run the `__class__` of every lazy object in the process.
        if issubclass(type(tensor), Tensor) and torch._C._has_storage(tensor):
            target = moves.get(tensor.untyped_storage())
            if target is not None:
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.set_(target, tensor.storage_offset(), tensor.shape, tensor.stride())
