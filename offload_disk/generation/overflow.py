"""Stop a generation as soon as it computes NaN or infinity, which would be saved as a black picture or as silence.

A forward hook on a model, or a step callback, would keep generations from sharing reads. So the checks sit on the
scheduler, on the pipeline's encoding methods and on the autoencoders. Each check waits for the device once.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from offload_disk.errors import OffloadError
from offload_disk.integrations.methods import intercepted, intercepted_by_subclass
from offload_disk.recipes.recipe import Recipe

_ENCODING_METHODS = {"encode_prompt": "Encoding the prompt", "encode_image": "Encoding the image"}


def overflow_error(what: str, recipe: Recipe) -> OffloadError:
    dtypes = {recipe.dtype_of(part.name) for part in recipe.models}
    if torch.float16 in dtypes:
        advice = "This model overflows fp16. Run it with --dtype bf16 or --dtype fp32."
    else:
        remedy = "" if dtypes == {torch.float32} else " If not, try --dtype fp32."
        advice = f"No --dtype is fp16, so a weight file may be damaged, or a scale far too high.{remedy}"
    return OffloadError(f"{what} gave NaN or infinite values. {advice}")


@contextmanager
def checking_autoencoders(pipe: Any, recipe: Recipe) -> Iterator[None]:
    """For all generations, since they have the same models."""
    with ExitStack() as stack:
        for name, model in pipe.components.items():
            if isinstance(model, torch.nn.Module) and hasattr(model, "decode"):
                for method, doing in ("encode", "Encoding"), ("decode", "Decoding"):
                    if callable(getattr(model, method, None)):
                        check = partial(_checked, f"{doing} with the {name}", recipe)
                        stack.enter_context(intercepted(model, method, check))
        yield


@contextmanager
def checking_generation(pipe: Any, recipe: Recipe) -> Iterator[None]:
    """For one call, in its own thread. While calls share reads, each has its own copy of pipeline and scheduler."""
    scheduler, calls = getattr(pipe, "scheduler", None), count(1)

    def checked_step(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        number = math.ceil(next(calls) / getattr(scheduler, "order", 1))
        if not _is_finite(tree_leaves(result)[:1]):
            raise overflow_error(f"Denoising step {number}", recipe)
        return result

    with ExitStack() as stack:
        if hasattr(type(scheduler), "step"):
            stack.enter_context(intercepted_by_subclass(scheduler, "step", checked_step))
        for method, what in _ENCODING_METHODS.items():
            if hasattr(type(pipe), method):
                stack.enter_context(intercepted(pipe, method, partial(_checked, what, recipe)))
        stack.enter_context(np.errstate(invalid="log", call=_InvalidCasts(recipe)))
        yield


class _InvalidCasts:
    """NumPy reports here when NaN is cast to a pixel's integers. That covers every other way of decoding."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def write(self, message: str) -> None:
        if "in cast" in message:
            raise overflow_error("Decoding", self._recipe)


def _checked(what: str, recipe: Recipe, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = method(*args, **kwargs)
    if not _is_finite(result):
        raise overflow_error(what if _is_finite((args, kwargs)) else "Denoising", recipe)
    return result


def _is_finite(value: Any) -> bool:
    # An autoencoder encodes to a distribution, which has its tensor in `mean`.
    leaves = (leaf if isinstance(leaf, torch.Tensor) else getattr(leaf, "mean", None) for leaf in tree_leaves(value))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel()]
    # Both extremes are NaN if any element is. Unlike `isfinite`, they need no second tensor the size of a video.
    extremes = [
        extreme.float().to(tensors[0].device) for tensor in tensors for extreme in (tensor.amin(), tensor.amax())
    ]
    return not extremes or bool(torch.stack(extremes).isfinite().all())
