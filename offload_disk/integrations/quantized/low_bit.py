"""ComfyUI's integer formats of four and six bits. Each lists the tensors that a layer has beside its weight."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from offload_disk.integrations.quantized.formats import TILE_ROWS, Format, Parts, is_run, with_own_scales

Shapes = dict[str, tuple[int, ...]]

_SVDQUANT_GROUP = 64
_UNSIGNED_SHIFT = 0.171875


@dataclass(frozen=True)
class LowBit(Format):
    suffixes: ClassVar[Mapping[str, str]] = {}
    """The part that each of a layer's tensors is, besides those that all formats name alike."""
    optional: ClassVar[tuple[str, ...]] = ()

    def shape(self, codes: Tensor) -> tuple[int, ...]:
        return len(codes), 2 * codes.shape[1]

    def part_shapes(self, parts: Parts) -> Shapes:
        """What the parts must be like, given the codes. Raises ValueError if the format's own settings do not fit."""
        raise NotImplementedError


@dataclass(frozen=True)
class AwqInt4(LowBit):
    """A scale and a zero point for each group of a row."""

    suffixes: ClassVar[Mapping[str, str]] = {"weight_zero": "zeros", "weight_zeros": "zeros"}
    group_size: int

    def part_shapes(self, parts: Parts) -> Shapes:
        rows, columns = self.shape(parts["codes"])
        return dict.fromkeys(("scale", "zeros"), (_groups(columns, self.group_size), rows))

    def row_axes(self, parts: Parts) -> dict[str, int]:
        return {"codes": 0, "scale": 1, "zeros": 1}

    def unpack(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        from comfy_kitchen.tensor import TensorCoreAWQW4A16Layout as Layout

        codes = parts["codes"]
        params = Layout.Params(parts["scale"], dtype, self.shape(codes), parts["zeros"], self.group_size)
        return Layout.dequantize(codes, params)


@dataclass(frozen=True)
class RotatedInt4(LowBit):
    """A scale for each row, whose groups of columns were multiplied by a Hadamard matrix first."""

    rotation_size: int

    def part_shapes(self, parts: Parts) -> Shapes:
        rows, columns = self.shape(parts["codes"])
        check_rotation(columns, self.rotation_size)
        return {"scale": (rows,)}

    def unpack(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        from comfy_kitchen import dequantize_convrot_w4a4_weight

        return dequantize_convrot_w4a4_weight(parts["codes"], parts["scale"], self.rotation_size, output_dtype=dtype)


@dataclass(frozen=True)
class RotatedGroups(LowBit):
    """Rotated values with a scale for each row and a relative one for each group. Codes may index a codebook."""

    suffixes: ClassVar[Mapping[str, str]] = {
        "weight_s_rel": "scale",
        "weight_s_channel": "row_scale",
        "weight_codebook": "codebook",
        "weight_correction": "zeros",
    }
    optional: ClassVar[tuple[str, ...]] = ("codebook", "zeros")
    bits: int
    group_size: int
    rotation_size: int

    def shape(self, codes: Tensor) -> tuple[int, ...]:
        return len(codes), codes.shape[1] * 8 // self.bits

    def part_shapes(self, parts: Parts) -> Shapes:
        rows, columns = self.shape(parts["codes"])
        check_rotation(columns, self.rotation_size)
        groups = _groups(columns, self.group_size)
        return {"scale": (rows, groups), "row_scale": (rows,), "codebook": (16,), "zeros": (groups, rows)}

    def row_axes(self, parts: Parts) -> dict[str, int]:
        return {"codes": 0, "scale": 0, "row_scale": 0} | ({"zeros": 1} if "zeros" in parts else {})

    def unpack(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        from comfy_kitchen import dequantize_w4a8_int8_weight

        scale = parts["scale"]
        return dequantize_w4a8_int8_weight(
            parts["codes"],
            scale.view(torch.float8_e4m3fn) if scale.dtype.itemsize == 1 else scale,
            parts["row_scale"],
            codebook=parts.get("codebook"),
            correction=parts.get("zeros"),
            group_size=self.group_size,
            convrot_groupsize=self.rotation_size,
            output_dtype=dtype,
        )


@dataclass(frozen=True)
class SvdQuant(LowBit):
    """Scaled groups of signed int4, divided by a factor for each column, plus a product of low rank.

    The parts lie row by row, or in tiles of 128 rows. comfy-kitchen would unpack it by multiplying an identity matrix.
    """

    suffixes: ClassVar[Mapping[str, str]] = {"proj_down": "down", "proj_up": "up", "smooth_factor": "smoothing"}

    def shape(self, codes: Tensor) -> tuple[int, ...]:
        return (len(codes) * TILE_ROWS, codes.shape[1] * _SVDQUANT_GROUP) if codes.dim() == 4 else super().shape(codes)

    def part_shapes(self, parts: Parts) -> Shapes:
        rows, columns = self.shape(parts["codes"])
        groups, tiles = _groups(columns, _SVDQUANT_GROUP), rows // TILE_ROWS
        rank = parts["down"].numel() // max(columns, 1) if "down" in parts else 0
        shapes: Shapes = {"down": (columns, rank), "smoothing": (columns,)}
        if parts["codes"].dim() == 2:
            return shapes | {"scale": (groups, rows), "up": (rows, rank)}
        tiled = {"scale": (tiles, groups, TILE_ROWS), "up": (tiles, rank, TILE_ROWS)}
        return shapes | tiled | {"codes": (tiles, groups, 32, 128)}

    def row_axes(self, parts: Parts) -> dict[str, int]:
        return {"codes": 0, "scale": 1, "up": 0}

    def take_rows(self, parts: Parts, rows: list[int]) -> Parts | None:
        if parts["codes"].dim() == 4 and is_run(rows) and rows[0] % TILE_ROWS == len(rows) % TILE_ROWS == 0:
            tiles = slice(rows[0] // TILE_ROWS, (rows[-1] + 1) // TILE_ROWS)
            return with_own_scales(parts, {name: parts[name][tiles] for name in self.row_axes(parts)})
        return super().take_rows(_row_by_row(parts), rows)

    def unpack(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        parts = _row_by_row(parts)
        return _residual(parts).addmm_(parts["up"].float(), parts["down"].float().T).to(dtype)


@dataclass(frozen=True)
class ShiftedBias(Format):
    """The bias of an SVDQuant layer whose kernel adds a constant to the input, so that no value is negative.

    Here the input stays as it is, so the bias takes on what that constant would add to the output.
    """

    def shape(self, codes: Tensor) -> tuple[int, ...]:
        return SvdQuant().shape(codes)[:1]

    def unpack(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        return (parts["bias"].float() + _UNSIGNED_SHIFT * _residual(_row_by_row(parts)).sum(dim=1)).to(dtype)


def check_rotation(columns: int, size: int) -> None:
    _groups(columns, size)
    if size not in (4**power for power in range(1, 8)):
        raise ValueError(f"Its rotation has the size {size}, which is no power of four.")


def _groups(columns: int, size: int) -> int:
    if not isinstance(size, int) or size < 1 or columns % size:
        raise ValueError(f"Its {columns} columns do not make groups of {size!r}.")
    return columns // size


def _row_by_row(parts: Parts) -> Parts:
    if (codes := parts["codes"]).dim() == 2:
        return parts
    return {
        **parts,
        "codes": codes.unflatten(3, (4, -1)).permute(0, 2, 3, 1, 4).reshape(len(codes) * TILE_ROWS, -1),
        "scale": parts["scale"].transpose(0, 1).flatten(1),
        "up": parts["up"].transpose(1, 2).flatten(0, 1),
    }


def _residual(parts: Parts) -> Tensor:
    """The quantized term of an SVDQuant weight, in fp32. The first value of a byte is its low half."""
    codes = parts["codes"]
    values = torch.stack([codes << 4 >> 4, codes >> 4], dim=-1).view(len(codes), -1, _SVDQUANT_GROUP).float()
    return values.mul_(parts["scale"].T.unsqueeze(-1)).flatten(1).div_(parts["smoothing"])
