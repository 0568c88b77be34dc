"""Scales of LoRAs that diffusers loaded."""

import pytest
import torch
from diffusers import FluxTransformer2DModel

from offload_disk.adapters import saved_scales, scales_of, set_scales
from offload_disk.errors import ArgumentError
from tests.support.loras import lora_for


@pytest.fixture
def model():
    sizes = dict(num_layers=1, num_single_layers=1, attention_head_dim=8, num_attention_heads=1, joint_attention_dim=8)
    model = FluxTransformer2DModel(**sizes, pooled_projection_dim=8, axes_dims_rope=[2, 2, 4])
    for name, lora in {name: lora_for(model, "transformer", rank=3) for name in "ab"}.items():
        model.load_lora_adapter(lora, adapter_name=name, metadata=_config(lora))
    return model


def _config(lora):
    layers = sorted({key.removeprefix("transformer.").partition(".lora_")[0] for key in lora})
    return {"transformer.r": 3, "transformer.lora_alpha": 7, "transformer.target_modules": layers}


def _query(model):
    return model.transformer_blocks[0].attn.to_q(torch.ones(8))


def test_scales_are_those_of_set_adapters_and_unnamed_adapters_are_off(model):
    model.set_adapters(["a"], [0.7])
    expected = _query(model)
    model.set_adapters(["a", "b"], [0.1, 0.3])
    assert scales_of(model) == {"a": 0.1, "b": 0.3}
    model.disable_lora()
    assert scales_of(model) == {}
    set_scales(model, {"a": 0.7})
    assert scales_of(model) == {"a": 0.7}
    assert torch.equal(_query(model), expected)


def test_saved_scales_keep_those_of_single_layers(model):
    model.set_adapters(["a"], [0.5])
    model.transformer_blocks[0].attn.to_q.set_scale("a", 2)
    expected, restore = _query(model), saved_scales(model)
    set_scales(model, {"a": 1, "b": 1})
    restore()
    assert torch.equal(_query(model), expected)


@pytest.mark.parametrize("scales", [{"a": 2, "c": 1}, {"a": 2, "b": float("nan")}, {"a": "1"}])
def test_a_refusal_changes_nothing(model, scales):
    before = scales_of(model)
    with pytest.raises(ArgumentError):
        set_scales(model, scales)
    assert scales_of(model) == before
