"""Experiments on kernels whose code cannot be seen, which tell whether they treat each token by itself."""

from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_QUERIES = 128
_ATTENTION_TOLERANCE = 0.1
"""Kernels that quantize the queries differ by a few hundredths. One that looks at positions differs by about 1."""


class Quantized(Enum):
    """How a linear layer with a quantized weight can be computed in chunks."""

    UNPACKED = auto()
    """It equals a layer with the unpacked weight, which is then made once for all chunks."""
    AS_IT_IS = auto()
    NEVER = auto()
    """It scales its input by the largest value among all tokens."""


_quantized: dict[tuple[type, str], Quantized] = {}


def _noise(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(device, dtype)


def probe_quantized(input: Tensor, weight: Tensor) -> Quantized:
    settings = {name: value for name, value in vars(weight).items() if not isinstance(value, Tensor)}
    key = type(weight), repr((settings, input.dtype, input.device))
    if key not in _quantized:
        tokens = _noise((32, input.shape[-1]), input.dtype, input.device)
        result = functional.linear(tokens, weight)
        if not result.any():  # A weight of zeros says nothing about the others of its type.
            return Quantized.NEVER
        beside_larger = functional.linear(torch.cat([tokens[:16], tokens[16:] * 7]), weight)
        kind = Quantized.AS_IT_IS if torch.equal(result[:16], beside_larger[:16]) else Quantized.NEVER
        with suppress(NotImplementedError, RuntimeError):
            if torch.equal(result, functional.linear(tokens, weight.dequantize())):
                kind = Quantized.UNPACKED
        _quantized[key] = kind
    return _quantized[key]


@lru_cache(maxsize=64)
def ignores_positions(
    kernel: Callable[..., Any], queries: int, keys: int, width: int, dtype: torch.dtype, device: torch.device
) -> bool:
    """Whether an attention backend gives some queries the same results without the others, at these lengths.

    They are taken from the middle: torch aligns a window with the first query, and FlashAttention with the last.
    """
    query, key, value = (
        _noise((1, length, 1, width), dtype, device, seed) for seed, length in enumerate((queries, keys, keys))
    )
    count = min(_QUERIES, queries // 2)
    middle = slice((queries - count) // 2, (queries + count) // 2)
    try:
        together = kernel(query=query, key=key, value=value)[:, middle].float()
        alone = kernel(query=query[:, middle], key=key, value=value).float()
        return bool((together - alone).norm() < _ATTENTION_TOLERANCE * together.norm())
    except torch.OutOfMemoryError:
        raise
    except Exception:  # Many kernels refuse some shapes, each in its own way.
        return False
