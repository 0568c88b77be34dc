import diffusers
import pytest
import torch
from torch import nn

from offload_disk.activations.fakes import HOST
from offload_disk.activations.peaks import PeakCounter
from tests.support import models
from tests.support.activations import predict_peak


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


class Selecting(nn.Module):
    """Its shapes depend on a mask's values, and it keeps state and draws random numbers."""

    def __init__(self):
        super().__init__()
        self.layer, self.seen = nn.Linear(64, 256), []

    def forward(self, x, mask):
        x = self.layer(x[mask])[: mask.sum().item() - 1]
        self.seen.append(len(x))
        return (x + torch.randn(x.shape, device=x.device)).unsqueeze_(0)


def test_a_prediction_is_what_the_real_call_takes_and_changes_nothing():
    model, args = Selecting(), (torch.randn(100, 64), torch.arange(100) < 40)
    model.register_forward_hook(lambda module, *_: module.seen.append("hook"))
    state = torch.get_rng_state()
    predicted = predict_peak(model, args, device=HOST)
    assert model.seen == [] and torch.equal(state, torch.get_rng_state())
    with torch.no_grad(), PeakCounter() as counter:
        model(*args)
    assert predicted == counter.peak
    assert predicted.device == (40 + 39 + 39) * 256 * 4


def test_what_is_moved_to_ram_is_counted_apart():
    def parking(layer):
        return lambda x: [layer(x).cpu() for _ in range(3)]

    peak = predict_peak(nn.Linear(8, 1000), [torch.ones(1, 8)], entry=parking)
    assert (peak.device, peak.host) == (4000, 12000)


def test_a_value_that_depends_on_a_weight_is_not_made_up():
    with pytest.raises(RuntimeError, match="meta"):
        predict_peak(nn.Linear(8, 1), [torch.ones(1, 8)], entry=lambda layer: lambda x: layer(x).item())


def test_wan_at_its_real_size():
    with torch.device("meta"):
        model = nn.Module.to(diffusers.WanTransformer3DModel(num_layers=2), torch.bfloat16)
    peak = predict_peak(model, (meta(1, 16, 21, 90, 160), meta(1), meta(1, 512, 4096)))
    assert peak.device == pytest.approx(8.6e9, rel=0.02)


def test_the_hidden_states_that_an_encoder_collects_are_counted():
    model, arguments = (
        models.t5(num_layers=12),
        dict(input_ids=torch.zeros(1, 8, dtype=torch.long), output_hidden_states=True),
    )
    with torch.no_grad(), PeakCounter() as counter:
        model(**arguments)
    assert predict_peak(model, (), arguments, device=HOST).device == pytest.approx(counter.peak.device, rel=0.05)
