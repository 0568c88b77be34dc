"""Put a file's weights into an empty model."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from offload_disk.integrations.loading.single_files.matching import Match
from offload_disk.integrations.loading.single_files.tracing import value_of
from offload_disk.integrations.quantized.weight import QuantizedWeight


def fill(model: nn.Module, found: Match, dtype: torch.dtype | None, in_fp32: Collection[str] | None = None) -> None:
    """`in_fp32` names the modules that keep that dtype. Without a `dtype` each weight has the empty model's."""
    found.check(model)
    expected, filled = model.state_dict(keep_vars=True), dict[int, Tensor]()
    for name, tensor in found.weights.items():
        empty = expected[name]
        if id(tensor) not in filled:
            kept = not set(name.split(".")).isdisjoint(in_fp32 or ())
            filled[id(tensor)] = _weight(value_of(tensor), empty, torch.float32 if kept else dtype or empty.dtype)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, filled[id(tensor)])
    model.eval()


def _weight(value: Tensor, empty: Tensor, dtype: torch.dtype) -> Tensor:
    is_parameter = isinstance(empty, nn.Parameter)
    if value.dim() != empty.dim():  # as ggml has stored it
        value = (value.dequantize() if isinstance(value, QuantizedWeight) else value).reshape(empty.shape)
    if isinstance(value, QuantizedWeight):
        value = QuantizedWeight(value.format, value.parts, empty.shape, dtype)  # less any padding
        if is_parameter and value.dim() > 1 and dtype.itemsize > 1:
            return nn.Parameter(value, requires_grad=False)
        value = value.dequantize()
    value = value.to(dtype if empty.is_floating_point() else empty.dtype).contiguous()
    return nn.Parameter(value, empty.requires_grad) if is_parameter else value
