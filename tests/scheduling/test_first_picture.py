"""A picture of four steps reads each byte as seldom as the budget allows."""

import contextlib
import copy

import pytest
import torch

import offload_disk
from offload_disk.runtime.transfer.host_transfer import HostTransfer
from offload_disk.runtime.transfer.streams import StreamDevice
from tests.support import models
from tests.support.loras import lora_for
from tests.support.simulated_gpu import simulated_gpu
from tests.support.stacks import eventually

pytestmark = pytest.mark.filterwarnings("error::offload_disk.errors.OffloadWarning")
STEPS = 4
PICTURES = {"cold": ("a cat", 0), "new prompt": ("a dog", 0), "new seed": ("a dog", 1)}


def flux_proportions():
    """FLUX's 57 blocks, a quarter of whose weights are modulation, and a text encoder of 0.4 of their size."""
    narrow = dict(num_attention_heads=4, attention_head_dim=32, axes_dims_rope=(8, 12, 12))
    transformer = models.flux(**narrow, num_layers=19, num_single_layers=38)
    return models.flux_pipeline(transformer=transformer, text_encoder_2=models.t5(d_ff=5376, num_layers=24))


def loaded(plain, folder):
    """Its large models lie in their files, as at a cold start."""
    large = {name: getattr(plain, name) for name in ("transformer", "text_encoder_2")}
    return models.flux_pipeline(**{name: type(model).from_pretrained(folder / name) for name, model in large.items()})


def size_of(model):
    return sum(weight.nbytes for weight in model.parameters())


def picture(pipe, prompt, seed, steps=STEPS):
    generator = torch.Generator().manual_seed(seed)
    size = dict(height=16, width=16, max_sequence_length=8, num_inference_steps=steps)
    return pipe(prompt, generator=generator, output_type="latent", **size)[0]


def reads_over_the_least(pipe, offload, expected):
    """The least is one read of all that a picture needs and that is not resident, and the plan's for a later step."""
    ratios = {}
    for name, arguments in PICTURES.items():
        before = offload.stats().bytes_read
        assert torch.equal(picture(pipe, *arguments), expected[name])
        plan, read = offload.plan, offload.stats().bytes_read - before
        needed = [placed for placed in plan.groups if placed.component != "vae"]
        if name != "cold":
            needed = [placed for placed in needed if placed.tier.value == "disk"]
        if name == "new seed":
            needed = [placed for placed in needed if placed.component == "transformer" and not placed.group.reused]
        assert plan.bytes_per_step > 0
        ratios[name] = read / (sum(placed.nbytes for placed in needed) + (STEPS - 1) * plan.bytes_per_step)
    return ratios


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    plain, folder = flux_proportions(), tmp_path_factory.mktemp("flux")
    plain.save_pretrained(folder)
    return plain, folder


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("gpu", marks=pytest.mark.exhaustive), pytest.param("auto", marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_four_steps_read_little_more_than_the_least(tmp_path, saved, device):
    pipe = loaded(*saved)
    plain = loaded(*saved) if device == "cpu" else saved[0]  # a GPU aligns every weight, and a file does not
    expected = {name: picture(plain, *arguments) for name, arguments in PICTURES.items()}
    nbytes = size_of(pipe.transformer)
    budgets = {
        "cpu": dict(max_host_memory=int(0.63 * nbytes)),
        "gpu": dict(max_host_memory=int(0.45 * nbytes), max_device_memory=int(0.3 * nbytes)),
        "auto": dict(max_host_memory=int(0.45 * nbytes), max_device_memory="auto"),
    }[device]
    with contextlib.nullcontext() if device == "cpu" else simulated_gpu(memory=int(0.36 * nbytes)):
        options = dict(offload_to_disk_path=tmp_path, **budgets)
        with contextlib.closing(offload_disk.enable_group_offload(pipe, "cpu", **options)) as offload:
            ratios = reads_over_the_least(pipe, offload, expected)
            assert offload.stats().peak_host_bytes <= budgets["max_host_memory"]
    assert max(ratios.values()) <= 1.10, ratios


def encode(pipe):
    with torch.no_grad():
        pipe.encode_prompt("a cat", max_sequence_length=8)


@pytest.mark.parametrize("tier", ["cpu", "max_host_memory", "max_device_memory"])
def test_residents_are_read_while_the_encoder_computes(tmp_path, saved, tier):
    def compute_slowly(*_):
        eventually(lambda: all(each.has_arrived for each in offload._session.prefetcher._filling))

    pipe, expected = loaded(*saved), picture(loaded(*saved) if tier == "cpu" else saved[0], "a cat", 0, steps=1)
    budget = int(0.63 * size_of(pipe.transformer))
    options = {"max_host_memory" if tier == "cpu" else tier: budget, "offload_to_disk_path": tmp_path}
    for block in pipe.text_encoder_2.encoder.block if tier == "cpu" else ():  # a GPU's reads arrive in order
        block.register_forward_hook(compute_slowly)
    with (
        contextlib.nullcontext() if tier == "cpu" else simulated_gpu(),
        contextlib.closing(offload_disk.enable_group_offload(pipe, "cpu", **options)) as offload,
    ):
        encode(pipe)
        encoder, early = size_of(pipe.text_encoder_2), offload.stats().bytes_read
        assert early > encoder + budget / 3
        if tier == "max_host_memory":
            assert offload._session.counters.bytes_copied < encoder + budget / 10
        assert torch.equal(picture(pipe, "a cat", 0, steps=1), expected)
        later = offload.stats().bytes_read - early
    assert later < encoder + size_of(pipe.transformer) - budget / 4


@pytest.mark.slow
@pytest.mark.parametrize("tier", ["cpu", "max_host_memory", "max_device_memory"])
@pytest.mark.parametrize("change", ["write", "lora"])
def test_a_change_after_the_encoder_reaches_the_residents_that_were_read_early(tmp_path, saved, tier, change):
    def apply(pipe):
        if change == "lora":
            return pipe.load_lora_weights(dict(lora))
        for block in pipe.transformer.single_transformer_blocks:
            block.proj_out.weight.data.mul_(2)

    pipe, plain = loaded(*saved), loaded(*saved) if tier == "cpu" else copy.deepcopy(saved[0])
    lora, unchanged = lora_for(plain.transformer, "transformer"), picture(plain, "a cat", 0, steps=1)
    apply(plain)
    expected, budget = picture(plain, "a cat", 0, steps=1), int(0.63 * size_of(pipe.transformer))
    options = {"max_host_memory" if tier == "cpu" else tier: budget, "offload_to_disk_path": tmp_path}
    with (
        contextlib.nullcontext() if tier == "cpu" else simulated_gpu(),
        contextlib.closing(offload_disk.enable_group_offload(pipe, "cpu", **options)) as offload,
    ):
        encode(pipe)
        assert offload.stats().bytes_read > size_of(pipe.text_encoder_2)
        apply(pipe)
        assert torch.equal(picture(pipe, "a cat", 0, steps=1), expected) and not torch.equal(expected, unchanged)


def test_the_encoder_never_waits_for_a_resident_of_the_denoiser(saved, monkeypatch):
    waited, wait = [], HostTransfer.wait
    monkeypatch.setattr(HostTransfer, "has_arrived", False)
    monkeypatch.setattr(HostTransfer, "wait", lambda transfer: waited.append(transfer.group.name) or wait(transfer))
    pipe = loaded(*saved)
    budget = int(0.63 * size_of(pipe.transformer))
    with contextlib.closing(offload_disk.enable_group_offload(pipe, "cpu", max_host_memory=budget)):
        encode(pipe)
    assert waited and not [name for name in waited if name.startswith("transformer.")]


def test_ram_is_pinned_while_the_first_read_is_under_way(tmp_path, saved, monkeypatch):
    def wait_read(device, ticket):
        eventually(lambda: offload.stats().peak_host_bytes >= 0.9 * budget)
        ticket.wait()

    model = loaded(*saved).transformer
    budget, inputs = size_of(model) // 2, models.flux_inputs()
    monkeypatch.setattr(StreamDevice, "wait_read", wait_read)
    with simulated_gpu(), torch.no_grad():
        options = dict(max_host_memory=budget, offload_to_disk_path=tmp_path)
        with contextlib.closing(offload_disk.enable_group_offload(model, "cpu", **options)) as offload:
            assert torch.equal(model(**inputs)[0], saved[0].transformer(**inputs)[0])
            assert offload.stats().bytes_read >= 0.9 * size_of(model) and offload.stats().peak_host_bytes <= budget


def test_a_full_budget_makes_room_for_a_long_prompt(tmp_path):
    encoder, ids = models.t5(d_ff=5376, num_layers=24), torch.ones(14, 32, dtype=torch.long)
    options = dict(max_host_memory=size_of(encoder) // 2, offload_to_disk_path=tmp_path)
    with contextlib.closing(offload_disk.enable_group_offload(encoder, "cpu", **options)) as offload, torch.no_grad():
        first = encoder(ids, output_hidden_states=True)
        read = offload.stats().bytes_read
        assert torch.equal(encoder(ids, output_hidden_states=True)[0], first[0])
        assert offload.stats().bytes_read == read > 0
        assert offload.plan.host_bytes + sum(each.nbytes for each in first.hidden_states) <= size_of(encoder) // 2
