"""Write a tensor to a file and read it back, in the background: `python tensor_io.py [FOLDER]`."""

import sys
import tempfile
from pathlib import Path

import torch

from offload_disk.io import File, open_engine, page_locked_empty

weights = page_locked_empty((1024, 1024), torch.float32).normal_()
copy = page_locked_empty(weights.shape, weights.dtype)

with (
    tempfile.TemporaryDirectory(dir=sys.argv[1] if len(sys.argv) > 1 else ".") as folder,
    open_engine(path=folder) as engine,
    File(Path(folder, "weights.bin"), "w") as file,
):
    file.allocate(weights.nbytes)
    engine.write(file, 0, weights).wait()

    # One request for each half, so that work on the first can start while the second is on its way.
    halves = copy.chunk(2)
    tickets = [engine.read(file, index * half.nbytes, half) for index, half in enumerate(halves)]
    for half, ticket, original in zip(halves, tickets, weights.chunk(2), strict=True):
        ticket.wait()
        assert torch.equal(half, original)

print(f"{copy.nbytes} bytes came back through the {engine.name} engine.")
