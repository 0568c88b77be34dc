"""GPUDirect Storage. cuFile can hang or end its process, so these checks come last, in processes of their own."""

import torch

from offload_disk import OffloadError
from offload_disk.io import File, open_engine
from scripts.gpu_checks import bits, commands, speed
from scripts.gpu_checks.trial import Skipped, Trial


def steps(trial: Trial) -> None:
    _probe(trial)
    bits.compare(trial, *bits.narrow_flux(trial), *(mode.variant(mode.name, io_backend="gds") for mode in bits.LEVELS))
    speed.time_steps(speed.WHOLE_READS.variant("gds", io_backend="gds"), trial)


def tests(trial: Trial) -> None:
    _probe(trial)
    commands.gpu_tests(trial, "gds")


def _probe(trial: Trial) -> None:
    """A driver that opens may still refuse this drive. So register a file on it and a buffer, and read."""
    content, path = torch.randint(256, (1 << 20,), dtype=torch.uint8), trial.scratch / "probe"
    path.write_bytes(content.numpy().tobytes())
    buffer = torch.zeros_like(content, device=trial.device)
    try:
        with open_engine("gds") as engine, File(path) as file:
            engine.register(buffer)
            engine.read(file, 0, buffer).wait()
    except OffloadError as error:
        raise Skipped(str(error)) from error
    assert torch.equal(buffer.cpu(), content), "cuFile read other bytes than the file has"
