"""What a call of a pipeline has made, as clips."""

from collections.abc import Mapping
from typing import Any

import torch

from offload_disk.generation.arguments import Calls
from offload_disk.generation.media import Clip
from offload_disk.generation.overflow import overflow_error
from offload_disk.generation.request import Job
from offload_disk.generation.sound_rates import output_rate
from offload_disk.generation.sounds import Sound
from offload_disk.recipes.interfaces import MODULAR_OUTPUTS, Medium


def clips_of(returned: Any, pipe: Any, calls: Calls, job: Job) -> list[Clip]:
    values: Mapping[str, Any] = returned.values if calls.interface.is_modular else {}
    if calls.interface.is_modular:
        made = values[next(name for name, medium in MODULAR_OUTPUTS.items() if medium is calls.interface.makes)]
    else:
        made, values = returned[0], returned if isinstance(returned, Mapping) else {}

    def sounds(batch: Any) -> list[Sound]:
        rate = values.get("sampling_rate") or output_rate(pipe)
        tracks = [torch.atleast_2d(torch.as_tensor(each)).float().cpu() for each in batch]
        if not all(track.isfinite().all() for track in tracks):
            raise overflow_error("Making the sound", calls.recipe)
        return [Sound(track.numpy(), rate) for track in tracks]

    if calls.medium is Medium.SOUND:
        return [Clip([], sound=sound) for sound in sounds(made)]
    pictures = [each if isinstance(each, list) else [each] for each in made]
    if calls.medium is Medium.IMAGE:
        # A layered picture is a list too.
        return [
            Clip([frame])
            for frames in pictures
            for frame in (frames if calls.interface.makes is Medium.IMAGE else frames[:1])
        ]
    fps = calls.fps(job)
    track = next((values[name] for name in ("audio", "sound") if values.get(name) is not None), None)
    if track is None:
        return [Clip(frames, fps, _kept_sound(calls, job, len(frames), fps)) for frames in pictures]
    is_batch = isinstance(track, list) or track.ndim == 3 or len(track) == len(pictures)
    return [
        Clip(frames, fps, sound) for frames, sound in zip(pictures, sounds(track if is_batch else [track]), strict=True)
    ]


def _kept_sound(calls: Calls, job: Job, length: int, fps: float) -> Sound | None:
    """The speech that drove a video, or the sound of the video that it repaints."""
    sound, source = calls.source_sound(), calls.source_video(job)
    if sound is None and source is not None and source.sound is not None:
        if source.fps == fps and length <= len(source.frames):
            sound = source.sound
        else:
            difference = "is longer" if source.fps == fps else f"has {fps:g} frames per second, not {source.fps:g}"
            calls.warn(f"The sound of {job.video} is left out: the result {difference}.")
    return sound and Sound(sound.samples[:, : round(length / fps * sound.rate)], sound.rate)
