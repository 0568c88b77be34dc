"""Adapter files as each trainer writes them, and the models that have them merged by hand.

An adapter for the original checkpoint is merged into that checkpoint, and diffusers' own conversion of single files
then makes the expected model. So neither the expected names nor the order of fused rows come from the code under test.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from unittest import mock

import torch
from diffusers.loaders import single_file_model

from offload_disk.adapters.originals import original_names

RANK, ALPHA = 3, 2.0


def _noise(*shape):
    return torch.randn(shape)


def _spread(weight):
    """A difference of about this size shows in the output, and leaves it finite."""
    return 0.3 / math.sqrt(weight[0].numel())


def lora(weight, factor):
    ones = [1] * (weight.dim() - 2)
    down, up = _noise(RANK, *weight.shape[1:]) * _spread(weight), _noise(len(weight), RANK, *ones)
    return {"down": down, "up": up}, weight + factor * (up.flatten(1) @ down.flatten(1)).view_as(weight)


def tucker_locon(weight, factor):
    if weight.dim() != 4:
        return lora(weight, factor)
    down, up = _noise(RANK, weight.shape[1], 1, 1) * _spread(weight), _noise(len(weight), RANK, 1, 1)
    mid = _noise(RANK, RANK, *weight.shape[2:])
    delta = torch.einsum("oi,ijhw,jc->ochw", up.flatten(1), mid, down.flatten(1))
    return {"down": down, "up": up, "lora_mid.weight": mid}, weight + factor * delta


def _decomposed(make, axis):
    def decomposed(weight, factor):
        tensors, merged = make(weight, factor)
        others = [dim for dim in range(weight.dim()) if dim != axis]
        lengths = torch.linalg.vector_norm(merged, dim=others, keepdim=True)
        wanted = lengths * (0.7 + 0.6 * torch.rand(lengths.shape))
        return tensors | {"magnitude": wanted}, merged * wanted / lengths

    return decomposed


def loha(weight, factor):
    shapes = {"a": (len(weight), RANK), "b": (RANK, weight[0].numel())}
    tensors = {f"hada_w{n}_{side}": _noise(*shape) for n in "12" for side, shape in shapes.items()}
    tensors["hada_w1_a"] *= _spread(weight) / 2
    first, second = (tensors[f"hada_w{n}_a"] @ tensors[f"hada_w{n}_b"] for n in "12")
    return tensors, weight + factor * (first * second).view_as(weight)


def tucker_loha(weight, factor):
    if weight.dim() == 2:
        return loha(weight, factor)
    tensors, halves = {}, []
    for n in "12":
        core, a, b = _noise(RANK, RANK, *weight.shape[2:]), _noise(RANK, len(weight)), _noise(RANK, weight.shape[1])
        core *= math.sqrt(_spread(weight)) / RANK
        tensors |= {f"hada_t{n}": core, f"hada_w{n}_a": a, f"hada_w{n}_b": b}
        halves.append(torch.einsum("ij...,ip,jr->pr...", core, a, b))
    return tensors, weight + factor * halves[0] * halves[1]


def _kron(outer, inner, weight):
    return torch.kron(outer.view(*outer.shape, *[1] * (weight.dim() - 2)), inner.contiguous())


def lokr(weight, factor):
    """With two whole matrices, LyCORIS ignores the alpha. Its factor of 4 does not divide a fused weight's thirds."""
    outer = _noise(*(math.gcd(size, 4) for size in weight.shape[:2]))
    inner = _noise(len(weight) // len(outer), weight.shape[1] // outer.shape[1], *weight.shape[2:]) * _spread(weight)
    return {"lokr_w1": outer, "lokr_w2": inner}, weight + _kron(outer, inner, weight)


def factored_lokr(weight, factor):
    rows, columns = (math.gcd(size, 4) for size in weight.shape[:2])
    tensors = {"lokr_w1_a": _noise(rows, RANK), "lokr_w1_b": _noise(RANK, columns) * _spread(weight) / 2}
    tensors |= {"lokr_w2_a": _noise(len(weight) // rows, RANK), "lokr_w2_b": _noise(RANK, weight[0].numel() // columns)}
    outer, inner = (tensors[f"lokr_w{n}_a"] @ tensors[f"lokr_w{n}_b"] for n in "12")
    return tensors, weight + factor * _kron(outer, inner.view(len(inner), -1, *weight.shape[2:]), weight)


def diff(weight, factor):
    values = _noise(*weight.shape) * (_spread(weight) if weight.dim() > 1 else 0.05)
    return {"diff": values}, weight + values


KINDS = {
    "lora": lora,
    "tucker-locon": tucker_locon,
    "dora": _decomposed(lora, 0),
    "dora-of-columns": _decomposed(lora, 1),
    "loha": loha,
    "tucker-loha": tucker_loha,
    "lokr": lokr,
    "factored-lokr": factored_lokr,
    "decomposed-lokr": _decomposed(factored_lokr, 0),
    "diff": diff,
}
_KOHYA = {"down": "lora_down.weight", "up": "lora_up.weight", "magnitude": "dora_scale"}
_PEFT = {"down": "lora_A.weight", "up": "lora_B.weight", "magnitude": "lora_magnitude_vector"}


@dataclass(frozen=True)
class Trainer:
    prefix: str  # of the denoiser's keys, where {} is its component
    roles: dict[str, str]
    kinds: tuple[str, ...] = tuple(KINDS)
    original: bool = True  # whether it has the original checkpoint's names, or diffusers'
    alpha: bool = True
    encoders: dict[str, str] = field(default_factory=dict)  # the prefix of each, by its class or else its component

    def key(self, prefix, layer, role):
        return f"{prefix}{layer.replace('.', '_') if prefix.endswith('_') else layer}.{self.roles.get(role, role)}"


_NUMBERED = {"text_encoder": "lora_te1_", "text_encoder_2": "lora_te2_"}
_BY_COMPONENT = {name: f"{name}." for name in _NUMBERED}
_BY_KIND = {
    "CLIPTextModel": "text_encoders.clip_l.transformer.",
    "CLIPTextModelWithProjection": "text_encoders.clip_g.transformer.",
    "T5EncoderModel": "text_encoders.t5xxl.transformer.",
    "UMT5EncoderModel": "text_encoders.umt5xxl.transformer.",
    "Qwen3Model": "text_encoders.qwen3_4b.transformer.model.",
}
TRAINERS = {
    "diffusers": Trainer("{}.", _PEFT, ("lora", "dora"), original=False, alpha=False, encoders=_BY_COMPONENT),
    "peft": Trainer("base_model.model.", _PEFT, ("lora", "dora", "loha", "lokr"), original=False, alpha=False),
    "kohya": Trainer("lora_unet_", _KOHYA, encoders=_NUMBERED | {"T5EncoderModel": "lora_te3_"}),
    "musubi": Trainer("lora_unet_", _KOHYA, ("lora", "loha", "lokr")),
    "onetrainer": Trainer("lora_{}_", _KOHYA, ("lora", "dora", "dora-of-columns", "loha"), False, encoders=_NUMBERED),
    "simpletuner": Trainer("lycoris_", _KOHYA, ("lokr", "factored-lokr"), original=False),
    "ai-toolkit": Trainer(
        "diffusion_model.", _PEFT | {"magnitude": "magnitude"}, ("lora", "dora", "lokr"), alpha=False
    ),
    "comfyui": Trainer("diffusion_model.", _KOHYA, encoders=_BY_KIND),
    "lightx2v": Trainer("diffusion_model.", _KOHYA, ("lora",), alpha=False),
}


def original_checkpoint(model):
    """Some weights for the original's keys. `load_original` fails if a key or a shape is not the original's."""
    rename, pieces = original_names(model), defaultdict(list)
    for name, weight in model.state_dict().items():
        name = rename(name).replace("pos_embed.pos_embed", "pos_embed")  # SD3's is a buffer, which nothing adapts
        pieces[name.replace("_norm.weight", "_norm.scale") if _is_flux(model) else name].append(weight)
    return {name: torch.cat(each) for name, each in pieces.items()}


def load_original(model, checkpoint):
    convert = single_file_model.SINGLE_FILE_LOADABLE_CLASSES[type(model).__name__]["checkpoint_mapping_fn"]
    split, prefix = torch.split, "model.diffusion_model." * type(model).__name__.startswith("UNet")

    def split_in_proportion(tensor, sizes, dim=0):  # FLUX's converter knows only the real model's width
        return split(tensor, [size * len(tensor) // sum(sizes) for size in sizes], dim)

    with mock.patch.object(torch, "split", split_in_proportion):
        given = {prefix + name: weight.clone() for name, weight in checkpoint.items()}
        model.load_state_dict(convert(checkpoint=given, config=model.config))


def _is_flux(model):
    return type(model).__name__.startswith("Flux")


@torch.no_grad()
def train(model, merged, trainer, kind, prefix, scale=1.0, seed=0):
    """An adapter for every layer of `model`. Its twin `merged` gets it at this scale."""
    is_original = trainer.original and type(model).__module__.startswith("diffusers.")
    weights = original_checkpoint(model) if is_original else dict(model.state_dict())
    if is_original:
        load_original(model, weights)
    tables = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Embedding)}
    has_differences, file = kind == "diff" or trainer is TRAINERS["lightx2v"], {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        for name, weight in list(weights.items()):
            layer, _, parameter = name.rpartition(".")
            if layer in tables or name.endswith("pos_embed") or layer.startswith(("model.visual", "lm_head")):
                continue
            layer = f"text_model.{layer}" if type(model).__name__ == "CLIPTextModel" else layer  # as files have it
            if parameter == "weight" and weight.dim() > 1:
                tensors, new = KINDS[kind](weight, ALPHA / RANK if trainer.alpha else 1.0)
                tensors |= {"alpha": torch.tensor(ALPHA)} if trainer.alpha and kind != "diff" else {}
            elif has_differences:
                tensors, new = diff(weight, 1.0)
                role = {"bias": "diff_b", "modulation": "diff_m"}.get(parameter, "diff")
                layer = layer if parameter in ("weight", "scale", "bias", "modulation") else name
                tensors = {role: tensors["diff"]}
            else:
                continue
            if "magnitude" in tensors and trainer.roles["magnitude"] != "dora_scale":
                tensors["magnitude"] = tensors["magnitude"].flatten()
            file |= {trainer.key(prefix, layer, role): tensor.contiguous() for role, tensor in tensors.items()}
            weights[name] = torch.lerp(weight, new, scale)
    load_original(merged, weights) if is_original else merged.load_state_dict(weights)
    return file


def train_pipeline(pipe, merged, trainer, kind, scale=1.0):
    """One file for the denoiser and the text encoders. Each expert gets the same adapter."""
    trainer, file = TRAINERS[trainer], {}
    for name, model in pipe.components.items():
        if name in ("unet", "transformer", "transformer_2"):
            prefix = trainer.prefix.format(name.removesuffix("_2"))
        else:
            prefix = trainer.encoders.get(type(model).__name__, trainer.encoders.get(name))
        if prefix and model is not None:
            file |= train(model, getattr(merged, name), trainer, kind, prefix, scale)
    return file
