"""Work on blocks of rows: how long a block is, and how blocks share the cores."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import Any, Protocol, TypeVar

import numpy as np
import pandas as pd
import psutil
from threadpoolctl import ThreadpoolController

from cme.compute.backend import HOST, Array, Backend
from cme.errors import Argument, InputError

Item = TypeVar("Item")
Total = TypeVar("Total")
Columns = Mapping[Any, Any]
"""Values with a part for each row: each can be sliced, or is a number or None."""
BlockFunction = Callable[[int, Array, Columns], Total]
"""Takes a block's first row number, its rows of the table, and its rows of the columns."""

BLOCK_BYTES = 12 * 2**20  # long enough for fast products, and short enough to stay in the cache
CORE_NUMBERS = 2**17  # in float32, half of a usual second-level cache
GPU_BLOCK_BYTES = 2**30  # keeps a GPU busy
FEWEST_ROWS = 256  # in a shorter block, Python's overhead outweighs the arithmetic
NARROW = 6  # columns: a product with more repays the copy that BLAS makes for it
WORKER = "cme-worker"  # begins the names of the threads that are started here
MOST_THREADS = 8  # each holds a block and its temporaries, so together they fill the budget


def memory_budget(memory_limit: int | str | None, default: int) -> int:
    """`memory_limit` in bytes. It is a number, a text such as "2GB" or "512MiB", or None."""
    if memory_limit is None:
        return default
    match = re.fullmatch(r"(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?", str(memory_limit).strip().lower())
    if not match or not float(match[1]):
        problem = f" must be bytes or a size like '2GB', not {memory_limit!r}."
        raise InputError(Argument("memory_limit"), problem)
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def block_rows(row_bytes: int, backend: Backend, budget: int, most: int = BLOCK_BYTES) -> int:
    """The rows in a block of at most `most` bytes, and of one thread's share of the `budget`.

    On a GPU, a share of its free memory takes the place of `most`.
    """
    if not backend.is_host:
        most = min(backend.free_bytes() // (2 * MOST_THREADS), GPU_BLOCK_BYTES)
    return max(FEWEST_ROWS, min(most, budget // MOST_THREADS) // row_bytes)


def row_slices(n_rows: int, size: int) -> list[slice]:
    """The rows 0 to `n_rows` in slices of `size`. The last may be shorter."""
    return [slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]


def cached_slices(array: Array) -> list[slice]:
    """Slices of the array's rows, each short enough to stay in a core's cache."""
    n_rows, width = array.shape
    size = 1 + CORE_NUMBERS // max(width, 1) if isinstance(array, np.ndarray) else n_rows
    return row_slices(n_rows, size)


def finished_product(left: Array, right: Array, finish: Callable[[Array], Array]) -> Array:
    """`finish(left @ right)`, for a `finish` that works in place on each row by itself.

    On the host it is applied to a few rows at a time, while they are still in the core's cache.
    """
    if not isinstance(left, np.ndarray):
        return finish(left @ right)
    product = np.empty((len(left), right.shape[1]), np.result_type(left, right))
    for rows in cached_slices(product):
        finish(np.matmul(left[rows], right, out=product[rows]))
    return product


def narrow_product(left: Array, right: Array) -> Array:
    """`left @ right`, for a tall `left`.

    On the host, up to `NARROW` columns are multiplied one at a time. That is two or three times as
    quick, since BLAS copies `left` before it multiplies it by a matrix, and not by a vector.
    """
    if not isinstance(left, np.ndarray) or not 1 < right.shape[1] <= NARROW:
        return left @ right
    return np.column_stack([left @ column for column in np.ascontiguousarray(right.T)])


@cache
def _pools(api: str) -> ThreadpoolController:
    """The loaded thread pools of "blas" or "openmp". Finding them is slow, so it is done once."""
    return ThreadpoolController().select(user_api=api)


def one_openmp_thread(unless: bool = False) -> AbstractContextManager[object]:
    """Holds OpenMP to one thread, `unless` told not to.

    Boosting on a few rows runs faster so, and far faster on a busy machine.
    """
    return _pools("openmp").limit(limits=None if unless else 1)


class _BlasHold:
    """BLAS's limit is the whole process's, so its holders are counted: the first sets it, and the
    last lifts it. `threads` is how many BLAS had."""

    lock = threading.Lock()
    holders = 0
    threads = 1
    release: Callable[[], None]


@contextmanager
def one_blas_thread() -> Iterator[int]:
    """Holds BLAS to one thread, and gives the number that it had. It is also a decorator.

    BLAS's threads wait for each other by spinning. That gains little in a small solve, and where
    another job takes one of their cores it can cost a hundredfold. Python's threads sleep as they
    wait, so the cores are put to work by `map_blocks`.
    """
    with _BlasHold.lock:
        if not _BlasHold.holders:
            pools = _pools("blas")
            counts = [each.num_threads for each in pools.lib_controllers]
            # threadpoolctl cannot see Accelerate, the BLAS of macOS.
            _BlasHold.threads = max(counts or [psutil.cpu_count(logical=False) or 1])
            _BlasHold.release = pools.limit(limits=1).restore_original_limits
        _BlasHold.holders += 1
    try:
        yield _BlasHold.threads
    finally:
        with _BlasHold.lock:
            _BlasHold.holders -= 1
            if not _BlasHold.holders:
                _BlasHold.release()


def map_blocks(
    function: Callable[[Item], Total], items: Sequence[Item], backend: Backend = HOST
) -> Iterator[Total]:
    """`map(function, items)` in order, on as many threads as BLAS has.

    BLAS is held to one thread meanwhile, so that the single-threaded steps between the products
    (exp, gathers) use every core too. On a GPU the items run one at a time.
    """
    is_nested = threading.current_thread().name.startswith(WORKER)  # the cores are already lent
    if len(items) < 2 or not backend.is_host or is_nested:
        yield from map(function, items)
        return
    with one_blas_thread() as threads:
        if (workers := min(threads, len(items), MOST_THREADS)) < 2:
            yield from map(function, items)
            return
        with ThreadPoolExecutor(workers, WORKER) as pool:
            running = [pool.submit(function, item) for item in items[:workers]]
            for item in items[workers:]:
                running.append(pool.submit(function, item))
                yield running.pop(0).result()
            for future in running:
                yield future.result()


def beside(main: Callable[[], Total], other: Callable[[], object]) -> Total:
    """The result of `main`, with `other` run on a second core meanwhile. With one core `other` is
    never run, so all that it may do is fill a cache."""
    with one_blas_thread() as threads:
        if threads < 2:
            return main()
        with ThreadPoolExecutor(1, WORKER) as pool:
            running = pool.submit(other)
            result = main()
            running.result()
            return result


def groups_of(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each of the (n,) integer `keys` that occurs, in rising order, with its row numbers."""
    order = np.argsort(keys, kind="stable")
    found, starts = np.unique(keys[order], return_index=True)
    return zip(found.tolist(), np.split(order, starts[1:]), strict=False)


def by_row(function: Callable[[np.ndarray], np.ndarray], values: Any) -> np.ndarray:
    """`function(values)`, for a function that treats each row on its own.

    A `Sharded` column stays on its workers.
    """
    return function(values) if isinstance(values, np.ndarray) else values.apply(function)


def merge(left: Any, right: Any, in_place: bool = True) -> Any:
    """Adds two blocks' results: anything with `+`, or tuples of such, named or not."""
    if isinstance(left, tuple):
        merged = map(partial(merge, in_place=in_place), left, right)
        return getattr(left, "_make", tuple)(merged)
    if isinstance(left, np.ndarray) and left.dtype == np.float32:
        left = left.astype(float)  # a block's sum is float32 at best; a sum of sums is float64
    if not in_place:
        return left + right
    left += right
    return left


def add_up(parts: Iterable[Total]) -> Total:
    """The sum of the blocks' results, by `merge`. The first one's arrays are overwritten."""
    return reduce(merge, parts)


def sliced(columns: Columns, rows: slice) -> Columns:
    """These rows of each column. A number or None stands for every row."""
    return {
        name: column if isinstance(column, float | None) else column[rows]
        for name, column in columns.items()
    }


class Source(Protocol):
    """Rows that can be read in blocks: `InMemory`, or Dask `Partitions`."""

    @property
    def n_rows(self) -> int: ...

    def run(
        self, function: BlockFunction[Total], columns: Columns, size: int, backend: Backend | None
    ) -> Total:
        """`function` over blocks of `size` rows, merged. With no back end, on one thread."""


@dataclass(frozen=True, eq=False)
class InMemory:
    """A data frame, or an array on any device."""

    data: pd.DataFrame | Array

    @property
    def n_rows(self) -> int:
        return int(self.data.shape[0])

    def run(
        self, function: BlockFunction[Total], columns: Columns, size: int, backend: Backend | None
    ) -> Total:
        def on_block(rows: slice) -> Total:
            is_frame = isinstance(self.data, pd.DataFrame)
            part = self.data.iloc[rows] if is_frame else self.data[rows, ...]
            return function(rows.start, part, sliced(columns, rows))

        blocks = row_slices(self.n_rows, size)
        return add_up(map_blocks(on_block, blocks, backend) if backend else map(on_block, blocks))
