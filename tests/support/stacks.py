"""The plainest model that streams: equal blocks of known size, run in any order."""

import random
import time

import torch
from safetensors.torch import load_file, save_file
from torch import nn

WIDTH = 128
BLOCK_BYTES = 4 * WIDTH * WIDTH
BLOCKS = 8
_GPU_CYCLES = 2_000_000
_EVENTS = [None, None, None, "borrow", "raise", "release", "replan", "write"]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width, bias=False)

    def forward(self, x):
        if x.is_cuda:  # lets the host run ahead, as it does of a real block, so that a missing wait shows
            torch.cuda._sleep(_GPU_CYCLES)
        return x + self.linear(x).tanh()


class Stack(nn.Module):
    def __init__(self, blocks=BLOCKS, width=WIDTH, seed=0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.blocks = nn.ModuleList(Block(width) for _ in range(blocks))
        self.requires_grad_(False)

    def forward(self, x, order=None, after=lambda index, x: x):
        for index in range(len(self.blocks)) if order is None else order:
            x = after(index, self.blocks[index](x))
        return x


def mapped(model, folder):
    """The model with its weights in a checkpoint, as `from_pretrained` leaves them."""
    save_file(model.state_dict(), folder / "model.safetensors")
    model.load_state_dict(load_file(folder / "model.safetensors"), assign=True)
    return model


def rows(count=4, width=WIDTH):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(count))


def eventually(condition):
    """Waits for the worker threads to get somewhere on their own."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the workers never got there"
        time.sleep(0.001)


class Interrupted(Exception):
    pass


def wander(rig, model, seed, **options):
    """Calls that the prefetcher cannot foresee, with all that may happen between and inside them."""
    choices = random.Random(seed)
    plain, offload = rig.plain(model), rig.enable(model, **options)
    order = list(range(BLOCKS))
    for _ in range(30):
        if choices.random() < 0.6:
            order = choices.choices(range(BLOCKS), k=choices.randint(1, 10))
        event, at, other = choices.choice(_EVENTS), choices.choice(order), choices.randrange(BLOCKS)

        def run(stack, event=event, at=at, other=other, order=order):
            def after(index, x):
                if index == at and event == "raise":
                    raise Interrupted
                return x @ stack.blocks[other].linear.weight if index == at and event == "borrow" else x

            if event == "write":
                stack.blocks[other].linear.weight.mul_(0.5)
            try:
                return stack(rows().to(rig.device), order, after)
            except Interrupted:
                return rows()

        assert torch.equal(run(model), run(plain))
        if event == "release":
            offload.release()
        elif event == "replan":
            rig.enable(model, **options | {"max_device_memory": choices.randint(7, 12) * BLOCK_BYTES})
