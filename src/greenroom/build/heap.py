"""glibc's heap, set up so that a step doesn't spend its time on page faults."""

import ctypes
import gc
import mmap
import platform
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_NEVER, _USUAL_MMAP_MAX = -1, 65536
_SMALL, _LARGE = 2**17, 2**25  # glibc's own threshold moves between these
_MARGIN = 1.25  # a peak is an estimate
_OVERCOMMIT = Path("/proc/sys/vm/overcommit_memory")
_MADV_POPULATE_WRITE = 23  # changes no byte. Linux before 5.14 refuses it, and then pages come as they are used
_PIECE = 2**22  # bytes that are fetched at a time, during which no file can be mapped
_WORTH_COLLECTING = 2**28  # bytes in use


class _Usage(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = [("_", ctypes.c_size_t * 7), *((name, ctypes.c_size_t) for name in ("used", "free", "free_at_top"))]


@contextmanager
def loading(peak_bytes: int, certain_bytes: int = 0, threads: int = 1) -> Iterator[None]:
    """Load the models inside. From then on freed blocks are kept, and the heap grows in huge pages.

    Loading leaves cores idle, so they fetch the pages that the run is certain to use. In a virtual machine that can
    take 4 seconds a GiB, and in a step all threads would wait for the one that has met a new page.
    """
    _trim()
    _set(kept_below=_SMALL, spare=_NEVER)  # a large block that finds no room is mapped, and goes back when it is freed
    room, pool = _reserve(peak_bytes), ThreadPoolExecutor(threads)
    try:
        for start in room[: _share_of_top(certain_bytes) : _PIECE]:
            pool.submit(_advise, start, _PIECE, _MADV_POPULATE_WRITE)
        yield
        pool.shutdown()
    finally:
        pool.shutdown(cancel_futures=True)
    if not room:
        _trim()
    _set(kept_below=_LARGE, spare=_NEVER)


def release() -> None:
    """For a notebook, which lives on after its run."""
    if (usage := _usage()) and usage.used > _WORTH_COLLECTING:
        gc.collect()  # a model and its stand-in layers refer to each other
    _set(kept_below=_LARGE, spare=2 * _LARGE)
    _trim()


def _reserve(peak_bytes: int) -> range:
    """The addresses that the heap will grow into, if any could be set aside."""
    reach = min(int(peak_bytes * _MARGIN), psutil.virtual_memory().total)  # the system would refuse more
    size = reach - psutil.Process().memory_info().rss
    if size <= 0 or not (libc := _glibc()) or not hasattr(mmap, "MADV_HUGEPAGE") or not _address_space_is_free():
        return range(0)
    libc.mallopt(_M_MMAP_MAX, 0)  # so that this block is the heap's, and stays so when it is freed
    libc.malloc.restype = ctypes.c_void_p
    block = libc.malloc(ctypes.c_size_t(size))
    libc.free(ctypes.c_void_p(block))
    libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
    if not block:
        return range(0)
    start = block - block % mmap.PAGESIZE
    _advise(start, size, mmap.MADV_HUGEPAGE)
    return range(start, start + size)


def _share_of_top(needed: int) -> int:
    """An earlier run's holes are filled first, and any thread but the main one has a heap of its own."""
    if not (usage := _usage()) or threading.current_thread() is not threading.main_thread():
        return 0
    return max(needed - (usage.free - usage.free_at_top), 0)


def _usage() -> _Usage | None:
    if not (report := getattr(_glibc(), "mallinfo2", None)):
        return None
    report.restype = _Usage
    return report()


def _advise(start: int, size: int, advice: int) -> None:
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)


def _set(kept_below: int, spare: int) -> None:
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, kept_below)
        libc.mallopt(_M_TRIM_THRESHOLD, spare)


def _trim() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


def _address_space_is_free() -> bool:
    """Untouched, it takes no memory, but a ulimit or strict accounting counts it all the same."""
    limits = {psutil.Process().rlimit(kind)[0] for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)}
    return limits == {psutil.RLIM_INFINITY} and _OVERCOMMIT.exists() and _OVERCOMMIT.read_text().strip() != "2"


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
