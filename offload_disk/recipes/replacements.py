"""The components that a user puts into a pipeline, in place of its own or in addition."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from offload_disk.errors import ArgumentError
from offload_disk.recipes.checkpoint import Checkpoint, check_at_hand, find_class, usual_configs
from offload_disk.recipes.choices import Choices
from offload_disk.recipes.failures import check_name
from offload_disk.recipes.folders import Folder
from offload_disk.recipes.interfaces import Interface
from offload_disk.recipes.parts import CONFIG, Part, described_class, is_denoiser, is_model
from offload_disk.recipes.sources import File, find, find_folder


@dataclass(frozen=True)
class Given:
    name: str
    configs: Folder | None  # None: a single file that came without
    file: File | None

    def described_class(self) -> Any:
        """Its class, if diffusers' config tells it without the pipeline."""
        cls = self.configs and described_class(self.configs, ())
        return cls if hasattr(cls, "load_config") else None


def find_all(choices: Choices, checkpoint: Checkpoint, may_download: bool) -> list[Given]:
    configs = {name: _narrowed(find_folder(source, "--config"), name) for name, source in choices.configs if name}
    given = []
    for name, source in choices.components:
        found = find(source, "--component" if name else "--denoiser")
        if name is None and not isinstance(found, File):
            raise ArgumentError(f"--denoiser {source}: name one file. On the hub it is written OWNER/NAME/FILE.")
        name = name or min(filter(is_denoiser, checkpoint.components), default="transformer")
        if isinstance(found, File):
            check_at_hand(found, may_download)
            given.append(Given(name, configs.get(name), found))
        else:
            given.append(Given(name, _narrowed(found, name), None))
    for name in configs:
        check_name(name, [each.name for each in given if each.file], "--config: no single file is given for")
    return given


def as_parts(given: Sequence[Given], checkpoint: Checkpoint, interface: Interface, variant: str | None) -> list[Part]:
    for name, count in Counter(each.name for each in given).items():
        if name not in interface.components and name in checkpoint.index:
            raise ArgumentError(f"--component: with these inputs, {interface} does not use its {name}.")
        check_name(name, interface.components, f"{interface} has no component")
        if count > 1 and combining_class(interface, name) is None:
            raise ArgumentError(f"{name} is given twice. Name each component once, as in COMPONENT=FILE.")
    return [_as_part(each, checkpoint, interface, variant) for each in given]


def combining_class(interface: Interface, name: str) -> Any:
    """The model that makes one component of several, such as `MultiControlNetModel`."""
    return next((cls for cls in interface.components[name] if "Multi" in cls.__name__ and is_model(cls)), None)


def in_file(name: str, cls: Any, file: File, configs: Folder | None) -> Part:
    """Without `configs`, it takes a config.json beside the file, else diffusers' guess."""
    if configs is None:
        is_beside = CONFIG in file.folder.names
        configs = file.folder if is_beside else _narrowed(usual_configs(file, f"--config {name}=SOURCE"), name)
    return Part(name, described_class(configs, [cls] if cls else []), configs, file, is_own=False)


def image_encoder_beside(adapter: File, interface: Interface) -> Part:
    folder = adapter.folder.below("image_encoder")
    if "image_encoder" not in interface.components:
        raise ArgumentError("--ip-adapter needs the image to follow. Give it with --image.")
    if not folder.names:
        raise ArgumentError(f"{adapter} needs its image encoder. Name it with --component image_encoder=SOURCE.")
    return Part("image_encoder", described_class(folder, interface.components["image_encoder"]), folder, is_own=False)


def find_upsampler(given: Sequence[Given], checkpoint: Checkpoint, variant: str | None) -> Part | None:
    """The model that enlarges latents. LTX-2 has it in a folder that its index does not list."""
    name = "latent_upsampler"
    own = checkpoint.folder.below(name)
    chosen = next((each for each in given if each.name == name), Given(name, None, None))
    configs = chosen.configs or (own if CONFIG in own.names else None)
    if chosen.file is not None:
        part = in_file(name, None, chosen.file, configs)
    elif configs is not None:
        part = Part(name, described_class(configs, ()), configs, variant=variant, is_own=False)
    else:
        return None
    if not getattr(part.cls, "__name__", "").endswith("LatentUpsamplerModel"):
        raise ArgumentError(f"--upscale: {part.folder} holds no latent upsampler that this diffusers knows.")
    return part


def _as_part(given: Given, checkpoint: Checkpoint, interface: Interface, variant: str | None) -> Part:
    name, listed = given.name, checkpoint.components.get(given.name)
    own = listed and find_class(listed.library, listed.class_name)
    declared = [own] if own else list(interface.components[name])
    if given.file is None:
        assert given.configs is not None
        part = Part(name, described_class(given.configs, declared), given.configs, variant=variant, is_own=False)
    else:
        configs = given.configs or (checkpoint.place_of(name) if listed else None)
        part = in_file(name, next(iter(declared), None), given.file, None if isinstance(configs, File) else configs)
    if part.cls is None:
        raise ArgumentError(f"--component: nothing in {part.folder} tells the class of {name}.")
    if part.file is not None and not part.is_model:
        raise ArgumentError(f"--component {name}={part.file}: a {part.cls.__name__} comes from a folder or a hub id.")
    return part


def _narrowed(folder: Folder, name: str) -> Folder:
    """A whole pipeline stands for its component of that name."""
    return below if (below := folder.below(name)).names else folder
