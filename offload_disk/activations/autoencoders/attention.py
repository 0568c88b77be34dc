"""Attention over a whole picture, a few queries at a time. Some kernels make the whole matrix of scores."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from offload_disk.activations.autoencoders.deferral import whole

_LEAST_QUERIES = 16


class ChunkedQueries(TorchFunctionMode):
    """Keeps the scores of each attention under `limit` bytes."""

    is_internal = True

    def __init__(self, limit: int, on_chunked: Callable[[], None]) -> None:
        super().__init__()
        self._limit, self._on_chunked = limit, on_chunked

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._attend if function is scaled_dot_product_attention else function)(*args, **kwargs or {})

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        query, key, value = whole(query), whole(key), whole(value)
        bytes_per_query = query.shape[:-2].numel() * key.shape[-2] * torch.float32.itemsize
        count = max(self._limit // max(bytes_per_query, 1), _LEAST_QUERIES)
        if count >= query.shape[-2] or dropout_p or is_causal:
            return scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
        self._on_chunked()
        queries = query.split(count, -2)
        has_rows = attn_mask is not None and attn_mask.ndim > 1 and attn_mask.shape[-2] > 1
        masks = attn_mask.split(count, -2) if attn_mask is not None and has_rows else [attn_mask] * len(queries)
        parts = zip(queries, masks, strict=True)
        return whole(torch.cat([scaled_dot_product_attention(q, key, value, mask, **options) for q, mask in parts], -2))
