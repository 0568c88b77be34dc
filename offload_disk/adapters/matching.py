"""Turn a file's entries into updates of one model's parameters, and account for every tensor. No model is changed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from offload_disk.adapters.deltas import Delta, Update, Whole, delta_of, frozen
from offload_disk.adapters.files import AdapterFile
from offload_disk.adapters.keys import Entry
from offload_disk.adapters.originals import is_optional
from offload_disk.adapters.places import Place, Places

_MAGNITUDES = ("dora_scale", "magnitude")
_LEAST_NORM = torch.finfo(torch.float32).eps


@dataclass
class Match:
    updates: dict[Place, Update] = field(default_factory=lambda: defaultdict(Update))  # a layer's is under its weight
    unknown: list[str] = field(default_factory=list)  # keys that name no layer
    misfits: list[str] = field(default_factory=list)  # each with its reason
    unneeded: list[str] = field(default_factory=list)  # keys for an optional part that the model does not have
    _magnitudes: list[tuple[Sequence[Place], Tensor]] = field(default_factory=list)

    @property
    def fits(self) -> bool:
        return not (self.unknown or self.misfits)

    def compute_gains(self) -> None:
        """DoRA sets the length of each row, or each column, of the merged weight. This reads those weights, once."""
        for pieces, magnitude in self._magnitudes:
            by_row = len(magnitude) > 1
            squares = []
            for place in pieces:
                update, weight = self.updates[place], place.values()
                assert update.delta is not None
                merged = weight + update.delta.matrix(torch.float32).to(weight.device).view_as(weight) * update.factor
                others = [dim for dim in range(merged.dim()) if dim != (0 if by_row else 1)]
                squares.append(merged.square_().sum(others, keepdim=True))
            if by_row:
                wanted = magnitude.split([len(each) for each in squares])
                wanted = [
                    rows.roll(len(rows) // 2 * place.swapped, 0) for rows, place in zip(wanted, pieces, strict=True)
                ]
            else:
                wanted, squares = [magnitude] * len(pieces), [torch.stack(squares).sum(0)] * len(pieces)
            for place, lengths, square in zip(pieces, wanted, squares, strict=True):
                self.updates[place].gain = frozen(
                    lengths.to(square).view_as(square) / (square.sqrt() + _LEAST_NORM) - 1
                )


def match(file: AdapterFile, entries: Iterable[Entry], model: nn.Module, places: Places) -> Match:
    found = Match()
    for entry in entries:
        pieces = places.find(entry.layer)
        if (not pieces or isinstance(pieces[0].module, nn.Embedding)) and _is_zero(entry):
            continue  # as extracting from two checkpoints leaves it. A token table would be copied for nothing.
        if not pieces and is_optional(model, entry.layer):
            found.unneeded.append(entry.key)
        elif not pieces or "unknown" in entry.keys:
            found.unknown.append(entry.key)
        else:
            try:
                _check_called(model, pieces)
                _add(found, file, entry, pieces)
            except (ValueError, TypeError, re.error) as error:  # the last two come from a malformed config
                found.misfits.append(f"{entry.key} {error}")
    return found


def _add(found: Match, file: AdapterFile, entry: Entry, pieces: Sequence[Place]) -> None:
    tensors = {role: tensor for role, tensor in entry.tensors.items() if role != "alpha"}
    if not all(tensor.is_floating_point() for tensor in tensors.values()):
        raise ValueError("is stored as integers")
    if not torch.isfinite(alpha := torch.as_tensor(entry.tensors.get("alpha", 1))).all() or alpha.numel() != 1:
        raise ValueError("has an alpha that is no finite number")
    shape = (sum(place.shape[0] for place in pieces), *pieces[0].shape[1:])
    magnitudes = {role: tensors.pop(role) for role in _MAGNITUDES if role in tensors}
    up_bias = tensors.pop("up_bias", None)
    if is_value := set(tensors) == {"value"}:
        tensors = {"diff": tensors["value"]}
    delta, rank = delta_of(_padded(tensors, pieces[0]), shape)
    factor = 1.0 if "diff" in tensors else file.factor(entry, rank)
    for place, piece in zip(pieces, _split(delta, pieces), strict=True):
        if is_value:
            base = place.values().reshape(place.shape[0], -1)
            piece = Whole(piece.matrix(torch.float32).to(base.device) - base)
        _put(found, place, piece, factor)
    if up_bias is not None:
        if up_bias.shape != shape[:1] or not pieces[0].is_layer:
            raise ValueError(f"has a bias of {list(up_bias.shape)} for a weight of {list(shape)}")
        scaled = up_bias if factor == 1 else up_bias.float() * factor
        for place, piece in zip(pieces, _split(Whole(scaled[:, None]), pieces), strict=True):
            _put(found, replace(place, key="bias"), piece, 1.0)
    for role, magnitude in magnitudes.items():
        # peft's are always those of the rows. LyCORIS and OneTrainer tell rows from columns by the shape.
        by_row = role == "magnitude" or magnitude.dim() == 1 or len(magnitude) > 1
        can_be = len(magnitudes) == 1 and pieces[0].is_layer and getattr(pieces[0].module, "groups", 1) == 1
        if not can_be or len(shape) < 2 or magnitude.numel() != shape[0 if by_row else 1]:
            raise ValueError(f"has magnitudes of {list(magnitude.shape)} for a weight of {list(shape)}")
        found._magnitudes.append((pieces, magnitude.flatten() if by_row else magnitude))


def _is_zero(entry: Entry) -> bool:
    roles = entry.tensors.keys() - {"alpha"}
    return roles in ({"diff"}, {"up", "down"}) and any(not entry.tensors[role].float().any() for role in roles)


def _split(delta: Delta, pieces: Sequence[Place]) -> list[Delta]:
    if len(pieces) == 1:
        return [delta.with_halves_swapped() if pieces[0].swapped else delta]
    stops = accumulate(place.shape[0] for place in pieces)
    return [delta.rows(stop - place.shape[0], stop) for place, stop in zip(pieces, stops, strict=True)]


def _put(found: Match, place: Place, delta: Any, factor: float) -> None:
    is_bias = place.is_layer and place.key == "bias"
    update = found.updates[replace(place, key="weight") if is_bias else place]
    if (update.bias if is_bias else update.delta) is not None:
        raise ValueError("changes a weight that another key changes too")
    if is_bias:
        update.bias = frozen((delta.values if isinstance(delta, Whole) else delta.matrix(torch.float32)).flatten())
    else:
        update.delta, update.factor = delta, factor


def _padded(tensors: dict[str, Tensor], place: Place) -> dict[str, Tensor]:
    """FLUX's Fill and Control models take more channels than the model that most of its LoRAs were trained on."""
    down = tensors.get("down")
    if place.path.partition(".")[0] != "x_embedder" or down is None or down.dim() != 2 or len(place.shape) != 2:
        return tensors
    missing = place.shape[1] - down.shape[1]
    return tensors | {"down": nn.functional.pad(down, (0, missing))} if missing > 0 else tensors


def _check_called(model: nn.Module, pieces: Sequence[Place]) -> None:
    """Some modules compute with a copy of a layer's weight, or with the weight itself, and never call the layer."""
    for place in pieces:
        above, _, name = place.path.partition(".base_layer")[0].rpartition(".")
        parent = model.get_submodule(above)
        is_fused = getattr(parent, "fused_projections", False) and name.removesuffix("_proj").endswith(
            ("_q", "_k", "_v")
        )
        if place.is_layer and (is_fused or isinstance(parent, nn.MultiheadAttention)):
            raise ValueError("is for a layer that is not called (after fuse_qkv_projections(), undo that first)")
