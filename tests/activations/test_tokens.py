"""Whatever a block does, a chunked call gives what the plain one gives."""

import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from offload_disk.activations.peaks import PeakCounter
from offload_disk.activations.tokens import probes
from offload_disk.activations.tokens.calls import chunkable
from offload_disk.activations.tokens.sweeps import Chunks, InRam
from tests.support.activations import call_in_chunks

TOKENS, WIDTH, HEADS, FRAMES = 192, 8, 2, 4
attention = functional.scaled_dot_product_attention


class Block(nn.Module):
    """`mix` gets queries, keys and values that are laid out as batch, heads, tokens, width."""

    def __init__(self, mix):
        super().__init__()
        self.mix, self.qkv, self.out = mix, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.ff = nn.Sequential(nn.Linear(WIDTH, 16 * WIDTH), nn.SiLU(inplace=True), nn.Linear(16 * WIDTH, WIDTH))

    def forward(self, x):
        parts = self.qkv(functional.layer_norm(x, [WIDTH])).chunk(3, -1)
        mixed = self.mix(*(part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts))
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.ff(x)


class Stack(nn.Module):
    def __init__(self, mix):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(mix) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def tokens():
    return torch.randn(2, TOKENS, WIDTH, generator=torch.Generator().manual_seed(1))


def compare(model, chunks=Chunks(10), tolerance=1e-5):  # noqa: B008
    """Returns the plain and the chunked peak, and the count of chunked calls."""
    given, calls = tokens(), []
    with torch.no_grad():
        with PeakCounter() as plain:
            expected = model(given)
        with PeakCounter() as chunked:
            result = call_in_chunks(model, [given], {}, chunks, partial(calls.append, None))
    assert type(result) is torch.Tensor and torch.equal(given, tokens())
    torch.testing.assert_close(result, expected, atol=tolerance, rtol=tolerance)
    return plain.peak, chunked.peak, len(calls)


def regrouped(split, join):
    return lambda *parts: join(attention(*map(split, parts)))


def band():
    return (torch.arange(TOKENS)[:, None] - torch.arange(TOKENS)).abs() < 20


def written_through_views(q, k, v):
    rotated = torch.empty_like(q)
    rotated[..., ::2], rotated[..., 1::2] = q[..., 1::2], -q[..., ::2]
    before = rotated * 1
    rotated[:, 0].addcmul_(k[:, 0], v[:, 1])
    rotated[:, :, 5:9] = 0
    return attention(rotated, before, v)


def changing_what_was_read(q, k, v):
    scale = torch.ones(TOKENS, 1)
    first = q * scale
    scale[7:] += 1
    second = k * scale
    scale.numpy()[:50] = 3
    return first + second + v * scale


def on_another_thread(q, k, v):
    results = []
    thread = threading.Thread(target=lambda: results.append(q.flip(2)))
    thread.start()
    thread.join()
    return results[0] * v


MIXERS = {
    "attention": attention,
    "two attentions": lambda q, k, v: attention(q, attention(q, k, v), v),
    "a mask for each query": lambda *parts: attention(*parts, attn_mask=band()),
    "a bias for each head": lambda *parts: attention(*parts, torch.linspace(0, 9, 2 * TOKENS).view(1, 2, 1, -1)),
    "causal": partial(attention, is_causal=True),
    "grouped queries": lambda q, k, v: attention(q, k[:, :1], v[:, :1], enable_gqa=True),
    "written out": lambda q, k, v: (q @ k.transpose(2, 3)).softmax(-1) @ v,
    "linear attention": lambda q, k, v: q @ (k.softmax(2).transpose(2, 3) @ v),
    "convolution": lambda q, k, v: q + functional.conv2d(v, torch.ones(HEADS, HEADS, 3, 1), padding=(1, 0)),
    "windows": regrouped(lambda x: x.reshape(2, HEADS * 12, 16, -1), lambda x: x.reshape(2, HEADS, TOKENS, -1)),
    "frames": regrouped(
        lambda x: x.unflatten(2, (FRAMES, -1)).permute(0, 3, 1, 2, 4).flatten(0, 1),
        lambda x: x.unflatten(0, (2, -1)).permute(0, 2, 3, 1, 4).flatten(2, 3),
    ),
    "shifted": lambda q, k, v: q + torch.cat([v[:, :, 7:], v[:, :, :7]], 2) * k.roll(1, 2),
    "every second token": lambda q, k, v: q + v[:, :, ::2].repeat_interleave(2, dim=2),
    "statistics": lambda q, k, v: (q - q.mean(2, keepdim=True)) * k.std() + v[:, :, :1] + v.cumsum(2) / 99,
    "a norm over the tokens": lambda q, k, v: functional.layer_norm(q, q.shape[2:]) + functional.normalize(k, dim=2),
    "by position": lambda q, k, v: q * torch.arange(q.shape[2])[:, None] / len(k[0, 0]),
    "gathered": lambda q, k, v: q.index_select(2, torch.arange(TOKENS).flip(0)) + v[:, :, torch.arange(TOKENS) // 2],
    "by values": lambda q, k, v: v if q.sum() > 0 else k,
    "complex": lambda q, k, v: torch.view_as_real(torch.view_as_complex(q.unflatten(3, (-1, 2))) * 1j).flatten(3),
    "written through views": written_through_views,
    "changing what was read": changing_what_was_read,
    "on another thread": on_another_thread,
}


@pytest.mark.parametrize("name", MIXERS)
def test_however_tokens_mix_the_result_is_the_same_and_the_rest_is_chunked(name):
    plain, chunked, calls = compare(Stack(MIXERS[name]))
    assert calls == 2
    assert chunked.device < plain.device or name == "causal"  # whose kernel on the CPU makes the whole mask


@pytest.mark.parametrize("name", ["attention", "a mask for each query", "a bias for each head", "grouped queries"])
def test_keys_may_come_a_few_heads_at_a_time(name):
    compare(Stack(MIXERS[name]), Chunks(50, InRam.KEYS))


@pytest.mark.parametrize("name", ["attention", "two attentions"])
def test_no_attention_and_no_part_of_a_fused_projection_is_computed_for_nothing(name):
    plain, chunked, _ = compare(Stack(MIXERS[name]))
    assert chunked.flops == plain.flops


def test_autocast_holds_as_it_did_where_a_function_was_called():
    def in_full_precision(*parts):
        with torch.autocast("cpu", enabled=False):
            return attention(*(part.float() for part in parts))

    with torch.autocast("cpu", torch.bfloat16):
        assert compare(Stack(in_full_precision), tolerance=0.02)[2] == 2


def test_a_causal_bias_is_not_cut():
    compare(Stack(partial(attention, attn_mask=causal_lower_right(TOKENS, TOKENS))))


def test_a_quantized_weight_of_zeros_does_not_decide_for_the_others(monkeypatch):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, PerTensor, quantize_

    monkeypatch.setattr(probes, "_quantized", {})
    model = Stack(attention)
    nn.init.zeros_(model.blocks[0].qkv.weight)
    quantize_(model, Int8DynamicActivationInt8WeightConfig(granularity=PerTensor(), version=2))
    with torch.no_grad():
        torch.testing.assert_close(call_in_chunks(model, [tokens()], {}, Chunks(10)), model(tokens()))


def test_inference_mode():
    with torch.inference_mode():
        assert compare(Stack(written_through_views))[2] == 2


def test_hooks_fire_once_and_what_they_keep_is_whole():
    model, seen = Stack(attention), []
    for module in (model.blocks[0], model.blocks[0].qkv, model.blocks[1].ff):
        module.register_forward_hook(lambda module, args, result: seen.extend([args[0], result]))
    compare(model)
    assert len(seen) == 12 and {type(tensor) for tensor in seen} == {torch.Tensor}
    torch.testing.assert_close(seen[6:], seen[:6])


def test_gradients_are_recorded_as_ever():
    model = Stack(attention)
    chunked, plain = call_in_chunks(model, [tokens()], {}, Chunks(10)), model(tokens())
    gradients = [torch.autograd.grad(result.sum(), list(model.parameters())) for result in (chunked, plain)]
    torch.testing.assert_close(*gradients)


def test_a_tensor_of_a_failed_call_refuses_to_be_used():
    kept = []

    def failing(q, k, v):
        kept.append(q)
        raise KeyError

    with torch.no_grad(), pytest.raises(KeyError):
        call_in_chunks(Stack(failing), [tokens()], {}, Chunks(10))
    with pytest.raises(RuntimeError, match="never computed"):
        kept[0].sum()


@pytest.mark.parametrize(("window", "aligned_at_the_end"), [(None, False), (20, False), (20, True)])
def test_a_backend_gets_chunks_only_if_it_ignores_positions(window, aligned_at_the_end):
    lengths = []

    def kernel(query, key, value):
        lengths.append(query.shape[1])
        first = (key.shape[1] - query.shape[1]) * aligned_at_the_end
        distances = (first + torch.arange(query.shape[1])[:, None] - torch.arange(key.shape[1])).abs()
        scores = torch.einsum("bqhd,bkhd->bhqk", query, key).masked_fill(distances > (window or TOKENS), -torch.inf)
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), value)

    def mix(*parts):
        query, key, value = (part.transpose(1, 2) for part in parts)
        return chunkable(kernel)(query=query, key=key, value=value).transpose(1, 2)

    compare(Stack(mix))
    assert (10 in lengths) == (window is None)
