"""The modules that hold adapters in a model. They are peft's kind of layer, so diffusers' methods for LoRAs reach them.

They keep no state between calls. What is on, and at which scale, is in plain attributes.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NoReturn

import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from offload_disk.adapters.deltas import Update
from offload_disk.adapters.places import Place
from offload_disk.errors import OffloadError
from offload_disk.integrations.internals import internals_of


class _Adapters(nn.Module, BaseTunerLayer):
    """At scale `s`, each adapter adds `s * (merged - W)` to the weight `W`."""

    adapter_layer_names = ("updates",)
    other_param_names = ("scaling",)
    lora_A: ClassVar[Mapping[str, Any]] = {}  # `set_lora_device` looks here
    cast_input_dtype_enabled = False  # layerwise casting turns this off, and would leave it on in the instance

    def __init__(self, base_layer: nn.Module | None) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.updates = nn.ModuleDict()
        self.scaling: dict[str, float] = {}
        self.merged_adapters: list[str] = []
        self._merged_scales: dict[str, float] = {}
        self._active_adapter: list[str] = []

    @property
    def r(self) -> Mapping[str, float]:
        """diffusers counts these to number the next adapter that has no name."""
        return self.scaling

    def set_adapter(self, adapter_names: str | Iterable[str], inference_mode: bool = False) -> None:
        """Unlike peft's, it leaves the parameters frozen."""
        self._active_adapter = [adapter_names] if isinstance(adapter_names, str) else list(adapter_names)

    def enable_adapters(self, enabled: bool) -> None:
        if not enabled:
            self.unmerge()
        self._disable_adapters = not enabled

    def set_scale(self, adapter: str, scale: float) -> None:
        if adapter in self.scaling:
            self.scaling[adapter] = scale

    def scale_layer(self, scale: float) -> None:
        for name in self.scaling.keys() & self._active_adapter:
            self.scaling[name] *= scale

    def unscale_layer(self, scale: float | None = None) -> None:
        for name in self.scaling.keys() & self._active_adapter:
            self.scaling[name] = 1.0 if scale is None else self.scaling[name] / scale

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        names = self._active_adapter if adapter_names is None else adapter_names
        self._set_merged({name: self.scaling[name] for name in names if name in self.scaling} | self._merged_scales)

    def unmerge(self) -> None:
        self._set_merged({})

    def _running(self) -> list[tuple[Any, float]]:
        names = [] if self._disable_adapters else self._active_adapter
        return [
            (self.updates[n], self.scaling[n]) for n in names if self.scaling.get(n) and n not in self._merged_scales
        ]

    def _base_parameters(self) -> tuple[Any, Any]:
        raise NotImplementedError

    def _terms(self, scales: Mapping[str, float], weight: Tensor) -> tuple[Any, Any, Any]:
        """Merging multiplies the weight by the first and adds the second. It adds the third to the bias."""
        times: Any = 1.0
        plus: Any = 0.0
        bias: Any = 0.0
        for name, scale in scales.items():
            if name not in self.updates:
                raise OffloadError(f"The adapter {name} was deleted while it was fused, so the weights keep it.")
            update: Any = self.updates[name]
            plus += _to(update.difference(weight.shape, torch.float32), weight) * scale
            times += 0.0 if update.gain is None else _to(update.gain, weight).float() * scale
            bias += 0.0 if update.bias is None else _to(update.bias, weight).float() * scale
        return times, plus, bias

    @torch.no_grad()
    def _set_merged(self, scales: dict[str, float]) -> None:
        if scales == self._merged_scales:
            return
        weight, bias = self._base_parameters()
        (old_times, old_plus, old_bias), (times, plus, new_bias) = (
            self._terms(each, weight) for each in (self._merged_scales, scales)
        )
        changes_bias = isinstance(new_bias - old_bias, Tensor)
        if not weight.is_floating_point() or hasattr(weight, "quant_state") or (changes_bias and bias is None):
            raise OffloadError("This adapter cannot be fused into a packed weight or a missing bias. Leave it unfused.")
        weight.data.copy_((weight.data.float() - old_plus) / old_times * times + plus)
        if changes_bias:
            bias.data.copy_(bias.data.float() + new_bias - old_bias)
        self._merged_scales, self.merged_adapters = scales, list(scales)


class AdaptedLayer(_Adapters):
    """Takes the place of a linear layer or a convolution, and adds each adapter's output to that layer's."""

    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__(base_layer)
        for size in "in_features", "out_features", "in_channels", "out_channels":
            if hasattr(base_layer, size):
                setattr(self, size, getattr(base_layer, size))

    def forward(self, x: Tensor) -> Tensor:
        layer: Any = self.base_layer
        result = plain = layer(x)
        for update, scale in self._running():
            result = result + self._output(update, x.to(plain.dtype), plain, scale)
        return result

    def _output(self, update: Any, x: Tensor, plain: Tensor, scale: float) -> Tensor:
        layer: Any = self.base_layer
        is_linear = isinstance(layer, nn.Linear)

        def by_channel(values: Tensor) -> Tensor:
            return values.to(x.dtype).reshape(-1, *[1] * (0 if is_linear else len(layer.kernel_size)))

        def without_bias(output: Tensor) -> Tensor:
            return output if layer.bias is None else output - by_channel(layer.bias)

        def of_delta(x: Tensor) -> Tensor:
            return update.delta.linear(x) if is_linear else update.delta.convolve(layer, x)

        if update.delta is None:
            return by_channel(update.bias) * scale
        if update.gain is None:
            output = of_delta(x) * (scale * update.factor)
        elif len(update.gain) > 1:  # a gain for each output
            gain = by_channel(update.gain)
            output = without_bias(plain) * (gain * scale) + of_delta(x) * ((1 + gain) * (scale * update.factor))
        else:
            gained = x * by_channel(update.gain)
            output = without_bias(layer(gained)) * scale + of_delta(x + gained) * (scale * update.factor)
        return output if update.bias is None else output + by_channel(update.bias) * scale

    def _base_parameters(self) -> tuple[Any, Any]:
        return self.weight, self.bias


class AdaptedParameter(_Adapters):
    """Adapts any other parameter, such as a norm's weight. It is a child of that parameter's module.

    The module gets a subclass with a property in the parameter's place, as in `torch.nn.utils.parametrize`. Unloading
    puts `base_layer`, which is None, where the child was, and the property then gives the parameter itself.
    """

    def __init__(self, owner: nn.Module, key: str) -> None:
        super().__init__(None)
        object.__setattr__(self, "owner", owner)  # as a plain attribute, and not as a child
        self.key = key

    def adapted(self, weight: Tensor) -> Tensor:
        if not (running := self._running()):
            return weight
        total = sum(_to(update.difference(weight.shape, torch.float32), weight) * scale for update, scale in running)
        return (weight + total).to(weight.dtype)

    def _base_parameters(self) -> tuple[Any, Any]:
        return vars(self)["owner"]._parameters[self.key], None


class _LoadedConfig(LoraConfig):
    """diffusers lists a model's adapters by their configs. peft would save such an adapter without its tensors."""

    def to_dict(self) -> NoReturn:
        raise OffloadError("An adapter from load_adapter cannot be saved again. Keep its file, or fuse and unload it.")


def attach(model: Any, name: str, updates: Mapping[Place, Update]) -> None:
    """The new adapter is off until it is activated."""
    for place, update in updates.items():
        holder = _layer_at(model, place) if place.is_layer else _parameter_at(place)
        holder.updates[name], holder.scaling[name] = update.train(model.training), 1.0
    model.peft_config = getattr(model, "peft_config", {}) | {name: _LoadedConfig(inference_mode=True)}
    model._hf_peft_config_loaded = True


def _layer_at(model: nn.Module, place: Place) -> _Adapters:
    """Inside peft's layer, if there is one: that must stay where peft looks for it."""
    above, _, key = place.path.rpartition(".")
    parent = model.get_submodule(above)
    if isinstance(parent, AdaptedLayer):
        return parent
    if not isinstance(layer := parent._modules[key], AdaptedLayer):
        layer = parent._modules[key] = AdaptedLayer(place.module).train(place.module.training)
    return layer


def _parameter_at(place: Place) -> _Adapters:
    module: Any = place.module
    child = f"{place.key}_adapter"
    if not isinstance(getattr(type(module), place.key, None), property):
        module.__class__ = _with_property(module.__class__, place.key)
    if not isinstance(holder := module._modules.get(child), AdaptedParameter):
        holder = module._modules[child] = AdaptedParameter(module, place.key).train(module.training)
    return holder


@functools.cache
def _with_property(cls: type, key: str) -> type:
    def read(module: Any) -> Any:
        weight, holder = nn.Module.__getattr__(module, key), module._modules.get(f"{key}_adapter")
        return weight if holder is None else holder.adapted(weight)

    subclass = type(cls.__name__, (cls,), {key: property(read), "__module__": cls.__module__})
    with internals_of("diffusers"):
        from diffusers.hooks._helpers import TransformerBlockRegistry as blocks

        blocks._register()
        if cls in blocks._registry:  # the step caches look a block up by its exact class
            blocks._registry[subclass] = blocks._registry[cls]
    return subclass


def _to(values: Any, like: Tensor) -> Any:
    """An offloaded model takes a new adapter to its device only at its next call."""
    return values.to(like.device) if isinstance(values, Tensor) else values
