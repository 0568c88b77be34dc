"""Neither a prediction nor a call that ran out of memory changes what the model computes next."""

import gc
from collections import defaultdict, deque
from functools import lru_cache, partial
from types import SimpleNamespace

import pytest
import torch
from diffusers.models.transformers.transformer_qwenimage import QwenEmbedRope
from torch import nn

from offload_disk.activations import budget
from offload_disk.errors import OffloadWarning
from tests.activations.test_budget import Scarce
from tests.support.models import noise
from tests.support.offloading import stream

WIDTH = 32
TABLES = {}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def build(term):
    """A model whose blocks add `term(block, x)` to their input."""

    class Block(nn.Module):
        of_class = []  # noqa: RUF012

        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(WIDTH, 8 * WIDTH), nn.Linear(8 * WIDTH, WIDTH)
            self.count, self.counts, self.recent = 0, defaultdict(int), deque()
            self.processor = SimpleNamespace(steps=[])
            self.closure, self.partial = lambda x: self.up(x)[..., :WIDTH], partial(self.up)

        def forward(self, x):
            x = x + term(self, x)
            return x + self.down(self.up(x).relu())

    torch.manual_seed(0)
    return Model(Block() for _ in range(3))


class Model(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def in_an_attribute(block, x):
    block.count += 1
    return block.count


def in_a_defaultdict(block, x):
    block.counts["calls"] += 1
    return block.counts["calls"]


COUNTERS = {
    "attribute": in_an_attribute,
    "defaultdict": in_a_defaultdict,
    "deque": lambda block, x: block.recent.append(0) or len(block.recent),
    "class": lambda block, x: block.of_class.append(0) or len(block.of_class),
    "processor": lambda block, x: block.processor.steps.append(0) or len(block.processor.steps),
}


@lru_cache
def cached_table(length):
    return torch.arange(length * WIDTH).view(length, WIDTH).sin()


def table_in_a_dict(block, x):
    if x.shape not in TABLES:
        TABLES[x.shape] = torch.arange(x.numel()).view(x.shape).sin()
    return TABLES[x.shape]


TERMS = COUNTERS | {
    "lru_cache": lambda block, x: cached_table(x.shape[1]),
    "global dict": table_in_a_dict,
    "closure": lambda block, x: block.closure(x),
    "partial": lambda block, x: block.partial(x)[..., :WIDTH],
}


@pytest.fixture
def predictions(monkeypatch):
    choices, choose = [], budget.choose
    monkeypatch.setattr(budget, "choose", lambda *args: choices.append(choose(*args)) or choices[-1])
    return choices


@pytest.mark.parametrize("name", TERMS)
def test_a_prediction_leaves_no_trace(name, tmp_path, predictions):
    model, plain, tokens, hooked = build(TERMS[name]), build(TERMS[name]), noise(1, 17_000, WIDTH), []
    for each in (model, plain):
        del each.blocks[1]  # which makes torch keep the rest in an OrderedDict
        each.blocks[0].up.register_forward_pre_hook(lambda *_, each=each: hooked.append(each))
    offload = stream(model, tmp_path, max_activation_memory="1GB")
    assert torch.equal(model(tokens), plain(tokens))
    assert hooked.count(model) == hooked.count(plain)
    assert predictions[0].peak and offload.stats().chunked_calls == 0 < offload.stats().bytes_read


def test_a_cached_method_keeps_no_skeleton(tmp_path, predictions):
    def ropes():
        gc.collect()
        return sum(type(each) is QwenEmbedRope for each in gc.get_objects())

    model = build(lambda block, x: block.rope((1, 2, 2), max_txt_seq_len=4, device=x.device)[0].real.sum())
    for block in model.blocks:
        block.rope = QwenEmbedRope(10_000, [4, 4, 4])
    stream(model, tmp_path, max_activation_memory="10MB")
    before = ropes()
    model(noise(1, 100, WIDTH))
    assert predictions[0].peak and ropes() <= before


@pytest.mark.parametrize("name", COUNTERS)
def test_a_repeated_call_starts_from_the_same_state(name, tmp_path):
    model, plain, tokens = build(COUNTERS[name]), build(COUNTERS[name]), noise(1, 2000, WIDTH)
    offload = stream(model, tmp_path)
    with pytest.warns(OffloadWarning, match="smaller chunks"), Scarce(3e6):
        result = model(tokens)
    torch.testing.assert_close(result, plain(tokens), atol=1e-5, rtol=1e-5)
    assert offload.stats().chunked_calls > 0


@pytest.mark.parametrize("name", COUNTERS)
def test_a_denoisers_state_is_copied_again_only_when_it_has_changed(name, tmp_path, monkeypatch):
    def term(block, x):
        return COUNTERS[name](block, x) if x.shape[1] > 1 else 0

    copies, copy = [], budget.ModelState
    monkeypatch.setattr(budget, "ModelState", lambda model: copies.append(model) or copy(model))
    model, plain = build(term), build(term)
    offload = stream(model, tmp_path)
    for length in (1, 1, 2, 1, 1, 1, 1):
        assert torch.equal(model(noise(1, length, WIDTH)), plain(noise(1, length, WIDTH)))
    with pytest.warns(OffloadWarning, match="smaller chunks"), Scarce(3e6):
        result = model(noise(1, 2000, WIDTH))
    torch.testing.assert_close(result, plain(noise(1, 2000, WIDTH)), atol=1e-5, rtol=1e-5)
    assert offload.stats().chunked_calls > 0 and 0 < len(copies) <= 4


def move_to_the_next_list(block):
    block.processor.done.append(block.processor.steps.pop())


def change_a_key(block):
    block.counts[1] = block.counts.pop(0)


@pytest.mark.parametrize("change", [move_to_the_next_list, change_a_key])
def test_a_repeated_call_keeps_a_change_that_made_no_new_object(change, tmp_path):
    def term(block, x):
        return len(block.processor.done) + max(block.counts)

    model, plain = build(term), build(term)
    for block in (*model.blocks, *plain.blocks):
        block.processor.steps, block.processor.done, block.counts[0] = [0], [], True
    offload = stream(model, tmp_path)
    for _ in range(3):
        model(noise(1, 1, WIDTH))
    change(model.blocks[0])
    change(plain.blocks[0])
    with pytest.warns(OffloadWarning, match="smaller chunks"), Scarce(3e6):
        result = model(noise(1, 2000, WIDTH))
    torch.testing.assert_close(result, plain(noise(1, 2000, WIDTH)), atol=1e-5, rtol=1e-5)
    assert offload.stats().chunked_calls > 0 and offload.stats().bytes_read > 0


@pytest.mark.filterwarnings("ignore:.*smaller chunks")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_is_repeated_only_if_it_has_not_written_to_its_argument(mode, tmp_path):
    reading, writing = build(lambda block, x: 1), build(lambda block, x: x.add_(1))
    for name, model in (("reading", reading), ("writing", writing)):
        stream(model, tmp_path / name)
    with mode():
        with Scarce(3e6):
            reading(noise(1, 2000, WIDTH))
        with pytest.raises(torch.OutOfMemoryError), Scarce(3e6):
            writing(noise(1, 2000, WIDTH))
