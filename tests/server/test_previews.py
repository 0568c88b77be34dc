import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from offload_disk.server.job import Progress
from offload_disk.server.previews import Previews
from tests.support.models import noise

PIPE = SimpleNamespace(vae_scale_factor=8, vae=SimpleNamespace(config=SimpleNamespace(latent_channels=16)))
SIZE = (192, 128)
LAYOUTS = {
    "image": lambda latents: latents,
    "channels first": lambda latents: torch.stack([latents, latents * 0, latents * 0], 2),
    "frames first": lambda latents: torch.stack([latents, latents * 0], 1),
    "tokens": lambda latents: latents.flatten(2).mT,
    "tokens of a video": lambda latents: torch.cat([latents.flatten(2).mT, torch.zeros(1, 384, 16)], 1),
}


def decoded(latents):
    colours = 128 + 5 * latents[0].permute(1, 2, 0) @ noise(16, 3, seed=9)
    return Image.fromarray(colours.byte().numpy())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_preview_is_grey_and_then_has_the_colours_of_the_result(layout):
    previews, (first, second) = Previews(PIPE), (noise(1, 16, 16, 24, seed=seed) for seed in (1, 2))

    def preview(latents):
        return np.asarray(Image.open(io.BytesIO(previews.png(previews.grid(LAYOUTS[layout](latents), SIZE)))), int)

    assert preview(first).shape == (16, 24, 3) and np.ptp(preview(first), axis=2).max() == 0
    previews.learn(previews.grid(LAYOUTS[layout](first), SIZE), decoded(first).resize(SIZE, Image.Resampling.NEAREST))
    assert np.abs(preview(second) - np.asarray(decoded(second))).max() <= 3


def test_packed_latents_are_unpacked_and_unknown_ones_have_no_preview():
    previews = Previews(PIPE)
    assert previews.grid(noise(1, 8 * 12, 64), SIZE).shape == (8, 12, 64)
    assert previews.grid(noise(1, 7, 64), SIZE) is previews.grid(noise(1, 96, 64), None) is None


def test_the_time_left_follows_the_steps(monkeypatch):
    progress = Progress()
    for step, now in (1, 100), (2, 110), (3, 120):
        monkeypatch.setattr("offload_disk.server.job.time", SimpleNamespace(monotonic=lambda now=now: now))
        progress = progress.after(step, 10, None)
    assert progress.seconds_left == pytest.approx(70)
    assert progress.after(1, 10, None).seconds_left is None  # it has started again
