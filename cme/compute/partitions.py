"""Rows that stay in a Dask DataFrame. Each pass is one graph on the user's scheduler."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property, partial
from typing import Any

import dask
import dask.dataframe
import numpy as np
import pandas as pd
from dask.delayed import Delayed

from cme.compute.allocator import reusing_memory
from cme.compute.backend import Backend
from cme.compute.blocks import (
    BlockFunction,
    Columns,
    InMemory,
    Total,
    merge,
    one_blas_thread,
    sliced,
)
from cme.compute.design import PerRow
from cme.compute.program import Opaque, Program, Store, as_list
from cme.compute.sharded import Sharded
from cme.errors import Argument, InputError

WAVE_ROWS = 10_000_000  # columns that the caller holds travel in the graph, so many rows at a time
MARKED_ROWS = 64  # of a partition, spread over it: enough to see that it was dealt again

# New arrays, not in-place sums: a lost worker's task may be run again on the same inputs.
_merge = partial(merge, in_place=False)


@reusing_memory()  # every reading of a partition is marked
def mark(frame: pd.DataFrame) -> int:
    """A number that changes if a partition's rows do, or their order."""
    some = frame.iloc[:: 1 + len(frame) // MARKED_ROWS]
    hashes = pd.util.hash_pandas_object(some, index=False).to_numpy() if some.size else np.zeros(0)
    return zlib.crc32(hashes.tobytes(), len(frame))


def _unchanged(frame: pd.DataFrame, expected: int) -> pd.DataFrame:
    """The partition, once it is seen to hold the rows that it held when first read."""
    if mark(frame) != expected:
        raise InputError(
            Argument("X"),
            " gave other rows, or another order, when it was read again. Call .persist() on the "
            "whole Dask table, or write it to Parquet, and take every column from that.",
        )
    return frame


def _run(
    frame: pd.DataFrame, function: Opaque, columns: Opaque, size: int, arrays: list[np.ndarray]
) -> object:
    """`function` over one partition. `arrays` are its parts of the sharded columns."""
    own = _swapped(columns.value, _Placeholder, lambda held: arrays[held.place])
    # The scheduler gives each core a task, so BLAS's own threads would only fight for them.
    with reusing_memory(), one_blas_thread():
        return InMemory(frame).run(function.value, own, size, backend=None)


@dataclass(frozen=True)
class _Placeholder:
    """Stands for a sharded column in a task, which gets that column's part as `arrays[place]`."""

    place: int

    def __getitem__(self, rows: slice) -> _Placeholder:
        return self


def _fields(column: Any) -> dict[str, Any]:
    """The fields of a column that is a dataclass, such as a `Split`; of any other, none."""
    return vars(column) if is_dataclass(column) and not isinstance(column, _Placeholder) else {}


def _swapped(columns: Columns, kind: type, swap: Callable[[Any], Any]) -> Columns:
    """The columns, with `swap` applied to each column of type `kind` and to each such field."""
    found = dict(columns)
    for name, column in columns.items():
        if isinstance(column, kind):
            found[name] = swap(column)
        elif own := {k: swap(v) for k, v in _fields(column).items() if isinstance(v, kind)}:
            found[name] = replace(column, **own)
    return found


def _with_rows(change: Callable[[PerRow], PerRow], result: Any) -> Any:
    """A pass's result, with each of its per-row parts changed."""
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)([_with_rows(change, part) for part in result])
    return change(result) if isinstance(result, PerRow) and result else result


def _per_row(result: object) -> list[np.ndarray]:
    """The per-row parts of a pass's result, each as one array."""
    if isinstance(result, tuple):
        return [array for part in result for array in _per_row(part)]
    return [np.concatenate(result)] if isinstance(result, PerRow) and result else []


def _without_rows(result: object) -> object:
    """A pass's result with its per-row parts emptied, which leaves the sums."""
    return _with_rows(lambda rows: PerRow([rows[0][:0].copy()]), result)


def _take(frame: pd.DataFrame, rows: np.ndarray) -> pd.DataFrame:
    return frame.iloc[rows]


@dataclass(frozen=True, eq=False)
class Partitions:
    """A Dask table as a `Source`.

    `edges` holds each partition's first row number, and then the number of rows. `marks` holds a
    checksum of each partition, against which every reading is checked.
    """

    frame: dask.dataframe.DataFrame
    edges: np.ndarray
    marks: list[int]

    @property
    def n_rows(self) -> int:
        return int(self.edges[-1])

    @cached_property
    def _parts(self) -> list[tuple[Delayed, slice]]:
        """Each partition that has rows, with the slice of the whole table that it holds."""
        parts = map(dask.delayed(_unchanged), self.frame.to_delayed(), self.marks)
        spans = zip(parts, self.edges[:-1], self.edges[1:], strict=True)
        return [(part, slice(int(start), int(stop))) for part, start, stop in spans if stop > start]

    def take(self, rows: np.ndarray) -> pd.DataFrame:
        """The rows with these numbers, in this order, in memory."""
        order = np.sort(rows)
        pieces = []
        for part, span in self._parts:
            inside = order[(order >= span.start) & (order < span.stop)]
            pieces.append(dask.delayed(_take)(part, inside - span.start))
        return pd.concat(dask.compute(*pieces)).iloc[np.searchsorted(order, rows)]

    def run(
        self, function: BlockFunction[Total], columns: Columns, size: int, backend: Backend | None
    ) -> Total:
        """`function` over blocks of `size` rows, merged.

        If a column is sharded, the per-row parts of the result stay on the workers too.
        """
        sharded: list[Sharded] = []

        def placeholder(column: Sharded) -> _Placeholder:
            sharded.append(column)
            return _Placeholder(len(sharded) - 1)

        others = _swapped(columns, Sharded, placeholder)
        make_tasks = partial(self._tasks, function, columns=others, size=size, sharded=sharded)
        kept_rows: list[Delayed] = []
        total: Any = None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            for wave in self._waves(make_tasks(), others):
                if sharded:
                    sums = _tree(list(map(dask.delayed(_without_rows), wave)))
                    *kept, sums = dask.persist(*_row_tasks(wave), sums, optimize_graph=False)
                    kept_rows += kept
                else:
                    sums = _tree(wave)
                of_wave = sums.compute(optimize_graph=False)
                total = of_wave if total is None else _merge(total, of_wave)
        if not sharded:
            return total
        store = Store(lambda: _row_tasks(make_tasks()), kept=kept_rows)
        found = iter(Sharded.stored(store, edges=np.unique(self.edges), likes=_per_row(total)))
        return _with_rows(lambda _: PerRow([next(found)]), total)

    def _waves(self, tasks: list[Delayed], columns: Columns) -> list[list[Delayed]]:
        """The partitions' tasks, in batches that run one after another.

        There is one batch, unless the tasks carry columns from the caller. Then each has about
        `WAVE_ROWS` rows.
        """
        arrays = (a for column in columns.values() for a in (column, *_fields(column).values()))
        if not any(isinstance(a, np.ndarray) and len(a) == self.n_rows for a in arrays):
            return [tasks]
        size = max(1, WAVE_ROWS * len(tasks) // self.n_rows)
        return [tasks[start : start + size] for start in range(0, len(tasks), size)]

    def _tasks(
        self, function: BlockFunction[Total], columns: Columns, size: int, sharded: list[Sharded]
    ) -> list[Delayed]:
        """One task for each partition, which runs `function` over its blocks."""
        shared = dask.delayed(Opaque(function))
        arrays: list[Any] = Program.tasks(as_list, *sharded) if sharded else [[]] * len(self._parts)
        return [
            dask.delayed(_run)(part, shared, Opaque(sliced(columns, span)), size, of_partition)
            for (part, span), of_partition in zip(self._parts, arrays, strict=True)
        ]


def _row_tasks(results: Sequence[Delayed]) -> list[Delayed]:
    """For each partition's result, a task that gives its per-row parts."""
    return list(map(dask.delayed(_per_row), results))


def _tree(level: list[Delayed]) -> Delayed:
    """One task that merges the tasks' results in pairs, in order."""
    while len(level) > 1:
        pairs = map(dask.delayed(_merge), level[::2], level[1::2])
        unpaired = level[-1:] if len(level) % 2 else []
        level = [*pairs, *unpaired]
    return level[0]
