"""Work on row blocks: their size from a memory budget, and their spread over the cores."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from cme.linalg.backend import Backend

Item = TypeVar("Item")
Result = TypeVar("Result")


def memory_budget(memory_limit: int | str | None, default: int) -> int:
    """`memory_limit` in bytes. It is a number, a text such as "2GB" or "512MiB", or None."""
    if memory_limit is None:
        return default
    match = re.fullmatch(r"(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?", str(memory_limit).strip().lower())
    if not match or not float(match[1]):
        raise ValueError(f"memory_limit must be bytes or a size like '2GB', not {memory_limit!r}.")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def block_rows(row_bytes: int, backend: Backend, budget: int, mebibytes: int = 12) -> int:
    """Rows in a block: a small part of the budget, and on a GPU of its free memory."""
    most = mebibytes * 2**20 if backend.is_host else min(backend.free_bytes() // 16, 2**30)
    return max(256, min(most, budget // 8) // row_bytes)


def row_slices(n_rows: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]


@cache
def _pools(api: str) -> ThreadpoolController:
    return ThreadpoolController().select(user_api=api)


def one_openmp_thread(unless: bool = False) -> AbstractContextManager[Any]:
    """Boosting on a few rows runs faster on one thread, and far faster on a busy machine."""
    return _pools("openmp").limit(limits=None if unless else 1)


def one_blas_thread() -> AbstractContextManager[Any]:
    """Small solves run faster on one thread than shared out."""
    return _pools("blas").limit(limits=1)


def map_blocks(
    function: Callable[[Item], Result], items: Sequence[Item], backend: Backend
) -> Iterator[Result]:
    """Results in order. On the host, BLAS's threads are lent to the blocks, one each, so that
    the single-threaded steps between the products (exp, gathers) use every core too."""
    threads = max((library.num_threads for library in _pools("blas").lib_controllers), default=1)
    workers = min(threads, len(items), 8) if backend.is_host else 1
    if workers < 2:
        yield from map(function, items)
        return
    with _pools("blas").limit(limits=threads // workers), ThreadPoolExecutor(workers) as pool:
        running = [pool.submit(function, item) for item in items[:workers]]
        for item in items[workers:]:
            running.append(pool.submit(function, item))
            yield running.pop(0).result()
        for future in running:
            yield future.result()


def add_up(parts: Iterable[tuple[Any, ...]]) -> tuple[Any, ...]:
    """The element-wise sum of tuples of arrays. The first tuple's arrays are overwritten."""
    remaining = iter(parts)
    totals = list(next(remaining))
    for part in remaining:
        for index, value in enumerate(part):
            totals[index] += value
    return tuple(totals)
