"""Choose the pipeline's class, and load it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from offload_disk.cli.checkpoints import Checkpoint, component_class, denoisers, model_classes
from offload_disk.cli.failures import explained
from offload_disk.cli.headers import Files
from offload_disk.cli.options import check_dtypes, check_name
from offload_disk.cli.run.arguments import takes_image
from offload_disk.cli.run.fingerprints import fingerprint
from offload_disk.cli.run.loras import Lora, check_loras, load_loras, split_component
from offload_disk.cli.sources import find
from offload_disk.errors import ArgumentError, OffloadError
from offload_disk.integrations.pipelines import models_of


@dataclass(frozen=True)
class Recipe:
    """Everything that decides the pipeline's weights."""

    checkpoint: Checkpoint
    pipeline_class: Any
    variant: str | None
    dtypes: dict[str, torch.dtype]  # by component, or "default"
    denoiser_files: dict[str, Path]  # by component
    loras: Sequence[Lora]

    @property
    def expected(self) -> set[str]:
        """The components that the class takes."""
        return set(self.pipeline_class._get_signature_keys(self.pipeline_class)[0])

    def identity(self) -> list[Any]:
        """What differs between two recipes that make different pictures."""
        checkpoint = self.checkpoint
        sources = [fingerprint(checkpoint.configs), fingerprint(checkpoint.single_file), checkpoint.revision]
        denoiser_files = {component: fingerprint(file) for component, file in self.denoiser_files.items()}
        loras = [(fingerprint(lora.source), lora.scale, lora.component) for lora in self.loras]
        return [sources, self.pipeline_class.__name__, self.variant, self.dtypes, denoiser_files, loras]

    def check(self) -> None:
        check_dtypes(self.dtypes, model_classes(self.checkpoint))
        cls = self.pipeline_class
        missing = self.expected - self.checkpoint.index.keys() - set(cls._optional_components)
        if missing and not cls._load_connected_pipes:  # those come from the repositories that the model card names
            names = ", ".join(sorted(missing))
            raise ArgumentError(f"{cls.__name__} needs {names}, which {self.checkpoint.configs} does not have.")
        check_loras(self.loras, self.pipeline_class, self.checkpoint.components)


def find_denoiser_files(values: Sequence[str], checkpoint: Checkpoint) -> dict[str, Path]:
    files = {}
    for value in values:
        component, source = split_component(value)
        component = component or next(iter(denoisers(checkpoint)), "transformer")
        check_name(component, checkpoint.components, "--denoiser: the pipeline has no component")
        file = find(source, None, "--denoiser")
        if not (isinstance(file, Path) and file.is_file()):
            raise ArgumentError(f"--denoiser {source}: name one file. On the hub it is written OWNER/NAME/FILE.")
        if component in files:
            raise ArgumentError(f"--denoiser is given twice for {component}. Write COMPONENT=FILE.")
        files[component] = file
    return files


def choose_class(checkpoint: Checkpoint, name: str | None, has_image: bool) -> Any:
    import diffusers

    known = [name for name in dir(diffusers) if "Pipeline" in name]
    wanted = name or checkpoint.index["_class_name"]
    check_name(wanted, known, "This diffusers has no pipeline")
    chosen = getattr(diffusers, wanted)
    if not (isinstance(chosen, type) and issubclass(chosen, diffusers.DiffusionPipeline)):
        raise ArgumentError(f"{wanted} is no DiffusionPipeline. Call `enable_group_offload` on it from Python.")
    if name is None and has_image and not takes_image(chosen):
        from diffusers.pipelines.auto_pipeline import AUTO_IMAGE2IMAGE_PIPELINES_MAPPING as from_image
        from diffusers.pipelines.auto_pipeline import AUTO_TEXT2IMAGE_PIPELINES_MAPPING as from_text

        family = next((family for family, member in from_text.items() if member is chosen), None)
        return from_image.get(family, chosen)
    return chosen


def load(recipe: Recipe, found: Files) -> Any:
    checkpoint, folder = recipe.checkpoint, found.folder
    dtypes = {"default": found.usual_dtype(model_classes(checkpoint), recipe.variant)} | recipe.dtypes
    files = recipe.denoiser_files
    if checkpoint.single_file is not None:
        # diffusers loads a single file in one dtype, so a component that differs is loaded by itself.
        files = {name: checkpoint.single_file for name in dtypes if name != "default"} | files
    apart = {
        name: _load_component(checkpoint, name, file, folder, dtypes.get(name, dtypes["default"]))
        for name, file in files.items()
    }
    with explained(f"Cannot load {checkpoint.single_file or checkpoint.configs}"):
        if checkpoint.single_file is None:
            pipe = recipe.pipeline_class.from_pretrained(str(folder), variant=recipe.variant, dtype=dtypes, **apart)
        else:
            pipe = _load_single_file(recipe, folder, dtypes["default"], apart)
    _check_loaded(pipe)
    load_loras(pipe, recipe.loras)
    return pipe


def _check_loaded(pipe: Any) -> None:
    """diffusers only logs the weights that a file lacks, and leaves them on the meta device."""
    for name, model in models_of(pipe).items():
        for key, weight in model.named_parameters():
            if weight.is_meta:
                raise OffloadError(f"The file of {name} has no weight {key}. Check that it belongs to this model.")


def _load_single_file(recipe: Recipe, folder: Path, dtype: torch.dtype, apart: dict[str, Any]) -> Any:
    from diffusers.loaders.single_file_utils import SingleFileComponentError

    file = recipe.checkpoint.single_file
    hint = f"If it is a denoiser alone, use `run {recipe.checkpoint.configs} --denoiser {file}`."
    if not hasattr(recipe.pipeline_class, "from_single_file"):
        raise OffloadError(f"diffusers cannot load a {recipe.pipeline_class.__name__} from {file}. {hint}")
    try:
        pipe = recipe.pipeline_class.from_single_file(str(file), config=str(folder), dtype=dtype, **apart)
    except SingleFileComponentError as error:
        raise OffloadError(f"{file} is not a whole pipeline: {str(error).splitlines()[0]} {hint}") from None
    for model in models_of(pipe).values():
        model.eval()  # diffusers leaves a single file's T5 with its dropout on
    return pipe


def _load_component(checkpoint: Checkpoint, name: str, file: Path, folder: Path, dtype: torch.dtype) -> Any:
    from diffusers import GGUFQuantizationConfig

    cls = component_class(checkpoint, name)
    if not hasattr(cls, "from_single_file"):
        raise ArgumentError(f"diffusers cannot load {name}, a {cls.__name__}, by itself from {file}.")
    with explained(f"Cannot load {name} from {file}"):
        quantization = GGUFQuantizationConfig(compute_dtype=dtype) if file.suffix == ".gguf" else None
        subfolder = name if (folder / name).is_dir() else None
        return cls.from_single_file(
            str(file), config=str(folder), subfolder=subfolder, dtype=dtype, quantization_config=quantization
        )
