"""Keeps glibc from giving a CPU iteration's activations back to the system, to be faulted in again by the next."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_BLOCK = 2**25
"""By itself, glibc comes to take blocks of up to this size from the heap, and to keep twice as much."""
_MOST_KEPT = 2**30


@contextlib.contextmanager
def heap_kept() -> Iterator[None]:
    is_tuned_by_user = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if is_tuned_by_user or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
    libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_BLOCK)
        libc.malloc_trim(0)
