"""Whatever decides a layer's output is part of its result's key, or the layer is called."""

import pytest
import torch
from torch import nn

from tests.scheduling.test_layers import Twins
from tests.support import denoisers
from tests.support.denoisers import denoise

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be streamed", "ignore:MatMul8bitLt")
QUANTIZED = {"transformer_blocks.0.norm1.linear", "time_text_embed.text_embedder.linear_2"}


def small():
    return denoisers.flux(num_layers=1, num_single_layers=2)


def generate(pipe, **arguments):
    return denoise(pipe, steps=3, **arguments)


def norm(pipe):
    return pipe.transformer.transformer_blocks[0].norm1


def loosen_bias(pipe):
    layer = norm(pipe).linear
    layer.bias = layer._parameters.pop("bias").detach()


def scale_by_class(pipe):
    class Scaled(torch.Tensor):
        factor = 1.0

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is not nn.functional.linear:
                return super().__torch_function__(func, types, args, kwargs)
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args) * cls.factor

    norm(pipe).linear.bias = nn.Parameter(norm(pipe).linear.bias.detach().as_subclass(Scaled), requires_grad=False)


def with_bitsandbytes(pipe):
    from bitsandbytes.nn import Linear8bitLt

    for path in QUANTIZED:
        old = pipe.transformer.get_submodule(path)
        new = Linear8bitLt(old.in_features, old.out_features, has_fp16_weights=False, threshold=6.0)
        new.load_state_dict(old.state_dict())
        pipe.transformer.set_submodule(path, new.to("cpu").eval())


def with_torchao(pipe):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantize_(norm(pipe), Int8DynamicActivationInt8WeightConfig())


CHANGES = {
    "a bias that is a plain attribute": (loosen_bias, lambda layer: layer.bias.add_(1)),
    "a weight's own class": (scale_by_class, lambda layer: setattr(type(layer.bias), "factor", 0.5)),
    "an option in the layer's state": (with_bitsandbytes, lambda layer: setattr(layer.state, "threshold", 0.05)),
    "an option in the weight": (with_torchao, lambda layer: setattr(layer.weight, "act_quant_kwargs", None)),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_that_writes_no_weight(tmp_path, case):
    prepare, change = CHANGES[case]
    twins = Twins(tmp_path, small, before=prepare)
    twins.agree(generate)
    twins.agree(lambda pipe: change(norm(pipe).linear))
    twins.agree(generate)
    assert twins.offload.stats().results_reused > 0


def test_a_quantizer_that_sets_itself_up_is_reused_from_the_second_step(tmp_path):
    twins = Twins(tmp_path, small, before=with_bitsandbytes)
    twins.agree(generate)
    assert twins.reused >= QUANTIZED
    assert twins.offload.stats().results_reused == 2 * len(twins.reused)


def test_a_write_in_the_first_pass_only_delays_reuse(tmp_path):
    def write_once(pipe):
        def write(layer, args):
            layer.weight.mul_(2)
            handle.remove()

        handle = pipe.transformer.x_embedder.register_forward_pre_hook(write)

    untouched, written = Twins(tmp_path / "untouched", small), Twins(tmp_path / "written", small, before=write_once)
    untouched.agree(generate)
    written.agree(generate)
    assert written.reused == untouched.reused != set()


def test_a_patched_linear_function_is_always_called(tmp_path, monkeypatch):
    calls, linear = [], nn.functional.linear

    def run(pipe):
        calls.clear()
        return generate(pipe), len(calls)

    twins = Twins(tmp_path, small)
    monkeypatch.setattr(nn.functional, "linear", lambda *args: calls.append(1) or linear(*args))
    assert twins.agree(run) > 0


def test_precomputing_writes_to_none_of_a_hooks_tensors(tmp_path):
    def run(pipe):
        total, seen = torch.zeros(1, 768), []

        def hook(module, args, output):
            torch._foreach_add_([output, total], 1.0)
            output[0, :1].apply_(lambda value: seen.append(value) or value)

        with norm(pipe).linear.register_forward_hook(hook):
            return generate(pipe), total, seen

    twins = Twins(tmp_path, small)
    twins.agree(run)
    assert twins.reused


def test_an_argument_can_still_be_resized(tmp_path):
    twins, text = Twins(tmp_path, small), torch.ones(1, denoisers.TEXT_TOKENS, denoisers.WIDTH)
    twins.agree(lambda pipe: generate(pipe, prompt_embeds=text))
    assert twins.reused and text.untyped_storage().resizable()
