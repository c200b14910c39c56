"""Keeping freed memory in the process while a CPU runs a model. Mapping it afresh takes up to a third of a step.

This is for glibc, which returns every large block to the system. Other allocators are left as they are.
"""

import ctypes
import mmap
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
KEEPING = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1}
USUAL = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**26}
"""The values that glibc itself settles on in a program that frees large blocks."""
_keeping = threading.Lock()


@contextmanager
def keeping_freed_memory(on_cpu: bool = True) -> Iterator[None]:
    if not (_LIBC and on_cpu and _keeping.acquire(blocking=False)):  # Only the outermost call acts.
        yield
        return
    for option in KEEPING.items():
        _LIBC.mallopt(*option)
    _grow_heap_in_huge_pages(_LIBC, psutil.virtual_memory().available // 2)
    try:
        yield
    finally:
        for option in USUAL.items():
            _LIBC.mallopt(*option)
        _LIBC.malloc_trim(0)
        _keeping.release()


def _grow_heap_in_huge_pages(libc: ctypes.CDLL, size: int) -> None:
    """Huge pages are faster to map and to read. The block takes no memory until later allocations write to it."""
    libc.valloc.restype = ctypes.c_void_p
    if block := libc.valloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(block), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))


def release_if_short() -> None:
    """Return freed memory to the system, once two thirds of the machine's memory are in use."""
    memory = psutil.virtual_memory()
    if _LIBC and memory.available < memory.total / 3:
        _LIBC.malloc_trim(0)
