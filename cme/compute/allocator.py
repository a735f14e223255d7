"""Lets a Dask worker reuse freed memory while it works through a partition.

Dask starts its workers with `MALLOC_TRIM_THRESHOLD_` set. glibc then maps every array of over
128 KiB afresh, and the page faults of a block's temporaries cost half as much as its arithmetic.
"""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3  # the numbers of these settings in glibc's malloc.h
USUAL_MMAP, MOST_MMAP = 128 * 2**10, 32 * 2**20  # glibc's default and its upper limit, in bytes


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Raises both thresholds. At the end it restores them, and hands back what is free."""
    at_start = psutil.Process().environ()  # Dask also sets it in the caller, too late to act there
    trim = at_start.get("MALLOC_TRIM_THRESHOLD_", "")
    if not trim.isdigit() or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(MMAP_THRESHOLD, MOST_MMAP)
    libc.mallopt(TRIM_THRESHOLD, 4 * MOST_MMAP)
    try:
        yield
    finally:
        libc.mallopt(MMAP_THRESHOLD, int(at_start.get("MALLOC_MMAP_THRESHOLD_", USUAL_MMAP)))
        libc.mallopt(TRIM_THRESHOLD, int(trim))
        libc.malloc_trim(0)
