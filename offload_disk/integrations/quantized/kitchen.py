"""Make comfy-kitchen ready to unpack weights on this machine."""

import ctypes
import sys
import warnings

from offload_disk.errors import OffloadWarning

_CUDA_OF_ITS_KERNELS = 13_000  # as `cuDriverGetVersion` counts; drivers have it since release 580


def prepare_kitchen() -> None:
    """It offers its CUDA kernels on any driver, and an older one then fails at the first launch."""
    import comfy_kitchen

    if comfy_kitchen.registry.is_available("cuda") and _cuda_of_the_driver() < _CUDA_OF_ITS_KERNELS:
        comfy_kitchen.disable_backend("cuda")
        message = "comfy-kitchen's CUDA kernels need NVIDIA's driver 580 or later, so slower ones unpack the weights."
        warnings.warn(message, OffloadWarning, stacklevel=1)


def _cuda_of_the_driver() -> int:
    version = ctypes.c_int()
    ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value
