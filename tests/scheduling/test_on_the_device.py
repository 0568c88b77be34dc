"""What the savings cost the host on a device, where each wait drains the queue of kernels."""

import contextlib
from unittest import mock

import pytest
import torch

from offload_disk.scheduling import fingerprints
from offload_disk.scheduling.fingerprints import Fingerprint
from tests.support import denoisers
from tests.support.denoisers import denoise
from tests.support.offloading import stream
from tests.support.simulated_cuda import Operators
from tests.support.simulated_gpu import simulated_gpu

pytestmark = pytest.mark.filterwarnings("error::offload_disk.errors.OffloadWarning")
aten = torch.ops.aten
WAITING = {aten._local_scalar_dense, aten.item, aten.equal, aten.nonzero, aten._unique2, aten.is_nonzero}


@contextlib.contextmanager
def counting_waits():
    """Yields the bytes of each read of a tensor's values by the host, on any thread."""
    waits, dispatch = [], Operators.__torch_dispatch__

    def counted(method):
        return lambda tensor, *args, **kwargs: waits.append(tensor.nbytes) or method(tensor, *args, **kwargs)

    def counting_dispatch(mode, operator, types, args=(), kwargs=None):
        if getattr(operator, "overloadpacket", None) in WAITING:
            waits.append(8)
        return dispatch(mode, operator, types, args, kwargs)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(Operators, "__torch_dispatch__", counting_dispatch))
        patches.enter_context(mock.patch.object(fingerprints, "ctypes", None))  # no memory is hashed on the host
        for name in ("tolist", "cpu"):
            patches.enter_context(mock.patch.object(torch.Tensor, name, counted(getattr(torch.Tensor, name))))
        yield waits


def waits_of_a_steady_step(pipe, waits, gpu, **arguments):
    def mark(*_):
        on_compute = [wait for wait in gpu.host_waits if wait.stream is gpu.default_stream]
        marks.append((len(waits) + len(on_compute), sum(waits)))
        return {}

    marks = []
    result = denoise(pipe, guided=True, steps=5, callback_on_step_end=mark, **arguments)
    return result, marks[-1][0] - marks[-2][0], marks[-1][1] - marks[-2][1]


def flux_with_true_guidance(num_layers):
    return denoisers.flux(num_layers=num_layers // 2, num_single_layers=num_layers // 2)


@pytest.mark.parametrize("share_passes", [True, False])
@pytest.mark.parametrize("depth", [2, pytest.param(12, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("build", [denoisers.qwen_image, denoisers.wan, flux_with_true_guidance])
def test_a_steady_guided_step_waits_three_times_at_most(tmp_path, build, depth, share_passes):
    pipe, arguments = build(num_layers=depth), {}
    if build is flux_with_true_guidance:
        arguments = dict(true_cfg_scale=4.0, negative_pooled_prompt_embeds=torch.ones(1, denoisers.WIDTH))
    with simulated_gpu() as gpu, counting_waits() as waits:
        expected, own_waits, _ = waits_of_a_steady_step(pipe, waits, gpu, **arguments)
        with contextlib.closing(stream(pipe, tmp_path, share_passes=share_passes)) as offload:
            result, count, nbytes = waits_of_a_steady_step(pipe, waits, gpu, **arguments)
            stats = offload.stats()
    assert torch.equal(result, expected)
    assert stats.bytes_read and stats.results_reused >= 4 * depth and stats.passes_shared == 4 * share_passes
    assert own_waits <= 1  # in the scheduler
    assert 0 < count - own_waits <= 3 and nbytes < 100 * depth + 1000


@pytest.mark.parametrize("share_passes", [True, False])
def test_a_pass_that_took_a_wrong_result_is_computed_again(tmp_path, share_passes):
    """The timestep's embedding changes, which no argument and no reused layer's own weight shows."""

    def change(pipe, index, timestep, tensors):
        if index == 2:
            pipe.transformer.time_text_embed.time_proj.scale = 500
        return {}

    plain, pipe = (denoisers.qwen_image(num_layers=2) for _ in range(2))
    expected = denoise(plain, guided=True, callback_on_step_end=change)
    with simulated_gpu(), contextlib.closing(stream(pipe, tmp_path, share_passes=share_passes)) as offload:
        assert torch.equal(denoise(pipe, guided=True, callback_on_step_end=change), expected)
        assert offload.stats().results_reused > 0


def test_a_pass_with_a_hook_inside_is_never_computed_twice(tmp_path):
    def run(pipe):
        def shift(module, args):
            calls.append(1)
            return (args[0] + len(calls) // 4,)

        calls = []
        pipe.transformer.transformer_blocks[0].norm1.linear.register_forward_pre_hook(shift)
        return denoise(pipe), len(calls)

    plain, pipe = (denoisers.flux(num_layers=1, num_single_layers=1) for _ in range(2))
    expected = run(plain)
    with simulated_gpu(), contextlib.closing(stream(pipe, tmp_path)) as offload:
        torch.testing.assert_close(run(pipe), expected, rtol=0, atol=0)
        assert offload.stats().results_reused > 0


def test_latents_that_are_updated_in_place_are_no_guidance_pass(tmp_path):
    def run(pipe):
        pipe.scheduler.set_timesteps(5)
        latents, text = torch.ones(1, pipe.transformer.config.in_channels, 1, 4, 4), torch.ones(1, 4, denoisers.WIDTH)
        with torch.no_grad():
            for timestep in pipe.scheduler.timesteps:
                latents -= pipe.transformer(latents, timestep.expand(1), text)[0]
        return latents

    plain, pipe = (denoisers.wan(num_layers=2) for _ in range(2))
    expected = run(plain)
    with simulated_gpu(), contextlib.closing(stream(pipe, tmp_path)) as offload:
        assert torch.equal(run(pipe), expected) and offload.stats().results_reused > 0


def test_with_cudnn_benchmark_all_runs_on_the_callers_thread(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    pipe = denoisers.wan(num_layers=1)
    with simulated_gpu(), contextlib.closing(stream(pipe, tmp_path, share_passes=True)) as offload:
        with pytest.warns(UserWarning, match="cudnn.benchmark") as warned:
            offload.run_many([denoisers.call_of(pipe, n, guided=True, steps=3) for n in range(2)], 2)
        assert len(warned) == 2 and not offload.stats().passes_shared


@pytest.mark.parametrize("elements", [1, 7, 20_000, 3_000_000])
def test_a_fingerprint_on_the_device_sees_every_bit(elements):
    values = torch.randn(elements).bfloat16()
    with simulated_gpu():
        first = Fingerprint(values)
        assert first == Fingerprint(values.clone()) != Fingerprint(values[None])
        for place in {0, elements // 2, elements - 1}:
            for bit in (1, -(2**15)):
                changed = values.clone()
                changed.view(torch.int16)[place] ^= bit
                assert Fingerprint(changed) != first
        assert elements == 1 or Fingerprint(values.roll(2)) != first
