"""The runtime changes the process only while a model is offloaded."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys, torch
from torch.nn.modules import module

def state():
    hooks = {name: len(item) for name, item in vars(module).items() if isinstance(item, dict) and "_global" in name}
    return hooks, torch._C._dispatch_dump("aten::_has_compatible_shallow_copy_type")

before = state()
from offload_disk import enable_group_offload
assert state() == before, "importing"
first, second = (
    enable_group_offload(torch.nn.Linear(8, 8), "cpu", offload_to_disk_path=sys.argv[1], persistence_threshold=0)
    for _ in range(2)
)
first.close()
assert all(now != then for now, then in zip(state(), before)), "while a model is open"
second.close()
assert state() == before, "closing"
"""


@pytest.mark.slow
def test_importing_registers_nothing_and_the_last_close_takes_all_back(tmp_path):
    result = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
