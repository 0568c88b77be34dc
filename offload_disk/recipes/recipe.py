"""Everything that decides a pipeline, found from the user's choices without touching a weight."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from offload_disk.errors import ArgumentError, OffloadError
from offload_disk.recipes import replacements
from offload_disk.recipes.checkpoint import Checkpoint, find_checkpoint, find_class
from offload_disk.recipes.choices import Choices
from offload_disk.recipes.classes import pipeline_for
from offload_disk.recipes.conditioners import Embedding, find_embeddings, find_ip_adapters
from offload_disk.recipes.failures import check_name
from offload_disk.recipes.folders import LocalFolder
from offload_disk.recipes.interfaces import Interface
from offload_disk.recipes.loras import Lora, find_loras
from offload_disk.recipes.parts import CONFIG, Part, check_variants, described_class, is_denoiser, is_model
from offload_disk.recipes.sources import INDEXES, File

_COMPUTED_IN = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class Recipe:
    checkpoint: Checkpoint
    interface: Interface | None  # only a plan can do without, for a lone model or a class that diffusers lacks
    parts: Sequence[Part]  # several of one name act together, as ControlNets do
    dtypes: Mapping[str, torch.dtype]  # those that were asked for, by component or "default"
    fp8: bool
    left_out: Sequence[str]  # components
    upsampler: Part | None = None  # of latents, between two stages. It is no component of the pipeline.
    loras: Sequence[Lora] = field(default_factory=list)
    ip_adapters: Sequence[File] = field(default_factory=list)
    embeddings: Sequence[Embedding] = field(default_factory=list)

    @property
    def pipeline(self) -> Interface:
        assert self.interface is not None
        return self.interface

    @property
    def models(self) -> list[Part]:
        return [part for part in self.parts if part.is_model]

    @property
    def denoisers(self) -> list[Part]:
        if not self.checkpoint.index:
            return [part for part in self.parts if "_class_name" in part.config]
        return [part for part in self.models if part.is_denoiser]

    def dtype_of(self, name: str) -> torch.dtype:
        return self.dtypes.get(name) or self.dtypes.get("default") or self._usual_dtype

    def is_in_whole_file(self, part: Part) -> bool:
        """Whether the part comes out of a single file that holds the whole pipeline."""
        return part.is_own and part.file is not None and part.file == self.checkpoint.single_file

    def for_arguments(self, choices: Choices) -> "Recipe":
        """The same models in the pipeline that `choices.arguments` select. This reads no file."""
        given = {part.name: part.cls for part in self.parts if not part.is_own}
        interface = pipeline_for(self.checkpoint, choices, given)
        # A modular pipeline has only the components that the arguments of its loading have needed.
        saved = interface.components.keys() & self.checkpoint.components.keys() if interface.is_modular else set()
        if missing := saved - {*self.left_out, *(part.name for part in self.parts)}:
            raise ArgumentError(f"These inputs need {', '.join(sorted(missing))}. Give them when the model is loaded.")
        if unused := [part.name for part in self.denoisers if part.name not in interface.components]:
            raise ArgumentError(f"These inputs need {interface}, which would not use the {unused[0]}.")
        return replace(self, interface=interface)

    def identity(self) -> list[Any]:
        """What differs between two recipes that make different pictures."""
        settings = {name: value for name, value in self.checkpoint.settings.items() if name[0] != "_"}
        return [
            [str(self.interface), settings, self.dtypes, self.fp8],
            [part.identity() for part in filter(None, (*self.parts, self.upsampler))],
            [(lora.identity(), lora.component) for lora in self.loras],
            [file.identity() for file in self.ip_adapters],
            [(embedding.file.identity(), embedding.token) for embedding in self.embeddings],
        ]

    @cached_property
    def _usual_dtype(self) -> torch.dtype:
        """The pipeline's own dtype. Of the models that the user puts in, only a denoiser has a say in it."""
        for part in self.denoisers:
            if part.file and part.file.name.endswith(".gguf"):  # which does not tell what it was made from
                with suppress(OffloadError):  # the replaced weights need not be whole
                    return _commonest_dtype(self._replaced_by(part)) or torch.bfloat16
                return torch.bfloat16
        deciding = [part for part in self.models if part.is_own or part.is_denoiser]
        return _commonest_dtype(deciding or self.models) or torch.float32

    def _replaced_by(self, part: Part) -> list[Part]:
        """The checkpoint's own model of that name. The hub is not asked about weights that no run will read."""
        folder = self.checkpoint.folder
        is_local = isinstance(folder, LocalFolder) and part.name in self.checkpoint.components
        return [replace(part, folder=folder.below(part.name), file=None)] if is_local else []


def _commonest_dtype(parts: Sequence[Part]) -> torch.dtype | None:
    """The dtype to compute in that converts the fewest bytes. Weights of eight bits or less count as bf16."""
    totals = Counter(dict.fromkeys(_COMPUTED_IN.values(), 0))
    for part in {part.file or (part.folder, tuple(part.weight_files)): part for part in parts}.values():
        for entry in part.stored.values():
            is_narrow = entry.dtype.startswith("F8") or (part.file is not None and entry.dtype in ("U8", "I8"))
            if dtype := torch.bfloat16 if is_narrow else _COMPUTED_IN.get(entry.dtype):
                totals[dtype] += entry.length
    return totals.most_common(1)[0][0] if totals.total() else None


def resolve(choices: Choices, for_plan: bool = False, *, whole: bool = False) -> Recipe:
    """A plan downloads no weights, and needs only the models unless it asks for the `whole` pipeline."""
    config = next((source for name, source in reversed(choices.configs) if name is None), None)
    checkpoint = find_checkpoint(choices.model, config, choices.revision, may_download=not for_plan)
    if not checkpoint.index and not for_plan:
        raise ArgumentError(f"{checkpoint} has no {INDEXES[0]}. Name the folder of a whole diffusers pipeline.")
    given = replacements.find_all(choices, checkpoint, may_download=not for_plan)
    upsampler = replacements.find_upsampler(given, checkpoint, choices.variant) if choices.upscales else None
    given = [each for each in given if upsampler is None or each.name != upsampler.name]
    interface = None
    if not for_plan or choices.pipeline or find_class("diffusers", checkpoint.index.get("_class_name", "")):
        classes = {each.name: each.described_class() for each in given}
        interface = pipeline_for(checkpoint, choices, classes)
    elif given or choices.loras or choices.ip_adapters:
        raise ArgumentError(f"{checkpoint} is no pipeline of diffusers, so nothing can be added to it.")

    for name in choices.left_out:
        check_name(name, checkpoint.components, "--component: the pipeline has no component")
    replaced = {*choices.left_out, *(each.name for each in given)}
    parts = _own_parts(checkpoint, interface, replaced, choices.variant, for_plan and not whole)
    dtypes = {name: getattr(torch, dtype) for name, dtype in choices.dtypes.items()}
    recipe = Recipe(checkpoint, interface, parts, dtypes, choices.fp8, choices.left_out, upsampler)
    if interface is not None:
        recipe = _with_additions(recipe, choices, given)
    _check(recipe, choices.variant, for_plan)
    return recipe


def _own_parts(
    checkpoint: Checkpoint, interface: Interface | None, replaced: set[str], variant: str | None, models_only: bool
) -> list[Part]:
    if not checkpoint.index:
        return [_lone_model(checkpoint, variant)]
    parts = []
    for name, listed in checkpoint.components.items():
        if name in replaced or (interface is not None and name not in interface.components):
            continue
        cls = find_class(listed.library, listed.class_name)
        # diffusers finds the processors of older pipelines under their new names.
        if cls is None and CONFIG in checkpoint.folder.below(name).names:
            raise OffloadError(f"Cannot find the class of {name}, {listed.class_name}. It may need a newer diffusers.")
        if models_only and not is_model(cls):
            continue
        place = checkpoint.place_of(name)
        if isinstance(place, File):
            parts.append(replacements.in_file(name, cls, place, None))
        else:
            parts.append(Part(name, cls, place, variant=variant or listed.elsewhere.get("variant")))
    return _in_single_file(parts, checkpoint.single_file, interface) if checkpoint.single_file else parts


def _lone_model(checkpoint: Checkpoint, variant: str | None) -> Part:
    if CONFIG not in checkpoint.folder.names:
        raise ArgumentError(f"{checkpoint} has no {INDEXES[0]} and no {CONFIG}. Name a pipeline or one of its models.")
    if not is_model(cls := described_class(checkpoint.folder, ())):
        raise OffloadError(f"Cannot tell which model {checkpoint}/{CONFIG} describes.")
    return Part("model", cls, checkpoint.folder, variant=variant)


def _in_single_file(parts: list[Part], file: File, interface: Interface | None) -> list[Part]:
    """For a class that diffusers cannot load from one file, the file can only be the denoiser."""
    if interface is None or hasattr(interface.cls, "from_single_file"):
        # diffusers leaves the safety checker out of a single file's pipeline.
        return [replace(p, file=file) if p.is_model else p for p in parts if p.name != "safety_checker"]
    first = min(filter(is_denoiser, (part.name for part in parts)), default=None)
    if first is None:
        raise ArgumentError(f"diffusers cannot load a {interface} from {file}.")
    return [replace(part, file=file, is_own=False) if part.name == first else part for part in parts]


def _with_additions(recipe: Recipe, choices: Choices, given: Sequence[replacements.Given]) -> Recipe:
    interface = recipe.pipeline
    parts = [*recipe.parts, *replacements.as_parts(given, recipe.checkpoint, interface, choices.variant)]
    ip_adapters = find_ip_adapters(choices.ip_adapters, interface)
    if ip_adapters and all(part.name != "image_encoder" for part in parts):
        parts.append(replacements.image_encoder_beside(ip_adapters[0], interface))
    return replace(
        recipe,
        parts=parts,
        loras=find_loras(choices.loras, interface, [part.name for part in parts]),
        ip_adapters=ip_adapters,
        embeddings=find_embeddings(choices.embeddings, interface),
    )


def _check(recipe: Recipe, variant: str | None, for_plan: bool) -> None:
    if not for_plan:
        interface, present = recipe.pipeline, {part.name for part in recipe.parts}
        if missing := interface.components.keys() - {*interface.optional, *recipe.checkpoint.index, *present}:
            names = ", ".join(sorted(missing))
            raise ArgumentError(f"{interface} needs {names}, which {recipe.checkpoint} does not have. See --component.")
    for name in recipe.dtypes:
        check_name(name, {"default", *(part.name for part in recipe.models)}, "--dtype: the pipeline has no model")
    check_variants(recipe.parts, variant)
    if recipe.fp8 and not recipe.denoisers:
        raise ArgumentError("--fp8 is for a transformer or a UNet, and this pipeline has neither.")
    if recipe.fp8 and any(part.file and part.file.name.endswith(".gguf") for part in recipe.denoisers):
        raise ArgumentError("A GGUF denoiser is quantized already. Leave out --fp8.")
