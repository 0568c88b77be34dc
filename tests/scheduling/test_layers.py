"""Layers that never see the latents leave the stream, and nothing that a user does shows that."""

import copy

import diffusers
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import offload_disk
from offload_disk.api import dry_plan
from offload_disk.integrations import timestep_layers
from offload_disk.plan import Tier
from tests.support import denoisers, models
from tests.support.denoisers import STEPS, denoise
from tests.support.loras import lora_for
from tests.support.offloading import both_levels, bytes_used, stream
from tests.support.simulated_gpu import simulated_gpu

pytestmark = pytest.mark.filterwarnings("error::offload_disk.errors.OffloadWarning")
MODULATION = "transformer_blocks.1.norm1.linear"


class Twins:
    def __init__(self, folder, build=denoisers.flux, before=lambda pipe: None, **options):
        self.plain, self.pipe = build(), build()
        before(self.plain)
        before(self.pipe)
        self.nbytes = sum(weight.nbytes for weight in self.plain.transformer.parameters())
        self.offload = stream(self.pipe, folder, share_passes=False, **options)

    def agree(self, action=denoise):
        """Does the same to both. Returns what was read and used, in sizes of the model."""
        before, seen = bytes_used(self.offload), []
        for pipe in (self.plain, self.pipe):
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                torch.manual_seed(0)
                seen.append((action(pipe), torch.get_rng_state()))
        torch.testing.assert_close(seen[1], seen[0], rtol=0, atol=0)
        return (bytes_used(self.offload) - before) / self.nbytes

    @property
    def reused(self):
        return {placed.name for placed in self.offload.plan.groups if placed.group.reused}

    @property
    def share(self):
        """Of the model, what a step still reads."""
        return 1 - self.offload.plan.reused_bytes / self.nbytes


def at_step(step, action):
    def callback(pipe, index, timestep, tensors):
        if index == step:
            action(pipe, tensors)
        return tensors

    return dict(callback_on_step_end=callback, callback_on_step_end_tensor_inputs=["latents", "prompt_embeds"])


@pytest.mark.parametrize(
    ("build", "guided", "share"),
    [(denoisers.flux, False, 0.75), (denoisers.qwen_image, True, 0.70), (denoisers.wan, True, 0.87)],
    ids=["flux", "qwen-image", "wan"],
)
@both_levels
def test_only_the_first_step_reads_all(tmp_path, build, guided, share, level):
    twins, passes = Twins(tmp_path, build, level=level), 1 + guided
    first = twins.agree(lambda pipe: denoise(pipe, guided=guided))
    assert twins.share < share
    assert first < 1.1 * passes * (1 + (STEPS - 1) * twins.share)
    new_prompt = twins.agree(lambda pipe: denoise(pipe, prompt=1, guided=guided))
    assert new_prompt < 1.15 * passes * (1 + (STEPS - 1) * twins.share)
    read = twins.offload.stats().bytes_read
    new_seed = twins.agree(lambda pipe: denoise(pipe, prompt=1, seed=1, guided=guided))
    assert new_seed < 1.1 * passes * STEPS * twins.share
    assert (twins.offload.stats().bytes_read - read) / twins.nbytes == new_seed  # no read is dropped any more
    stats, plan = twins.offload.stats(), twins.offload.plan
    assert stats.results_reused >= passes * (3 * STEPS - 2) * len(twins.reused) and not stats.stand_in_reads
    assert plan.result_bytes <= twins.nbytes / 16


@pytest.mark.parametrize("build", [denoisers.flux, denoisers.qwen_image, denoisers.wan])
def test_the_dry_run_guesses_the_layers_that_a_run_finds(tmp_path, build, monkeypatch):
    monkeypatch.setattr(timestep_layers, "_STEPS", 3)
    monkeypatch.setattr(timestep_layers, "_TEXT_TOKENS", denoisers.TEXT_TOKENS)
    twins = Twins(tmp_path, build)
    denoise(twins.pipe, steps=3)
    models = {"transformer": twins.plain.transformer}
    dry = dry_plan(models, "cpu", later_step=True, offload_to_disk_path=tmp_path, persistence_threshold=0)
    assert dry.bytes_per_step == pytest.approx(twins.offload.plan.bytes_per_step, rel=0.05)
    assert dry.saved_bytes_per_step == dry.reused_bytes > 0


def test_it_can_be_turned_off(tmp_path):
    twins = Twins(tmp_path, reuse_results=False)
    assert twins.agree() >= STEPS
    assert not twins.reused and not twins.offload.stats().results_reused


def test_nothing_is_reused_when_nothing_streams(tmp_path):
    twins = Twins(tmp_path, max_host_memory="1GB")
    twins.agree()
    assert not twins.reused and not twins.offload.stats().results_reused


def test_the_memory_of_reused_layers_goes_to_the_others(tmp_path):
    nbytes = sum(weight.nbytes for weight in denoisers.flux().transformer.parameters())
    twins = Twins(tmp_path, max_host_memory=int(0.95 * nbytes))
    assert twins.offload.plan.bytes_per_step > 0
    twins.agree()
    assert twins.offload.plan.bytes_per_step == 0
    twins.agree()  # the very first step had no room for its results
    assert twins.agree() == 0
    assert twins.offload.plan.host_bytes <= 0.95 * nbytes


def test_a_budget_does_not_decide_which_layers_are_reused(tmp_path):
    streamed = Twins(tmp_path / "streamed")
    half = Twins(tmp_path / "half", max_host_memory=streamed.nbytes // 2)
    assert streamed.agree() > half.agree() > 0
    assert half.reused == streamed.reused != set()


@pytest.mark.parametrize("share", [0.12, 0.3])
def test_a_small_budget_holds(tmp_path, share):
    nbytes = sum(weight.nbytes for weight in denoisers.flux().transformer.parameters())
    twins = Twins(tmp_path, max_host_memory=int(share * nbytes))
    assert twins.agree() > 0 and twins.agree(lambda pipe: denoise(pipe, prompt=1)) > 0
    assert twins.offload.stats().peak_host_bytes <= share * nbytes


@pytest.mark.parametrize("tier", [Tier.DISK, Tier.HOST])
def test_on_the_simulated_gpu(tmp_path, tier):
    pipe = denoisers.flux()
    expected = [denoise(pipe, prompt) for prompt in (0, 1)]
    with simulated_gpu():
        offload = stream(pipe, tmp_path if tier is Tier.DISK else None)
        assert all(torch.equal(denoise(pipe, prompt), expected[prompt]) for prompt in (0, 1))
        assert offload.stats().results_reused > 0
        assert {placed.tier for placed in offload.plan.groups if placed.group.reused} == {tier}
        offload.close()


def test_a_lone_model_reuses_what_repeats(tmp_path):
    plain, model = (denoisers.flux().transformer for _ in range(2))
    offload, counts = stream(model, tmp_path), []
    with torch.no_grad():
        for _ in range(3):
            for step in range(STEPS):
                inputs = models.flux_inputs() | dict(timestep=torch.tensor([1 - step / 10]))
                inputs["hidden_states"] = torch.randn(1, 16, 16)
                assert torch.equal(model(**inputs)[0], plain(**inputs)[0])
            counts.append(offload.stats().results_reused)
    assert counts[2] - counts[1] >= STEPS * 8


def test_an_argument_that_keeps_changing_is_taken_for_the_latents(tmp_path):
    def shift(pipe, index, timestep, tensors):
        return {"prompt_embeds": tensors["prompt_embeds"] + 1}

    twins = Twins(tmp_path, denoisers.wan)
    options = dict(callback_on_step_end=shift, callback_on_step_end_tensor_inputs=["prompt_embeds"])
    assert twins.agree(lambda pipe: denoise(pipe, steps=8, **options)) < 8 * 1.2
    assert twins.reused and not any("attn2" in name for name in twins.reused)


def modulation(pipe):
    return pipe.transformer.get_submodule(MODULATION)


def edit_in_place(pipe, tensors):
    tensors["prompt_embeds"].data.mul_(2)


def replace_weight(pipe, tensors):
    modulation(pipe).weight = nn.Parameter(modulation(pipe).weight.detach() * 2)


def patch_forward(pipe, tensors):
    layer = modulation(pipe)
    layer.forward = lambda x, forward=layer.forward: forward(x) * 2


def write_by_address(pipe, tensors):
    torch.from_dlpack(modulation(pipe).bias.detach()).add_(1)


CHANGES = {
    "a weight is written": lambda pipe, tensors: modulation(pipe).weight.mul_(2),
    "a weight before it is written": lambda pipe, t: pipe.transformer.time_text_embed.text_embedder.linear_1.bias.add_(
        1
    ),
    "its data is assigned": lambda pipe, tensors: setattr(modulation(pipe).bias, "data", modulation(pipe).bias + 1),
    "a weight is replaced": replace_weight,
    "a weight is written by its address": write_by_address,
    "a bias is removed": lambda pipe, tensors: setattr(modulation(pipe), "bias", None),
    "a cast loses bits": lambda pipe, tensors: modulation(pipe).bfloat16().float(),
    "the prompt is edited in place": edit_in_place,
    "forward is patched": patch_forward,
    "the schedule is edited": lambda pipe, tensors: pipe.scheduler.timesteps[3:].mul_(0.9),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_steps(tmp_path, change):
    twins = Twins(tmp_path)
    twins.agree(lambda pipe: denoise(pipe, **at_step(2, CHANGES[change])))
    before = twins.offload.stats().results_reused
    twins.agree()
    assert twins.offload.stats().results_reused > before > 0


def test_hooks_fire_once_and_may_edit(tmp_path):
    def run(pipe):
        seen = []

        def record(module, args, output):
            seen.append(output.clone())
            output.mul_(1.5)

        def shift(module, args):
            return (args[0] + len(seen) // 4,)

        with modulation(pipe).register_forward_hook(record), modulation(pipe).register_forward_pre_hook(shift):
            return denoise(pipe), seen

    twins = Twins(tmp_path)
    twins.agree(run)
    twins.agree(run)
    assert twins.reused


def test_a_forward_that_counts_is_always_called(tmp_path, monkeypatch):
    calls, forward = [], nn.Linear.forward

    def run(pipe):
        calls.clear()
        return denoise(pipe), len(calls)

    twins = Twins(tmp_path)
    twins.agree()
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: calls.append(1) or forward(self, x))
    twins.agree(run)


def test_a_mode_sees_every_operator(tmp_path):
    def run(pipe):
        with FlopCounterMode(display=False) as counter:
            return denoise(pipe, steps=2), counter.get_total_flops()

    twins = Twins(tmp_path)
    twins.agree()
    twins.agree(run)


def test_autocast_is_part_of_a_result(tmp_path):
    def run(pipe):
        with torch.autocast("cpu", torch.bfloat16):
            return denoise(pipe)

    twins = Twins(tmp_path)
    for action in (denoise, run, denoise):
        twins.agree(action)
    assert twins.reused


def test_dropout_before_a_layer_draws_what_it_always_does(tmp_path):
    def add_dropout(pipe):
        norm = pipe.transformer.transformer_blocks[1].norm1
        norm.silu = nn.Sequential(norm.silu, nn.Dropout(0.5).train())

    twins = Twins(tmp_path, before=add_dropout)
    twins.agree()
    assert twins.reused and MODULATION not in twins.reused


@pytest.mark.slow
def test_under_a_lora_the_base_layer_is_reused_at_any_scale(tmp_path):
    twins = Twins(tmp_path)
    twins.agree()
    lora = lora_for(twins.plain.transformer, "transformer")
    lora |= {f"transformer.{MODULATION}.lora_A.weight": models.noise(4, 128) / 9}
    lora |= {f"transformer.{MODULATION}.lora_B.weight": models.noise(768, 4) / 9}
    twins.agree(lambda pipe: pipe.load_lora_weights(copy.deepcopy(lora)))
    for scale in (1.0, 0.5):
        twins.agree(lambda pipe, scale=scale: denoise(pipe, joint_attention_kwargs={"scale": scale}))
    assert f"{MODULATION}.base_layer" in twins.reused
    twins.agree(lambda pipe: pipe.fuse_lora() or denoise(pipe))


def test_with_a_step_cache(tmp_path):
    config = diffusers.FirstBlockCacheConfig(threshold=0.3)
    twins = Twins(tmp_path, before=lambda pipe: pipe.transformer.enable_cache(config))
    twins.agree()
    twins.agree(lambda pipe: denoise(pipe, prompt=1))
    assert twins.offload.stats().results_reused > 0


def test_with_layerwise_casting(tmp_path):
    def cast(pipe):
        pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32, skip_modules_pattern=("norm_",))

    twins = Twins(tmp_path, before=cast)
    twins.agree(lambda pipe: denoise(pipe, steps=3))
    assert MODULATION in twins.reused and twins.offload.stats().results_reused >= 2 * len(twins.reused)


def test_with_quantized_weights(tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    twins = Twins(tmp_path, before=lambda pipe: quantize_(pipe.transformer, Int8WeightOnlyConfig()))
    twins.agree(lambda pipe: denoise(pipe, steps=3))
    assert MODULATION in twins.reused and twins.offload.stats().results_reused >= 2 * len(twins.reused)


def test_generations_of_unlike_size_and_length(tmp_path):
    twins = Twins(tmp_path)
    for steps, size in ((4, 32), (7, 64), (1, 32), (4, 32)):
        twins.agree(lambda pipe, steps=steps, size=size: denoise(pipe, steps=steps, height=size))
    assert twins.reused


def test_gradients_pass_through_reused_layers(tmp_path):
    def gradient(pipe):
        inputs = models.flux_inputs()
        with torch.enable_grad():
            pooled = inputs["pooled_projections"].requires_grad_()
            return torch.autograd.grad(pipe.transformer.requires_grad_(False)(**inputs)[0].sum(), pooled)

    twins = Twins(tmp_path)
    twins.agree()
    twins.agree(gradient)
    assert twins.reused


def test_compiled_blocks_are_left_alone(tmp_path):
    twins = Twins(tmp_path, lambda: denoisers.flux(num_layers=1, num_single_layers=1))
    twins.agree()
    twins.agree(lambda pipe: pipe.transformer.compile_repeated_blocks(backend="eager", fullgraph=True))
    twins.agree(lambda pipe: denoise(pipe, steps=2))
    assert twins.reused and not any("blocks" in path for path in twins.reused)


def test_an_error_in_a_precomputing_pass_leaves_no_mode_behind(tmp_path):
    twins = Twins(tmp_path)
    with twins.pipe.transformer.proj_out.register_forward_hook(lambda *call: 1 / 0), pytest.raises(ZeroDivisionError):
        denoise(twins.pipe)
    assert not torch._C._len_torch_function_stack()
    twins.agree()
    assert twins.reused


def test_a_tiled_vae_gets_the_memory_of_the_idle_denoiser(tmp_path):
    def build():
        pipe = models.flux_pipeline(transformer=denoisers.flux().transformer, vae=models.vae(**wide, shift_factor=0.1))
        pipe.vae.enable_tiling()
        return pipe

    def generate(pipe):
        def note(*call):
            marks.append(offload_disk.offload_of(twins.pipe).stats().bytes_read)

        marks.clear()
        with pipe.vae.decoder.register_forward_hook(note):
            return models.generate(pipe, height=48, width=48, num_inference_steps=4)

    wide, marks = dict(block_out_channels=(64, 64), layers_per_block=2), []
    twins = Twins(tmp_path, build, max_host_memory="8MB", reuse_results=False)
    for learnt_after in (4, 1):
        twins.agree(generate)
        assert len(marks) == 16 and marks[-1] == marks[learnt_after]
        assert {placed.tier for placed in twins.offload.plan.groups if placed.name.startswith("decoder")} == {Tier.HOST}
