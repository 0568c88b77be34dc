"""Where in a model the layer lies that a trainer's key names."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from offload_disk.adapters.keys import flattened
from offload_disk.adapters.originals import original_names
from offload_disk.errors import OffloadError
from offload_disk.integrations.adapters import unwrapped_name
from offload_disk.integrations.internals import internals_of

_CONVOLUTIONS = (nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)
_ENCODER_WRAPPERS = re.compile(r"^((text_model|language_model|model|transformer)_)+")
"""Classes of transformers, and its releases, differ in what they put around the same layers."""
_FUSED_ORDER = ("q", "k", "v", None)


@dataclass(frozen=True)
class Place:
    """One parameter of a model."""

    path: str
    module: nn.Module
    key: str
    # The original has a shift and then a scale in its rows, and diffusers the reverse.
    swapped: bool = field(default=False, compare=False)

    @property
    def is_layer(self) -> bool:
        """Whether an adapter can run beside the module. A convolution with a `forward` of its own may pad first."""
        computes_as_usual = isinstance(self.module, nn.Linear) or type(self.module).forward in _CONVOLUTIONS
        return computes_as_usual and self.key in ("weight", "bias")

    @property
    def parameter(self) -> Any:
        return self.module._parameters[self.key]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values: a quantizer's weight may have the shape of its packed bytes."""
        module: Any = self.module
        if not self.is_layer or (self.key == "weight" and not isinstance(module, nn.Linear)):
            return tuple(self.parameter.shape) or (1,)
        if self.key == "bias":
            return (module.out_features if isinstance(module, nn.Linear) else module.out_channels,)
        return module.out_features, module.in_features

    def values(self) -> Tensor:
        """The parameter, unpacked and in float32."""
        weight = self.parameter
        if weight is None or weight.is_meta:
            return torch.zeros(self.shape, device="meta" if weight is not None else None)
        if hasattr(weight, "quant_type") and not hasattr(weight, "quant_state"):
            with internals_of("diffusers"):
                from diffusers.quantizers.gguf.utils import dequantize_gguf_tensor
            weight = dequantize_gguf_tensor(weight)
        elif self.key == "weight" and self.is_layer:
            from peft.utils.integrations import dequantize_module_weight

            weight = dequantize_module_weight(self.module)
        if not weight.is_floating_point():
            raise OffloadError(f"This adapter needs the values of {self.path}, which is packed in an unknown way.")
        return (weight.detach().float() + 0).reshape(self.shape)  # any operator unpacks a wrapper tensor


class Places:
    """A model's parameters under diffusers' names, and under those of the original checkpoint."""

    def __init__(self, model: nn.Module, is_encoder: bool) -> None:
        self._is_encoder = is_encoder
        self._by_name: dict[str, list[Place]] = {}
        originals: dict[str, list[Place]] = defaultdict(list)
        rename, modules = original_names(model), dict(model.named_modules(remove_duplicate=False))
        # T5 has its token table under two names, and calls only the module that has the second.
        tables = {
            id(each._parameters.get("weight")): path for path, each in modules.items() if isinstance(each, nn.Embedding)
        }
        for path, module in modules.items():
            called = (
                tables.get(id(module._parameters.get("weight")), path) if isinstance(module, nn.Embedding) else path
            )
            keys = [key for key, parameter in module._parameters.items() if parameter is not None]
            for key in {*keys, "bias"} if isinstance(module, nn.Linear) else keys:
                name = unwrapped_name(f"{path}.{key}").lstrip(".")
                self._by_name[self._normal(name)] = [place := Place(called, modules[called], key)]
                parent = modules.get(name.rpartition(".")[0].rpartition(".")[0])
                swapped = type(parent).__name__ == "AdaLayerNormContinuous" and place.is_layer
                originals[self._normal(rename(name))].append(replace(place, swapped=swapped))
        for name, pieces in originals.items():
            self._by_name.setdefault(name, sorted(pieces, key=_fused_position))

    def find(self, layer: str) -> list[Place]:
        """In the order of their rows, if the original has them fused into one weight."""
        return self._by_name.get(self._normal(layer), [])

    def _normal(self, name: str) -> str:
        name = flattened(re.sub(r"\.(weight|scale)$", "", name))
        return _ENCODER_WRAPPERS.sub("", name) if self._is_encoder else name


def _fused_position(place: Place) -> int:
    letter = re.search(r"\.(?:to|add)_([qkv])", place.path)
    return _FUSED_ORDER.index(letter and letter[1])
