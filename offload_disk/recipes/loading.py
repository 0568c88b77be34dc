"""Load a recipe's models one by one, and put them together as its pipeline."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from offload_disk.errors import OffloadError
from offload_disk.integrations.loading import casts_left_out, load_component, scheduler_for_file
from offload_disk.integrations.pipelines import models_of
from offload_disk.recipes.checkpoint import find_class
from offload_disk.recipes.completeness import check_loaded, check_tensors, check_tokenizers
from offload_disk.recipes.conditioners import load_embeddings, load_ip_adapters
from offload_disk.recipes.failures import explained
from offload_disk.recipes.interfaces import empty_modular, put
from offload_disk.recipes.loras import load_loras
from offload_disk.recipes.parts import Part
from offload_disk.recipes.recipe import Recipe
from offload_disk.recipes.replacements import combining_class
from offload_disk.recipes.sources import INDEXES


def download(recipe: Recipe) -> None:
    """Get every file that `load` reads, and refuse the damaged ones."""
    for part in filter(None, (*recipe.models, recipe.upsampler)):
        part.fetch_weights()


def load(recipe: Recipe, offload_early: Callable[[Any], object] | None = None) -> Any:
    """Call it inside `low_memory_loading`.

    A model that `casts_late` goes to `offload_early` before its weights become bf16, so that loading writes no
    conversion of them. Compression then converts them on its way.
    """
    whole = [part for part in recipe.models if recipe.is_in_whole_file(part)]
    # diffusers loads a single file in one dtype, so a component that differs is loaded by itself.
    apart = [part for part in recipe.models if part not in whole or part.name in recipe.dtypes]

    def load_model(part: Part) -> Any:
        if offload_early is not None and casts_late(recipe, part):
            return _load_and_cast(part, offload_early)
        return _load_model(part, recipe.dtype_of(part.name))

    models = by_component(recipe, [(part.name, load_model(part)) for part in apart])
    pipe = assemble(recipe, models)
    check_loaded(pipe)
    load_ip_adapters(pipe, recipe.ip_adapters)
    load_loras(pipe, recipe.loras)
    load_embeddings(pipe, recipe.embeddings)
    return pipe


def load_upsampling(recipe: Recipe, vae: Any) -> Any:
    """The pipeline around the recipe's latent upsampler, or None. Call it inside `low_memory_loading`."""
    if (part := recipe.upsampler) is None:
        return None
    cls = find_class("diffusers", part.cls.__name__.replace("UpsamplerModel", "UpsamplePipeline"))
    return cls(vae, _load_model(part, recipe.dtype_of(part.name)))


def casts_late(recipe: Recipe, part: Part) -> bool:
    """diffusers' loaders of adapters take a `state_dict`, which is cheap only while no cast is pending."""
    is_plain = part.file is None and _reports_its_tensors(part.cls) and not part.config.get("quantization_config")
    has_adapters = recipe.ip_adapters or recipe.embeddings
    return is_plain and not has_adapters and recipe.dtype_of(part.name) is torch.bfloat16


def by_component(recipe: Recipe, models: list[tuple[str, Any]]) -> dict[str, Any]:
    named = defaultdict(list)
    for name, model in models:
        named[name].append(model)
    return {
        name: each[0] if len(each) == 1 else combining_class(recipe.pipeline, name)(each)
        for name, each in named.items()
    }


def assemble(recipe: Recipe, models: Mapping[str, Any]) -> Any:
    """The pipeline around these models, which may be empty. Those that are left out come from a whole single file."""
    interface, checkpoint = recipe.pipeline, recipe.checkpoint
    # diffusers reads the processors of a classic checkpoint itself, as it knows their older names.
    is_classic = not interface.is_modular and all(len(entry.elsewhere) == 0 for entry in checkpoint.components.values())
    components = dict.fromkeys(() if interface.is_modular else recipe.left_out) | dict(models)
    for part in recipe.parts:
        folder = part.fetch_configs()
        if not part.is_model and not (is_classic and part.is_own):
            with explained(f"Cannot load {part.name} from {part.folder}"):
                components[part.name] = part.cls.from_pretrained(str(folder))
    with explained(f"Cannot load {checkpoint}"):
        if interface.is_modular:
            pipe = empty_modular(interface.cls, checkpoint.settings, interface.skipped)
            pipe.update_components(**components)
        elif not is_classic:
            pipe = _constructed(recipe, components)
        elif any(part.name not in models for part in recipe.models):
            pipe = _from_single_file(recipe, components)
        else:
            pipe = _from_folder(recipe, components)
    check_tokenizers(pipe, {part.name: part.folder for part in recipe.parts})
    if any(part.name == "scheduler" and part.is_own for part in recipe.parts):
        for file in filter(None, (part.file for part in recipe.denoisers)):
            put(pipe, scheduler=scheduler_for_file(file.fetch(), pipe.scheduler))
    if hasattr(pipe, "is_cosxl_edit") and hasattr(pipe.scheduler, "precondition_noise"):
        pipe.is_cosxl_edit = True  # the only editing model with EDM's noise. No config says that it scales its image.
    return pipe


def as_class_of(recipe: Recipe, pipe: Any) -> Any:
    """`pipe`, or a pipeline of the recipe's class with its components. `from_pipe` would cast them to float32."""
    interface = recipe.pipeline
    if interface.is_modular or type(pipe) is interface.cls:
        return pipe
    with explained(f"Cannot make a {interface} from the components of a {type(pipe).__name__}"):
        other = _constructed(
            recipe, {name: each for name, each in pipe.components.items() if name in interface.components}
        )
    vars(other).update({name: value for name, value in vars(pipe).items() if "progress_bar" in name})
    return other


def _constructed(recipe: Recipe, components: dict[str, Any]) -> Any:
    interface = recipe.pipeline
    taken = inspect.signature(interface.cls).parameters
    settings = {name: value for name, value in recipe.checkpoint.settings.items() if name in taken}
    return interface.cls(**dict.fromkeys(interface.components) | settings | components)


def _from_folder(recipe: Recipe, components: dict[str, Any]) -> Any:
    cls, folder = recipe.pipeline.cls, recipe.checkpoint.folder
    if not recipe.pipeline.is_combined:
        return cls.from_pretrained(str(folder.fetch(INDEXES[:1])), **components)
    local = folder.fetch([name for name in (INDEXES[0], "README.md") if name in folder.names])
    variant = next(filter(None, (part.chosen_variant for part in recipe.models if part.is_own)), None)
    dtypes = {"default": recipe.dtype_of("default"), **recipe.dtypes}
    return cls.from_pretrained(str(local), variant=variant, dtype=dtypes, **components)


def _from_single_file(recipe: Recipe, components: dict[str, Any]) -> Any:
    from diffusers.loaders.single_file_utils import SingleFileComponentError

    folder, file = recipe.checkpoint.folder, recipe.checkpoint.single_file
    assert file is not None
    try:
        pipe = recipe.pipeline.cls.from_single_file(
            str(file.fetch()), config=str(folder.fetch(INDEXES[:1])), dtype=recipe.dtype_of("default"), **components
        )
    except SingleFileComponentError as error:
        hint = f"If it is a denoiser alone, use `run {folder} --denoiser {file}`. Else add the rest with --component."
        raise OffloadError(f"{file} is not a whole pipeline: {str(error).splitlines()[0]} {hint}") from None
    for model in models_of(pipe).values():
        model.eval()  # diffusers leaves a single file's T5 with its dropout on
    return pipe


def _load_model(part: Part, dtype: torch.dtype) -> Any:
    configs, weights = part.fetch_configs(), part.fetch_weights()
    with explained(f"Cannot load {part.name} from {part.file or part.folder}"):
        if part.file is not None:
            return load_component(part.cls, weights, configs, dtype)
        options = {"dtype": dtype} | ({"variant": part.chosen_variant} if part.chosen_variant else {})
        if not _reports_its_tensors(part.cls):
            return part.cls.from_pretrained(str(weights), **options)
        model, report = part.cls.from_pretrained(str(weights), output_loading_info=True, **options)
    check_tensors(part, model, report["missing_keys"], report["unexpected_keys"])
    return model


def _load_and_cast(part: Part, offload: Callable[[Any], object]) -> Any:
    with casts_left_out(torch.bfloat16) as names:
        model = _load_model(part, torch.bfloat16)
    if names:
        offload(model)
    for parameter in map(model.get_parameter, names):
        parameter.data = parameter.data.to(torch.bfloat16)  # only recorded
    return model


def _reports_its_tensors(cls: Any) -> bool:
    """A class with a loader of its own, such as `MultiControlNetModel`, would choke on the report."""
    owner = next(base for base in cls.__mro__ if "from_pretrained" in vars(base))
    return owner.__module__.endswith("modeling_utils")
