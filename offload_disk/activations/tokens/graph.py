"""The record of deferred functions. A node's *rows* are the indices of the axis along which it can be cut."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from offload_disk.activations.fakes import unobserved
from offload_disk.activations.trees import map_leaves

Span = tuple[int, int]
"""The first row, and the one after the last."""

_indices = itertools.count()


def next_index() -> int:
    """Greater than the index of every node so far."""
    return next(_indices)


class Cost(IntEnum):
    """What it takes to compute a node a second time."""

    LITTLE = 0
    MATMUL = 1
    ATTENTION = 2


@dataclass(eq=False)
class Node:
    """A tensor that is `function(*args, **kwargs)`, where each tensor among the arguments is an `Operand`."""

    layout: Tensor
    """A dense meta tensor with the result's shape, strides and dtype."""
    axis: int
    device: torch.device
    function: Callable[..., Tensor]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    cost: Cost
    autocast: torch.dtype | None
    value: Tensor | None = None
    index: int = field(default_factory=next_index)
    columns: "WeakValueDictionary[Span, Node]" = field(default_factory=WeakValueDictionary)
    """Of a linear layer: the nodes that compute only some of its outputs."""

    def __post_init__(self) -> None:
        self.operands: list[Operand] = []
        map_leaves(self.operands.append, self.arguments, Operand)
        self.length = self.layout.shape[self.axis]
        self.order = sorted(range(self.layout.ndim), key=self.layout.stride, reverse=True)

    def forget(self) -> None:
        """Let go of the operands, which frees those that nothing else needs."""
        self.arguments, self.operands = ((), {}), []

    def in_memory_order(self, rows: Tensor) -> Tensor:
        """Some of the node's rows as a flat tensor, laid out like the whole."""
        return rows.permute(self.order).contiguous().view(-1)


@dataclass(frozen=True)
class Window:
    """A view of a node that has an axis along the node's rows, so that it can be taken of any span of them."""

    layout: Tensor
    axis: int
    first_row: int
    row_size: int
    length: int
    """Of the node."""

    @classmethod
    def of(cls, node: Node, view: Tensor) -> "Window | None":
        """None if the view has no such axis, as when tokens are reshaped into frames."""
        row_size, odd = divmod(node.layout.stride(node.axis) * node.layout.itemsize, view.itemsize)
        if odd or not view.numel():
            return None
        period = row_size * node.length
        first_row, extent = divmod(int(view.storage_offset()) % period, row_size)
        along = []
        for axis, (size, stride) in enumerate(zip(view.shape, view.stride(), strict=True)):
            if size > 1 and stride == row_size:
                along.append(axis)
            elif stride % period:
                extent += (size - 1) * stride
        if len(along) != 1 or extent >= row_size or first_row + view.shape[along[0]] > node.length:
            return None
        return cls(view, along[0], first_row, row_size, node.length)

    def over(self, flat: Tensor) -> Tensor:
        """The view of some of the node's rows, which are given in memory order."""
        flat, view, period = flat.view(self.layout.dtype), self.layout, self.row_size * self.length
        rows = flat.numel() * view.itemsize * self.length // view.untyped_storage().nbytes()
        shape = [rows if axis == self.axis else size for axis, size in enumerate(view.shape)]
        strides = [stride if stride % period else stride // self.length * rows for stride in view.stride()]
        outer, inner = divmod(int(view.storage_offset()), period)
        offset = outer * self.row_size * rows + inner % self.row_size
        return flat.as_strided(shape, strides, flat.storage_offset() + offset)


@dataclass(eq=False)
class Operand:
    """A tensor that a node reads: a real one, or a view of another node."""

    source: Tensor | Node
    layout: Tensor
    axis: int | None = None
    """The axis that follows the reader's rows. None if each row reads all of it."""
    offset: int = 0
    """The reader's row at which it starts. Only a concatenation has any."""
    window: Window | None = None
    """Set if the source is a node of which only the matching rows are needed."""
    borrowed: bool = False
    """It does not come from the model's inputs, and so may be a weight that is about to leave."""
    version: int | None = None

    @property
    def pending(self) -> Node | None:
        return self.source if isinstance(self.source, Node) and self.source.value is None else None

    def own_rows(self, span: Span) -> Span | None:
        """The rows of the operand that these rows of the reader need."""
        assert self.axis is not None
        start, stop = max(span[0] - self.offset, 0), min(span[1] - self.offset, self.layout.shape[self.axis])
        return (start, stop) if start < stop else None

    def source_rows(self, span: Span) -> Span | None:
        """The same, counted in the node that the operand is a view of."""
        assert self.window is not None
        rows = self.own_rows(span)
        return rows and (self.window.first_row + rows[0], self.window.first_row + rows[1])

    def whole(self) -> Tensor:
        if isinstance(self.source, Node):
            return view_of(self.source, self.layout)
        if self.version is not None and self.source._version != self.version:
            raise RuntimeError("A tensor was changed in place before a chunked computation had read it.")
        return self.source


def view_of(node: Node, view: Tensor) -> Tensor:
    """The real tensor for a meta view of a node that has been computed."""
    assert node.value is not None
    flat = node.in_memory_order(node.value).view(view.dtype)
    return flat.as_strided(view.shape, view.stride(), flat.storage_offset() + view.storage_offset())


def only_used_columns(node: Node, view: Tensor) -> tuple[Node, Tensor]:
    """For a view of some outputs of a linear layer, a node that computes only those, and the same view of it.

    A fused projection makes queries, keys and values at once, and each sweep needs only some of them.
    """
    if node.function is not torch.nn.functional.linear or node.value is not None or view.dtype != node.layout.dtype:
        return node, view
    width = node.layout.shape[-1]
    row, start = divmod(int(view.storage_offset()), width)
    inner = [(size, stride) for size, stride in zip(view.shape, view.stride(), strict=True) if stride % width]
    count = 1 + sum((size - 1) * stride for size, stride in inner)
    (source, *parameters), _ = node.arguments
    is_range = count == math.prod(size for size, _ in inner) and start + count <= width
    sliceable = all(each is None or is_dense(each.source) for each in parameters)
    if not (is_range and count < width and sliceable and node.layout.is_contiguous()):
        return node, view

    def narrowed(operand: Operand) -> Operand:
        part = operand.whole().narrow(0, start, count)
        return Operand(part, part, borrowed=operand.borrowed)

    if (part := node.columns.get((start, start + count))) is None:
        with unobserved():
            layout = node.layout.new_empty(*node.layout.shape[:-1], count)
        arguments = (source, *map_leaves(narrowed, parameters, Operand))
        part = Node(layout, node.axis, node.device, node.function, (arguments, {}), node.cost, node.autocast)
        node.columns[start, start + count] = part
    strides = [stride if stride % width else stride // width * count for stride in view.stride()]
    with unobserved():
        return part, part.layout.as_strided(view.shape, strides, row * count)


def is_dense(tensor: Any) -> bool:
    """Whether it is a tensor that holds its values as they are, unlike a quantized weight."""
    return isinstance(tensor, Tensor) and not hasattr(tensor, "__tensor_flatten__")
