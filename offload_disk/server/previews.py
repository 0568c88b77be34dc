"""A small picture of a running generation, made without the VAE.

The colour of a latent is close to a linear function of its channels. That function is fitted to the finished results,
so it needs no table for each model. Until the first result, previews are grey.
"""

import io
import threading
from typing import Any

import numpy as np
import torch
from PIL import Image

from offload_disk.generation.sizes import scale_factor

_LONGEST_SIDE = 128
_MOST_CHANNELS = 512  # with more, fitting is no longer cheap
_RIDGE = 0.01


class Previews:
    def __init__(self, pipe: Any) -> None:
        self._scale = scale_factor(pipe)
        self._channels = getattr(getattr(getattr(pipe, "vae", None), "config", None), "latent_channels", None)
        self._lock = threading.Lock()
        self._sums: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # the normal equations, by the number of channels

    def grid(self, latents: torch.Tensor, size: tuple[int, int] | None) -> np.ndarray | None:
        """The first result's first frame as rows, columns and channels. None for a layout that is not known."""
        first = latents[0]
        if first.ndim == 4:
            is_frames_first = first.shape[0] != self._channels == first.shape[1]
            first = first[0] if is_frames_first else first[:, 0]
        if first.ndim == 3:
            first = first.permute(1, 2, 0)
        elif first.ndim == 2 and size is not None and (shape := self._shape_of(len(first), size)):
            first = first[: shape[0] * shape[1]].unflatten(0, shape)
        if first.ndim != 3 or first.shape[2] > _MOST_CHANNELS:
            return None
        stride = -(-max(first.shape[:2]) // _LONGEST_SIDE)
        return np.nan_to_num(first[::stride, ::stride].float().cpu().numpy(), posinf=0, neginf=0)

    def learn(self, grid: np.ndarray, picture: Image.Image) -> None:
        rows = _with_constant(grid)
        small = picture.convert("RGB").resize(grid.shape[1::-1], Image.Resampling.BOX)
        with self._lock:
            gram, moments = self._sums.get(grid.shape[2], (0, 0))
            self._sums[grid.shape[2]] = gram + rows.T @ rows, moments + rows.T @ np.asarray(small).reshape(-1, 3)

    def png(self, grid: np.ndarray) -> bytes:
        rows = _with_constant(grid)
        if grid.shape[2] == 3:  # the model works on pixels
            colours = (rows[:, :3] + 1) * 127.5
        elif (sums := self._sums.get(grid.shape[2])) is not None:
            gram, moments = sums
            colours = rows @ np.linalg.solve(gram + _RIDGE * gram[-1, -1] * np.eye(len(gram)), moments)
        else:
            centred = rows - rows.mean(axis=0)
            direction = np.linalg.eigh(centred.T @ centred)[1][:, -1]
            grey = centred @ direction * np.sign(direction.sum())
            colours = np.repeat(128 + 56 * grey[:, None] / (grey.std() or 1), 3, axis=1)
        pixels = colours.clip(0, 255).astype(np.uint8).reshape(*grid.shape[:2], 3)
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue()

    def _shape_of(self, tokens: int, size: tuple[int, int]) -> tuple[int, int] | None:
        """A token is a square of latents. A video has the tokens of one frame after those of another."""
        shapes = [(size[1] // (self._scale * side), size[0] // (self._scale * side)) for side in (1, 2, 4)]
        return next((shape for shape in shapes if min(shape) and tokens % (shape[0] * shape[1]) == 0), None)


def _with_constant(grid: np.ndarray) -> np.ndarray:
    return np.pad(grid.reshape(-1, grid.shape[2]).astype(np.float64), ((0, 0), (0, 1)), constant_values=1)
