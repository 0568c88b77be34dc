"""Find cuFile, and learn whether it runs here without risking this process: on some systems it hangs or aborts."""

import functools
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from offload_disk.errors import OffloadError
from offload_disk.io import cufile
from offload_disk.io.home import home_folder
from offload_disk.io.platform.drives import lists_kernel_modules

_LIBRARY = "libcufile.so.0"
_TIMEOUT_SECONDS = 30


class GdsSupport(NamedTuple):
    library: str
    direct: bool  # true GPUDirect Storage, as opposed to compatibility mode


@functools.cache
def probe_gds() -> GdsSupport:
    """Raises `OffloadError` if cuFile cannot run."""
    if sys.platform != "linux":
        raise _unusable("it needs Linux")
    if not lists_kernel_modules():
        raise _unusable("cuFile hangs on a kernel without /proc/modules, such as this one")
    # Left alone, it writes its log into the working directory.
    home_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    os.environ.setdefault("CUFILE_LOGFILE_PATH", str(home_folder() / "cufile.log"))
    library = find_library()
    command = [sys.executable, "-I", cufile.__file__, library]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise _unusable(f"cuFile did not start within {_TIMEOUT_SECONDS} seconds") from None
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"cuFile ended its process with status {done.returncode}"
        raise _unusable(f"{cause}; cuFile comes with CUDA builds of torch, and with the nvidia-cufile package")
    # The driver does not tell: on these cards it falls back at each read.
    geforce = torch.cuda.is_available() and "GeForce" in torch.cuda.get_device_name()
    return GdsSupport(library, direct="direct" in done.stdout.split() and not geforce)


def find_library() -> str:
    """The one from NVIDIA's wheels, which is what torch uses, else a name for the system's loader."""
    found = (path for folder in sys.path for path in sorted(Path(folder).glob(f"nvidia/*/lib/{_LIBRARY}")))
    return str(next(found, _LIBRARY))


def _unusable(cause: str) -> OffloadError:
    return OffloadError(f'The gds engine cannot run: {cause}. Use the "auto" I/O backend.')
