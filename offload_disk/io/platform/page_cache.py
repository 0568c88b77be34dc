"""Ask which parts of a file the page cache holds, and drop them."""

import ctypes
import mmap
import os
import sys
from ctypes import c_int, c_int64, c_long, c_size_t, c_ssize_t, c_void_p

from offload_disk.io.platform.libc import libc_function

_CACHESTAT = 451  # the same on every architecture
_OVERLAYFS = 0x794C7630
_SAMPLES = 8
_Range, _Counts = ctypes.c_uint64 * 2, ctypes.c_uint64 * 5


def is_cached(fd: int, offset: int, length: int) -> bool:
    """Whether pages spread evenly over the range are all cached. Counting every page would take milliseconds."""
    if sys.platform != "linux" or length <= 0:
        return False
    first, last = offset // mmap.PAGESIZE, (offset + length - 1) // mmap.PAGESIZE
    # The middles of equal parts: the ends of a range are often cached for the sake of a header or a neighbour.
    pages = sorted({first + (last - first + 1) * (2 * part + 1) // (2 * _SAMPLES) for part in range(_SAMPLES)})
    answer = _ask_cachestat(fd, pages)
    if answer is None or (not answer and _on_overlay(fd)):
        return _ask_mincore(fd, pages)
    return answer


def evict(fd: int) -> None:
    """Drop the file's clean pages, where the system can."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def _ask_cachestat(fd: int, pages: list[int]) -> bool | None:
    syscall = libc_function("syscall", c_long, c_long, c_long, c_void_p, c_void_p, c_long)
    counts = _Counts()
    for page in pages:
        if syscall is None or syscall(_CACHESTAT, fd, _Range(page * mmap.PAGESIZE, mmap.PAGESIZE), counts, 0):
            return None
        if not counts[0]:
            return False
    return True


def _on_overlay(fd: int) -> bool:
    """An overlay's pages belong to the file underneath, which only a mapping reaches."""
    fstatfs = libc_function("fstatfs", c_int, c_int, c_void_p)
    answer = (c_long * 32)()
    return fstatfs is not None and fstatfs(fd, answer) == 0 and answer[0] == _OVERLAYFS


def _ask_mincore(fd: int, pages: list[int]) -> bool:
    map_file = libc_function("mmap", c_ssize_t, c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
    mincore = libc_function("mincore", c_int, c_void_p, c_size_t, c_void_p)
    unmap = libc_function("munmap", c_int, c_void_p, c_size_t)
    # Of someone else's file, mincore claims that every page is cached.
    if mincore is None or os.geteuid() not in (0, os.fstat(fd).st_uid):
        return False
    length = (pages[-1] - pages[0] + 1) * mmap.PAGESIZE
    start = map_file(None, length, mmap.PROT_READ, mmap.MAP_SHARED, fd, pages[0] * mmap.PAGESIZE)
    if start == -1:
        return False
    try:
        state = (ctypes.c_ubyte * 1)()
        return all(mincore(start + (page - pages[0]) * mmap.PAGESIZE, 1, state) == 0 and state[0] & 1 for page in pages)
    finally:
        unmap(start, length)
