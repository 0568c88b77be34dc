"""Put one layer's codes and scales together as a packed weight. Anything but a known layout raises ValueError."""

import importlib.util
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from offload_disk.integrations.quantized import formats, low_bit
from offload_disk.integrations.quantized.kitchen import prepare_kitchen
from offload_disk.integrations.quantized.weight import QuantizedWeight

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
MAX_DESCRIPTION_BYTES = 65_536

_CODES = {
    "float8_e4m3fn": torch.float8_e4m3fn,
    "float8_e5m2": torch.float8_e5m2,
    "nvfp4": torch.uint8,
    "mxfp8": torch.float8_e4m3fn,
    **dict.fromkeys(("int8_tensorwise", "awq_w4a16", "svdquant_w4a4", "convrot_w4a4"), torch.int8),
    **dict.fromkeys(("asym_w4a8_int8", "w6a8_int8"), torch.int8),
}
"""The dtype of the codes in each format that a description may name."""
_UNPACKED_BY_KITCHEN = (formats.Tiled, formats.RotatedInt8, low_bit.AwqInt4, low_bit.RotatedInt4, low_bit.RotatedGroups)


def parse_description(text: Tensor | None, in_header: Mapping[str, Any]) -> dict[str, Any]:
    """`text` is the layer's `comfy_quant`."""
    if text is not None and text.numel() > MAX_DESCRIPTION_BYTES:
        raise ValueError(f"Its comfy_quant is longer than the limit of {MAX_DESCRIPTION_BYTES:,} bytes.")
    try:
        description = {**in_header, **({} if text is None else json.loads(bytes(text.flatten().tolist())))}
        return dict(description.get("params", {})) | description  # some converters nest the options
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"Its comfy_quant is no JSON object ({error}).") from error


def typed_codes(codes: Tensor, description: Mapping[str, Any]) -> Tensor:
    """Programs that lack fp8 store its bytes as uint8."""
    dtype = _CODES.get(str(description.get("format")))
    return codes.view(dtype) if dtype in FP8 and codes.dtype == torch.uint8 else codes


def format_of(description: Mapping[str, Any], codes: torch.dtype, is_bfl: bool) -> formats.Format:
    name = description.get("format")
    if name is None and codes in FP8:
        return formats.Scaled()
    if name is None and codes == torch.uint8 and is_bfl:
        return formats.Nvfp4()
    if name is None:
        raise ValueError(
            f"Nothing says how its {codes} values are packed, and layouts that differ look the same. "
            "Load it from a file with comfy_quant tensors or with _quantization_metadata in its header."
        )
    if str(name) not in _CODES:
        raise ValueError(f"Its format is {name}, and the known ones are {', '.join(_CODES)}.")
    if codes != _CODES[name]:
        raise ValueError(f"It is stored as {codes}, which {name} is not.")
    rotation = description.get("convrot_groupsize", 256)
    match name:
        case "convrot_w4a4":
            return low_bit.RotatedInt4(rotation)
        case "asym_w4a8_int8" | "w6a8_int8":
            return low_bit.RotatedGroups(6 if name == "w6a8_int8" else 4, description.get("group_size", 16), rotation)
        case "int8_tensorwise" if description.get("convrot"):
            return formats.RotatedInt8(rotation)
        case _ if description.get("convrot"):
            raise ValueError(f"It is rotated {name}, which is no known layout.")
        case "awq_w4a16":
            return low_bit.AwqInt4(description.get("group_size", 64))
        case "svdquant_w4a4":
            return low_bit.SvdQuant()
    return {"nvfp4": formats.TiledNvfp4(), "mxfp8": formats.Mxfp8()}.get(name, formats.Scaled())


def packed_weight(format: formats.Format, parts: dict[str, Tensor]) -> QuantizedWeight:
    codes = parts["codes"]
    is_tiled = codes.dim() == 4 and isinstance(format, low_bit.SvdQuant)
    if codes.dim() != 2 and not is_tiled and (type(format) is not formats.Scaled or "column_scale" in parts):
        raise ValueError("It is no matrix.")
    if "scale" not in parts:
        raise ValueError("Its weight_scale is missing.")
    shape = format.shape(codes)
    checked = _low_bit_parts(format, parts) if isinstance(format, low_bit.LowBit) else _scale(format, parts)
    parts = {**parts, **checked}
    if ("global_scale" in parts) != isinstance(format, formats.Nvfp4 | formats.TiledNvfp4):
        raise ValueError("nvfp4 has a weight_scale_2, and no other format has.")
    columns = parts.get("column_scale")
    if columns is not None and [formats.round_up(size, format.padded_to) for size in columns.shape] != [shape[1]]:
        raise ValueError("Its pre_quant_scale has not one value for each column.")
    if isinstance(format, formats.RotatedInt8):
        low_bit.check_rotation(shape[1], format.group_size)
    if isinstance(format, _UNPACKED_BY_KITCHEN):
        if not importlib.util.find_spec("comfy_kitchen"):
            raise ValueError("Its format needs `pip install 'offload-disk[comfy-kitchen]'`.")
        prepare_kitchen()
    return QuantizedWeight.of(format, parts)


def _scale(format: formats.Format, parts: formats.Parts) -> formats.Parts:
    shape, stored = format.shape(parts["codes"]), parts["scale"]
    if isinstance(format, formats.Tiled):
        if stored.dtype.itemsize == 1 and stored.shape == format.scale_shape(*shape):
            return {"scale": stored.view(torch.uint8)}
    elif isinstance(format, formats.Nvfp4):
        if stored.dtype == torch.float8_e4m3fn and stored.shape == (shape[0], shape[1] // 16):
            return {"scale": stored}
    elif stored.dtype.itemsize > 1 and (stored.numel() == 1 or stored.shape[:1] == (stored.numel(),) == shape[:1]):
        return {"scale": stored.reshape(-1, *[1] * (len(shape) - 1))}
    raise ValueError(f"A scale of {stored.dtype} {list(stored.shape)} for {list(shape)} values is no known layout.")


def _low_bit_parts(format: low_bit.LowBit, parts: formats.Parts) -> formats.Parts:
    spelled = {"codes": "weight", "scale": "weight_scale"} | {part: key for key, part in format.suffixes.items()}
    checked = {}
    for name, shape in format.part_shapes(parts).items():
        if (part := parts.get(name)) is None:
            if name not in format.optional:
                raise ValueError(f"Its {spelled[name]} is missing.")
        elif part.shape not in (shape, (*shape, 1)):
            raise ValueError(f"Its {spelled[name]} is {list(part.shape)} instead of {list(shape)}.")
        else:  # few operators take fp8, so such scales are kept as bytes
            checked[name] = (part.view(torch.uint8) if part.dtype == torch.float8_e4m3fn else part).view(shape)
    is_narrow = (name for name, part in checked.items() if name != "codes" and part.dtype.itemsize == 1)
    if narrow := [name for name in is_narrow if not (name == "scale" and isinstance(format, low_bit.RotatedGroups))]:
        raise ValueError(f"Its {spelled[narrow[0]]} is stored as {parts[narrow[0]].dtype}, which is no known layout.")
    return checked
