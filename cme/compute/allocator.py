"""Lets a Dask worker reuse freed memory while it works on a log.

Dask starts its workers with `MALLOC_TRIM_THRESHOLD_` set. glibc then maps every array of over
128 KiB afresh, and the page faults cost as much as reading a Parquet file, or half as much as a
block's arithmetic.
"""

from __future__ import annotations

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import psutil

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3  # the numbers of these settings in glibc's malloc.h
USUAL_MMAP, MOST_MMAP = 128 * 2**10, 32 * 2**20  # glibc's default and its upper limit, in bytes
IDLE_SECONDS = 1.0  # Dask reads the next partition between two tasks, and takes less


class _Thresholds:
    """glibc's two thresholds in this process, which began at `mmap` and `trim` bytes."""

    def __init__(self, mmap: int, trim: int) -> None:
        self.mmap = mmap
        self.trim = trim
        self.libc = ctypes.CDLL(None)
        self.timer = threading.Timer(IDLE_SECONDS, self.restore)

    def lift(self) -> None:
        self.timer.cancel()
        self.libc.mallopt(MMAP_THRESHOLD, MOST_MMAP)
        self.libc.mallopt(TRIM_THRESHOLD, 4 * MOST_MMAP)

    def restore_when_idle(self) -> None:
        timer = threading.Timer(IDLE_SECONDS, self.restore)
        timer.daemon = True
        last, self.timer = self.timer, timer
        last.cancel()
        timer.start()

    def restore(self) -> None:
        """Also hands back what is free."""
        self.libc.mallopt(MMAP_THRESHOLD, self.mmap)
        self.libc.mallopt(TRIM_THRESHOLD, self.trim)
        self.libc.malloc_trim(0)


@cache
def _thresholds() -> _Thresholds | None:
    """None, unless this process was started as a Dask worker is."""
    at_start = psutil.Process().environ()  # Dask also sets it in the caller, too late to act there
    trim = at_start.get("MALLOC_TRIM_THRESHOLD_", "")
    if not trim.isdigit() or platform.libc_ver()[0] != "glibc":
        return None
    return _Thresholds(int(at_start.get("MALLOC_MMAP_THRESHOLD_", USUAL_MMAP)), int(trim))


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Lifts both thresholds, until `IDLE_SECONDS` pass with no task. It is also a decorator."""
    thresholds = _thresholds()
    if thresholds:
        thresholds.lift()
    try:
        yield
    finally:
        if thresholds:
            thresholds.restore_when_idle()
