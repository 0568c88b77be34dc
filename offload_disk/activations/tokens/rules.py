"""Which functions can be computed for some rows of their result, and which rows of their arguments that takes.

A rule is given an axis of the result, the result's shape and the function's arguments. It returns the arguments with
`Rows` around each tensor that is to be cut, or None if the function mixes along that axis. All correctness rests here
and in `Window`: a function that is not listed is never cut.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Size, Tensor
from torch.nn import functional

from offload_disk.activations.tokens.graph import Cost
from offload_disk.activations.trees import map_tensors
from offload_disk.torch_private import OpOverload, OpOverloadPacket

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Rows:
    tensor: Tensor
    axis: int
    offset: int = 0


@dataclass(frozen=True)
class Rule:
    cut: Callable[..., Arguments | None]
    cost: Cost = Cost.LITTLE


def _named(names: str, homes: Sequence[Any] = (torch, Tensor, functional)) -> Iterator[Any]:
    return (getattr(home, name) for name in names.split() for home in homes if hasattr(home, name))


def broadcast(axis: int, shape: Sequence[int], tensor: Tensor) -> Rows | Tensor:
    """An argument that is broadcast to `shape`."""
    own = axis - len(shape) + tensor.ndim
    return Rows(tensor, own) if own >= 0 and tensor.shape[own] == shape[axis] else tensor


def pointwise(axis: int, shape: Size, /, *args: Any, **kwargs: Any) -> Arguments:
    return map_tensors(partial(broadcast, axis, shape), (args, kwargs))


def _over_last_axis(axis: int, shape: Size, /, input: Tensor, *args: Any, **kwargs: Any) -> Arguments | None:
    return ((Rows(input, axis), *args), kwargs) if axis < len(shape) - 1 else None


def _linear(axis: int, shape: Size, /, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Arguments | None:
    usual = weight.ndim == 2 and (bias is None or bias.shape == shape[-1:])
    return _over_last_axis(axis, shape, input, weight, bias) if usual else None


def _matmul(axis: int, shape: Size, /, left: Tensor, right: Tensor) -> Arguments | None:
    if min(left.ndim, right.ndim) < 2 or axis == len(shape) - 1:
        return None
    return (broadcast(axis, shape, left), right if axis == len(shape) - 2 else broadcast(axis, shape, right)), {}


def _norm(
    axis: int, shape: Size, /, input: Tensor, normalized_shape: Sequence[int], *args: Any, **kwargs: Any
) -> Arguments | None:
    return ((Rows(input, axis), normalized_shape, *args), kwargs) if axis < len(shape) - len(normalized_shape) else None


def _along(position: int, axis: int, shape: Size, /, input: Tensor, *args: Any, **kwargs: Any) -> Arguments | None:
    """A function that works along the axes `dim`, which is the argument at `position` after the input."""
    dims = args[position] if len(args) > position else kwargs.get("dim")
    if not (mixed := {dim % input.ndim for dim in ([dims] if type(dims) is int else dims or ())}):
        return None
    own = axis if len(shape) == input.ndim else [dim for dim in range(input.ndim) if dim not in mixed][axis]
    return None if own in mixed else ((Rows(input, own), *args), kwargs)


def _index_select(axis: int, shape: Size, /, input: Tensor, dim: int, index: Tensor) -> Arguments:
    return ((input, dim, Rows(index, 0)) if axis == dim % len(shape) else (Rows(input, axis), dim, index)), {}


def _stack(axis: int, shape: Size, /, tensors: Sequence[Tensor], dim: int = 0) -> Arguments | None:
    dim %= len(shape)
    return None if axis == dim else (([Rows(each, axis - (axis > dim)) for each in tensors], dim), {})


def _cat(axis: int, shape: Size, /, tensors: Sequence[Tensor], dim: int = 0) -> Arguments | None:
    if any(each.ndim != len(shape) or each.dtype != tensors[0].dtype for each in tensors):
        return None
    parts, offset = [], 0
    for each in tensors:
        parts.append(Rows(each, axis, offset))
        offset += each.shape[axis] * (axis == dim % len(shape))
    return (parts, dim), {}


def concatenate(tensors: Sequence[Tensor | None], dim: int = 0) -> Tensor:
    """`torch.cat` of the parts that a span of rows meets."""
    present = [each for each in tensors if each is not None]
    return torch.cat(present, dim) if len(present) > 1 else present[0]


@dataclass(frozen=True)
class Attention:
    """A kernel in which each query attends by itself, whatever its position, and the layout of its tensors."""

    kernel: Callable[..., Tensor]
    token_axis: int
    head_axis: int

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        return self.kernel(query=query, key=key, value=value, **options)

    def by_heads(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """The same, with keys and values that wait in RAM and come to the device a few heads at a time."""
        heads, mask, axis = key.shape[self.head_axis], options.get("attn_mask"), self.head_axis
        count = next(count for count in (8, 7, 6, 5, 4, 3, 2, 1) if heads % count == 0)
        per_head = mask is not None and mask.ndim >= 3 and mask.shape[-3] > 1
        results = []
        for index, parts in enumerate(zip(*(each.chunk(count, axis) for each in (query, key, value)), strict=True)):
            masks = {"attn_mask": mask.chunk(count, -3)[index]} if mask is not None and per_head else {}
            results.append(self(*(part.to(query.device) for part in parts), **options | masks))
        return torch.cat(results, axis)

    def cut(
        self, axis: int, shape: Size, /, query: Tensor, key: Tensor, value: Tensor, **options: Any
    ) -> Arguments | None:
        mask = options.get("attn_mask")
        if options.get("dropout_p") or any(each.ndim != 4 for each in (query, key, value)):
            return None
        if hasattr(mask, "seq_len_q"):  # torch's `CausalBias`, whose shape means nothing
            return None
        if self.token_axis == 1 and mask is not None and (mask.ndim != 4 or mask.shape[2] > 1):
            # A backend may read such a mask across the queries. One of two axes is for a batch's keys.
            is_for_keys = mask.ndim == 2 and len(mask) == shape[0] != shape[1] and axis == 1
            if not is_for_keys:
                return None
        if axis == 0:
            return pointwise(axis, shape, query, key, value, **options)
        if axis != self.token_axis or options.get("is_causal"):
            return None
        if mask is not None and self.token_axis == 2:
            options["attn_mask"] = broadcast(axis, shape, mask)
        return (Rows(query, axis), key, value), options


_POINTWISE = """abs add addcdiv addcmul clamp clamp_max clamp_min clip cos div elu exp gelu hardswish leaky_relu lerp
    log masked_fill maximum minimum mish mul nan_to_num neg pow reciprocal relu rsqrt sigmoid silu sin softplus
    sqrt square sub tanh true_divide"""
_OPERATORS = "add sub mul truediv pow"

RULES: dict[Any, Rule] = {
    **dict.fromkeys(_named(f"{_POINTWISE} clone empty_like ones_like zeros_like where"), Rule(pointwise)),
    **{getattr(Tensor, f"__{side}{name}__"): Rule(pointwise) for name in _OPERATORS.split() for side in ("", "r")},
    **dict.fromkeys(_named("layer_norm rms_norm"), Rule(_norm)),
    **dict.fromkeys(_named("amax glu mean softmax std sum var"), Rule(partial(_along, 0))),
    **dict.fromkeys(_named("norm normalize repeat_interleave"), Rule(partial(_along, 1))),
    **dict.fromkeys(_named("index_select"), Rule(_index_select)),
    **dict.fromkeys(_named("bmm matmul __matmul__"), Rule(_matmul, Cost.MATMUL)),
    torch.linalg.vector_norm: Rule(partial(_along, 1)),
    torch.stack: Rule(_stack),
    concatenate: Rule(_cat),
    functional.linear: Rule(_linear, Cost.MATMUL),
    Tensor.to: Rule(pointwise),
}
CUSTOM_OPERATORS = dict.fromkeys(
    ("bitsandbytes::gemm_4bit", "bitsandbytes::gemv_4bit"), Rule(_over_last_axis, Cost.MATMUL)
)
"""The rules of other libraries' operators, by name."""

WRITES = {
    *_named(" ".join(f"{name}_" for name in f"{_POINTWISE} copy fill zero".split()), [Tensor]),
    *_named(" ".join(f"__i{name}__" for name in _OPERATORS.split()), [Tensor]),
}
"""Pointwise functions that write to their first argument."""

VIEWS = set(
    _named(
        """__getitem__ chunk detach expand expand_as flatten movedim narrow permute reshape reshape_as select split
        split_with_sizes squeeze swapaxes t tensor_split transpose unbind unflatten unsqueeze view view_as
        view_as_complex view_as_real""",
        [torch, Tensor],
    )
)
CASTS = set(_named("bfloat16 double float half to type_as", [Tensor]))
CONCATENATIONS = set(_named("cat concat concatenate", [torch]))
FACTORIES = set(_named("new_empty new_full new_ones new_tensor new_zeros", [Tensor]))
METADATA = {
    *_named("__hash__ __len__ dim element_size is_complex is_contiguous is_floating_point numel size stride"),
    *(each.__get__ for each in _named("device dtype is_cpu is_cuda is_meta layout ndim requires_grad shape", [Tensor])),
}
"""What a tensor can say of itself without its values."""
_ADDRESSES = set(_named("__array__ __dlpack__ __setitem__ data_ptr numpy storage untyped_storage", [Tensor]))


def may_write(function: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the function changes an argument, or hands out the means to."""
    name = getattr(function, "__name__", "")
    if isinstance(function, OpOverloadPacket):
        return any(getattr(function, overload)._schema.is_mutable for overload in function.overloads())
    if isinstance(function, OpOverload):
        return bool(function._schema.is_mutable)
    in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith("__i") or name == "__set__"
    return in_place or function in _ADDRESSES or kwargs.get("out") is not None or bool(kwargs.get("inplace"))
