"""`--compress` in `run`, `plan` and `clean`."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from offload_disk.api import bottleneck
from tests.support import models
from tests.support.commands import SHORT, SMALL, assert_saved, invoke, pixels, plain
from tests.support.compressible import Model, nbytes_of
from tests.support.offloading import stream
from tests.support.stores import spill_files

pytestmark = pytest.mark.usefixtures("workplace")
LINE = f"{SMALL} {SHORT} --device cpu --max-host-memory 2MB --offload-to-disk-path spill --dtype bf16"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """In fp32."""
    folder = tmp_path_factory.mktemp("wide")
    models.flux_pipeline(transformer=models.flux(num_attention_heads=16, num_single_layers=3)).save_pretrained(folder)
    return folder


def run(line):
    result = invoke(line)
    assert result.exit_code == 0, result.output
    return {file.name: (file.stat().st_ino, file.stat().st_size) for file in spill_files(Path("spill"))}


def plan(line):
    result = invoke(f"{line} --json --disk-speed 1GB/s", "plan")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.slow
def test_a_conversion_is_compressed_on_its_way_into_one_file(wide):
    pipe = plain(wide, dtype=torch.bfloat16)
    files = run(f"{wide} {LINE} --compress")
    assert_saved("output.png", pixels(pipe)[0])
    assert len(files) == 4  # one for each model
    planned, largest = plan(f"{wide} {LINE} --compress"), max(size for _, size in files.values())
    assert largest < 0.8 * nbytes_of(pipe.transformer)
    assert planned["compression"]["copy_bytes"] == pytest.approx(sum(size for _, size in files.values()), rel=0.3)
    assert not any(component["spill_bytes"] for component in planned["components"].values())
    assert run(f"{wide} {LINE} --compress") == files
    assert "Flux" in invoke("spill", "clean").stdout
    invoke("spill --all", "clean")
    assert not spill_files(Path("spill"))


@pytest.mark.exhaustive
def test_what_is_stored_in_fp8_is_not_compressed_first(wide):
    pipe = plain(wide, dtype=torch.bfloat16)
    nbytes = nbytes_of(pipe.transformer)
    pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn)
    files = run(f"{wide} {LINE} --compress --fp8")
    assert_saved("output.png", pixels(pipe)[0])
    assert sum(size for _, size in files.values()) < nbytes


@pytest.mark.slow
def test_plan_recommends_it_only_where_it_helps(wide):
    without, compressed = plan(f"{wide} {LINE}"), plan(f"{wide} {LINE} --compress")
    assert without["compression"]["recommended"] and not compressed["compression"]["recommended"]
    assert without["compression"]["bytes_per_step"] == compressed["bytes_per_step"] < without["bytes_per_step"]
    for flags in ("--max-host-memory 1GB", "--compute-seconds 10"):
        assert not plan(f"{wide} {LINE} {flags}")["compression"]["recommended"]
    assert plan(f"{wide} {LINE} --dtype fp16")["compression"] is None


@pytest.mark.parametrize(
    ("dtype", "compress", "advised"),
    [(torch.bfloat16, False, True), (torch.bfloat16, True, False), (torch.float16, False, False)],
)
def test_the_summary_recommends_it_with_its_disk_space(tmp_path, dtype, compress, advised):
    model = Model(blocks=2, dtype=dtype)
    offload = stream(model, tmp_path, compress=compress)
    model()
    sentence = bottleneck(offload, seconds=offload.stats().stall_seconds)
    assert sentence.startswith("The disk")
    assert ("--compress, with identical output; its copy takes 1.15 MB of disk" in sentence) == advised


def test_it_is_not_recommended_without_a_fast_decoder(wide, tmp_path, monkeypatch):
    line = f"{wide} {LINE} --device cuda --max-device-memory 6MB --max-host-memory 1GB"
    assert plan(line)["compression"]["recommended"] == (find_spec("triton") is not None)
    for name in "kernel", "native":
        monkeypatch.delattr(f"offload_disk.codec.{name}", raising=False)
        monkeypatch.setitem(sys.modules, f"offload_disk.codec.{name}", None)
    assert not plan(line)["compression"]["recommended"]
    model = Model(blocks=2)
    offload = stream(model, tmp_path)
    model()
    sentence = bottleneck(offload, seconds=offload.stats().stall_seconds)
    assert sentence.startswith("The disk") and "--compress" not in sentence
