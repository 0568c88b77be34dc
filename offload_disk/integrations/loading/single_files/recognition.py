"""Find the packed weights of a file, and put each together with its scales."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from offload_disk.errors import OffloadError
from offload_disk.integrations.loading.gguf_header import MAX_DIMENSIONS
from offload_disk.integrations.loading.single_files import packing
from offload_disk.integrations.loading.single_files.tracing import SingleFile
from offload_disk.integrations.loading.state_dicts import StateDict
from offload_disk.integrations.quantized import formats, low_bit
from offload_disk.integrations.quantized.weight import QuantizedWeight

DENOISER_PREFIX = "model.diffusion_model."

_SUFFIXES = {
    "weight_scale": "scale",
    "scale_weight": "scale",
    "weight_scale_2": "global_scale",
    "pre_quant_scale": "column_scale",  # AWQ multiplies the layer's input by it
    "input_scale": "input_scale",  # only for kernels that quantize the input too
    "scale_input": "input_scale",
    "comfy_quant": "description",
}
_NO_WEIGHTS = re.compile(r"(^|\.)(scaled_fp8|comfy_attention\.config)$")
"""The marker of a file with scales, and the attention kernel that ComfyUI is to choose for a layer."""


def recognize(stored: Mapping[str, Any], path: Path | None, is_bfl: bool = False) -> SingleFile:
    """`stored` is what diffusers reads from `path`. Scales of no quantized weight remain tensors of their own.

    Without a path there may be no header to tell whose nvfp4 it is, unless the caller knows.
    """
    metadata = getattr(stored, "metadata", None)
    while "state_dict" in stored:
        stored = stored["state_dict"]
    tensors = {name: t for name, t in stored.items() if isinstance(t, Tensor) and not _NO_WEIGHTS.search(name)}
    file = SingleFile(path, tensors, StateDict(stored, metadata))
    described = _header_descriptions(file)
    # Two layouts of nvfp4 have the same names, and mostly the same shapes. Only comfy-kitchen's describes itself.
    is_bfl |= path is not None and not described and not any(name.endswith(".comfy_quant") for name in tensors)
    try:
        for name, tensor in tensors.items():
            tensors[name] = _from_gguf(tensor, file.stored.metadata.get(f"comfy.gguf.orig_shape.{name}"))
        for name in [name for name in tensors if name.endswith(".weight")]:
            layer = name.removesuffix(".weight")
            _pack(tensors, layer, described.get(layer.removeprefix(DENOISER_PREFIX), {}), is_bfl)
        scaled_kinds = {_kind(name) for name, tensor in tensors.items() if isinstance(tensor, QuantizedWeight)}
        for name, tensor in tensors.items():
            if tensor.dtype in packing.FP8 and _kind(name) in scaled_kinds:
                raise ValueError("Its weight_scale is missing, and other blocks have one.")
            if tensor.dtype in packing.FP8:
                tensors[name] = QuantizedWeight.of(formats.Format(), {"codes": tensor})
    except ValueError as error:
        raise OffloadError(f"{file}: cannot unpack {name}. {error}") from error
    return file


def _pack(tensors: dict[str, Tensor], layer: str, in_header: Mapping[str, Any], is_bfl: bool) -> None:
    """Replace the layer's weight with the packed one, and take out the tensors that are its parts."""

    def keys_of(suffixes: Mapping[str, str]) -> dict[str, str]:
        return {part: key for suffix, part in suffixes.items() if (key := f"{layer}.{suffix}") in tensors}

    codes, keys = tensors[f"{layer}.weight"], keys_of(_SUFFIXES)
    if codes.dtype.itemsize > 1:  # some makers give a scale of 1 to the layers that they leave alone
        if "scale" not in keys or bool((tensors[keys["scale"]].float() == 1).all()):
            for part in keys.keys() & {"scale", "input_scale", "description"}:
                del tensors[keys[part]]
        return
    if not (keys or in_header):
        return
    parts = {part: tensors.pop(key) for part, key in keys.items()}
    description = packing.parse_description(parts.pop("description", None), in_header)
    parts["codes"] = packing.typed_codes(codes, description)
    has_input_scale = parts.pop("input_scale", None) is not None
    format = packing.format_of(description, parts["codes"].dtype, is_bfl and has_input_scale)
    if isinstance(format, low_bit.LowBit):
        parts |= {part: tensors.pop(key) for part, key in keys_of(format.suffixes).items()}
    tensors[f"{layer}.weight"] = weight = packing.packed_weight(format, parts)
    if isinstance(format, low_bit.SvdQuant) and description.get("act_unsigned"):
        if (bias := tensors.get(f"{layer}.bias")) is None or bias.shape != weight.shape[:1]:
            raise ValueError("It is made for shifted inputs, and has no bias that could make up for that.")
        terms = {name: part for name, part in weight.parts.items() if name != "column_scale"}
        tensors[f"{layer}.bias"] = QuantizedWeight.of(low_bit.ShiftedBias(), terms | {"bias": bias})


def _kind(name: str) -> str:
    """The same for a weight of each block."""
    return re.sub(r"\.\d+\.", ".", name, count=1)


def _from_gguf(tensor: Tensor, true_shape: Any) -> Tensor:
    """ComfyUI's converter reshapes a weight whose rows do not fit ggml's blocks, and records its `true_shape`."""
    kind: Any = getattr(tensor, "quant_type", None)
    if kind is not None:
        codes = tensor.as_tensor()  # type: ignore[attr-defined]
        is_plain = kind.name == "BF16"
        tensor = codes.view(torch.bfloat16) if is_plain else QuantizedWeight.of(formats.Gguf(kind), {"codes": codes})
    if true_shape is None:
        return tensor
    shape = tuple(true_shape) if isinstance(true_shape, list) else (true_shape,)
    is_shape = 0 < len(shape) <= MAX_DIMENSIONS and all(isinstance(size, int) and size > 0 for size in shape)
    if not is_shape or math.prod(shape) != tensor.numel():
        raise ValueError(f"It has {tensor.numel()} values, which do not fit its comfy.gguf.orig_shape.")
    if not isinstance(tensor, QuantizedWeight):
        return tensor.view(shape)
    from gguf import GGML_QUANT_SIZES

    if shape[-1] % GGML_QUANT_SIZES[kind][0] == 0:
        return QuantizedWeight.of(tensor.format, {"codes": codes.view(*shape[:-1], -1)})
    return QuantizedWeight.of(formats.FoldedGguf(kind, shape), {"codes": codes})


def _header_descriptions(file: SingleFile) -> dict[str, dict[str, Any]]:
    text = file.stored.metadata.get("_quantization_metadata", '{"layers": {}}')
    try:
        return {
            layer.removeprefix(DENOISER_PREFIX): {"format": entry} if isinstance(entry, str) else dict(entry)
            for layer, entry in json.loads(text)["layers"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise OffloadError(f"{file}: the _quantization_metadata in its header is malformed ({error!r}).") from error
