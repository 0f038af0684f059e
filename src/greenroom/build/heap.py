"""glibc's heap, set up so that a step doesn't spend its time on page faults."""

import ctypes
import mmap
import platform
from pathlib import Path

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_NEVER, _USUAL_MMAP_MAX = -1, 65536
_SMALL, _LARGE = 2**17, 2**25  # glibc's own threshold moves between these
_MARGIN = 1.25  # a peak is an estimate
_OVERCOMMIT = Path("/proc/sys/vm/overcommit_memory")


def for_loading() -> None:
    """Freed blocks go back to the system. Kept, they would only leave holes between the weights."""
    _set(kept_below=_SMALL, spare=2 * _LARGE)


def for_training(peak_bytes: int) -> None:
    """Freed blocks are kept, and the heap grows in huge pages, which cost a fifth as much to touch."""
    _set(kept_below=_LARGE, spare=_NEVER)
    reach = min(int(peak_bytes * _MARGIN), psutil.virtual_memory().total)  # the system would refuse more
    size = ctypes.c_size_t(max(reach - psutil.Process().memory_info().rss, 0))
    if (libc := _glibc()) and hasattr(mmap, "MADV_HUGEPAGE") and _address_space_is_free():
        libc.mallopt(_M_MMAP_MAX, 0)  # so that this block is the heap's, and stays so when it is freed
        libc.malloc.restype = ctypes.c_void_p
        if block := libc.malloc(size):
            libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
            libc.free(ctypes.c_void_p(block))
        libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)


def release() -> None:
    """For a notebook, which lives on after its run."""
    _set(kept_below=_LARGE, spare=2 * _LARGE)


def _set(kept_below: int, spare: int) -> None:
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, kept_below)
        libc.mallopt(_M_TRIM_THRESHOLD, spare)
        libc.malloc_trim(0)


def _address_space_is_free() -> bool:
    """Untouched, it takes no memory, but a ulimit or strict accounting counts it all the same."""
    limits = {psutil.Process().rlimit(kind)[0] for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)}
    return limits == {psutil.RLIM_INFINITY} and _OVERCOMMIT.exists() and _OVERCOMMIT.read_text().strip() != "2"


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
