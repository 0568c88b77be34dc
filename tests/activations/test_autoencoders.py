"""Autoencoders in strips: the plain result, in less memory, whatever the model's code does."""

import copy
import itertools
from functools import partial

import diffusers
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from offload_disk.activations.autoencoders import call_in_strips, entry_points
from offload_disk.activations.peaks import PeakCounter
from offload_disk.bench.models import CONFIGS
from tests.support.activations import predict_peak
from tests.support.models import noise
from tests.support.twins.autoencoders import AUTOENCODERS, autoencoder
from tests.support.twins.twin import run

SMALL = 200_000
COMMON = "KL KLWan KLLTX2Video KLCogVideoX KLHunyuanVideo KLQwenImage21 DC Oobleck Tiny"
# These have no convolution, or no method but `forward`.
NEVER_CUT = {"LTX2VideoDiffusionDecoderModel", "RFD4ProteinaAutoencoder", "MiniMaxMusic3Vocoder", "MMAudioVocoder"}
NEVER_CUT |= {"AceStepAudioTokenDetokenizer", "AceStepAudioTokenizer", "LTX2Vocoder", "LTX2VocoderWithBWE"}


class Strips:
    """Calls functions in strips, and counts what was cut."""

    def __init__(self, size):
        self.size, self.count = size, 0

    def __call__(self, function, *args, **kwargs):
        with torch.no_grad():
            return call_in_strips(function, args, kwargs, self.size, self.note)

    def note(self):
        self.count += 1


def assert_close(actual, expected):
    assert type(actual) is torch.Tensor
    scale = max(expected.abs().max().item(), 1) if expected.is_floating_point() else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * scale)


def twin_cases():
    for twin, size in itertools.product(AUTOENCODERS, (SMALL, 1)):
        if size == 1 and twin.name == "AutoencoderKLAllegro":
            continue
        common = size == SMALL and twin.name.removeprefix("Autoencoder") in COMMON.split()
        yield pytest.param(twin, size, id=f"{twin.name}-{size}", marks=() if common else pytest.mark.exhaustive)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:flex_attention called without")
@pytest.mark.parametrize(("twin", "size"), list(twin_cases()))
def test_a_twin_equals_its_plain_self(twin, size):
    model, strips = twin.build(), Strips(size)
    expected = run(twin.use, model)
    for name in entry_points(model):
        setattr(model, name, partial(strips, getattr(model, name)))
    for actual, wanted in zip(run(twin.use, model), expected, strict=True):
        assert_close(actual, wanted)
    if size == 1 or twin.name.removeprefix("Autoencoder") in COMMON.split():
        assert (strips.count > 0) == (twin.name not in NEVER_CUT)


PICTURE, KERNEL = noise(2, 4, 12, 6), noise(4, 4, 3, 3, seed=1) / 6


def convolve(x):
    return F.conv2d(x, KERNEL, padding=1)


def writes_to_a_view(x):
    x[:, 1:3, 2:5] *= 2
    return x


def writes_under_a_view(x):
    view = x[:, :, 3:].transpose(1, 3)
    x.relu_()
    return view.transpose(1, 3)


def writes_after_a_read(x):
    read = convolve(x)
    x += 1
    return read + x


def writes_to_a_plain_operand(x):
    operand = PICTURE.clone()
    total = x + operand
    operand[:, :, 4].zero_()
    return total + operand


def writes_the_result_to_a_plain_tensor(x):
    return torch.add(x, 1, out=torch.empty(x.shape))


def changes_its_shape_in_place(x):
    x.unsqueeze_(0)
    return x[0] * x.ndim


def attends(x, **options):
    tokens = x.flatten(2).transpose(1, 2)[:, None]
    return F.scaled_dot_product_attention(tokens, tokens, tokens, **options)[:, 0].transpose(1, 2).reshape(x.shape)


CUT = {
    "strided": lambda x: F.conv2d(F.pad(x, (0, 1, 0, 1)), KERNEL, stride=2),
    "dilated": lambda x: F.conv2d(x, KERNEL, padding=(3, 2), dilation=2),
    "skipping rows": lambda x: F.conv2d(x, KERNEL[..., :1, :1], stride=3),
    "transposed": lambda x: F.conv_transpose2d(x, KERNEL, KERNEL[0, :, 0, 0], stride=2, padding=1, output_padding=1),
    "transposed unpadded": lambda x: F.conv_transpose2d(x, KERNEL, stride=3),
    "reflected": lambda x: F.pad(x, (1, 2, 3, 2), "reflect"),
    "replicated": lambda x: F.pad(x, (0, 0, 4, 1), "replicate"),
    "cropped": lambda x: x[:, :, 2:-3],
    "enlarged": lambda x: F.interpolate(x, scale_factor=(4, 1.5)),
    "shuffled": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).exp(), 3)[:, :4],
    "pooled": lambda x: F.avg_pool2d(x, 2),
    "turned": lambda x: convolve(x.transpose(2, 3)),
    "flattened": lambda x: x.flatten(2).tanh().unflatten(2, (6, 12)),
    "group norm": lambda x: F.group_norm(x + 3, 2, KERNEL[0, :, 0, 0], KERNEL[1, :, 0, 0]),
    "layer norm": lambda x: F.layer_norm(x.movedim(1, -1), (4,)).movedim(-1, 1),
    "broadcast": lambda x: x * PICTURE[0, 0, :, :1] + x.mean(1, keepdim=True),
    "in place": lambda x: F.silu(x, inplace=True).add_(PICTURE),
    "empty part": lambda x: torch.cat([x[:, :0], x], 1),
}
WHOLE = {
    "circular": lambda x: F.pad(x, (1, 1, 1, 1), "circular"),
    "negative padding": lambda x: F.pad(x, (0, 0, -1, 2)),
    "padding beyond the kernel": lambda x: F.conv2d(x, KERNEL, padding=4),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "fraction": lambda x: F.interpolate(x, scale_factor=2.05),
    "overlapping pool": lambda x: F.avg_pool2d(x, 3, 1),
    "flipped": lambda x: x.flip(2) + x,
    "every other row": lambda x: x[:, :, ::2],
    "joined rows": lambda x: torch.cat([x, x.exp()], 2),
    "repeated rows": lambda x: x.repeat(1, 1, 2, 1),
    "mean of rows": lambda x: x - x.mean(2, keepdim=True) - x.mean(),
    "softmax of rows": lambda x: x.softmax(-2),
    "norm of rows": lambda x: F.layer_norm(x, (12, 6)),
    "crossed axes": lambda x: x[:, :, :6] + x[:, :, :6].transpose(2, 3),
    "rows among channels": lambda x: x.flatten(1, 2).softmax(1).view(x.shape),
    "a value": lambda x: x * x[0, 0, 5, 0].item() * x.tolist()[1][1][1][1] * float(x.numpy().max()),
    "a copy": copy.deepcopy,
    "noise": lambda x: F.dropout(x, 0.5) + torch.randn_like(x),
    "attention": attends,
    "masked attention": partial(attends, attn_mask=noise(72, 72) > -1),
    "causal attention": partial(attends, is_causal=True),
} | {
    function.__name__: function
    for function in (
        writes_to_a_view,
        writes_under_a_view,
        writes_after_a_read,
        writes_to_a_plain_operand,
        writes_the_result_to_a_plain_tensor,
        changes_its_shape_in_place,
    )
}


@pytest.mark.parametrize("name", [*CUT, *WHOLE])
def test_an_operator_between_convolutions_gives_the_plain_result(name):
    def model(x):
        torch.manual_seed(0)
        return convolve((CUT | WHOLE)[name](convolve(x)))

    for size, mode in ((1, torch.no_grad), (30_000, torch.inference_mode)):
        with torch.random.fork_rng(devices=[]), mode():
            assert_close((strips := Strips(size))(model, PICTURE), model(PICTURE))
        assert strips.count > 0


@pytest.mark.parametrize("name", ["strided", "transposed", "reflected", "enlarged", "shuffled", "layer norm"])
def test_what_is_between_convolutions_is_never_whole(name):
    tall = noise(2, 4, 6000, 6)
    with PeakCounter() as counter:
        Strips(tall.nbytes)(lambda: convolve(CUT[name](convolve(tall)))[:, :1, :, :1].clone())
    assert counter.peak.device < tall.nbytes / 2


def test_autocast_applies_as_in_the_plain_model():
    model, latents = autoencoder("AutoencoderKL"), noise(1, 4, 8, 8)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        actual, expected = Strips(SMALL)(model.decode, latents).sample, model.decode(latents).sample
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.05 * expected.abs().max().item())


def test_a_distribution_and_what_a_hook_keeps_have_their_values_after_the_call():
    model, picture, kept = autoencoder("AutoencoderKL"), noise(1, 3, 16, 16), []
    model.encoder.down_blocks[0].register_forward_hook(lambda module, args, output: kept.append(output))
    with torch.no_grad():
        expected = model.encode(picture).latent_dist
    actual = Strips(SMALL)(model.encode, picture).latent_dist
    picture.zero_()
    assert_close(actual.std, expected.std)
    assert type(kept[1]) is not torch.Tensor
    assert_close(kept[1] + 0, kept[0])


def test_a_compiled_part_runs_as_written_and_is_compiled_afterwards():
    graphs = []
    compiled = torch.compile(convolve, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    assert_close(Strips(1)(lambda: compiled(convolve(PICTURE))), convolve(convolve(PICTURE)))
    assert not graphs
    compiled(PICTURE)
    assert graphs


def test_the_models_own_error_is_raised():
    with pytest.raises(RuntimeError, match="must match the size"):
        Strips(1)(lambda: convolve(PICTURE) + PICTURE[:, :3])


def test_an_autoencoder_is_known_by_its_methods_and_convolutions():
    assert entry_points(autoencoder("AutoencoderTiny")) == ("encode", "decode")
    assert entry_points(nn.Conv2d(1, 1, 1)) == ()


@pytest.mark.parametrize(
    ("name", "config", "shape", "dtype"),
    [
        ("AutoencoderKL", CONFIGS["real-flux"]["vae"]["config"], (1, 16, 256, 256), torch.bfloat16),
        ("AutoencoderKLLTX2Video", {}, (1, 128, 31, 22, 40), torch.bfloat16),
        pytest.param("AutoencoderKLWan", {}, (1, 16, 4, 90, 160), torch.float32, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_real_decoder_keeps_to_its_size_with_no_more_arithmetic(name, config, shape, dtype):
    with torch.device("meta"):
        model, latents = nn.Module.to(getattr(diffusers, name)(**config), dtype), torch.empty(shape, dtype=dtype)
    plain = predict_peak(model, (latents,), entry=lambda skeleton: skeleton.decode)
    peak = predict_peak(model, (latents,), entry=lambda skeleton: partial(Strips(4 << 30), skeleton.decode))
    assert peak.device < 4 << 30 < plain.device
    assert peak.host < 8e9
    assert peak.flops == plain.flops
