"""What is pinned here has been promised to users. It may grow, and nothing may change or go."""

import dataclasses
import inspect
import subprocess
import sys

import pytest

import offload_disk
import offload_disk.io
from offload_disk.api.options import Options
from tests.support.offloading import stream
from tests.support.stacks import Stack

SIGNATURES = {
    "enable_group_offload": (
        "(target, onload_device=None, *, offload_device='cpu', offload_type='block_level', num_blocks_per_group=None, "
        "non_blocking=False, use_stream=None, record_stream=False, low_cpu_mem_usage=False, offload_to_disk_path=None, "
        "block_modules=None, exclude_kwargs=None, exclude_modules=None, max_device_memory=None, max_host_memory=None, "
        "max_activation_memory='auto', persistence_threshold=None, stage_checkpoint=None, io_backend='auto', "
        "reuse_results=True, share_passes='auto', compress=False)"
    ),
    "install": "(*, low_memory_loading=False, **defaults)",
    "uninstall": "()",
    "low_memory_loading": "(offload_to_disk_path=None)",
    "offload_of": "(target)",
    "stateless": "(cls)",
    "load_adapter": "(target, source, *, name=None, scale=1.0, component=None)",
    "Offload.stats": "(self)",
    "Offload.run_many": "(self, calls, together='auto', *, on_done=None)",
    "Offload.submit": "(self, call, *, adapters=None, on_step=None)",
    "Offload.get": "(self, name)",
    "Offload.set": "(self, name, tensor)",
    "Offload.update": "(self, mapping)",
    "Offload.release": "(self)",
    "Offload.close": "(self, restore=False)",
    "io.open_engine": (
        "(backend='auto', *, path=None, fallbacks=None, request_bytes=None, queue_depth=None, workers=None)"
    ),
    "io.page_locked_empty": "(shape, dtype=torch.uint8)",
    "io.File": "(path, mode='r', *, fallbacks=None)",
    "io.Engine.read": "(self, file, offset, tensor)",
    "io.Engine.write": "(self, file, offset, tensor)",
    "io.Engine.close": "(self)",
    "io.Ticket.wait": "(self)",
    "io.Ticket.done": "(self)",
    "io.Ticket.cancel": "(self)",
}


def test_the_public_names():
    names = "Offload OffloadError enable_group_offload install load_adapter low_memory_loading offload_of"
    assert offload_disk.__all__ == [*names.split(), "stateless", "uninstall"]
    assert offload_disk.io.__all__ == ["Engine", "File", "Ticket", "open_engine", "page_locked_empty"]


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_public_signature(name):
    signature = inspect.signature(eval(f"offload_disk.{name}"))
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    assert str(inspect.Signature(bare)) == SIGNATURES[name]


def test_install_has_the_defaults_of_the_direct_call():
    parameters = list(inspect.signature(offload_disk.enable_group_offload).parameters.values())[1:]
    assert {field.name: field.default for field in dataclasses.fields(Options)} == {
        p.name: p.default for p in parameters
    }


def test_the_fields_of_stats_and_plan(tmp_path):
    offload = stream(Stack(), tmp_path)
    fields = "bytes_read bytes_written stall_seconds prefetch_hits prefetch_misses stand_in_reads peak_device_bytes"
    fields += " peak_host_bytes io_backend fallbacks results_reused passes_shared passes_discarded bytes_mapped"
    fields += " chunked_calls"
    assert list(dataclasses.asdict(offload.stats())) == fields.split()
    with pytest.raises(dataclasses.FrozenInstanceError):
        offload.stats().bytes_read = 0
    plan = offload.plan
    assert all(hasattr(plan, name) for name in ("slots", "slot_bytes", "device_bytes", "host_bytes", "bytes_per_step"))
    assert all(hasattr(plan.groups[0], name) for name in ("component", "name", "nbytes", "tier"))


@pytest.mark.slow
def test_importing_patches_nothing():
    code = "import sys; from offload_disk import *; assert not {'diffusers', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
