"""One way to write a test for the simulated GPU and for a real one."""

import contextlib
import copy

import torch

import offload_disk
from tests.support.simulated_gpu import simulated_gpu

STREAM_ALL = {"num_blocks_per_group": 1, "persistence_threshold": 0}


class Rig:
    """`gpu` is the `torch.cuda`-shaped module. Whatever is offloaded through the rig is closed with it."""

    def __init__(self, gpu, device, folder):
        self.gpu = gpu
        self.device = torch.device(device)
        self.folder = folder
        self.offloads = []

    def enable(self, target, disk=True, **options):
        options = STREAM_ALL | {"offload_to_disk_path": self.folder if disk else None} | options
        self.offloads.append(offload_disk.enable_group_offload(target, self.device, **options))
        return self.offloads[-1]

    def plain(self, model):
        """A copy with ordinary weights on the device."""
        return copy.deepcopy(model).to(self.device)

    def put(self, inputs):
        return {name: tensor.to(self.device) for name, tensor in inputs.items()}


@contextlib.contextmanager
def rig_on(kind, folder, **simulation):
    """`kind` is "simulated" or a real device type."""
    simulated = kind == "simulated"
    with simulated_gpu(**simulation) if simulated else contextlib.nullcontext(getattr(torch, kind)) as gpu:
        rig = Rig(gpu, "cpu" if simulated else f"{kind}:0", folder)
        try:
            with torch.no_grad():
                yield rig
        finally:
            for offload in rig.offloads:
                offload.close()
