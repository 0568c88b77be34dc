"""`--attention`, `--cache` and `--compile`, which make the denoiser compute faster and change its result."""

import math
from dataclasses import dataclass
from typing import Any

from offload_disk.errors import ArgumentError

_MOST_INTERVAL = 1000


@dataclass(frozen=True)
class Acceleration:
    attention: str | None = None
    cache: str | None = None  # NAME[:THRESHOLD]
    compile: bool = False

    def __post_init__(self) -> None:
        self._parsed_cache()

    def apply(self, pipe: Any) -> None:
        """Also refuses what an empty pipeline cannot take. Nothing is compiled before its first call."""
        if self == Acceleration():
            return
        from offload_disk.integrations import accelerators

        cache = self._parsed_cache()
        if cache is not None and not accelerators.has_cache_contexts(pipe):
            raise ArgumentError(f"--cache: diffusers has no step caches for {type(pipe).__name__}.")
        if not (models := accelerators.denoisers_of(pipe)):
            raise ArgumentError(f"{type(pipe).__name__} has no denoiser for --attention, --cache or --compile.")
        for model in models:
            if self.attention is not None:
                accelerators.use_attention(model, self.attention)
            if cache is not None:
                accelerators.use_cache(model, *cache)
            if self.compile:
                accelerators.compile_blocks(model)

    def advice(self, pipe: Any) -> str:
        """A sentence to follow one on what would help. It names the flags that are off and that this pipeline takes."""
        from offload_disk.integrations import accelerators

        model, flags = next(iter(accelerators.denoisers_of(pipe)), None), []
        if not self.compile and getattr(model, "_repeated_blocks", None):
            flags.append("--compile (which changes the picture by rounding)")
        if not self.attention and model and pipe.device.type == "cuda" and accelerators.has_backends(model):
            flags.append("--attention sage (which changes the picture slightly)")
        if not self.cache and hasattr(model, "enable_cache") and accelerators.has_cache_contexts(pipe):
            flags.append("--cache first-block (which skips similar steps, and changes the picture more)")
        return f"So would {' or '.join(flags)}." if flags else ""

    def _parsed_cache(self) -> tuple[str, float | None] | None:
        if self.cache is None:
            return None
        name, colon, text = self.cache.partition(":")
        try:
            number = float(text) if colon else None
        except ValueError:
            number = math.nan
        if name == "first-block" and (number is None or 0 <= number < math.inf):
            return name, number
        if name == "taylorseer" and (number is None or number in range(2, _MOST_INTERVAL + 1)):
            return name, number
        raise ArgumentError(
            f"--cache {self.cache}: give first-block with a threshold from 0 up, as in first-block:0.1, or taylorseer "
            f"with an interval of 2 to {_MOST_INTERVAL} steps, as in taylorseer:3."
        )
