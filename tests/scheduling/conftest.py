import pytest
import torch

from tests.support import denoisers
from tests.support.offloading import bytes_used, stream


class Twins:
    """A plain pipeline, and an equal one that streams all its weights and shares whatever it can."""

    def __init__(self, folder, build=denoisers.wan, before=lambda pipe: None, **options):
        self.plain, self.pipe = build(), build()
        before(self.plain)
        before(self.pipe)
        models = [part for part in self.plain.components.values() if isinstance(part, torch.nn.Module)]
        self.nbytes = sum(weight.nbytes for model in models for weight in model.parameters())
        self.offload = stream(self.pipe, folder, **dict(share_passes=True) | options)

    def agree(self, action, offloaded_action=None):
        """Both give the same, and leave the same random state. Returns what it used, in sizes of the weights."""
        before, seen = bytes_used(self.offload), []
        for pipe, act in ((self.plain, action), (self.pipe, offloaded_action or action)):
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                torch.manual_seed(0)
                seen.append((act(pipe), torch.get_rng_state()))
        torch.testing.assert_close(seen[1], seen[0], rtol=0, atol=0)
        return (bytes_used(self.offload) - before) / self.nbytes

    @property
    def stats(self):
        return self.offload.stats()


@pytest.fixture
def twins_of(tmp_path):
    made = []

    def make(*args, **options):
        made.append(Twins(options.pop("folder", tmp_path), *args, **options))
        return made[-1]

    yield make
    for twins in made:
        twins.offload.close()
