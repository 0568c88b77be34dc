"""An adapter that is too large to stay on the onload device streams from its file, with its blocks."""

from contextlib import closing

import pytest
import torch
from safetensors.torch import save_file

from offload_disk.adapters import load_adapter, set_scales
from offload_disk.plan import BudgetError
from tests.adapters.test_layers import FLUX, output
from tests.support import models
from tests.support.loras import lora_for
from tests.support.offloading import stream
from tests.support.rigs import rig_on
from tests.support.trainers import TRAINERS, train

BUDGET = 3 << 20


def build():
    return models.flux(num_layers=3, num_single_layers=6, num_attention_heads=8).bfloat16()


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("is_loaded_first", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_an_adapter_larger_than_the_budget_streams_and_writes_nothing(is_loaded_first, compress, tmp_path):
    file = train(build().float(), build().float(), TRAINERS["comfyui"], "diff", "diffusion_model.")
    save_file({key: tensor.bfloat16() for key, tensor in file.items() if "final" not in key}, tmp_path / "big.sft")
    size = (tmp_path / "big.sft").stat().st_size
    assert size > BUDGET
    build().save_pretrained(tmp_path / "flux")
    plain, model, bare = (FLUX.from_pretrained(tmp_path / "flux", dtype=torch.bfloat16) for _ in range(3))
    options = dict(max_host_memory=BUDGET, compress=compress, reuse_results=False)
    with closing(stream(bare, tmp_path / "spill", **options)):
        without, spills = output(bare), set(tmp_path.glob("spill/*.safetensors"))

    for each in [plain, model] if is_loaded_first else [plain]:
        load_adapter(each, tmp_path / "big.sft")
    with closing(stream(model, tmp_path / "spill", **options)) as offload:
        if not is_loaded_first:
            output(model)
            load_adapter(model, tmp_path / "big.sft")
        for scales in {"big": 0.5}, {}, {"big": 1}:
            for each in plain, model:
                set_scales(each, scales)
            before = offload.stats().bytes_read
            assert torch.equal(output(model), output(plain))
            assert torch.equal(output(plain), without) == (not scales)
        assert offload.stats().bytes_read - before > size
        assert offload.stats().peak_host_bytes <= BUDGET
        assert offload.stats().bytes_written == 0 and set(tmp_path.glob("spill/*.safetensors")) == spills


@pytest.mark.parametrize("cause", ["no room for a plan", "a smaller budget"])
def test_an_adapter_streams_as_soon_as_it_has_to(cause, tmp_path):
    build().save_pretrained(tmp_path / "flux")
    save_file(lora_for(build(), "transformer", rank=2 if "room" in cause else 64), tmp_path / "lora.safetensors")
    plain, model = (FLUX.from_pretrained(tmp_path / "flux", dtype=torch.bfloat16) for _ in range(2))
    with pytest.raises(BudgetError) as raised:
        stream(model, tmp_path / "spill", max_host_memory="1KB")
    budget = raised.value.least + (tmp_path / "lora.safetensors").stat().st_size // 2
    for each in plain, model:
        load_adapter(each, tmp_path / "lora.safetensors")
    if cause == "a smaller budget":
        stream(model, tmp_path / "spill")
        output(model)
    with closing(stream(model, tmp_path / "spill", max_host_memory=budget)) as offload:
        assert torch.equal(output(model), output(plain))
        assert offload.stats().bytes_read > 0 and not list(tmp_path.glob("spill/*.safetensors"))


@pytest.mark.parametrize("budget", [pytest.param(None, marks=pytest.mark.exhaustive), BUDGET])
@pytest.mark.parametrize("device", ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_on_a_device(device, budget, tmp_path):
    file = train(build().float(), build().float(), TRAINERS["comfyui"], "diff", "diffusion_model.")
    save_file(file, tmp_path / "big.safetensors")
    with rig_on(device, tmp_path / "spill") as rig:
        plain, model = rig.plain(build()), build()
        offload = rig.enable(model, max_device_memory=budget)
        for each in plain, model:
            load_adapter(each, tmp_path / "big.safetensors")
        inputs = models.flux_inputs(torch.bfloat16)
        for scales in {"big": 0.5}, {}, {"big": 1}:
            for each in plain, model:
                set_scales(each, scales)
            assert torch.equal(model(**inputs).sample, plain(**rig.put(inputs)).sample)
        assert (offload.stats().peak_device_bytes <= BUDGET) == bool(budget) and offload.stats().bytes_read > 0


def test_a_plan_takes_in_the_loras_of_all_components_whichever_is_called_first(tmp_path):
    plain, pipe = models.sd_pipeline(), models.sd_pipeline()
    lora = lora_for(plain.unet, "unet") | lora_for(plain.text_encoder, "text_encoder")
    with closing(stream(pipe, tmp_path)) as offload:
        for each in plain, pipe:
            each.load_lora_weights(lora)
        assert torch.equal(models.generate(pipe), models.generate(plain)) and offload.stats().bytes_read > 0
