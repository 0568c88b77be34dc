"""The Win32 calls that stand in for O_DIRECT and mlock."""

import ctypes
import functools
import os
import sys
from ctypes import wintypes
from pathlib import Path
from typing import Any

assert sys.platform == "win32"

import msvcrt  # noqa: E402

_GENERIC_READ, _GENERIC_WRITE = 0x80000000, 0x40000000
_SHARE_ALL = 0x7  # read, write and delete, so that an open file can be renamed or unlinked as on POSIX
_CREATE_ALWAYS, _OPEN_EXISTING = 2, 3
_NORMAL, _NO_BUFFERING = 0x80, 0x20000000


@functools.cache
def _kernel32() -> Any:
    library = ctypes.WinDLL("kernel32", use_last_error=True)
    number, pointer = wintypes.DWORD, wintypes.LPVOID
    library.CreateFileW.argtypes = (wintypes.LPCWSTR, number, number, pointer, number, number, wintypes.HANDLE)
    library.CreateFileW.restype = wintypes.HANDLE
    library.VirtualLock.argtypes = (pointer, ctypes.c_size_t)
    return library


def open_file(path: Path, flags: int, unbuffered: bool) -> int:
    """Like `os.open`, which can neither bypass the cache nor let others delete the file."""
    access = _GENERIC_READ | (_GENERIC_WRITE if flags & os.O_RDWR else 0)
    disposition = _CREATE_ALWAYS if flags & os.O_CREAT else _OPEN_EXISTING
    attributes = _NO_BUFFERING if unbuffered else _NORMAL
    handle = _kernel32().CreateFileW(str(path), access, _SHARE_ALL, None, disposition, attributes, None)
    if handle == wintypes.HANDLE(-1).value:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT | (flags & os.O_RDWR))


def lock_pages(address: int, nbytes: int) -> None:
    if not _kernel32().VirtualLock(address, nbytes):
        raise ctypes.WinError(ctypes.get_last_error())
