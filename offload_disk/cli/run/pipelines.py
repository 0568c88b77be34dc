"""Choose the pipeline's class, try its arguments on a copy without weights, and load it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from offload_disk.cli.failures import explained
from offload_disk.cli.options import check_name, usual_dtype
from offload_disk.cli.run.arguments import takes_image
from offload_disk.cli.run.loras import Lora, check_loras, load_loras, split_component
from offload_disk.cli.sources import (
    Checkpoint,
    bytes_by_dtype,
    component_class,
    denoisers,
    file_bytes_by_dtype,
    find,
    subfolder_of,
)
from offload_disk.errors import ArgumentError, OffloadError


@dataclass(frozen=True)
class Recipe:
    """Everything that decides the pipeline's weights."""

    checkpoint: Checkpoint
    pipeline_class: Any
    variant: str | None
    dtypes: dict[str, torch.dtype]  # by component, or "default"
    denoiser_files: dict[str, Path]  # by component
    loras: Sequence[Lora]

    def check(self) -> None:
        for component in self.dtypes.keys() - {"default"}:
            check_name(component, self.checkpoint.components, "--dtype: the pipeline has no component")
        if self.checkpoint.single_file is not None and self.variant is not None:
            raise ArgumentError("--variant chooses among the files of a folder, and this checkpoint is a single file.")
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
    if wanted not in known:
        check_name(wanted, [k for k in known if k[0] == wanted[:1].upper()], "This diffusers has no pipeline")
    chosen = getattr(diffusers, wanted)
    if not (isinstance(chosen, type) and issubclass(chosen, diffusers.DiffusionPipeline)):
        raise ArgumentError(f"{wanted} is no DiffusionPipeline. Call `enable_group_offload` on it from Python.")
    if name is None and has_image and not takes_image(chosen):
        from diffusers.pipelines.auto_pipeline import AUTO_IMAGE2IMAGE_PIPELINES_MAPPING as from_image
        from diffusers.pipelines.auto_pipeline import AUTO_TEXT2IMAGE_PIPELINES_MAPPING as from_text

        family = next((family for family, member in from_text.items() if member is chosen), None)
        return from_image.get(family, chosen)
    return chosen


def without_weights(recipe: Recipe, folder: Path) -> Any:
    """The pipeline with its models on the meta device, or None if it cannot be built so."""
    # This serves early errors only. Whatever goes wrong here, the real load either works or reports it.
    with suppress(Exception):
        models = {}
        for name in recipe.checkpoint.components:
            cls = component_class(recipe.checkpoint, name)
            if issubclass(cls, torch.nn.Module):
                where = subfolder_of(folder, name)
                with torch.device("meta"):
                    if hasattr(cls, "load_config"):
                        models[name] = cls.from_config(cls.load_config(where))
                    else:
                        models[name] = cls(cls.config_class.from_pretrained(where))
        return recipe.pipeline_class.from_pretrained(folder, **models)
    return None


class _Checked(Exception):
    """Ends a trial call once the pipeline has seen its arguments."""


def check_inputs(empty_pipe: Any, keywords: dict[str, Any]) -> None:
    """Have the pipeline refuse now what it would refuse after loading. Each passes `check_inputs` its own way."""
    check = getattr(empty_pipe, "check_inputs", None)
    if check is None:
        return

    def check_and_stop(*args: Any, **kwargs: Any) -> None:
        try:
            check(*args, **kwargs)
        except (ValueError, TypeError) as error:
            raise ArgumentError(f"{type(empty_pipe).__name__} refuses these arguments: {error}") from None
        raise _Checked

    empty_pipe.check_inputs = check_and_stop
    try:
        empty_pipe(**keywords)
    except ArgumentError:
        raise
    except Exception:  # `_Checked`, or the pipeline has used its empty models before it checked anything
        return


def load(recipe: Recipe, folder: Path) -> Any:
    checkpoint = recipe.checkpoint
    dtypes = {"default": _checkpoint_dtype(recipe, folder)} | recipe.dtypes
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
    load_loras(pipe, recipe.loras)
    return pipe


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
    for component in pipe.components.values():
        if isinstance(component, torch.nn.Module):
            component.eval()  # diffusers leaves a single file's T5 with its dropout on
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


def _checkpoint_dtype(recipe: Recipe, folder: Path) -> torch.dtype:
    checkpoint = recipe.checkpoint
    if checkpoint.single_file is None:
        nbytes = bytes_by_dtype(folder, recipe.variant, checkpoint.components.keys() - recipe.denoiser_files.keys())
    else:
        nbytes = file_bytes_by_dtype(checkpoint.single_file)
    for file in recipe.denoiser_files.values():
        nbytes += file_bytes_by_dtype(file)
    return usual_dtype(nbytes)
