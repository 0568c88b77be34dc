"""The limits on what a request may ask for. `docs/commands.md` lists them, with those on the files that a run reads."""

from typing import NamedTuple

from offload_disk.errors import ArgumentError

_LARGEST_SHOWN = 10**18


class Limit(NamedTuple):
    most: int
    unit: str

    def check(self, amount: float, source: str) -> None:
        """Refuse an `amount` above the limit. `source` names the input, and is the subject of the message."""
        if amount > self.most:
            shown = f"{amount:,}" if amount < _LARGEST_SHOWN else "too many"
            raise ArgumentError(f"{source} has {shown} {self.unit}, and the limit is {self.most:,}.")


PROMPTS_FILE_BYTES = 32 << 20
NESTING_LEVELS = 32
SHIFT = 1_000
UPSCALE_FACTOR = 8
PROMPT_WEIGHT = 10  # and as much below zero
PROMPT_WINDOWS = 32  # of a CLIP encoder
PROMPT_LENGTH = Limit(50_000, "characters")
RESULTS = Limit(100_000, "results")
GRID_CELLS = Limit(1_024, "cells")
COUNT = Limit(1_024, "results")
TOGETHER = Limit(1_024, "generations")
STEPS = Limit(10_000, "steps")
SIDE = Limit(16_384, "pixels on a side")
AREA = Limit(SIDE.most**2, "pixels")
FRAMES = Limit(20_000, "frames")
FRAME_RATE = Limit(1_000, "frames per second")
SECONDS = Limit(3_600, "seconds")
TOKENS = Limit(100_000, "tokens")
DIGITS = Limit(100, "digits in a number")

# The arguments of pipelines that set an amount of work, by patterns of their names. They can be given in `--args`.
BY_ARGUMENT_NAME = {
    r".*_steps": STEPS,
    r"num_.*_per_prompt|batch_size": COUNT,
    r"(.*_)?(height|width|resolution)": SIDE,
    r"max_(area|pixels)": AREA,
    r"(.*_)?frames|video_length": FRAMES,
    r"(.*_)?fps|frame_rate": FRAME_RATE,
    r".*_in_s|(.*_)?duration(_s)?": SECONDS,
    r"max_.*(length|tokens)": TOKENS,
}
