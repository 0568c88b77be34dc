"""The C library, for the few calls that Python does not wrap."""

import ctypes
import functools
import os
import sys
from typing import Any


@functools.cache
def libc_function(name: str, result: Any, *arguments: Any) -> Any:
    """The function with this signature, or None where the system has no such thing."""
    if sys.platform == "win32":
        return None
    try:
        return ctypes.CFUNCTYPE(result, *arguments, use_errno=True)((name, ctypes.CDLL(None)))
    except (AttributeError, OSError):
        return None


def last_error() -> OSError:
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code))
