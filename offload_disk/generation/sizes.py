"""The size of a result when none is given: the proportions of the input, at the area that the model is made for."""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any

from PIL import Image
from torch.utils._pytree import tree_leaves

from offload_disk.recipes.interfaces import Interface, Medium

Size = tuple[int, int]  # width, height

_LEADING_INPUTS = ("video", "control_video", "conditioning_frames", "image", "control_image")
_SCALE_FACTORS = ("vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_scale_factor")
_USUAL_SIZE = (1024, 1024)
_AREA_TOLERANCE = 1.25  # an input this close to the model's area keeps its own size


def size_for_inputs(keywords: Mapping[str, Any], pipe: Any, interface: Interface) -> Size | None:
    """None where the pipeline's own choice distorts no input."""
    name = next((name for name in _LEADING_INPUTS if _first_picture(keywords.get(name))), None)
    if name is None or _follows_by_itself(name, interface):
        return None
    default = default_size(pipe, interface) or (_USUAL_SIZE if "control_image" in keywords else None)
    picture = _first_picture(keywords[name])
    if picture is None or default is None or picture.width * default[1] == picture.height * default[0]:
        return None
    if has_one_size(pipe):
        return default
    return _fitted(picture.size, math.prod(default), multiple=max(16, 2 * scale_factor(pipe)))


def has_one_size(pipe: Any) -> bool:
    return bool(_config_value(pipe, "use_learned_positional_embeddings"))


def _fitted(size: Size, area: int, multiple: int) -> Size:
    """The size near `area` whose sides are multiples and whose proportions are closest to those of `size`."""
    ratio = area / math.prod(size)
    scale = 1 if 1 / _AREA_TOLERANCE <= ratio <= _AREA_TOLERANCE else math.sqrt(ratio)
    widths, heights = (
        [max(rounded(side * scale / multiple), 1) * multiple for rounded in (math.floor, math.ceil)] for side in size
    )
    return min(product(widths, heights), key=lambda each: abs(math.log(each[0] * size[1] / (each[1] * size[0]))))


def _follows_by_itself(name: str, interface: Interface) -> bool:
    """Whether the pipeline takes its size from the input, as editing models and the ControlNets of a UNet do."""
    if interface.makes is not Medium.IMAGE:
        return False
    is_controlled = not {"controlnet", "adapter"}.isdisjoint(interface.components)
    if is_controlled or name != "image":
        return is_controlled and "unet" in interface.components and not interface.is_modular
    return {"strength", "mask_image", "max_area"}.isdisjoint(interface.inputs)


def default_size(pipe: Any, interface: Interface) -> Size | None:
    """diffusers has no one place for it."""
    scale = scale_factor(pipe)
    side = getattr(pipe, "default_sample_size", None) or _config_value(pipe, "sample_size")
    width, height = (
        interface.inputs[name].default
        or getattr(pipe, f"default_{name}", None)
        or (_config_value(pipe, f"sample_{name}") or (side if isinstance(side, int) else 0)) * scale
        for name in ("width", "height")
    )
    return (width, height) if width and height else None


def scale_factor(pipe: Any) -> int:
    """Pixels for each latent, along one side."""
    return next((factor for name in _SCALE_FACTORS if isinstance(factor := getattr(pipe, name, None), int)), 8)


def _config_value(pipe: Any, key: str) -> Any:
    denoiser = getattr(pipe, "transformer", None) or getattr(pipe, "unet", None)
    return getattr(getattr(denoiser, "config", None), key, None)


def _first_picture(value: Any) -> Image.Image | None:
    return next((leaf for leaf in tree_leaves(value) if isinstance(leaf, Image.Image)), None)
