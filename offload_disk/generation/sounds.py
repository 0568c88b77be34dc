"""Sound as samples: decoding it, and converting its rate and channels at the same level."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from offload_disk.errors import ArgumentError

MAX_SOUND_SECONDS = 30 * 60  # at up to 48 kHz, and proportionally less above
_LONGEST_IGNORED_GAP = 0.1  # seconds; timestamps are rounded, so smaller gaps mean nothing


@dataclass(frozen=True)
class Sound:
    samples: np.ndarray  # float32, by channel and time
    rate: int

    def as_frame(self) -> Any:
        import av

        layout = {1: "mono", 2: "stereo"}.get(len(self.samples), f"{len(self.samples)}c")
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(self.samples), format="fltp", layout=layout)
        frame.sample_rate, frame.pts = self.rate, 0
        return frame

    def converted(self, rate: int, channels: int) -> "Sound":
        import av

        samples = self.samples
        if len(samples) != channels:  # FFmpeg's own mixing changes the level by 3 dB
            samples = samples.mean(axis=0, keepdims=True).repeat(channels, axis=0)
        resampler = av.AudioResampler("fltp", rate=rate)
        parts = [*resampler.resample(Sound(samples, self.rate).as_frame()), *resampler.resample(None)]
        if not parts:
            raise ArgumentError(f"The sound is too short to be converted to {rate} Hz.")
        return Sound(np.concatenate([part.to_ndarray() for part in parts], axis=1), rate)


def sounds_in(value: Any) -> list[Sound]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, Sound)]


def decode_sound(container: Any, start: float | None = None, seconds: float | None = None) -> Sound | None:
    """The first sound of a PyAV container, in mono or stereo.

    It begins at `start` on the container's clock and lasts at most `seconds`. Where the file has a gap, it is silent.
    """
    import av

    decoded = container.decode(audio=0) if container.streams.audio else iter(())
    if (first := next(decoded, None)) is None:
        return None
    rate, channels = first.sample_rate, first.layout.nb_channels
    _check_length((container.duration or 0) / av.time_base if seconds is None else seconds, rate)
    # FFmpeg keeps a downmix within full scale only for integer samples.
    kind, full_scale = ("s32p", 2**31) if channels > 2 else ("fltp", 1)
    resampler = av.AudioResampler(kind, "mono" if channels == 1 else "stereo", rate)
    origin = (first.time or 0.0) if start is None else start
    last = None if seconds is None else round(seconds * rate)
    placed: list[tuple[int, np.ndarray]] = []
    end = total = 0  # in samples
    for frame in chain([first], decoded):
        stated = end if frame.time is None else round((frame.time - origin) * rate)
        if frame is first or stated - end > _LONGEST_IGNORED_GAP * rate:
            end = stated
        if last is not None and end >= last:
            break
        total += frame.samples
        _check_length(max(end, total) / rate, rate)
        for part in resampler.resample(frame):
            placed.append((end, part.to_ndarray()))
            end += part.samples
    samples = np.zeros((min(channels, 2), max(end if last is None else min(end, last), 0)), np.float32)
    for position, block in placed:
        visible = block[:, max(-position, 0) : max(samples.shape[1] - position, 0)]
        samples[:, max(position, 0) :][:, : visible.shape[1]] = visible / full_scale
    return Sound(samples, rate) if samples.size else None


def _check_length(seconds: float, rate: int) -> None:
    if seconds > (limit := MAX_SOUND_SECONDS * min(1, 48_000 / rate)):
        raise ValueError(f"its sound is longer than the limit of {limit / 60:.3g} minutes. Cut it to what you need.")
