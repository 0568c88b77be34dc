"""`--lora [COMPONENT=]SOURCE[:SCALE]`."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from offload_disk.cli.failures import explained
from offload_disk.cli.options import check_name
from offload_disk.cli.sources import find
from offload_disk.errors import ArgumentError, OffloadError


@dataclass(frozen=True)
class Lora:
    source: str  # a file, a folder or a hub id
    scale: float
    component: str | None


def split_component(text: str) -> tuple[str | None, str]:
    """The two parts of `[COMPONENT=]FILE`. A file may have `=` in its name, as training runs like to give them."""
    match = re.fullmatch(r"([A-Za-z_]\w*)=(.+)", text)
    return (match[1], match[2]) if match and not Path(text).exists() else (None, text)


def parse_lora(text: str) -> Lora:
    source, colon, number = text.rpartition(":")
    scale = 1.0
    if not colon or Path(text).exists() or re.search(r"[/\\]", number):  # the colon of a drive or an address
        source = text
    else:
        try:
            scale = float(number.replace(",", "."))
        except ValueError:
            scale = math.nan
        if not math.isfinite(scale):
            raise ArgumentError(f"--lora {text}: the scale must be a number, as in style.safetensors:0.8.")
    component, source = split_component(source)
    return Lora(str(find(source, None, "--lora")), scale, component)


def check_loras(loras: Sequence[Lora], pipeline_class: Any, components: Collection[str]) -> None:
    if not loras:
        return
    if not hasattr(pipeline_class, "load_lora_weights"):
        raise ArgumentError(f"{pipeline_class.__name__} takes no --lora.")
    if find_spec("peft") is None:
        raise OffloadError("--lora needs peft. Install it with `pip install 'offload-disk[lora]'`.")
    adaptable = [name for name in pipeline_class._lora_loadable_modules if name in components]
    for lora in loras:
        if lora.component is not None:
            check_name(lora.component, adaptable, "--lora: no component that takes a LoRA is called")
        with explained(f"Cannot read the LoRA {lora.source}", ArgumentError):
            pipeline_class.lora_state_dict(**_location(lora))


def load_loras(pipe: Any, loras: Sequence[Lora]) -> None:
    scales: dict[str, dict[str, float]] = {}
    for number, lora in enumerate(loras, 1):
        name = f"lora{number}"
        # How diffusers sends a LoRA to a second denoiser. Loaders without one ignore it.
        target = {f"load_into_{lora.component}": True} if lora.component else {}
        with explained(f"The LoRA {lora.source} does not fit this model"):
            pipe.load_lora_weights(**_location(lora), adapter_name=name, **target)
        adapted = [component for component, names in pipe.get_list_adapters().items() if name in names]
        # diffusers only logs that a LoRA matched nothing.
        if not adapted or lora.component not in (None, *adapted):
            raise OffloadError(f"The LoRA {lora.source} has no weights for {lora.component or 'this model'}.")
        scales[name] = {component: lora.scale if lora.component in (None, component) else 0.0 for component in adapted}
    if scales:
        pipe.set_adapters(list(scales), list(scales.values()))


def _location(lora: Lora) -> dict[str, str]:
    path = Path(lora.source)
    if path.is_file():
        return {"pretrained_model_name_or_path_or_dict": str(path.parent), "weight_name": path.name}
    return {"pretrained_model_name_or_path_or_dict": lora.source}
