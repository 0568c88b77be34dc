"""Tell how a file packs each weight, and put the weight together with its scales."""

import importlib.util
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from offload_disk.errors import OffloadError
from offload_disk.integrations.loading.single_files.tracing import SingleFile
from offload_disk.integrations.loading.state_dicts import StateDict
from offload_disk.integrations.quantized import formats
from offload_disk.integrations.quantized.weight import QuantizedWeight

DENOISER_PREFIX = "model.diffusion_model."

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_SUFFIXES = {
    "weight_scale": "scale",
    "scale_weight": "scale",
    "weight_scale_2": "global_scale",
    "pre_quant_scale": "column_scale",  # AWQ multiplies the layer's input by it
    "input_scale": "input_scale",  # only for kernels that quantize the input too
    "scale_input": "input_scale",
    "comfy_quant": "description",
}
_CODES = {
    "float8_e4m3fn": torch.float8_e4m3fn,
    "float8_e5m2": torch.float8_e5m2,
    "int8_tensorwise": torch.int8,
    "nvfp4": torch.uint8,
    "mxfp8": torch.float8_e4m3fn,
}
"""The dtype of the codes in each format that a description may name."""


def recognize(stored: Mapping[str, Any], path: Path | None, is_bfl: bool = False) -> SingleFile:
    """`stored` is what diffusers reads from `path`. Scales of no quantized weight remain tensors of their own.

    Without a path there is no header to tell whose nvfp4 it is, unless the caller knows.
    """
    metadata = getattr(stored, "metadata", None)
    while "state_dict" in stored:
        stored = stored["state_dict"]
    tensors = {name: _from_gguf(tensor) for name, tensor in stored.items() if isinstance(tensor, Tensor)}
    file = SingleFile(path, tensors, StateDict(stored, metadata))
    described = _header_descriptions(file)
    # Two layouts of nvfp4 have the same names, and mostly the same shapes. Only comfy-kitchen's describes itself.
    is_bfl |= path is not None and not described and not any(name.endswith(".comfy_quant") for name in tensors)
    for name in [name for name in tensors if name.endswith(".weight")]:
        layer = name.removesuffix(".weight")
        keys = {part: key for suffix, part in _SUFFIXES.items() if (key := f"{layer}.{suffix}") in tensors}
        if tensors[name].dtype.itemsize > 1:  # some makers give a scale of 1 to the layers that they leave alone
            if "scale" in keys and not bool((tensors[keys["scale"]].float() == 1).all()):
                continue
            keys = {part: key for part, key in keys.items() if part in ("scale", "input_scale", "description")}
        parts = {part: tensors.pop(key) for part, key in keys.items()}
        description = described.get(layer.removeprefix(DENOISER_PREFIX), {})
        if tensors[name].dtype.itemsize == 1 and (parts or description):
            try:
                tensors[name] = _scaled_weight({"codes": tensors[name], **parts}, description, is_bfl)
            except ValueError as error:
                raise OffloadError(f"{file}: cannot unpack {name}. {error}") from error
    scaled_kinds = {_kind(name) for name, tensor in tensors.items() if isinstance(tensor, QuantizedWeight)}
    for name, tensor in list(tensors.items()):
        if name.rpartition(".")[2] == "scaled_fp8":  # a marker
            del tensors[name]
        elif tensor.dtype in _FP8 and _kind(name) in scaled_kinds:
            raise OffloadError(f"{file}: cannot unpack {name}. Its weight_scale is missing, and other blocks have one.")
        elif tensor.dtype in _FP8:
            tensors[name] = QuantizedWeight.of(formats.Format(), {"codes": tensor})
    return file


def _kind(name: str) -> str:
    """The same for a weight of each block."""
    return re.sub(r"\.\d+\.", ".", name, count=1)


def _from_gguf(tensor: Tensor) -> Tensor:
    if (kind := getattr(tensor, "quant_type", None)) is None:
        return tensor
    codes = tensor.as_tensor()  # type: ignore[attr-defined]
    return (
        codes.view(torch.bfloat16) if kind.name == "BF16" else QuantizedWeight.of(formats.Gguf(kind), {"codes": codes})
    )


def _header_descriptions(file: SingleFile) -> dict[str, dict[str, Any]]:
    text = file.stored.metadata.get("_quantization_metadata", '{"layers": {}}')
    try:
        return {
            layer.removeprefix(DENOISER_PREFIX): {"format": entry} if isinstance(entry, str) else dict(entry)
            for layer, entry in json.loads(text)["layers"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise OffloadError(f"{file}: the _quantization_metadata in its header is malformed ({error!r}).") from error


def _scaled_weight(parts: dict[str, Tensor], in_header: dict[str, Any], is_bfl: bool) -> QuantizedWeight:
    """Raises ValueError for anything that is not exactly one of the known layouts."""
    description = in_header | _parse(parts.pop("description", None))
    is_bfl &= parts.pop("input_scale", None) is not None
    format, codes = _format(description, parts["codes"].dtype, is_bfl), parts["codes"]
    if "scale" not in parts:
        raise ValueError("Its weight_scale is missing.")
    if codes.dim() != 2 and (type(format) is not formats.Scaled or "column_scale" in parts):
        raise ValueError("It is no matrix.")
    shape, scale = format.shape(codes), parts["scale"]
    if isinstance(format, formats.Tiled):
        fits = scale.dtype.itemsize == 1 and scale.shape == format.scale_shape(*shape)
        parts["scale"] = scale.view(torch.uint8) if fits else scale
    elif isinstance(format, formats.Nvfp4):
        fits = scale.dtype == torch.float8_e4m3fn and scale.shape == (shape[0], shape[1] // 16)
    else:
        fits = scale.dtype.itemsize > 1 and (scale.numel() == 1 or scale.shape[:1] == (scale.numel(),) == shape[:1])
        parts["scale"] = scale.reshape(-1, *[1] * (codes.dim() - 1))
    if not fits:
        raise ValueError(f"A scale of {scale.dtype} {list(scale.shape)} for {list(shape)} values is no known layout.")
    if ("global_scale" in parts) != isinstance(format, formats.Nvfp4 | formats.TiledNvfp4):
        raise ValueError("nvfp4 has a weight_scale_2, and no other format has.")
    columns = parts.get("column_scale")
    if columns is not None and [formats.round_up(size, format.padded_to) for size in columns.shape] != [shape[1]]:
        raise ValueError("Its pre_quant_scale has not one value for each column.")
    if isinstance(format, formats.Tiled | formats.RotatedInt8) and not importlib.util.find_spec("comfy_kitchen"):
        raise ValueError(f"Its format, {description['format']}, needs `pip install 'offload-disk[comfy-kitchen]'`.")
    return QuantizedWeight.of(format, parts)


def _parse(text: Tensor | None) -> dict[str, Any]:
    try:
        description = {} if text is None else dict(json.loads(bytes(text.tolist())))
        return dict(description.get("params", {})) | description  # an early converter nested the options
    except (ValueError, TypeError) as error:
        raise ValueError(f"Its comfy_quant is no JSON object ({error}).") from error


def _format(description: dict[str, Any], codes: torch.dtype, is_bfl: bool) -> formats.Format:
    name = description.get("format")
    if name is None and codes in _FP8:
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
    if description.get("convrot"):
        if codes != torch.int8:
            raise ValueError(f"It is rotated {name}, and only rotated int8 is known.")
        return formats.RotatedInt8(description.get("convrot_groupsize", 256))
    return {"nvfp4": formats.TiledNvfp4(), "mxfp8": formats.Mxfp8()}.get(name, formats.Scaled())
