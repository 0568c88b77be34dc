"""`--lora`: find each file, load it, and scale it."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from offload_disk.adapters import scales_of, set_scales
from offload_disk.adapters.files import USUAL_STEMS, AdapterFile, choose_file, config_beside, read_adapter
from offload_disk.adapters.loading import apply_adapter, denoisers_among, require_peft
from offload_disk.errors import ArgumentError, OffloadWarning
from offload_disk.recipes.choices import Named
from offload_disk.recipes.failures import check_name
from offload_disk.recipes.interfaces import Interface
from offload_disk.recipes.sources import File, find


@dataclass(frozen=True)
class Lora:
    file: File
    component: str | None

    def read(self) -> AdapterFile:
        return read_adapter(self.file.folder.fetch(self._names) / self.file.name, str(self.file))

    def identity(self) -> str:
        return self.file.folder.identity(self._names)

    @property
    def _names(self) -> list[str]:
        """peft keeps the alpha in a file of its own."""
        config = config_beside(self.file.name)
        return [self.file.name, config] if config and config in self.file.folder.names else [self.file.name]


def find_loras(named: Sequence[Named], interface: Interface, components: Collection[str]) -> list[Lora]:
    """Reads each file once, so that a damaged one is refused before the model is downloaded."""
    if not named:
        return []
    if not hasattr(interface.cls, "load_lora_weights"):
        raise ArgumentError(f"{interface} takes no --lora.")
    require_peft()
    usual = {*interface.cls._lora_loadable_modules, *denoisers_among(components)}
    adaptable = [name for name in components if name in usual or name.startswith("text_encoder")]
    loras = []
    for component, source in named:
        if component is not None:
            check_name(component, adaptable, "--lora: no component that takes a LoRA is called")
        loras.append(Lora(_find_file(source, "--lora", USUAL_STEMS), component))
        loras[-1].read()
    return loras


def find_adapter(source: str, flag: str, usual_stem: str) -> File:
    """The file of an adapter that diffusers loads."""
    file = _find_file(source, flag, [usual_stem])
    if file.name.endswith(".sft"):
        raise ArgumentError(f"{flag} {source}: diffusers takes this for a pickle. Rename it to .safetensors.")
    return file


def load_loras(pipe: Any, loras: Sequence[Lora]) -> None:
    """A LoRA that names no expert goes to those that no other LoRA names, or to all if each is named."""
    if not loras:
        return
    experts = denoisers_among([name for name, model in pipe.components.items() if model is not None])
    named = [name for name in experts if any(lora.component == name for lora in loras)]
    for number, lora in enumerate(loras, 1):
        spared = named if lora.component is None and len(named) < len(experts) else ()
        adapted = apply_adapter(pipe, lora.read(), adapter_name(number), 1.0, lora.component, spared)
        if lora.component is None and len(experts) > 1 and (chosen := [name for name in experts if name in adapted]):
            message = f"The LoRA {lora.file} is applied to {' and '.join(chosen)}. To choose, write --lora NAME=FILE."
            warnings.warn(message, OffloadWarning, stacklevel=1)


def scale_loras(pipe: Any, loras: Sequence[Lora], scales: Sequence[float]) -> None:
    if loras:
        others = scales_of(pipe)  # an IP-Adapter may have brought a LoRA
        set_scales(pipe, others | {adapter_name(number): scale for number, scale in enumerate(scales, 1)})


def adapter_name(number: int) -> str:
    """Of the first, second, ... `--lora`."""
    return f"lora{number}"


def _find_file(source: str, flag: str, usual_stems: Collection[str]) -> File:
    found = find(source, flag)
    return found if isinstance(found, File) else File(found, choose_file(found.names, f"{flag} {source}", usual_stems))
