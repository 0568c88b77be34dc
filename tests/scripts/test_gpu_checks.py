"""Every check of `scripts/check-gpu` at a tiny size, so that a card's few minutes are not lost to a typo."""

import json
import pkgutil
from dataclasses import replace
from importlib import metadata

import bitsandbytes as bnb
import pytest
import torch

from offload_disk.bench import modes
from scripts.gpu_checks import bits, environment
from scripts.gpu_checks.catalogue import CHECKS
from scripts.gpu_checks.trial import Skipped, Trial
from tests.support.cufile import use_cufile
from tests.support.simulated_gpu import simulated_gpu

FUNCTIONS = {check.name: check.function for check in CHECKS}
ELSEWHERE = ("nf4", "int8", "tests", "gds", "gds-tests", "diffusers-leaf", "cache-dit", "diffsynth")
ON_THE_CPU = [name for name in FUNCTIONS if name not in ELSEWHERE]

pytestmark = pytest.mark.filterwarnings("ignore::offload_disk.errors.OffloadWarning")


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture
def run(kept, tmp_path):
    def run(name, kept=kept):
        trial = Trial(torch.device("cpu"), kept, tmp_path)
        with torch.no_grad():
            pkgutil.resolve_name(FUNCTIONS[name])(trial)
        return json.loads(json.dumps(trial.figures))

    return run


@pytest.fixture
def gpu(monkeypatch):
    """A GPU aligns every weight, so the plain model's must be aligned too."""
    monkeypatch.setattr(bits, "RESIDENT", modes.RESIDENT_HUGE)
    monkeypatch.setattr(modes, "RESIDENT", modes.RESIDENT_HUGE)
    return simulated_gpu


@pytest.mark.parametrize("name", ON_THE_CPU)
@pytest.mark.slow
def test_a_check_passes_on_the_cpu_and_has_figures(run, name):
    assert run(name)


@pytest.mark.parametrize("name", ["nf4", "int8"])
def test_the_checks_of_bitsandbytes_pass_where_diffusers_sees_a_gpu(run, monkeypatch, name):
    with pytest.raises(Skipped, match="GPU"):
        run(name)
    monkeypatch.setattr(Trial, "need_gpu", lambda trial: None)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    monkeypatch.setattr(torch.xpu, "empty_cache", lambda: None)
    monkeypatch.setattr(bnb.nn.modules, "has_avx512bf16", lambda: False)
    assert run(name)["disk"]["bytes_read"] > 0


@pytest.mark.slow
def test_the_budgets_put_weights_in_every_tier_of_a_simulated_gpu(run, gpu, tmp_path):
    with gpu():
        figures = run("budgets", tmp_path)
    assert figures["peak_device_bytes"] and figures["peak_host_bytes"] and figures["bytes_per_step"]


@pytest.mark.slow
def test_gds_runs_on_a_simulated_gpu_after_its_probe(run, gpu, monkeypatch, tmp_path):
    library = use_cufile(monkeypatch)
    with gpu():
        assert run("gds", tmp_path)["io_backend"] == "gds"
    assert library.transfers


@pytest.mark.parametrize("name", ["gds", "gds-tests"])
def test_gds_is_skipped_on_a_drive_whose_files_cufile_refuses(run, monkeypatch, name):
    use_cufile(monkeypatch).refusals["cuFileHandleRegister"] = 5008
    with pytest.raises(Skipped, match="file system"):
        run(name)


def test_other_bits_fail_a_check(run, monkeypatch):
    def shift(runner):
        runner.target.proj_out.bias.data = runner.target.proj_out.bias + 0.1

    monkeypatch.setattr(bits, "RESIDENT", replace(modes.RESIDENT, prepare=shift))
    with pytest.raises(AssertionError, match="disk: other bits"):
        run("same-bits")


def test_no_wheel_is_fetched_for_what_the_other_machine_has_in_a_version_that_will_do():
    pins = {name: f"{name}=={metadata.version(name)}" for name in ("rich", "mdurl")}
    assert environment.pins_for(["rich>=13"], {"rich": "13.1"}) == set()
    assert environment.pins_for(["rich>=13"], {"rich": "12.0", "pygments": ""}) >= set(pins.values())
    assert environment.pins_for(["rich"], {"pygments": "", "markdown-it-py": ""}) == {pins["rich"]}
