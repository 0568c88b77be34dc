"""The ways in which a file packs a weight.

A packed weight is a few named *parts*: its `codes`, and as the format needs them a `scale` (for the whole weight, for
each row or for each block of a row), a `global_scale` on top of that, and a `column_scale`. The formats
in `low_bit.py` have further ones.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from offload_disk.integrations.internals import internals_of

Parts = Mapping[str, Tensor]

TILE_ROWS = 128


@dataclass(frozen=True)
class Format:
    """Codes that are the values, in a narrower dtype. The other formats are its subclasses."""

    padded_to: ClassVar[int] = 1
    """Both sides of the stored matrix are a multiple of this."""

    def shape(self, codes: Tensor) -> tuple[int, ...]:
        return tuple(codes.shape)

    def unpack(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        """A new tensor with the values, padding included."""
        return parts["codes"].to(dtype)

    def row_axes(self, parts: Parts) -> dict[str, int] | None:
        """The parts that have an entry for each row of the weight, each with the axis along which they lie.

        None if a row cannot be unpacked by itself.
        """
        return {"codes": 0, "scale": 0} if "scale" in parts and parts["scale"].numel() > 1 else {"codes": 0}

    def take_rows(self, parts: Parts, rows: list[int]) -> Parts | None:
        """The parts of a matrix made of these rows: views where they can be. None if it cannot stay packed."""
        if (axes := self.row_axes(parts)) is None:
            return None
        return with_own_scales(parts, {name: _rows_of(parts[name], rows, axis) for name, axis in axes.items()})


@dataclass(frozen=True)
class Scaled(Format):
    """fp8 or int8 times a scale, which has as many dimensions as the codes, so that the product is in fp32."""

    def unpack(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        return parts["codes"].to(dtype).mul_(parts["scale"])  # every 8-bit code is exact in 16 bits


@dataclass(frozen=True)
class RotatedInt8(Format):
    """Scaled int8 whose groups of columns were multiplied by a Hadamard matrix first."""

    group_size: int

    def unpack(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        from comfy_kitchen.tensor import TensorWiseINT8Layout as Layout

        codes = parts["codes"]
        params = Layout.Params(parts["scale"], dtype, codes.shape, convrot=True, convrot_groupsize=self.group_size)
        return Layout.dequantize(codes, params)


@dataclass(frozen=True)
class Nvfp4(Format):
    """BFL's and ModelOpt's: two values a byte, the first in the low half, and a scale for each 16, row by row."""

    def shape(self, codes: Tensor) -> tuple[int, ...]:
        return len(codes), 2 * codes.shape[1]

    def unpack(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        with internals_of("diffusers"):
            from diffusers.quantizers.bfl.utils import dequantize_nvfp4

        return dequantize_nvfp4(parts["codes"], parts["scale"], parts["global_scale"]).to(dtype)


@dataclass(frozen=True)
class Tiled(Format):
    """Block scales lie in cuBLAS's tiles of 128 rows and 4 blocks, as bytes."""

    @classmethod
    def scale_shape(cls, rows: int, columns: int) -> tuple[int, int]:
        return round_up(rows, TILE_ROWS), round_up(columns // cls.padded_to, 4)

    def row_axes(self, parts: Parts) -> None:
        return None

    def take_rows(self, parts: Parts, rows: list[int]) -> Parts:
        from comfy_kitchen import from_blocked, to_blocked

        tiles = parts["scale"]
        if is_run(rows) and rows[0] % TILE_ROWS == 0:
            scale = tiles[rows[0] : round_up(rows[-1] + 1, TILE_ROWS)]
        else:
            scale = to_blocked(_rows_of(from_blocked(tiles, *tiles.shape), rows), flatten=False)
        return with_own_scales(parts, {"codes": _rows_of(parts["codes"], rows), "scale": scale})


@dataclass(frozen=True)
class TiledNvfp4(Tiled):
    """comfy-kitchen's, in which the first value of a byte is the high half."""

    padded_to: ClassVar[int] = 16

    def shape(self, codes: Tensor) -> tuple[int, ...]:
        return len(codes), 2 * codes.shape[1]

    def unpack(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        from comfy_kitchen import dequantize_nvfp4

        return dequantize_nvfp4(parts["codes"], parts["global_scale"], parts["scale"].view(torch.float8_e4m3fn), dtype)


@dataclass(frozen=True)
class Mxfp8(Tiled):
    """fp8 with a power of two for each 32 values."""

    padded_to: ClassVar[int] = 32

    def unpack(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        from comfy_kitchen import dequantize_mxfp8

        return dequantize_mxfp8(parts["codes"], parts["scale"].view(torch.float8_e8m0fnu), dtype)


@dataclass(frozen=True)
class Gguf(Format):
    """Rows of ggml's blocks, each of which holds its own scales."""

    kind: int  # a `gguf.GGMLQuantizationType`

    def shape(self, codes: Tensor) -> tuple[int, ...]:
        from gguf import quant_shape_from_byte_shape

        return tuple(quant_shape_from_byte_shape(codes.shape, self.kind))

    def unpack(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        with internals_of("diffusers"):
            from diffusers.quantizers.gguf.utils import GGML_QUANT_SIZES, dequantize_functions

        codes, (block_values, block_bytes) = parts["codes"], GGML_QUANT_SIZES[self.kind]
        values = dequantize_functions[self.kind](codes.reshape(-1, block_bytes), block_values, block_bytes)
        return values.reshape(self.shape(codes)).to(dtype)


@dataclass(frozen=True)
class FoldedGguf(Gguf):
    """A weight whose own rows are no whole number of blocks, so that it was reshaped before it was quantized."""

    unfolded: tuple[int, ...]

    def shape(self, codes: Tensor) -> tuple[int, ...]:
        return self.unfolded

    def row_axes(self, parts: Parts) -> None:
        return None


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def with_own_scales(parts: Parts, taken: Parts) -> Parts:
    """The other parts are computed anew, since weights that share a tensor count as tied. A mere copy may be shared."""
    return {name: taken[name] if name in taken else part * 1 for name, part in parts.items()}


def is_run(rows: list[int]) -> bool:
    return rows == list(range(rows[0], rows[0] + len(rows)))


def _rows_of(part: Tensor, rows: list[int], axis: int = 0) -> Tensor:
    if axis == 0 and is_run(rows):
        return part[rows[0] : rows[-1] + 1]
    return part.index_select(axis, torch.tensor(rows, device=part.device))
