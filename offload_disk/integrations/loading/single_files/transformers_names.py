"""Match a file with a model of transformers, which has no loader for single files."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from offload_disk.errors import OffloadError
from offload_disk.integrations.internals import internals_of
from offload_disk.integrations.loading.single_files.absent import remove_absent_parts, text_model
from offload_disk.integrations.loading.single_files.matching import Match, match
from offload_disk.integrations.loading.single_files.tracing import SingleFile, sources_of

_LONGEST_PREFIX = 3  # as in "text_encoders.t5xxl.transformer."
_GGUF_ARCHITECTURES = {
    **dict.fromkeys(["t5", "t5encoder", "qwen2", "qwen2vl", "qwen3", "qwen3vl"]),
    "llama": "llama",
    "mistral3": "llama",
    "gemma2": "gemma2",
    "gemma3": "gemma3",
}
"""llama.cpp changes the values of some architectures. Each known one, and transformers' processor that undoes that."""
_WANS_T5 = {
    r"^token_embedding": "shared",
    r"^norm\.": "encoder.final_layer_norm.",
    r"^blocks": "encoder.block",
    r"\.attn\.": ".layer.0.SelfAttention.",
    r"\.pos_embedding\.embedding": ".layer.0.SelfAttention.relative_attention_bias",
    r"\.norm1": ".layer.0.layer_norm",
    r"\.norm2": ".layer.1.layer_norm",
    r"\.ffn\.gate\.0": ".layer.1.DenseReluDense.wi_0",
    r"\.ffn\.fc1": ".layer.1.DenseReluDense.wi_1",
    r"\.ffn\.fc2": ".layer.1.DenseReluDense.wo",
}
_MAKERS_NAMES = {"blocks.0.pos_embedding.embedding.weight": _WANS_T5}
"""Encoders that a model's makers wrote anew: a name that tells their files, and how their names become ours."""


def match_transformers(model: Any, file: SingleFile) -> Match:
    """Also takes the parts out of `model` that the file may lack and does."""
    tensors = _from_makers_names(file.traced())
    converted = _renamed(model, _from_llama_cpp(model, file, tensors) if file.is_gguf else tensors)
    of_no_use = remove_absent_parts(model, file, converted)
    return match(model, file, converted, dropped=[source.name for source in sources_of(of_no_use)])


def match_converted(model: Any, file: SingleFile, converted: Mapping[str, Tensor]) -> Match:
    """For an encoder that diffusers has picked out of a whole checkpoint."""
    with internals_of("diffusers"):
        from diffusers.loaders.single_file_utils import SD_2_TEXT_ENCODER_KEYS_TO_IGNORE

    model.tie_weights()
    return match(model, file, converted, dropped=SD_2_TEXT_ENCODER_KEYS_TO_IGNORE)


def _from_makers_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    for sign, renamings in _MAKERS_NAMES.items():
        for pattern, replacement in renamings.items() if sign in tensors else ():
            tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def _renamed(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    with internals_of("transformers"):
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming, rename_source_key

    expected = model.state_dict()
    renamings = [step for step in get_model_conversion_mapping(model) if isinstance(step, WeightRenaming)]
    converted, others = {}, {}
    for name, tensor in tensors.items():
        renamed = rename_source_key(name, renamings, [], model.base_model_prefix, expected)[0]
        if name in expected or renamed in expected:
            converted[name if name in expected else renamed] = tensor
        else:
            others[name] = tensor
    # Other programs nest the same parts differently. A name counts if it fits exactly one place that is still free.
    roots = [f"{path}." if path else "" for path, part in model.named_modules() if hasattr(part, "base_model_prefix")]
    free = {name: empty.shape for name, empty in expected.items() if name not in converted}
    for name, tensor in others.items():
        by_ending = ({root + end for root in roots if root + end in free} for end in _endings(name))
        places = next(filter(None, by_ending), set[str]())
        fitting = {place for place in places if free[place] == tensor.shape} or places
        unique = len(fitting) == 1 and fitting.isdisjoint(converted)
        converted[fitting.pop() if unique else name] = tensor
    return converted


def _endings(name: str) -> Iterator[str]:
    """The longest first."""
    return (name.split(".", dropped)[-1] for dropped in range(min(_LONGEST_PREFIX, name.count(".")) + 1))


def _from_llama_cpp(model: Any, file: SingleFile, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    import gguf

    with internals_of("transformers"):
        from transformers.modeling_gguf_pytorch_utils import TENSOR_PROCESSORS, TensorProcessor

    if "token_embd.weight" not in tensors:  # some converters keep the original names, and the values
        return tensors
    architecture = str(file.stored.metadata.get("general.architecture"))
    if architecture not in _GGUF_ARCHITECTURES:
        known = ", ".join(sorted(_GGUF_ARCHITECTURES))
        raise OffloadError(
            f"{file} has the architecture {architecture}, and the known ones for an encoder are {known}."
        )
    config = model.config.get_text_config()
    (kind,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    their_names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    (path,) = (path for path, part in model.named_modules() if part is text_model(model))
    ours = {"output.weight": "lm_head.weight"}
    for name in text_model(model).state_dict():
        spellings = (their_names.get_name(prefix + name, (".weight", ".bias")) for prefix in ("model.", ""))
        if theirs := next(filter(None, spellings), None):
            ours.setdefault(theirs, f"{path}.{name}".lstrip("."))
    processor = TENSOR_PROCESSORS.get(_GGUF_ARCHITECTURES[architecture], TensorProcessor)(config.to_dict())
    table, stored = model.get_input_embeddings().weight, tensors["token_embd.weight"]
    if len(stored) < len(table):  # llama.cpp cuts off the rows that no token has
        table.data = table.data[: len(stored)]
    try:
        return {ours.get(name, name): processor.process(tensor, name).weights for name, tensor in tensors.items()}
    except RuntimeError as error:
        raise OffloadError(
            f"{file} does not fit the attention heads of this {type(model).__name__}: {error}"
        ) from error
