"""The arithmetic of each kind of adapter.

A `Delta` is a difference of a weight, kept in the factors and the dtype that the file has. It is applied to a layer's
input beside the layer itself, so the base weight is never changed or copied, and may be stored in any format. None of
these modules has a `forward`: their parameters are bound, and stream, with the layer that holds them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def frozen(tensor: Tensor) -> nn.Parameter:
    """A factor that the pieces of a fused weight share stays one parameter."""
    is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
    return tensor if is_frozen else nn.Parameter(tensor.detach(), requires_grad=False)  # type: ignore[return-value]


class Delta(nn.Module):
    def matrix(self, dtype: torch.dtype) -> Tensor:
        """The whole difference, with a row for each output."""
        raise NotImplementedError

    def rows(self, start: int, stop: int) -> "Delta":
        raise NotImplementedError

    def linear(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.matrix(x.dtype))

    def convolve(self, layer: Any, x: Tensor) -> Tensor:
        return layer._conv_forward(x, self.matrix(x.dtype).unflatten(1, (-1, *layer.kernel_size)), None)

    def with_halves_swapped(self) -> "Delta":
        return Whole(_swap_halves(self.matrix(torch.float32)))


class Whole(Delta):
    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.values = frozen(values)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        return self.values.to(dtype)

    def rows(self, start: int, stop: int) -> Delta:
        return Whole(self.values[start:stop])


class LowRank(Delta):
    """LoRA and LoCon: `up @ down`."""

    def __init__(self, up: Tensor, down: Tensor) -> None:
        super().__init__()
        self.up, self.down = frozen(up), frozen(down)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        return self.up.to(dtype) @ self.down.to(dtype)

    def rows(self, start: int, stop: int) -> "LowRank":
        return LowRank(self.up[start:stop], self.down)

    def linear(self, x: Tensor) -> Tensor:
        return functional.linear(functional.linear(x, self.down.to(x.dtype)), self.up.to(x.dtype))

    def convolve(self, layer: Any, x: Tensor) -> Tensor:
        if layer.groups != 1:
            return super().convolve(layer, x)
        narrow = layer._conv_forward(x, self.down.to(x.dtype).unflatten(1, (-1, *layer.kernel_size)), None)
        ones = [1] * len(layer.kernel_size)
        return getattr(functional, f"conv{len(ones)}d")(narrow, self.up.to(x.dtype).unflatten(1, (-1, *ones)))

    def with_halves_swapped(self) -> Delta:
        return LowRank(_swap_halves(self.up), self.down)


class Hadamard(Delta):
    """LoHa: the product, element by element, of two matrices of low rank."""

    def __init__(self, first: LowRank, second: LowRank) -> None:
        super().__init__()
        self.first, self.second = first, second

    def matrix(self, dtype: torch.dtype) -> Tensor:
        return self.first.matrix(dtype) * self.second.matrix(dtype)

    def rows(self, start: int, stop: int) -> Delta:
        return Hadamard(self.first.rows(start, stop), self.second.rows(start, stop))

    def linear(self, x: Tensor) -> Tensor:
        """Its rank is at most the product of the two ranks. While that is low, the whole difference is not made."""
        first, second = self.first, self.second
        rows, columns = _sizes(first)
        if len(first.down) * len(second.down) * (rows + columns) >= rows * columns:
            return super().linear(x)
        narrow = functional.linear(x, (first.down.to(x.dtype)[:, None] * second.down.to(x.dtype)).flatten(0, 1))
        return functional.linear(narrow, (first.up.to(x.dtype)[..., None] * second.up.to(x.dtype)[:, None]).flatten(1))


class Kronecker(Delta):
    """LoKr: some rows of `kron(outer, inner)`. It has no factors for the pieces of a fused weight, hence the rows."""

    def __init__(self, outer: Tensor, inner: Delta, inner_rows: int, start: int, stop: int) -> None:
        super().__init__()
        self.outer, self.inner = frozen(outer), inner
        self.inner_rows, self.start, self.stop = inner_rows, start, stop

    def matrix(self, dtype: torch.dtype) -> Tensor:
        outer, wanted = self._needed(dtype)
        return torch.kron(outer.contiguous(), self.inner.matrix(dtype).contiguous())[wanted]

    def rows(self, start: int, stop: int) -> Delta:
        return Kronecker(self.outer, self.inner, self.inner_rows, self.start + start, self.start + stop)

    def linear(self, x: Tensor) -> Tensor:
        outer, wanted = self._needed(x.dtype)
        return (outer @ self.inner.linear(x.unflatten(-1, (outer.shape[1], -1)))).flatten(-2)[..., wanted]

    def _needed(self, dtype: torch.dtype) -> tuple[Tensor, slice]:
        """The rows of `outer` that are needed, and where the wanted rows lie in their product."""
        first, skipped = divmod(self.start, self.inner_rows)
        outer = self.outer[first : -(-self.stop // self.inner_rows)]
        return outer.to(dtype), slice(skipped, skipped + self.stop - self.start)


class Update(nn.Module):
    """What one adapter does to one layer. Merged, the weight is `(W + factor * delta) * (1 + gain)`.

    `gain` is DoRA's. Its shape broadcasts over the weight, with one value for each output or for each input.
    """

    def __init__(self) -> None:
        super().__init__()
        self.delta: Delta | None = None
        self.factor = 1.0
        self.gain: nn.Parameter | None = None
        self.bias: nn.Parameter | None = None

    def difference(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor | float:
        """The merged weight, less `W * (1 + gain)`."""
        if self.delta is None:
            return 0.0
        values = self.delta.matrix(dtype).reshape(shape) * self.factor
        return values if self.gain is None else values * (1 + self.gain.to(dtype))


def delta_of(tensors: Mapping[str, Tensor], shape: Sequence[int]) -> tuple[Delta, int | None]:
    """The delta for a weight of this shape, and its rank. Raises ValueError unless exactly these tensors make one."""
    left = dict(tensors)
    rank: int | None = None
    delta: Delta
    try:
        if "diff" in left:
            if [size for size in left["diff"].shape if size != 1] != [size for size in shape if size != 1]:
                raise ValueError(f"is {list(left['diff'].shape)} for a weight of {list(shape)}")
            delta, sizes = Whole(left.pop("diff").reshape(shape[0], -1)), (shape[0], math.prod(shape[1:]))
        elif "hada_w1_a" in left:
            first, second = (_product(left, f"hada_w{n}_a", f"hada_w{n}_b", f"hada_t{n}") for n in "12")
            if _sizes(first) != _sizes(second):
                raise ValueError("has two halves of different shapes")
            delta, sizes, rank = Hadamard(first, second), _sizes(first), len(first.down)
        elif any(role.startswith("lokr") for role in left):
            outer, inner = (
                Whole(left.pop(f"lokr_w{n}").flatten(1))
                if f"lokr_w{n}" in left
                else _product(left, f"lokr_w{n}_a", f"lokr_w{n}_b", f"lokr_t{n}")
                for n in "12"
            )
            rank = next((len(each.down) for each in (inner, outer) if isinstance(each, LowRank)), None)
            sizes = _sizes(outer)[0] * _sizes(inner)[0], _sizes(outer)[1] * _sizes(inner)[1]
            values = outer.values if isinstance(outer, Whole) else outer.matrix(torch.float32)
            delta = Kronecker(values, inner, _sizes(inner)[0], 0, sizes[0])
        else:
            delta = product = _product(left, "up", "down", "mid")
            sizes, rank = _sizes(product), len(product.down)
    except KeyError as error:
        raise ValueError(f"lacks its {error.args[0]} matrix") from None
    except (IndexError, RuntimeError):
        raise ValueError("has factors whose shapes do not go together") from None
    if left:
        raise ValueError(f"mixes kinds of adapter ({', '.join(left)})")
    if sizes != (shape[0], math.prod(shape[1:])):
        raise ValueError(f"is {list(sizes)} for a weight of {list(shape)}")
    return delta, rank


def _product(tensors: dict[str, Tensor], up_role: str, down_role: str, core_role: str) -> LowRank:
    """Takes the factors out of `tensors`. A convolution's Tucker core is small, and is multiplied into `down`."""
    up, down = tensors.pop(up_role).flatten(1), tensors.pop(down_role).flatten(1)
    if (core := tensors.pop(core_role, None)) is not None:
        up = up if core_role == "mid" else up.T.contiguous()
        down = torch.einsum("ij...,jr->ir...", core.float(), down.float()).flatten(1)
    if up.shape[1] != len(down) or not len(down):
        raise ValueError(f"has factors of ranks {up.shape[1]} and {len(down)}")
    return LowRank(up, down)


def _sizes(delta: Any) -> tuple[int, int]:
    return (len(delta.up), delta.down.shape[1]) if isinstance(delta, LowRank) else tuple(delta.values.shape)


def _swap_halves(tensor: Tensor) -> Tensor:
    return tensor.roll(len(tensor) // 2, 0)
