"""LoRA through diffusers and peft, on denoisers and text encoders."""

import peft
import pytest
import torch

from tests.support import models
from tests.support.loras import lora_for
from tests.support.pairs import Net, sampled

exhaustive = pytest.mark.exhaustive
PIPELINES = {"flux": (models.flux_pipeline, "transformer"), "sd": (models.sd_pipeline, "unet")}
CASES = [
    ("flux", "checkpoint-block"),
    ("sd", "memory-leaf"),
    *(pytest.param(name, setup, marks=exhaustive) for name in PIPELINES for setup in ("persisted", "ram")),
]


def generate(pipe):
    return models.generate(pipe, num_inference_steps=1, output_type="latent")


def loras(name, count, text_encoder=True):
    build, denoiser = PIPELINES[name]
    pipe = build()
    parts = [denoiser, "text_encoder"] if text_encoder else [denoiser]
    return [
        {key: weight for part in parts for key, weight in lora_for(getattr(pipe, part), part, seed).items()}
        for seed in range(count)
    ]


def follow(pair, *steps):
    """After each step the outputs agree, and differ from those before it."""
    before = pair.both(pair.run)[0]
    for step in steps:
        pair.both(step)
        expected, output = pair.both(pair.run)
        assert torch.equal(output, expected) and not torch.equal(output, before)
        before = output


@pytest.mark.parametrize(("name", "setup"), CASES)
@pytest.mark.slow
def test_adapters_come_and_go_without_a_write(make_pair, name, setup):
    first, second = loras(name, 2)
    pair = make_pair(setup, PIPELINES[name][0], generate)
    written = pair.offload.stats().bytes_written
    follow(
        pair,
        lambda pipe: pipe.load_lora_weights(dict(first), adapter_name="a"),
        lambda pipe: pipe.load_lora_weights(dict(second), adapter_name="b", low_cpu_mem_usage=False),
        lambda pipe: pipe.set_adapters(["a", "b"], [0.3, 0.8]),
        lambda pipe: pipe.disable_lora(),
        lambda pipe: (pipe.enable_lora(), pipe.delete_adapters("b")),
    )
    assert "lora" in str(list(pair.model.text_encoder.state_dict()))
    scale = "joint_attention_kwargs" if name == "flux" else "cross_attention_kwargs"
    pair.agree(lambda pipe: models.generate(pipe, num_inference_steps=1, **{scale: {"scale": 0.5}}))
    follow(pair, lambda pipe: pipe.unload_lora_weights())
    pair.check()
    assert pair.offload.stats().bytes_written == written


@pytest.mark.parametrize(("name", "setup"), CASES)
def test_hotswapping_writes_nothing(make_pair, name, setup):
    first, second = loras(name, 2, text_encoder=False)
    pair = make_pair(setup, PIPELINES[name][0], generate)
    written = pair.offload.stats().bytes_written
    pair.both(lambda pipe: pipe.enable_lora_hotswap(target_rank=8))
    follow(
        pair,
        lambda pipe: pipe.load_lora_weights(dict(first), adapter_name="a"),
        lambda pipe: pipe.load_lora_weights(dict(second), adapter_name="a", hotswap=True),
    )
    assert pair.offload.stats().bytes_written == written


@pytest.mark.parametrize(("name", "setup"), CASES)
@pytest.mark.slow
def test_a_lora_from_before_offloading_is_fused_and_unfused(make_pair, name, setup):
    (lora,) = loras(name, 1)
    pair = make_pair(setup, PIPELINES[name][0], generate, before=lambda pipe: pipe.load_lora_weights(dict(lora)))
    parts = [PIPELINES[name][1], "text_encoder"]
    follow(
        pair,
        lambda pipe: pipe.fuse_lora(parts, lora_scale=0.5),
        lambda pipe: (pipe.unfuse_lora(parts), pipe.disable_lora()),
        lambda pipe: (pipe.enable_lora(), pipe.fuse_lora(parts, safe_fusing=True), pipe.unload_lora_weights()),
    )
    pair.check()


def adapt(model, targets=("up", "down", "conv"), **options):
    config = peft.LoraConfig(target_modules=targets, r=2, init_lora_weights=False, **options)
    peft.inject_adapter_in_model(config, model)


def layers(model):
    return [layer for layer in model.modules() if isinstance(layer, peft.tuners.lora.LoraLayer)]


def merge(model):
    for layer in layers(model):
        layer.merge()


def unmerge(model):
    for layer in layers(model):
        layer.unmerge()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("options", "setup"), sampled(dict(lora={}, dora={"use_dora": True}, bias={"lora_bias": True}))
)
def test_pefts_variants(pair, options, mode):
    for step in (lambda model: adapt(model, **options), merge, unmerge):
        pair.both(step, mode)
        pair.agree(pair.run, mode)
    pair.check(mode)


@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_an_adapter_that_starts_from_the_base_weight(disk_pair, init):
    config = peft.LoraConfig(target_modules=["up"], r=2, init_lora_weights=init)
    disk_pair.both(lambda model: peft.inject_adapter_in_model(config, model))
    disk_pair.check()


def test_a_peft_model_around_an_offloaded_one(disk_pair):
    def wrap_and_merge(model):
        config = peft.LoraConfig(target_modules=["up"], modules_to_save=["conv"], init_lora_weights=False)
        wrapped = peft.get_peft_model(model, config)
        return wrapped(), peft.get_peft_model_state_dict(wrapped), wrapped.merge_and_unload()()

    disk_pair.agree(wrap_and_merge)
    disk_pair.check()


def test_an_unfused_lora_reads_no_more_than_none(disk_pair):
    def steady_step():
        disk_pair.both(lambda model: (model(), model()))
        return disk_pair.growth(disk_pair.run, "bytes_read")

    without = steady_step()
    disk_pair.both(lambda model: adapt(model, ["up", "down"]))
    assert 0 < steady_step() <= without


@pytest.mark.parametrize("calls", [True, False], ids=["with calls", "without calls"])
def test_fusing_all_day_does_not_grow_the_folder(make_pair, disk_setup, calls):
    pair = make_pair(disk_setup, lambda: Net(width=192, blocks=6), max_host_memory="2MiB")
    pair.both(adapt)
    model_bytes = sum(weight.nbytes for weight in pair.plain.parameters())
    for _ in range(3):
        for step in (merge, unmerge):
            pair.both(step)
            if calls:
                pair.agree(pair.run)
            assert pair.spilled_bytes() < 3 * model_bytes
    assert pair.offload.stats().bytes_written > 5 * model_bytes
    pair.check()
