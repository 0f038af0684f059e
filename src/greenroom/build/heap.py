"""glibc's heap, set up so that a step doesn't spend its time on page faults."""

import ctypes
import mmap
import platform

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_NEVER, _USUAL_MMAP_MAX = -1, 65536


def return_freed_blocks() -> None:
    """While models load, keeping them would only leave holes between the weights."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, 2**17)


def keep_freed_blocks() -> None:
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)


def grow_in_huge_pages(peak_bytes: int) -> None:
    """They are five times as cheap to touch first. This takes address space, and no memory until that is used."""
    libc, process = _glibc(), psutil.Process()
    size = ctypes.c_size_t(max(peak_bytes - process.memory_info().rss, 0))
    if libc and process.rlimit(psutil.RLIMIT_AS)[0] == psutil.RLIM_INFINITY:
        libc.mallopt(_M_MMAP_MAX, 0)  # so that this block is the heap's, and stays so when it is freed
        libc.malloc.restype = ctypes.c_void_p
        if block := libc.malloc(size):
            libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
            libc.free(ctypes.c_void_p(block))
        libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
