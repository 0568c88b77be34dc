"""What a torch function or operator does to its arguments, read from its schema."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch

from offload_disk.torch_private import OpOverload, OpOverloadPacket

aten = torch.ops.aten

METADATA_READERS = {
    aten.empty_like, aten.full_like, aten.ones_like, aten.rand_like, aten.randint_like, aten.randn_like,
    aten.zeros_like, aten.new_empty, aten.new_empty_strided, aten.new_full, aten.new_ones, aten.new_zeros,
}  # fmt: skip
"""Operators that take only the shape, dtype and device from their first argument."""

OVERWRITERS = {aten.copy_, aten.fill_, aten.normal_, aten.uniform_, aten.zero_}
"""In-place operators whose result does not depend on what was there."""

RESHAPERS_IN_PLACE = {"as_strided_", "squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"}

BYPASSES = {"apply_", "data_ptr", "map_", "new", "new_tensor", "numpy", "set_", "tolist", "untyped_storage"}
"""Methods that access the memory or the dispatch keys without passing through an operator."""

# Autocast applies to the first five, and `torch.tensor` asks for the numbers with `__torch_dispatch__` turned off.
_COMPUTING_DUNDERS = {"matmul", "rmatmul", "pow", "rpow", "rdiv", "bool", "complex", "float", "index", "int"}
# Their schemas promise a new tensor and no write, but they return a view or update running statistics.
_UNDECLARED = {"type_as", "batch_norm", "native_batch_norm", "instance_norm", "atleast_1d", "atleast_2d", "atleast_3d"}
_WRITING_KEYWORDS = ("out", "inplace", "max_norm")
_FUNCTIONAL_MODULES = ("torch.nn.functional", "torch.functional")


def may_write(func: Callable[..., Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the name or the keywords of a torch function say that it works in place."""
    name = getattr(func, "__name__", "")
    in_place = name.startswith(("__setitem", "__i")) if name.startswith("__") else name.endswith("_")
    return in_place or _has_writing_keyword(kwargs)


def only_computes(func: Callable[..., Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a torch function reads its tensors and returns new ones."""
    name, module = getattr(func, "__name__", ""), getattr(func, "__module__", None)
    return not _has_writing_keyword(kwargs) and _only_computes(name, module)


def _has_writing_keyword(kwargs: Mapping[str, Any]) -> bool:
    return any(kwargs.get(key) is not None and kwargs[key] is not False for key in _WRITING_KEYWORDS)


@lru_cache(maxsize=4096)
def _only_computes(name: str, module: str | None) -> bool:
    if name.startswith("__"):
        return name.strip("_") in _COMPUTING_DUNDERS
    if name in _UNDECLARED or name.endswith("_") or (module or "").startswith("torch._ops"):
        return False
    if module in _FUNCTIONAL_MODULES:
        return name not in ("split", "broadcast_tensors", "meshgrid")
    packet = getattr(aten, name, None)
    if not isinstance(packet, OpOverloadPacket) or packet in METADATA_READERS:
        return False
    schemas = [getattr(packet, overload)._schema for overload in packet.overloads()]
    results = [result for schema in schemas if not schema.is_mutable for result in schema.returns]
    return any("Tensor" in str(r.type) for r in results) and all(r.alias_info is None for r in results)


def written_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Any]:
    parameters = op._schema.arguments
    given = {**{parameter.name: arg for parameter, arg in zip(parameters, args, strict=False)}, **kwargs}
    for parameter in parameters:
        declared = parameter.alias_info is not None and parameter.alias_info.is_write
        # The batch norm operators update their statistics without declaring it.
        updates = "backward" not in op.name() and (given.get("training") or given.get("use_input_stats"))
        if declared or (updates and parameter.name in ("running_mean", "running_var")):
            value = given.get(parameter.name)
            yield from value if isinstance(value, list | tuple) else [value]
