"""Account for every tensor of a file and every weight of a model, and refuse by name where they do not match."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from torch import Tensor, nn

from offload_disk.errors import OffloadError
from offload_disk.integrations.loading.single_files.recognition import DENOISER_PREFIX
from offload_disk.integrations.loading.single_files.tracing import SingleFile, Source, Traced, sources_of
from offload_disk.integrations.quantized.formats import round_up
from offload_disk.integrations.quantized.weight import QuantizedWeight

_NAMES_SHOWN = 5
COMPUTED = r"(^|\.)(position_ids|inv_freq|rope_freqs|num_batches_tracked|attn_mask|pos_encoder|pos_embed\.pe)(\.|$)"
"""What a model computes from its config, so that a file may have it or lack it."""
_TRAINING_STATE = r"^(first_stage_model\.|vae\.)?(model_ema|loss)\."
_TOKENIZERS = r"(^|\.)(spiece_model|tekken_model)$"
"""ComfyUI's files keep an encoder's tokenizer as a tensor."""
_HEADS = r"(^|\.)(logit_scale|text_projection|lm_head)(\.weight)?$|^output\.weight$"
"""An encoder's file may have heads that the pipeline's class lacks."""
_SAMPLING = r"^(v_pred|ztsnr|edm_mean|edm_std|edm_vpred\.sigma_m(in|ax))$"
"""The markers that `sampling.py` follows."""
_SCHEDULES = (
    r"^(betas|logvar|lvlb_weights|scale_factor|\w*alphas_cumprod(_prev)?|posterior_\w+)$"
    r"|(^|\.)model_sampling\.(log_)?sigmas$"
)
"""The tables of noise levels that the original trainer and ComfyUI compute from their settings, and save."""
_HARMLESS = re.compile("|".join([COMPUTED, _TRAINING_STATE, _TOKENIZERS, _HEADS, _SAMPLING, _SCHEDULES]))
_CONFIG_MARKERS = {"__index_timestep_zero__": "zero_cond_t"}
"""Markers of a model's variant, each with the setting that must be on in the config."""
_GGML_DIMENSIONS = 4


@dataclass(frozen=True)
class Match:
    """A file's tensors under a model's names."""

    file: SingleFile
    weights: dict[str, Tensor]  # traced; a tied weight is one object under each of its names
    missing: list[str]
    unused: list[str]
    misfits: list[str]  # each with its reason

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.unused) + len(self.misfits)

    def check(self, model: nn.Module) -> None:
        kinds = {"It lacks": self.missing, "Nothing uses its": self.unused, "It has": self.misfits}
        if self.faults:
            faults = " ".join(f"{kind} {listed(names)}." for kind, names in kinds.items() if names)
            raise OffloadError(
                f"{self.file} does not fit this {type(model).__name__}. {faults} "
                "Check that the file and the config belong to the same model."
            )


def match(model: nn.Module, file: SingleFile, converted: Mapping[str, Tensor], dropped: Collection[str] = ()) -> Match:
    """`converted` is what a key conversion made of the file, and `dropped` what that threw away on purpose."""
    expected = model.state_dict(keep_vars=True)
    lacking = (name for name in expected if name not in converted)
    respelled = {other: name for name in lacking for other in other_spellings(name) if other not in expected}
    converted = {respelled.get(name, name): tensor for name, tensor in converted.items()}
    by_identity = {id(expected[name]): tensor for name, tensor in converted.items() if name in expected}
    weights = {
        name: tensor
        for name, empty in expected.items()
        if (tensor := converted.get(name, by_identity.get(id(empty)))) is not None
    }
    used = {source.name for source in sources_of(weights)}
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    declared = [tensor for name, tensor in converted.items() if any(re.search(known, name) for known in ignored)]
    accounted = used | set(dropped) | {source.name for source in sources_of(declared)}
    # A whole checkpoint keeps each component under a prefix of its own. What has none is about the denoiser.
    prefix = common_prefix(used)
    own = (name for name in file.tensors if name.startswith(prefix) or (DENOISER_PREFIX in prefix and "." not in name))
    return Match(
        file,
        weights,
        missing=[name for name in expected if name not in weights and not re.search(COMPUTED, name)],
        unused=[name for name in own if name not in accounted and not _is_understood(name, model)],
        misfits=[f"{name} {why}" for name, each in weights.items() if (why := _misfit(file, each, expected[name]))],
    )


def other_spellings(name: str) -> list[str]:
    """Programs differ in whether a norm's parameter is `weight` or `scale`, and whether a bare one has a suffix."""
    stem = re.sub(r"\.(weight|scale)$", "", name)
    return [other for other in (stem, f"{stem}.weight", f"{stem}.scale") if other != name]


def listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def common_prefix(names: Iterable[str]) -> str:
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return "".join(f"{level[0]}." for level in takewhile(lambda level: len(set(level)) == 1, levels))


def _misfit(file: SingleFile, tensor: Tensor, empty: Tensor) -> str | None:
    if empty.is_floating_point() and not tensor.is_floating_point():
        return f"as {tensor.dtype}, in no known format"
    if file.is_gguf and _in_ggml(tensor.shape) == _in_ggml(empty.shape):
        return None
    whole = tensor.origin.tensor if isinstance(tensor, Traced) and isinstance(tensor.origin, Source) else None
    padded_to = whole.format.padded_to if isinstance(whole, QuantizedWeight) else 1
    if list(tensor.shape) != [round_up(size, padded_to) for size in empty.shape]:
        return f"as {list(tensor.shape)} instead of {list(empty.shape)}"
    return None


def _in_ggml(shape: Sequence[int]) -> tuple[int, ...]:
    """ggml's tools do not record leading ones, and merge the leading dimensions of a tensor that has too many."""
    shape = (1,) * _GGML_DIMENSIONS + tuple(shape)
    return math.prod(shape[: 1 - _GGML_DIMENSIONS]), *shape[1 - _GGML_DIMENSIONS :]


def _is_understood(name: str, model: nn.Module) -> bool:
    setting = _CONFIG_MARKERS.get(name.rpartition(".")[2])
    return bool(getattr(model.config, setting, False) if setting else _HARMLESS.search(name))
