"""Keep the libraries' harmless notices off the screen, so that a real warning is seen, and add one that they lack."""

import logging
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from offload_disk.errors import OffloadWarning

if TYPE_CHECKING:
    import torch

NO_BF16 = (
    "This GPU has no bf16 kernels: bf16 is slow on it, and attention takes many times the memory.",
    "Use --dtype fp16, or --dtype fp32 for a model that overflows in fp16.",
)

# By logger. The command refuses what the reports of loading and of a failed block tell, in one line of its own.
_HARMLESS = {
    "bitsandbytes.backends.cpu.ops": "Failed to load CPU gemm",
    "torchao": "Failed to load|Skipping import of cpp extensions",
    "torch.utils._pytree": "is an Enum subclass",
    "diffusers.quantizers.torchao.torchao_quantizer": "Unable to import `torchao` Tensor objects",
    "diffusers.configuration_utils": "are not expected and will be ignored",
    "diffusers.guiders.guider_utils": "experimental feature",
    "diffusers.models.modeling_utils": "Some weights of|should be kept in float32",
    "diffusers.modular_pipelines.modular_pipeline": "experimental feature|Error in block",
    "diffusers.modular_pipelines.modular_pipeline_utils": "was not created using `ComponentSpec`",
    "diffusers.pipelines.pipeline_utils": "Expected types for|are not expected by",
    "diffusers.pipelines.pipeline_loading_utils": "You have passed a non-standard module",
    "transformers.modeling_utils": "LOAD REPORT|The new embeddings will be initialized",
    "transformers.utils.import_utils": "requires torchvision",
}
_LIBRARIES = r"(accelerate|bitsandbytes|diffusers|huggingface_hub|optimum|peft|torch|torchao|transformers)\b"


def quiet_notices() -> None:
    """For the rest of the process. Call it before the libraries are imported, which is when some of them speak."""
    for name in _HARMLESS:
        logging.getLogger(name).addFilter(_matters)
    for category in FutureWarning, DeprecationWarning:  # they are for those who call the libraries
        warnings.filterwarnings("ignore", category=category, module=_LIBRARIES)


@contextmanager
def without_loading_bars() -> Iterator[None]:
    """Loading takes a moment and would draw a bar for each component. Downloads and steps keep theirs."""
    from diffusers.utils import logging as diffusers_logging
    from transformers.utils import logging as transformers_logging

    was_shown = diffusers_logging.is_progress_bar_enabled()
    diffusers_logging.disable_progress_bar()
    hook = transformers_logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(hook)
        if was_shown:
            diffusers_logging.enable_progress_bar()


def lacks_bf16(device: "torch.device") -> bool:
    """NVIDIA's cards before the RTX 30 series only emulate it, and torch has no fused attention for it there."""
    import torch

    return (
        device.type == "cuda" and torch.version.cuda is not None and torch.cuda.get_device_capability(device) < (8, 0)
    )


def warn_of_missing_bf16(device: "torch.device", dtypes: Iterable["torch.dtype"]) -> None:
    import torch

    if torch.bfloat16 in dtypes and lacks_bf16(device):
        warnings.warn(" ".join(NO_BF16), OffloadWarning, stacklevel=1)


def _matters(record: logging.LogRecord) -> bool:
    return re.search(_HARMLESS[record.name], record.getMessage()) is None
