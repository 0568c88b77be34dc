"""Copies arguments and results exactly, with their strides and their alignment."""

import enum
import io
import pickle
from collections import OrderedDict
from typing import Any

import torch

from offload_disk.store import span
from offload_disk.store.copies import CPU, copy_of, move
from offload_disk.torch_private import tree_flatten

Arguments = dict[int | str, Any]
"""A call's arguments, by position or by name."""
CONTEXT = "cache_context."
"""Before the name of a field of a step cache's context. Those are guessed and compared like arguments."""

SCALARS = (type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype, torch.device, torch.Size)


def arguments_of(args: Any, kwargs: Any) -> Arguments:
    return {**dict(enumerate(args)), **kwargs}


def as_call(arguments: Arguments) -> tuple[list[Any], dict[str, Any]]:
    args = [value for key, value in arguments.items() if isinstance(key, int)]
    return args, {
        key: value for key, value in arguments.items() if isinstance(key, str) and not key.startswith(CONTEXT)
    }


def flatten(item: Any) -> tuple[list[Any], Any]:
    """The leaves and the structure. Only Python's own containers are opened, since others may hold more than items."""
    return tree_flatten(item, lambda part: type(part) not in (dict, list, tuple))


def is_plain_tensor(item: Any) -> bool:
    if type(item) is not torch.Tensor or item.layout != torch.strided:
        return False
    return not (item.is_meta or item.is_nested or item.is_quantized or item.is_conj() or item.is_neg())


def is_plain(item: Any) -> bool:
    """Whether it is made of dense tensors, scalars and Python's own containers, and so can be copied and compared."""
    return all(isinstance(leaf, SCALARS) or is_plain_tensor(leaf) for leaf in flatten(item)[0])


def plain_tensors(item: Any) -> list[torch.Tensor]:
    return list(filter(is_plain_tensor, flatten(item)[0]))


def size_of(item: Any) -> int:
    return sum(span(tensor.shape, tensor.stride(), tensor.dtype) for tensor in plain_tensors(item))


def copied(item: Any) -> Any:
    """With containers and tensors of its own. Other objects are not copied, nor are tensors that take gradients."""
    leaves, structure = flatten(item)
    recording = torch.is_grad_enabled()
    tensors = {id(leaf): leaf for leaf in leaves if is_plain_tensor(leaf) and not (recording and leaf.requires_grad)}
    copies = {key: copy_of(tensor) for key, tensor in tensors.items()}  # attention has a faster path for `q is k`
    return structure.unflatten([copies.get(id(leaf), leaf) for leaf in leaves])


class HostCopy:
    """An object whose tensors rest in RAM. Raises `pickle.PicklingError` for one that cannot be copied exactly."""

    def __init__(self, item: Any, most_bytes: int) -> None:
        found: dict[int, torch.Tensor] = {}

        class Pickler(pickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                if not isinstance(part, torch.Tensor):
                    return None
                if not is_plain_tensor(part):
                    raise pickle.PicklingError(f"it holds a {type(part).__name__}")
                return id(found.setdefault(id(part), part))

            def reducer_override(self, part: Any) -> Any:
                """A model's output would be built anew in the order of its fields, and its indices would shift."""
                if isinstance(part, OrderedDict):
                    return _ordered_as, (type(part), list(part.items()), vars(part))
                return NotImplemented

        try:
            Pickler(file := io.BytesIO()).dump(item)
        except (TypeError, AttributeError) as error:
            raise pickle.PicklingError(str(error)) from error
        self._pickled = file.getvalue()
        self.nbytes = len(self._pickled) + size_of(list(found.values()))
        if self.nbytes > most_bytes:
            raise pickle.PicklingError("it is too large")
        self._tensors = {key: (_copy_to(tensor, CPU), tensor.device) for key, tensor in found.items()}

    def copy(self) -> Any:
        """A new one, with each tensor on the device where it was."""
        tensors = {key: _copy_to(tensor, device) for key, (tensor, device) in self._tensors.items()}

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: Any) -> torch.Tensor:
                return tensors[key]

        return Unpickler(io.BytesIO(self._pickled)).load()


def _ordered_as(cls: type[OrderedDict[Any, Any]], items: list[Any], attributes: dict[str, Any]) -> Any:
    made = OrderedDict.__new__(cls)
    vars(made).update(attributes)
    for key, value in items:
        OrderedDict.__setitem__(made, key, value)
    return made


def _copy_to(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return copy_of(tensor) if tensor.device == device else move(tensor, device)
