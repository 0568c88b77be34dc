"""An encoder that is called again with the same input is not read."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from tests.support import models
from tests.support.loras import lora_for
from tests.support.offloading import stream
from tests.support.simulated_gpu import simulated_gpu
from tests.support.twins.encoders import CONFIGS, encoder

pytestmark = pytest.mark.filterwarnings("error::offload_disk.errors.OffloadWarning")
wide_t5 = partial(models.t5, d_ff=2048)


def tokens(first=1):
    return torch.tensor([[first, 2, 3, 4]])


class Encoders:
    def __init__(self, folder, build=wide_t5, **options):
        self.plain, self.model = build(), build()
        self.offload = stream(self.model, folder, **options)

    def is_read(self, use=lambda model: model(tokens())[0]):
        before, seen = self.offload.stats(), []
        for model in (self.plain, self.model):
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                seen.append((use(model), torch.get_rng_state()))
        torch.testing.assert_close(seen[1], seen[0], rtol=0, atol=0)
        after = self.offload.stats()
        return after.results_reused == before.results_reused or after.prefetch_hits > before.prefetch_hits


def test_only_a_new_input_is_read(tmp_path):
    encoders = Encoders(tmp_path)
    read = [encoders.is_read(lambda model, n=n: model(tokens(n))[0].mul_(2)) for n in (1, 5, 1, 5, 1)]
    assert read == [True, True, False, False, False]
    before = encoders.offload.stats().bytes_read
    assert not encoders.is_read() and encoders.offload.stats().bytes_read == before
    hidden = lambda model: model(tokens(), output_hidden_states=True).hidden_states  # noqa: E731
    assert encoders.is_read(hidden) and not encoders.is_read(hidden)


@pytest.mark.parametrize("name", ["Qwen2_5_VLForConditionalGeneration", "Qwen3ForCausalLM"])
def test_a_language_model_whose_result_has_a_cache(tmp_path, name):
    def use(model, first):
        result = model(input_ids=tokens(first), output_hidden_states=True, use_cache=True)
        return result.hidden_states, result.past_key_values.layers[0].keys.add_(1)

    config, wide = CONFIGS[name][1], dict(intermediate_size=2048)
    changes = dict(text_config=config["text_config"] | wide) if "text_config" in config else wide
    encoders = Encoders(tmp_path, partial(encoder, name, **changes))
    assert [encoders.is_read(partial(use, first=n)) for n in (1, 5, 1, 5, 1)] == [True, True, False, False, False]


def test_a_new_seed_reads_no_encoder_of_a_pipeline(twins_of):
    twins = twins_of(
        lambda: models.wan_pipeline(text_encoder=models.t5(cls=type(models.wan_pipeline().text_encoder), d_ff=4096))
    )
    first = twins.agree(models.generate)
    again = twins.agree(lambda pipe: models.generate(pipe, generator=torch.Generator().manual_seed(1)))
    share = sum(weight.nbytes for weight in twins.plain.text_encoder.parameters()) / twins.nbytes
    assert first - again > share


@pytest.mark.parametrize("options", [dict(reuse_results=False), dict(max_host_memory="1GB")], ids=str)
def test_nothing_is_kept_when_it_is_off_or_nothing_streams(tmp_path, options):
    encoders = Encoders(tmp_path, **options)
    assert encoders.is_read() and encoders.is_read()


def layer(model):
    return model.encoder.block[0].layer[1].DenseReluDense


CHANGES = {
    "a weight is written": lambda model: layer(model).wo.weight.mul_(2),
    "a weight's data is written": lambda model: model.encoder.final_layer_norm.weight.data.add_(1),
    "a token's row is written": lambda model: model.shared.weight[1].add_(1),
    "a cast": lambda model: model.bfloat16().float(),
    "an attribute": lambda model: setattr(model.encoder.final_layer_norm, "variance_epsilon", 0.5),
    "a block is dropped": lambda model: model.encoder.block.pop(1),
    "a module is replaced": lambda model: setattr(layer(model), "act", nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("threshold", [pytest.param(0, marks=pytest.mark.exhaustive), "16kB"])
def test_a_changed_model_is_read_again(tmp_path, change, threshold):
    encoders = Encoders(tmp_path, persistence_threshold=threshold)
    encoders.is_read()
    encoders.is_read(lambda model: CHANGES[change](model) is None)
    assert encoders.is_read() and not encoders.is_read()


@pytest.mark.parametrize(
    "before, after",
    [({"style": 1}, {"detail": 1}), ([["style"], []], [[], ["style"]])],
    ids=["another key", "another list"],
)
def test_the_same_values_in_other_places_are_another_state(tmp_path, before, after):
    encoders = Encoders(tmp_path)
    setting = layer(encoders.model).setting = copy.deepcopy(before)
    assert encoders.is_read() and not encoders.is_read()
    if isinstance(setting, dict):
        setting["detail"] = setting.pop("style")
    else:
        setting[1].append(setting[0].pop())
    assert setting == after and encoders.is_read() and not encoders.is_read()


def test_an_option_of_a_quantized_weight_is_part_of_a_result(tmp_path):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    def build():
        quantize_(layer(model := wide_t5()), Int8DynamicActivationInt8WeightConfig())
        return model

    encoders = Encoders(tmp_path, build)
    assert encoders.is_read() and not encoders.is_read()
    encoders.is_read(lambda model: setattr(layer(model).wo.weight, "act_quant_kwargs", None))
    assert encoders.is_read() and not encoders.is_read()


def test_a_weight_of_the_users_own_class_is_always_used(tmp_path):
    class Own(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

    def build():
        norm = (model := wide_t5()).encoder.final_layer_norm
        norm._parameters["weight"] = norm.weight.detach().as_subclass(Own)
        return model

    with pytest.warns(UserWarning, match="cannot be streamed"):
        encoders = Encoders(tmp_path, build)
    assert encoders.is_read() and encoders.is_read()


def test_autocast_is_part_of_a_result(tmp_path):
    encoders, narrow = Encoders(tmp_path), torch.autocast("cpu", torch.bfloat16)(lambda model: model(tokens())[0])
    assert encoders.is_read() and encoders.is_read(narrow) and not encoders.is_read(narrow) and not encoders.is_read()


def test_dropout_hooks_and_gradients_always_run(tmp_path):
    def hooked(model):
        seen = []
        with layer(model).register_forward_hook(lambda *call: seen.append(1)):
            return model(tokens())[0], len(seen)

    encoders = Encoders(tmp_path, partial(wide_t5, dropout_rate=0.5))
    encoders.is_read()
    for use in (hooked, torch.enable_grad()(lambda model: model(tokens())[0]), lambda m: m.train()(tokens())[0]):
        assert encoders.is_read(use) and encoders.is_read(use)


def test_the_scale_of_a_lora_is_part_of_a_result(twins_of):
    twins = twins_of(lambda: models.sd_pipeline(text_encoder=models.clip(intermediate_size=2048)))
    lora = lora_for(twins.plain.text_encoder, "text_encoder")
    twins.agree(lambda pipe: pipe.load_lora_weights(copy.deepcopy(lora)))
    for scale in (1.0, 0.5, 0.5, 1.0):
        twins.agree(lambda pipe, scale=scale: pipe.encode_prompt("a fox", "cpu", 1, False, lora_scale=scale)[0])
    assert twins.stats.results_reused == 1


def test_results_take_a_sixteenth_of_the_model_at_most_and_go_at_a_release(tmp_path):
    encoders = Encoders(tmp_path)
    nbytes = sum(weight.nbytes for weight in encoders.plain.parameters())
    large = lambda model: model(torch.ones(nbytes // 15 // 4 // models.WIDTH, 1, dtype=torch.long))[0]  # noqa: E731
    assert encoders.is_read(large) and encoders.is_read(large)
    encoders.is_read()
    encoders.offload.release()
    assert encoders.is_read()


def test_on_the_simulated_gpu(tmp_path):
    model = wide_t5()
    with torch.no_grad():
        expected = model(tokens())[0]
        with simulated_gpu():
            offload = stream(model, tmp_path)
            assert all(torch.equal(model(tokens())[0], expected) for _ in range(2))
            assert offload.stats().results_reused == 1
            offload.close()
