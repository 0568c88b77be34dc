"""`--lora` on a model with two experts, and with other flags."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from offload_disk import load_adapter
from offload_disk.errors import OffloadWarning
from offload_disk.recipes.choices import Choices, Named
from offload_disk.recipes.recipe import resolve
from tests.support import models
from tests.support.commands import (  # noqa: F401
    SHORT,
    SMALL,
    assert_saved,
    checkpoints,
    invoke,
    pixels,
    plain,
    refusal,
    run,
    workplace,
)
from tests.support.loras import lora_for
from tests.support.trainers import TRAINERS, train


@pytest.mark.usefixtures("workplace")
@pytest.mark.parametrize(
    ("flags", "said", "loaded"),
    [
        ("--lora a.sft", "transformer and transformer_2", ["a", "a"]),
        ("--lora a.sft --lora transformer_2=b.sft", "transformer", ["a", "b"]),
        pytest.param(
            "--lora transformer=a.sft --lora transformer_2=b.sft --lora c.sft",
            "transformer and transformer_2",
            ["ac", "bc"],
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_a_lora_goes_to_the_experts_that_no_other_names(flags, said, loaded):
    files = {name: lora_for(models.wan(), "transformer", seed) for seed, name in enumerate("abc")}
    for name, file in files.items():
        save_file(file, f"{name}.sft")
    with pytest.warns(OffloadWarning, match=rf"\.sft is applied to {said}\. "):
        run(f"wan {SMALL} {SHORT} --frames 1 --steps 3 {flags} -o still.png")
    pipe = plain("wan")
    for expert, names in zip((pipe.transformer, pipe.transformer_2), loaded, strict=True):
        for name in names:
            expert.load_lora_adapter(files[name], adapter_name=name)
        expert.set_adapters(list(names))
    assert_saved("still.png", pixels(pipe, num_frames=1, num_inference_steps=3)[0, 0])


@pytest.mark.exhaustive
@pytest.mark.usefixtures("workplace")
@pytest.mark.parametrize("kind", ["dora", "diff"])
def test_plan_and_a_run_in_fp8_take_every_kind(kind):
    save_file(train(models.flux(), models.flux(), TRAINERS["kohya"], kind, "lora_unet_"), "a.safetensors")
    assert invoke("flux --device cpu --lora a.safetensors", "plan").exit_code == 0
    run(f"flux {SMALL} {SHORT} --fp8 --lora a.safetensors:0.5 -o out.png")
    pipe = plain("flux")
    load_adapter(pipe, "a.safetensors", scale=0.5)
    pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn)
    assert_saved("out.png", pixels(pipe)[0])


@pytest.mark.usefixtures("workplace")
def test_a_rerun_notices_another_alpha_in_the_config_of_peft():
    Path("style").mkdir()
    save_file(lora_for(models.unet(), "unet"), "style/adapter_model.safetensors")
    identities = []
    for alpha in 4, 8:
        Path("style/adapter_config.json").write_text(json.dumps({"lora_alpha": alpha}))
        identities.append(resolve(Choices("sd", loras=[Named(None, "style")])).identity())
    assert identities[0] != identities[1]


@pytest.mark.usefixtures("workplace")
def test_a_pickle_of_other_objects_is_refused_without_advice_to_trust_it():
    torch.save({"lora": Path("a")}, "style.pt")
    assert refusal(f"sd {SMALL} --lora style.pt").endswith("nor a pickle of tensors.\n")
