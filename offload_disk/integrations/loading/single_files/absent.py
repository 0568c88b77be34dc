"""The parts of a text encoder that its file may lack, because pipelines do not use them."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from offload_disk.errors import OffloadError
from offload_disk.integrations.loading.single_files.tracing import SingleFile


class Absent(nn.Module):
    """In the place of a part that a text prompt does not need, such as a vision tower."""

    def __init__(self, message: str) -> None:
        super().__init__()
        self.message = message

    @property
    def dtype(self) -> torch.dtype:  # models ask for it just before the call
        raise OffloadError(self.message)

    def forward(self, *args: Any, **kwargs: Any) -> None:
        raise OffloadError(self.message)


class NoFeatures(nn.Module):
    """In the place of a part that runs in every call. Its result is empty, so nothing can be computed from it."""

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return hidden_states[..., :0]


def text_model(model: Any) -> Any:
    return getattr(model.base_model, "language_model", model.base_model)


def remove_absent_parts(model: Any, file: SingleFile, converted: Mapping[str, Tensor]) -> list[Tensor]:
    """Returns the tensors of `converted` that are of no use without those parts."""
    weights = model.state_dict(keep_vars=True)
    filled = {id(weights[name]) for name in converted if name in weights}

    def is_absent(part: Any) -> bool:
        own = list(part.parameters()) if isinstance(part, nn.Module) else []
        return bool(own) and filled.isdisjoint(map(id, own))

    base, text = model.base_model, text_model(model)
    layers = list(getattr(text, "layers", ())) if hasattr(text, "norm") else []
    kept = max((number for number, layer in enumerate(layers, 1) if not is_absent(layer)), default=len(layers))
    if is_cut := kept < len(layers):
        for layer in layers[kept:]:
            _empty(layer)
        text.norm = NoFeatures()
        message = f"{file} has only the first {kept} of {len(layers)} layers, and this pipeline reads a later one."
        model.register_forward_hook(functools.partial(_guard_hidden_states, message))
    if hasattr(model, "lm_head") and (is_cut or is_absent(model.lm_head)):
        model.lm_head = NoFeatures()
    for name, part in list(base.named_children()) if text is not base else ():
        if part is not text and is_absent(part):
            setattr(base, name, Absent(f"{file} has no weights for {name}, so it reads text only and no image."))
    return [converted[name] for name in (weights.keys() - model.state_dict().keys()) & converted.keys()]


def _empty(layer: nn.Module) -> None:
    """The layer keeps its place and its class, by which transformers numbers the hidden states."""
    for name in [*dict(layer.named_children()), *dict(layer.named_parameters(recurse=False))]:
        delattr(layer, name)
    cls: type = type(layer)
    layer.__class__ = _without_features(cls)


@functools.cache
def _without_features(cls: type) -> type:
    return type(f"Absent{cls.__name__}", (cls,), {"forward": NoFeatures.forward})


def _guard_hidden_states(message: str, model: nn.Module, args: Any, output: Any) -> None:
    """Names the cause where an empty hidden state would end in an error about shapes."""

    class HiddenStates(tuple[Tensor, ...]):
        def __getitem__(self, index: Any) -> Any:
            if isinstance(found := super().__getitem__(index), Tensor) and not found.shape[-1]:
                raise OffloadError(message)
            return found

    if isinstance(output, Mapping):
        if "hidden_states" not in output:
            raise OffloadError(message)
        output.hidden_states = HiddenStates(output["hidden_states"])  # type: ignore[attr-defined]
