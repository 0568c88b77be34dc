"""A plain model and an offloaded one with the same weights, to which a test does the same things."""

import itertools
import shutil
from dataclasses import dataclass, field

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from offload_disk import enable_group_offload
from offload_disk.plan import Tier

WIDTH = 24


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)
        self.register_buffer("gain", torch.rand(width))

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh()) * self.gain


class Net(nn.Module):
    """Has blocks, buffers, a tied weight, a convolution and a parameter of the root."""

    def __init__(self, width=WIDTH, blocks=3, seed=0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.shift = nn.Parameter(torch.rand(width))
            self.embed = nn.Embedding(11, width)
            self.conv = nn.Conv2d(2, 2, 3, padding=1)
            self.blocks = nn.ModuleList(Block(width) for _ in range(blocks))
            self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens=None):
        x = self.conv(self.embed(torch.arange(6).view(1, 2, 3)) + self.shift)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


@dataclass(frozen=True)
class Setup:
    """Where the weights come from, and where they rest."""

    checkpoint: bool
    disk: bool = True
    options: dict = field(default_factory=dict)


SETUPS = {
    "checkpoint-block": Setup(checkpoint=True),
    "memory-leaf": Setup(checkpoint=False, options=dict(offload_type="leaf_level")),
    "persisted": Setup(checkpoint=True, options=dict(offload_type="leaf_level", persistence_threshold=1024)),
    "ram": Setup(checkpoint=False, disk=False),
    "checkpoint-ram": Setup(checkpoint=True, disk=False, options=dict(offload_type="leaf_level")),
}
_numbers = itertools.count()


def sampled(cases):
    """Each named case in each setup. One setup, in turn, runs by default and the others in the long tail."""
    return [
        pytest.param(
            case, setup, id=f"{name}-{setup}", marks=pytest.mark.exhaustive if (at - turn) % len(SETUPS) else ()
        )
        for turn, (name, case) in enumerate(cases.items())
        for at, setup in enumerate(SETUPS)
    ]


def mapped(model, folder):
    """Makes the weights views of a checkpoint, as `from_pretrained` leaves them."""
    path = folder / f"checkpoint-{next(_numbers)}.safetensors"
    weights = dict(model.named_parameters()) | dict(model.named_buffers())
    save_file({name: weight.detach().contiguous() for name, weight in weights.items()}, path)
    for name, loaded in load_file(path).items():
        weights[name].data = loaded
    return path


def raw(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def assert_same(left, right):
    """Bit for bit, through containers and wrapper tensors."""
    if hasattr(left, "__tensor_flatten__"):
        assert type(left) is type(right)
        for name in left.__tensor_flatten__()[0]:
            assert_same(getattr(left, name), getattr(right, name))
    elif isinstance(left, torch.Tensor):
        assert (left.dtype, left.shape) == (right.dtype, right.shape)
        assert torch.equal(raw(left), raw(right))
    elif isinstance(left, dict):
        assert list(left) == list(right)
        assert_same(list(left.values()), list(right.values()))
    elif isinstance(left, list | tuple):
        for pair in zip(left, right, strict=True):
            assert_same(*pair)
    else:
        assert left == right


def models_in(target):
    parts = [target] if isinstance(target, nn.Module) else target.components.values()
    return [part for part in parts if isinstance(part, nn.Module)]


class Pair:
    def __init__(self, folder, setup, build=Net, run=lambda model: model(), before=None, **options):
        """`before` is done to both while neither is offloaded."""
        self.plain, self.model, self.run, self.spill = build(), build(), run, folder / "spill"
        self.checkpoints = {}
        if setup.checkpoint:
            paths = [mapped(model, folder) for model in models_in(self.plain) + models_in(self.model)]
            self.checkpoints = {path: path.read_bytes() for path in paths}
        if before:
            self.both(before)
        defaults = dict(persistence_threshold=0, offload_to_disk_path=self.spill if setup.disk else None)
        self.options = defaults | setup.options | options
        self.offload = enable_group_offload(self.model, "cpu", **self.options)

    def both(self, action, mode=torch.no_grad):
        results = []
        for target in (self.plain, self.model):
            with torch.random.fork_rng(devices=[]), mode():
                torch.manual_seed(1)
                results.append(action(target))
        return results

    def agree(self, action, mode=torch.no_grad):
        assert_same(*self.both(action, mode))

    def check(self, mode=torch.no_grad):
        """The same weights and twice the same output, from streamed bytes and an untouched checkpoint."""
        self.agree(lambda target: [model.state_dict() for model in models_in(target)])
        before = self.offload.stats().bytes_read
        for _ in range(2):
            self.agree(self.run, mode)
        tiers = {group.tier for group in self.offload.plan.groups}
        if self.options["offload_to_disk_path"]:
            assert Tier.DISK in tiers and self.offload.stats().bytes_read > before
        else:
            assert Tier.HOST in tiers
        self.agree(lambda target: [model.state_dict() for model in models_in(target)])
        assert all(path.read_bytes() == content for path, content in self.checkpoints.items())

    def growth(self, action, counter="bytes_written"):
        """How far a counter of `stats()` rises while both do `action`."""
        before = getattr(self.offload.stats(), counter)
        self.both(action)
        return getattr(self.offload.stats(), counter) - before

    def spilled_bytes(self):
        return sum(path.stat().st_size for path in self.spill.glob("*.safetensors"))


def fill_disk(monkeypatch, free=0):
    """From now on every drive reports only so many free bytes."""
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=free))
