"""Quantized single files in their published layouts, packed by their makers' own code where there is any.

Each packer takes a matrix and gives the layer's tensors by suffix, its description or None, and the values that they
stand for.
"""

import json

import pytest
import torch
from diffusers.quantizers.bfl import utils as bfl
from safetensors.torch import save_file

_ONE = torch.ones(())


def _plain(dtype):
    return lambda weight: ({"weight": weight.to(dtype)}, None, weight.to(dtype).float())


def _scaled(scale_name, input_name, description):
    def pack(weight):
        scale = weight.abs().max() / 448
        codes = (weight / scale).to(torch.float8_e4m3fn)
        return {"weight": codes, scale_name: scale, input_name: _ONE}, description, codes.float() * scale

    return pack


def _bfl_fp8(weight):
    codes, scale = bfl.quantize_fp8r(weight)
    return {"weight": codes, "weight_scale": scale}, None, bfl.dequantize_fp8r(codes, scale)


def _bfl_nvfp4(weight):
    parts = bfl.quantize_nvfp4(weight)
    tensors = dict(zip(["weight", "weight_scale", "weight_scale_2"], parts, strict=True))
    return tensors | {"input_scale": _ONE}, None, bfl.dequantize_nvfp4(*parts)


def _kitchen(layout, description, **options):
    def pack(weight):
        from comfy_kitchen.tensor import QuantizedTensor

        packed = QuantizedTensor.from_float(weight, layout, **options)
        return packed.state_dict("weight"), description, packed.dequantize()

    return pack


_nvfp4 = _kitchen("TensorCoreNVFP4Layout", {"format": "nvfp4"})


def _awq(weight):
    columns = torch.linspace(0.5, 2, weight.shape[1])
    tensors, description, values = _nvfp4(weight / columns)
    return tensors | {"pre_quant_scale": columns}, description, values * columns


def _offline(format, layout, make, **description):
    """comfy-kitchen cannot calibrate these, so random parts stand for the values that its own code unpacks."""

    def pack(weight):
        from comfy_kitchen.tensor import get_layout_class

        random = torch.Generator().manual_seed(int(weight.abs().sum() * 1000))
        rows, columns = weight.shape
        codes = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8, generator=random)
        parts = make(rows, columns, lambda *shape: torch.rand(shape, generator=random))
        cls = get_layout_class(layout)
        params = cls.Params(orig_dtype=torch.float32, orig_shape=(rows, columns), **parts, **description)
        names = {"scale": "weight_scale", "zeros": "weight_zero"}
        tensors = {"weight": codes} | {names.get(name, name): part for name, part in parts.items()}
        return tensors, {"format": format, **description}, cls.dequantize(codes, params)

    return pack


def _awq_parts(rows, columns, random):
    return {"scale": random(columns // 16, rows) / 32, "zeros": random(columns // 16, rows) / 64}


def _svdquant_parts(rows, columns, random):
    low_rank = {"proj_down": random(columns, 4) - 0.5, "proj_up": (random(rows, 4) - 0.5) / 8}
    return {"scale": random(columns // 64, rows) / 32, "smooth_factor": random(columns) + 1, **low_rank}


def _tiled_svdquant(weight):
    tensors, description, values = _svdquant(weight)
    if (tiles := len(weight) / 128).is_integer():
        codes = tensors["weight"].view(int(tiles), 32, 4, -1, 32).permute(0, 3, 1, 2, 4).flatten(3)
        scale = tensors["weight_scale"].unflatten(1, (-1, 128)).transpose(0, 1)
        tensors |= {"weight": codes, "weight_scale": scale, "proj_up": tensors["proj_up"].unflatten(0, (-1, 128)).mT}
    return tensors, description, values


def _grouped(format, **options):
    return _kitchen("AsymW4A8Int8Layout", {"format": format, **_GROUPS}, **_GROUPS, **options)


_svdquant = _offline("svdquant_w4a4", "TensorCoreSVDQuantW4A4Layout", _svdquant_parts)
_GROUPS = {"convrot_groupsize": 16}
_INT8 = {"format": "int8_tensorwise"}
_ROTATION = {"convrot": True, "convrot_groupsize": 16}
PACKERS = {
    "fp8": _plain(torch.float8_e4m3fn),
    "fp8-e5m2": _plain(torch.float8_e5m2),
    "scale_weight": _scaled("scale_weight", "scale_input", None),
    "weight_scale": _scaled("weight_scale", "input_scale", {"format": "float8_e4m3fn"}),
    "bfl-fp8": _bfl_fp8,
    "bfl-nvfp4": _bfl_nvfp4,
    "int8": _kitchen("TensorWiseINT8Layout", _INT8),
    "int8-rotated": _kitchen("TensorWiseINT8Layout", _INT8 | _ROTATION, per_channel=True, **_ROTATION),
    "nvfp4": _nvfp4,
    "nvfp4-awq": _awq,
    "mxfp8": _kitchen("TensorCoreMXFP8Layout", {"format": "mxfp8"}),
}
LOW_BIT_PACKERS = {
    "awq_w4a16": _offline("awq_w4a16", "TensorCoreAWQW4A16Layout", _awq_parts, group_size=16),
    "svdquant": _svdquant,
    "svdquant-tiled": _tiled_svdquant,
    "convrot_w4a4": _kitchen("TensorCoreConvRotW4A4Layout", {"format": "convrot_w4a4", **_GROUPS}, **_GROUPS),
    "w4a8": _grouped("asym_w4a8_int8"),
    "w4a8-asymmetric": _grouped("asym_w4a8_int8", symmetric=False, codebook=False),
    "w6a8": _grouped("w6a8_int8", bits=6),
}


def quantize(weights, format, in_header=False):
    """The file's tensors, its metadata, and `weights` as they are once unpacked. Plain fp8 takes every tensor."""
    tensors, values, described = {}, dict(weights), {}
    for name, weight in weights.items():
        layer = name.removesuffix(".weight")
        if format.startswith("fp8"):
            parts, _, values[name] = PACKERS[format](weight)
            tensors[name] = parts["weight"]
        elif name != layer and weight.dim() == 2 and weight.shape[1] % (16 if format in PACKERS else 64) == 0:
            parts, description, values[name] = (PACKERS | LOW_BIT_PACKERS)[format](weight)
            tensors |= {f"{layer}.{suffix}": part for suffix, part in parts.items()}
            if description and in_header:
                described[layer] = description
            elif description:
                tensors[f"{layer}.comfy_quant"] = as_bytes(description)
        else:
            tensors[name] = weight
    if format == "scale_weight":
        tensors["scaled_fp8"] = torch.empty(0, dtype=torch.float8_e4m3fn)
    header = {"format_version": "1.0", "layers": described}
    return tensors, {"_quantization_metadata": json.dumps(header)} if described else None, values


def as_bytes(description):
    return torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)


def save(tensors, path, metadata=None):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, metadata)
    return path


def save_quantized(weights, path, format, in_header=False):
    """Returns the path of a second file beside it, with the values that the first stands for."""
    tensors, metadata, values = quantize(weights, format, in_header)
    save(tensors, path, metadata)
    return save(values, path.with_stem(f"{path.stem}-values"))


def sampled(names, *chosen):
    """Parameters of which all but the chosen are the long tail."""
    return [pytest.param(name, marks=() if name in chosen else pytest.mark.exhaustive) for name in names]
