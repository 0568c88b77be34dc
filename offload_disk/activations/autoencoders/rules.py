"""For each operator that is understood: which rows of its inputs a range of its output's rows depends on.

A tensor's *axis* is the dimension along which it is cut, at first its height. A rule follows the axis through its
operator, and returns None if the operator mixes rows in a way that it does not describe.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn import functional

aten = torch.ops.aten
Arguments = dict[str, Any]


class Call(NamedTuple):
    """An operator's arguments by name, the shape and axis of its largest input, and the shape of its output."""

    arguments: Arguments
    shape: torch.Size
    axis: int
    output: torch.Size

    @property
    def height(self) -> int:
        return self.shape[self.axis]

    @property
    def from_end(self) -> int:
        """The axis as a negative index, which is also valid in lists that cover only the last dimensions."""
        return self.axis - len(self.shape)


@dataclass(frozen=True)
class Window:
    """How to compute the output's rows from `start` to `stop`. By default they depend on the same input rows."""

    axis: int
    """Of the output."""
    needs: Callable[[int, int], tuple[int, int]] = lambda start, stop: (start, stop)
    """The range of input rows. Neither end may decrease when `start` or `stop` grows."""
    adjust: Callable[[Arguments, int, int], Arguments] = lambda arguments, start, stop: {}
    """The arguments to replace, given those in which the inputs are already cut to that range."""
    skip: Callable[[int], int] = lambda start: 0
    """How many rows the operator then returns before `start`."""
    halo: int = 0
    """How many input rows are kept from one strip to the next."""


Rule = Callable[[Call], Window | None]


def _replaced(values: Any, index: int, value: int) -> list[int]:
    values = list(values)
    values[index] = value
    return values


def _scaled(call: Call, axis: int, sizes: str | None = None) -> Window | None:
    """The input and the output are the same number of equal groups of rows. `sizes` names the output's shape."""
    groups = math.gcd(call.height, call.output[axis])
    if groups == 1:
        return None
    taken, made, from_end = call.height // groups, call.output[axis] // groups, axis - len(call.output)
    shape = call.output[-len(call.arguments[sizes]) :] if sizes else ()

    def adjust(arguments: Arguments, start: int, stop: int) -> Arguments:
        return {sizes: _replaced(shape, from_end, (-(-stop // made) - start // made) * made)} if sizes else {}

    return Window(
        axis, lambda start, stop: (start // made * taken, -(-stop // made) * taken), adjust, lambda start: start % made
    )


def _same_rows(call: Call, sizes: str | None = None) -> Window | None:
    axis = len(call.output) + call.from_end
    return _scaled(call, axis, sizes) if call.output[axis] == call.height else None


def _along_other_dimensions(call: Call) -> Window | None:
    """The operator works along `dim`, which it may remove."""
    dims = call.arguments.get("dim", call.arguments.get("dims"))
    dims = [dim % len(call.shape) for dim in ([dims] if isinstance(dims, int) else dims or range(len(call.shape)))]
    if call.axis in dims:
        return None
    return Window(call.axis - (len(call.output) < len(call.shape)) * sum(dim < call.axis for dim in dims))


def _slice(call: Call) -> Window | None:
    if call.arguments["dim"] % len(call.shape) != call.axis or call.arguments["step"] != 1:
        return _along_other_dimensions(call)
    first = slice(call.arguments["start"], None).indices(call.height)[0]
    return Window(call.axis, lambda start, stop: (start + first, stop + first), lambda *_: dict(start=0, end=None))


def _stack(call: Call) -> Window:
    return Window(call.axis + (call.arguments["dim"] % len(call.output) <= call.axis))


def _permute(call: Call) -> Window:
    return Window([dim % len(call.shape) for dim in call.arguments["dims"]].index(call.axis))


def _transpose(call: Call) -> Window:
    first, second = (call.arguments[name] % len(call.shape) for name in ("dim0", "dim1"))
    return Window({first: second, second: first}.get(call.axis, call.axis))


def _reshape(call: Call) -> Window | None:
    """The axis may be split, or merged with the dimensions after it, but not with those before it."""
    before = call.shape[: call.axis].numel()
    axes = [axis for axis, size in enumerate(call.output) if size > 1 and call.output[:axis].numel() == before]
    if not axes or "dtype" in call.arguments:
        return None
    if "size" not in call.arguments:
        return Window(axes[0])
    return _scaled(call, axes[0], "size")


def _squeeze(call: Call) -> Window | None:
    # Without `dim`, it would also remove the axis of a strip that has one row.
    dims = call.arguments.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or [call.axis]
    return None if call.axis in [dim % len(call.shape) for dim in dims] else _reshape(call)


def _layer_norm(call: Call) -> Window | None:
    return Window(call.axis) if call.from_end < -len(call.arguments["normalized_shape"]) else None


def _pixel_shuffle(call: Call) -> Window | None:
    return None if call.from_end == -3 else _scaled(call, call.axis)


def _upsample_nearest(call: Call) -> Window | None:
    if call.axis < 2:
        return Window(call.axis)
    scales = [value for name, value in call.arguments.items() if name.startswith("scales")]
    factor = call.output[call.axis] / call.height
    # With another factor, which row is nearest depends on how the kernel rounds.
    if factor not in (1, 2, 4, 8, 16, 32) or scales[call.from_end] not in (None, factor):
        return None
    return _scaled(call, call.axis, "output_size")


def _pad(call: Call) -> Window | None:
    """A strip is padded as if it were the whole, and the rows that it gains inside the whole are dropped."""
    pads = call.arguments["pad"] if "pad" in call.arguments else call.arguments["padding"]
    top, bottom = list(pads[-2 * call.from_end - 2 :][:2]) or (0, 0)
    height, least = call.height, max(top, bottom) + 1  # A reflection needs more rows than it adds.
    if min(top, bottom) < 0 or least > height:
        return None

    def needs(start: int, stop: int) -> tuple[int, int]:
        first = max(min(start - top, height - least), 0)
        return first, min(max(stop - top, first + least), height)

    return Window(call.axis, needs, skip=lambda start: start - needs(start, start + 1)[0])


def _convolution(call: Call) -> Window | None:
    kernel, height, from_end = call.arguments["weight"].shape[2:], call.height, call.from_end
    if call.axis < 2:  # Rows that were folded into the batch stay apart, and channels do not.
        return Window(0) if call.axis == 0 else None
    # A list of one number stands for all dimensions.
    strides, paddings, dilations = (
        list(call.arguments[name]) * (len(kernel) // len(call.arguments[name]))
        for name in ("stride", "padding", "dilation")
    )
    stride, padding, reach = strides[from_end], paddings[from_end], dilations[from_end] * (kernel[from_end] - 1)
    if padding > reach:
        return None
    if call.arguments["transposed"]:
        margin = (reach + padding) // stride + 1

        def around(start: int, stop: int) -> tuple[int, int]:
            return min(max(start // stride - margin, 0), height - 1), min(-(-stop // stride) + margin, height)

        if reach + 1 < stride:
            return None
        return Window(call.axis, around, skip=lambda start: start - around(start, start)[0] * stride, halo=2 * margin)

    def padded(start: int, stop: int) -> tuple[int, int]:
        return start * stride - padding, (stop - 1) * stride - padding + reach + 1

    def needs(start: int, stop: int) -> tuple[int, int]:
        first, last = padded(start, stop)
        return max(first, 0), min(last, height)

    def pad_at_borders_only(arguments: Arguments, start: int, stop: int) -> Arguments:
        first, last = padded(start, stop)
        pads = [0, 0] * (-from_end - 1) + [max(-first, 0), max(last - height, 0)]
        strip = functional.pad(arguments["input"], pads) if any(pads) else arguments["input"]
        return dict(input=strip, padding=_replaced(paddings, from_end, 0))

    return Window(call.axis, needs, pad_at_borders_only, halo=reach)


def _average_pool(call: Call) -> Window | None:
    """Along the axis, only pools whose windows tile it."""
    kernel = list(call.arguments["kernel_size"])
    if len(kernel) != len(call.shape) - 2 or any(call.arguments["padding"]):
        return None
    if call.axis < 2:
        return Window(call.axis)
    size, stride = kernel[call.from_end], list(call.arguments["stride"] or kernel)
    tiles = len(stride) == len(kernel) and stride[call.from_end] == size and call.height % size == 0
    return _scaled(call, call.axis) if tiles else None


def _each(rule: Rule, names: str) -> dict[Any, Rule]:
    return {getattr(aten, name): rule for name in names.split()}


_PADS = _each(
    _pad,
    "constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d "
    "replication_pad1d replication_pad2d replication_pad3d",
)
_UPSAMPLERS = _each(
    _upsample_nearest,
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d "
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
)
_RULES: dict[Any, Rule] = {
    **_PADS,
    **_UPSAMPLERS,
    **_each(_same_rows, "_to_copy alias clone detach zeros_like ones_like repeat hardswish _prelu_kernel"),
    **_each(
        _along_other_dimensions,
        "cat select split split_with_sizes unbind flip mean sum amax amin var linalg_vector_norm _softmax glu",
    ),
    **_each(_reshape, "view _unsafe_view unsqueeze"),
    **_each(_pixel_shuffle, "pixel_shuffle pixel_unshuffle"),
    **_each(_average_pool, "avg_pool2d avg_pool3d"),
    aten.convolution: _convolution,
    aten.expand: lambda call: _same_rows(call, "size"),
    aten.native_layer_norm: _layer_norm,
    aten.permute: _permute,
    aten.slice: _slice,
    aten.squeeze: _squeeze,
    aten.stack: _stack,
    aten.transpose: _transpose,
}
STARTERS = frozenset({aten.convolution, aten.cat, *_PADS, *_UPSAMPLERS})
"""The operators that begin to cut a large plain tensor."""


def rule_for(op: Any) -> Rule | None:
    if torch.Tag.nondeterministic_seeded in op.tags or op._schema.is_mutable:
        return None
    return _same_rows if torch.Tag.pointwise in op.tags else _RULES.get(op.overloadpacket)


def cuts_all_inputs(op: Any) -> bool:
    """Otherwise only the first input is cut, and the others, such as weights, are needed whole."""
    return torch.Tag.pointwise in op.tags or op.overloadpacket in (aten.cat, aten.stack, aten._prelu_kernel)
