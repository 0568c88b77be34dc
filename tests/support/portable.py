"""Makes Linux as bare as Windows or macOS: no /proc or /sys, fcntl, preadv, madvise, libc or C extension.

O_DIRECT stays, in the part of FILE_FLAG_NO_BUFFERING, which has the same rules of alignment. psutil keeps /proc, since
it has other means on those systems. The "auto" backend warns that aio is not built, as it does on Linux only.
"""

import builtins
import errno
import io
import mmap
import os
import sys

MISSING_MODULES = ("fcntl", "resource", "offload_disk.io._aio", "offload_disk.io._guard")
MISSING_FROM_OS = ("preadv", "pwritev", "pread", "pwrite", "posix_fadvise", "posix_fallocate", "major")


def take_facilities_away(monkeypatch):
    """Call it before opening engines or files. It lasts as long as `monkeypatch`."""
    for name in MISSING_MODULES:
        monkeypatch.setitem(sys.modules, name, None)
    for name in MISSING_FROM_OS:
        monkeypatch.delattr(os, name, raising=False)
    for name in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
        monkeypatch.delattr(mmap, name, raising=False)
    for name, module in list(sys.modules.items()):
        if name.startswith("offload_disk.io.platform.") and hasattr(module, "libc_function"):
            monkeypatch.setattr(module, "libc_function", lambda *signature: None)
    for owner in (builtins, io):
        monkeypatch.setattr(owner, "open", _without_kernel_files(owner.open))


def _without_kernel_files(real_open):
    def open_file(file, *arguments, **keywords):
        if str(file).startswith(("/proc/", "/sys/")) and not sys._getframe(1).f_globals["__name__"].startswith(
            "psutil"
        ):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(file))
        return real_open(file, *arguments, **keywords)

    return open_file
