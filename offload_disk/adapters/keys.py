"""Sort a file's tensors by the component and the layer that they are for, whichever trainer named them."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from offload_disk.integrations.adapters import unwrapped_name

DENOISER = "denoiser"
UNNAMED = ""
"""The part of the keys that name no component. It is for the denoiser, unless the caller names another model."""

_ROLES = {
    "down": r"lora_down\.weight|lora_A(\.[\w-]+)?\.weight|lora_A|(lora\.|lora_linear_layer\.)?down\.weight",
    "up": r"lora_up\.weight|lora_B(\.[\w-]+)?\.weight|lora_B|(lora\.|lora_linear_layer\.)?up\.weight",
    "up_bias": r"lora_up\.bias|lora_B(\.[\w-]+)?\.bias",
    "mid": r"lora_mid\.weight",
    "magnitude": r"lora_magnitude_vector(\.[\w-]+)?(\.weight)?|magnitude",
    "diff": r"(weight\.)?diff|w_norm",
    "diff_b": r"diff_b|b_norm",
    "value": r"weight|scale|set_weight",
}
_OWN_ROLES = r"alpha|dora_scale|diff_m|bias|hada_(w[12]_[ab]|t[12])|lokr_(w[12](_[ab])?|t2)"
_SUFFIX = re.compile(
    rf"\.(?:{'|'.join(f'(?P<{role}>{pattern})' for role, pattern in _ROLES.items())}|(?P<own>{_OWN_ROLES}))$"
)
_OF_OTHER_PARAMETERS = {"diff_b": ("bias", "diff"), "diff_m": ("modulation", "diff"), "bias": ("bias", "value")}
_PREFIXES = {
    r"lora_te1?[._]": "text_encoder",
    r"lora_te(\d)[._]": r"text_encoder_\1",
    r"(?:text_encoders\.|lora_)?clip_g[._]": "text_encoder_2",
    r"text_encoders\.(\w+)\.": r"\1",
    r"(?:lora_)?(clip_l|t5)[._]": r"\1",
    r"(text_encoder(?:_\d)?|transformer_(?:\d|ref))\.": r"\1",
    r"(lora_(unet|transformer)_|lycoris_|(model\.)?diffusion_model\.|unet\.|transformer\.|pipe\.dit\.)+": DENOISER,
}
_OLD_DIFFUSERS_NAMES = {
    r"self_attn\.to_(\w+)_lora$": r"self_attn.\1_proj",
    r"processor\.to_out_lora$": "to_out.0",
    r"processor\.(\w+)_lora$": r"\1",
}


@dataclass
class Entry:
    """The tensors that together change one parameter."""

    part: str  # the component, as the file calls it
    layer: str  # with dots, or with underscores in their place
    keys: dict[str, str] = field(default_factory=dict)  # by role
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by role

    @property
    def key(self) -> str:
        """One of its keys, to show in a message."""
        return next((key for role, key in self.keys.items() if role != "alpha"), self.keys.get("alpha", ""))


def entries_of(tensors: Mapping[str, Tensor], components: Collection[str] = ()) -> list[Entry]:
    """Every tensor is in exactly one entry. A key that is not understood has the role "unknown"."""
    entries: dict[tuple[str, str], Entry] = {}
    for key, tensor in tensors.items():
        layer, role = key, "unknown"
        if suffix := _SUFFIX.search(key):
            layer, role = key[: suffix.start()], suffix["own"] or next(name for name in _ROLES if suffix[name])
        if role in _OF_OTHER_PARAMETERS:
            parameter, role = _OF_OTHER_PARAMETERS[role]
            layer = f"{layer}.{parameter}"
        part, layer = _split_part(unwrapped_name(layer).replace("base_model.model.", ""), components)
        for pattern, replacement in _OLD_DIFFUSERS_NAMES.items():
            layer = re.sub(pattern, replacement, layer)
        entry = entries.setdefault((part, flattened(layer)), Entry(part, layer))
        role = f"second {key}" if role in entry.keys else role
        entry.keys[role], entry.tensors[role] = key, tensor
    return list(entries.values())


def flattened(name: str) -> str:
    """kohya writes a layer's path with underscores, which cannot be undone. So all names are compared in that form."""
    return name.replace(".", "_").strip("_")


def _split_part(layer: str, components: Collection[str]) -> tuple[str, str]:
    for pattern, part in _PREFIXES.items():
        if prefix := re.match(pattern, layer):
            return prefix.expand(part), layer[prefix.end() :]
    first, _, rest = layer.partition(".")
    return (first, rest) if first in components else (UNNAMED, layer)
