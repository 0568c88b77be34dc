"""The VAE decodes last and needs the most memory. Running out then must not cost the whole generation."""

import functools
import gc
import warnings
from collections.abc import Callable
from typing import Any

import torch

from offload_disk.errors import ArgumentError, OffloadWarning


def can_tile(vae: Any) -> bool:
    # diffusers gives `enable_tiling` to every autoencoder, and this attribute to those where it works.
    return hasattr(vae, "enable_tiling") and hasattr(vae, "use_tiling")


def check_tiling(pipe: Any) -> None:
    if not can_tile(getattr(pipe, "vae", None)):
        raise ArgumentError(f"--vae-tiling: this {type(pipe).__name__} has no VAE that decodes in tiles.")


def is_out_of_memory(error: BaseException) -> bool:
    # torch has a class for it on CUDA and XPU only.
    marks = ("can't allocate memory", "not enough memory", "out of memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(mark in str(error) for mark in marks)


def retry_in_tiles(vae: Any, release: Callable[[], None]) -> None:
    """Make a decode that runs out of memory start again from the same latents, in tiles."""
    decode = vae.decode

    @functools.wraps(decode)
    def decode_or_tile(*args: Any, **kwargs: Any) -> Any:
        try:
            return decode(*args, **kwargs)
        except (RuntimeError, MemoryError) as error:
            if vae.use_tiling or not is_out_of_memory(error):
                raise
        # Not in the handler, where the traceback still holds the activations of the first try.
        message = "Decoding ran out of memory, so the latents are decoded in tiles. --vae-tiling skips the first try."
        warnings.warn(message, OffloadWarning, stacklevel=1)
        gc.collect()
        release()
        vae.enable_tiling()
        try:
            return decode(*args, **kwargs)
        finally:
            vae.disable_tiling()  # tiles change the picture, which must not depend on the prompts before it

    vae.decode = decode_or_tile
