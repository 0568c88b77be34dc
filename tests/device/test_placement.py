"""What lies on which device. The simulated GPU cannot tell, since its memory is the CPU's; a second device type can."""

import contextlib
import copy
import gc
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from diffusers import FluxTransformer2DModel
from peft import LoraConfig
from torch import nn

import offload_disk
from offload_disk import OffloadError, enable_group_offload
from offload_disk.activations.autoencoders.graph import Strip
from offload_disk.errors import OffloadWarning
from offload_disk.plan import Tier
from offload_disk.runtime.tensors.offloaded_tensor import OffloadedTensor
from tests.support import models, second_device
from tests.support.rigs import Rig
from tests.support.simulated_cuda import SimulatedGpu
from tests.support.simulated_gpu import streams_from
from tests.support.stacks import BLOCK_BYTES, BLOCKS, WIDTH, Stack, rows
from tests.support.twins.autoencoders import autoencoder

CPU = torch.device("cpu")
REGISTERED = hasattr(torch, second_device.NAME)


@pytest.mark.skipif(REGISTERED, reason="this is that run")
@pytest.mark.slow
def test_placement_holds_on_a_second_device_type():
    command = [sys.executable, "-m", "pytest", "-q", "-p", second_device.__name__, "-p", "no:cacheprovider", __file__]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr


@pytest.fixture(params=["streams", "no streams"] if REGISTERED else [pytest.param("cuda", marks=pytest.mark.gpu)])
def rig(request, tmp_path):
    """Without streams is the path that MPS takes."""
    rig = Rig(None, f"{second_device.NAME if REGISTERED else 'cuda'}:0", tmp_path / "spill")
    rig.has_streams = request.param != "no streams"
    streams = streams_from(SimulatedGpu(1 << 30), second_device.NAME)
    with streams if request.param == "streams" else contextlib.nullcontext(), torch.no_grad():
        rig.plain(Stack(blocks=1))(rows().to(rig.device))  # cuBLAS takes its workspace before any bytes are counted
        yield rig
        for offload in rig.offloads:
            offload.close()


def on_device():
    """The bytes that the device holds."""
    gc.collect()
    return second_device.allocated() if REGISTERED else torch.cuda.memory_allocated()


def is_plain(tensor, device):
    return not isinstance(tensor, OffloadedTensor) and tensor.device == device


def same_values(state, expected):
    return state.keys() == expected.keys() and all(torch.equal(state[key].cpu(), expected[key].cpu()) for key in state)


@pytest.mark.parametrize("disk", [True, False], ids=["disk", "ram"])
@pytest.mark.parametrize("source", ["memory", "checkpoint", "device"])
def test_cpu_inputs_give_the_plain_models_bits_on_the_device(rig, tmp_path, source, disk):
    model = models.flux(num_layers=1, num_single_layers=2)
    expected = rig.plain(model)(**rig.put(models.flux_inputs())).sample
    if source == "checkpoint":
        model.save_pretrained(tmp_path)
        model = FluxTransformer2DModel.from_pretrained(tmp_path)
    before = on_device()
    offload = rig.enable(model.to(rig.device) if source == "device" else model, disk=disk)
    assert on_device() == before
    for _ in range(2):
        result = model(**models.flux_inputs()).sample
        assert result.device == rig.device and torch.equal(result, expected)
    assert offload.stats().bytes_read > 0 or not disk


@pytest.mark.parametrize("name", [None, "type"])
def test_the_device_needs_no_index_and_no_name(rig, name):
    model = Stack()
    rig.offloads.append(enable_group_offload(model, name and rig.device.type, persistence_threshold=0))
    assert model.blocks[0].linear.weight.device == model(rows()).device == rig.device


class Pair(NamedTuple):
    first: torch.Tensor
    second: object


class Recorder(Stack):
    def forward(self, x, **extras):
        self.extras = extras
        return super().forward(x)


def test_nested_inputs_move_and_a_container_with_nothing_to_move_keeps_its_identity(rig):
    model, there = Recorder(), rows().to(rig.device)
    rig.enable(model)
    nested, cache = {"pair": Pair(rows(), [rows(), "text"])}, [there, None]
    model(rows(), nested=nested, cache=cache, there=there)
    pair = model.extras["nested"]["pair"]
    assert pair.first.device == pair.second[0].device == rig.device and pair.second[1] == "text"
    assert model.extras["cache"] is cache and model.extras["there"] is there
    assert nested["pair"].first.device == CPU


@pytest.mark.parametrize("named_by", ["argument", "model"])
def test_excluded_inputs_stay(rig, named_by):
    model = Recorder()
    model._skip_keys = ["kept"] if named_by == "model" else ["moved"]
    rig.enable(model, exclude_kwargs=["kept"] if named_by == "argument" else None)
    model(rows(), kept=rows(), moved=rows())
    assert (model.extras["kept"].device, model.extras["moved"].device) == (CPU, rig.device)


def test_persisted_groups_and_non_persistent_buffers_really_move(rig):
    model = Stack()
    model.blocks.append(nn.LayerNorm(WIDTH))
    model.blocks[0].register_buffer("table", rows(), persistent=False)
    expected = rig.plain(model)(rows().to(rig.device))
    offload = rig.enable(model, persistence_threshold=BLOCK_BYTES // 2)
    assert [group.tier for group in offload.plan.groups] == [Tier.DISK] * BLOCKS + [Tier.PERSISTED]
    assert is_plain(model.blocks[-1].weight, rig.device) and is_plain(model.blocks[0].table, rig.device)
    assert torch.equal(model(rows()), expected)


def test_an_offloaded_tensor_is_on_the_device_and_takes_no_memory_there(rig):
    model, before = Stack(), on_device()
    expected = model.blocks[3].linear.weight.clone()
    offload = rig.enable(model)
    weight = model.blocks[3].linear.weight
    assert weight.device == weight.t().device == weight.data.device == rig.device and on_device() == before
    assert is_plain(weight + 0, rig.device) and is_plain(torch.zeros_like(weight), rig.device)
    assert is_plain(weight.cpu(), CPU) and torch.equal(weight.cpu(), expected)
    assert is_plain(offload.get("blocks.3.linear.weight"), CPU)
    with pytest.raises(RuntimeError, match="same device"):
        weight + expected


@pytest.mark.parametrize("disk", [True, False], ids=["disk", "ram"])
def test_writes_from_either_side_reach_the_next_call(rig, disk):
    def change(model):
        first, second, third = (block.linear.weight for block in model.blocks[:3])
        first.mul_(rows(WIDTH).to(rig.device))
        second.copy_(rows(WIDTH))
        third.data = rows(WIDTH).to(rig.device) / 8
        model.load_state_dict({"blocks.5.linear.weight": rows(WIDTH) / 4}, strict=False)
        return model(rows().to(rig.device))

    model = Stack()
    plain = rig.plain(model)
    offload = rig.enable(model, disk=disk)
    model(rows())
    offload.set("blocks.7.linear.weight", rows(WIDTH).to(rig.device))
    plain.blocks[7].linear.weight.copy_(rows(WIDTH))
    assert torch.equal(change(model), change(plain))


def test_a_cast_runs_on_the_device(rig):
    model, x = Stack(), rows().bfloat16()
    plain = rig.plain(model).to(torch.bfloat16)
    rig.enable(model)
    assert torch.equal(model.to(torch.bfloat16)(x), plain(x.to(rig.device)))
    assert torch.equal(model.to(rig.device, torch.float32)(rows()), plain.float()(rows().to(rig.device)))


def test_a_gradient_flows_back_to_an_input_on_the_cpu(rig):
    def gradient(call):
        x = rows().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(call(x).square().sum(), x)[0]

    model = Stack()
    plain = rig.plain(model)
    rig.enable(model)
    assert torch.equal(gradient(model), gradient(lambda x: plain(x.to(rig.device))))


@pytest.mark.parametrize("build", [models.flux_pipeline, models.sd_pipeline, models.wan_pipeline])
def test_a_pipeline_finds_its_device_and_gives_the_same_bits(rig, build):
    expected, pipe = models.generate(build().to(rig.device), num_inference_steps=1), build()
    offload = rig.enable(pipe)
    assert pipe.device == pipe._execution_device == pipe.vae.device == pipe.text_encoder.device == rig.device
    assert torch.equal(models.generate(pipe, num_inference_steps=1), expected)
    assert offload.stats().bytes_read > 0


def test_an_excluded_component_moves_to_the_device_and_stays(rig):
    pipe = models.sd_pipeline()
    offload = rig.enable(pipe, exclude_modules=["vae"])
    offload.release()
    assert all(is_plain(weight, rig.device) for weight in pipe.vae.state_dict().values())
    assert "vae" not in {group.component for group in offload.plan.groups}


def test_only_the_active_adapter_is_on_the_device(rig):
    def adapt(model):
        for seed, name in enumerate(["one", "two"]):
            model.add_adapter(LoraConfig(r=16, target_modules=["proj_mlp"]), name)
            weights = [weight for key, weight in model.named_parameters() if f".{name}." in key]
            for weight in weights:
                weight.copy_(models.noise(*weight.shape, seed=seed) / 8)
        return model

    def placed(name):
        return {is_plain(weight, rig.device) for key, weight in model.named_parameters() if f".{name}." in key}

    model = models.flux(num_layers=1, num_single_layers=2)
    plain = adapt(rig.plain(model))
    rig.enable(model)
    adapt(model)
    for active, inactive in [("one", "two"), ("two", "one")]:
        model.set_adapter(active)
        plain.set_adapter(active)
        assert torch.equal(model(**models.flux_inputs()).sample, plain(**rig.put(models.flux_inputs())).sample)
        assert (placed(active), placed(inactive)) == ({True}, {False})


@pytest.mark.parametrize("park", [lambda model: model.to("cpu"), nn.Module.cpu], ids=["to", "cpu"])
def test_moving_to_the_cpu_is_release(rig, park):
    model = Stack()
    expected = rig.plain(model)(rows().to(rig.device))
    rig.enable(model, max_device_memory=5 * BLOCK_BYTES)
    idle = on_device()
    model(rows())
    assert on_device() == idle + 5 * BLOCK_BYTES or not rig.has_streams
    assert park(model) is model and on_device() == idle
    assert torch.equal(model.to(rig.device)(rows()), expected)


def test_the_device_holds_two_blocks_with_streams_and_one_without(rig):
    model, held = Stack(), []
    rig.enable(model)
    for block in model.blocks:
        block.linear.register_forward_hook(lambda *_: held.append(on_device()))
    before = on_device()
    model(rows())
    assert (max(held) - before) // BLOCK_BYTES == (2 if rig.has_streams else 1)


def test_moving_to_another_device_is_refused(rig):
    model = Stack()
    offload = offload_disk.enable_group_offload(model, "cpu", persistence_threshold=0)
    with pytest.raises(OffloadError, match=r"close\(restore=True\)"):
        model.to(rig.device)
    offload.close(restore=True)
    assert model.to(rig.device)(rows().to(rig.device)).device == rig.device


def test_a_model_trains_and_is_dropped_on_the_device(rig):
    def train(model):
        weight, seen = model.blocks[1].linear.weight.requires_grad_(), []
        weight.register_hook(lambda gradient: seen.append(gradient.cpu()))
        held = model.blocks[2].linear.weight.requires_grad_().view(-1)
        optimizer = torch.optim.SGD([weight, model.blocks[2].linear.weight], lr=0.01, foreach=False)
        for _ in range(2):
            model(rows().to(rig.device)).sum().backward()
            optimizer.step()
        return [*seen, held.detach().cpu(), model.state_dict()["blocks.1.linear.weight"].cpu()]

    plain, model = rig.plain(Stack()), Stack()
    offload = rig.enable(model)
    with torch.enable_grad():
        assert all(torch.equal(*both) for both in zip(train(model), train(plain), strict=True))
    assert offload.stats().bytes_read > 0
    assert all(weight.is_meta for weight in model.to("meta").parameters())


@pytest.mark.parametrize("read", [nn.Module.state_dict, copy.deepcopy, pickle.dumps], ids=lambda read: read.__name__)
def test_reading_the_whole_model_puts_none_of_it_on_the_device(rig, read):
    model = Stack()
    expected = copy.deepcopy(model.state_dict())
    rig.enable(model)
    before = on_device()
    result = model.state_dict() if read is nn.Module.state_dict else read(model)
    assert on_device() == before
    result = pickle.loads(result) if isinstance(result, bytes) else result
    assert same_values(result if isinstance(result, dict) else result.state_dict(), expected)


def test_save_pretrained_writes_true_values(rig, tmp_path):
    model = models.flux(num_layers=1, num_single_layers=1)
    expected = copy.deepcopy(model.state_dict())
    rig.enable(model, persistence_threshold=4096)
    model.save_pretrained(tmp_path)
    assert same_values(FluxTransformer2DModel.from_pretrained(tmp_path).state_dict(), expected)


def test_close_with_restore_leaves_a_plain_model_on_the_cpu(rig):
    model = Stack()
    model.blocks.append(nn.LayerNorm(WIDTH))
    model.register_buffer("table", rows(), persistent=False)
    expected, before = model(rows()), on_device()
    offload = rig.enable(model, persistence_threshold=BLOCK_BYTES // 2, max_device_memory=5 * BLOCK_BYTES)
    model(rows())
    offload.close(restore=True)
    assert all(is_plain(weight, CPU) for weight in (*model.parameters(), *model.buffers()))
    assert torch.equal(model(rows()), expected) and on_device() == before


def test_taking_the_address_of_every_weight_is_counted_and_announced(rig):
    model = Stack()
    offload = rig.enable(model)
    idle = on_device()
    with pytest.warns(OffloadWarning, match="takes the addresses"):
        assert len({weight.data_ptr() for weight in model.parameters()}) == BLOCKS
    assert offload.stats().peak_device_bytes >= BLOCKS * BLOCK_BYTES
    model(rows())
    assert on_device() - idle < BLOCKS * BLOCK_BYTES // 2


@pytest.mark.skipif(not REGISTERED, reason="CUDA's pointers are addresses")
def test_weights_stream_from_a_device_whose_pointers_are_handles(rig, monkeypatch):
    """As on MPS, where the handles of two buffers lie a few bytes apart."""
    model = Stack()
    model.blocks[1].linear.weight = model.blocks[0].linear.weight
    plain = rig.plain(model)
    model, pointer = rig.plain(model), torch.Tensor.data_ptr
    handles = {pointer(weight): 64 * number for number, weight in enumerate(model.parameters(), 1)}
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "data_ptr", lambda tensor: handles.get(pointer(tensor), pointer(tensor)))
        offload = rig.enable(model)
    assert all(isinstance(weight, OffloadedTensor) for weight in model.parameters())
    assert torch.equal(model(rows()), plain(rows().to(rig.device))) and offload.stats().bytes_read


@pytest.mark.parametrize("weights", ["qint4", "qint8", "qfloat8"])
def test_a_quantized_weight_is_packed_as_its_own_move_to_the_device_packs_it(rig, monkeypatch, weights):
    quanto = pytest.importorskip("optimum.quanto")

    def unpack(packed, bits):  # quanto would compile its own for the CPU, which takes minutes
        return torch.cat([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)])

    monkeypatch.setattr("optimum.quanto.library.extensions.cpp.ext._lib", SimpleNamespace(unpack=unpack))

    def quantized():
        model = Stack(blocks=3, width=256).bfloat16()
        quanto.quantize(model, weights=weights)
        quanto.freeze(model)
        return model

    model, plain, x = quantized(), quantized().to(rig.device), rows(width=256).bfloat16()
    on_cpu, expected = model(x), plain(x.to(rig.device))
    offload = rig.enable(model)
    assert [*map(type, model.parameters())] == [*map(type, plain.parameters())]
    assert torch.equal(model(x), expected) and offload.stats().bytes_read
    offload.close(restore=True)
    assert torch.equal(model(x), on_cpu)


def test_a_quantized_weight_that_is_packed_alike_everywhere_streams_as_it_is(rig):
    torchao = pytest.importorskip("torchao.quantization")
    model = Stack(blocks=3)
    torchao.quantize_(model, torchao.Int8WeightOnlyConfig())
    expected = rig.plain(model)(rows().to(rig.device))
    offload = rig.enable(model)
    assert torch.equal(model(rows()), expected) and offload.stats().bytes_read
    offload.close(restore=True)
    assert all(weight.device == CPU for weight in model.parameters())


@pytest.mark.filterwarnings("ignore:The activations of")
def test_what_a_decoder_keeps_waits_in_ram_and_its_result_is_on_the_device(rig):
    model, latents = autoencoder("AutoencoderKLWan"), models.noise(1, 16, 3, 4, 4)
    expected, held = model.decode(latents).sample, []
    rig.enable(model, max_activation_memory=200_000, max_host_memory="1GB")
    model.decoder.register_forward_pre_hook(lambda *_: held.append(len(strips_in_ram())))
    actual = model.decode(latents.to(rig.device)).sample
    assert held[-1] > 0 and not strips_in_ram()
    assert is_plain(actual, rig.device)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=1e-5 if REGISTERED else 1e-2)


def strips_in_ram():
    return [each for each in gc.get_objects() if type(each) is Strip and each.tensor.device == CPU]
