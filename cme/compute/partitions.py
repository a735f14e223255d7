"""Rows that stay in a Dask DataFrame. Each pass is one graph on the user's scheduler."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any

import dask
import dask.dataframe
import numpy as np
import pandas as pd
from dask.delayed import Delayed

from cme.compute.allocator import reusing_memory
from cme.compute.backend import Backend
from cme.compute.blocks import BlockFunction, Columns, InMemory, Total, merge, sliced
from cme.compute.design import PerRow
from cme.compute.sharded import Opaque, Program, Sharded, Store, as_list
from cme.errors import Argument, InputError

WAVE_ROWS = 10_000_000  # columns that the caller holds travel in the graph, so many rows at a time
MARKED_ROWS = 64  # of a partition, spread over it: enough to see that it was dealt again

# New arrays, not in-place sums: a lost worker's task may be run again on the same inputs.
_merge = partial(merge, in_place=False)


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
    own = _swapped(columns.value, _Blank, lambda blank: arrays[blank.place])
    with reusing_memory():
        return InMemory(frame).run(function.value, own, size, None)


@dataclass(frozen=True)
class _Blank:
    """Holds the place of a sharded column."""

    place: int

    def __getitem__(self, rows: slice) -> _Blank:
        return self


def _fields(column: Any) -> dict[str, Any]:
    """The fields of a column that is a dataclass, such as a `Split`; of any other, none."""
    return vars(column) if is_dataclass(column) and not isinstance(column, _Blank) else {}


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
        parts = map(dask.delayed(_unchanged), self.frame.to_delayed(), self.marks)
        spans = zip(parts, self.edges[:-1], self.edges[1:], strict=True)
        return [(part, slice(int(start), int(stop))) for part, start, stop in spans if stop > start]

    def take(self, rows: np.ndarray) -> pd.DataFrame:
        """The rows with these numbers, in this order, in memory."""
        order = np.sort(rows)
        pieces = [
            dask.delayed(_take)(
                part, order[(order >= span.start) & (order < span.stop)] - span.start
            )
            for part, span in self._parts
        ]
        return pd.concat(dask.compute(*pieces)).iloc[np.searchsorted(order, rows)]

    def run(
        self, function: BlockFunction[Total], columns: Columns, size: int, backend: Backend | None
    ) -> Total:
        """`function` over blocks of `size` rows, merged.

        If a column is sharded, the per-row parts of the result stay on the workers too.
        """
        sharded: list[Sharded] = []

        def blank(column: Sharded) -> _Blank:
            sharded.append(column)
            return _Blank(len(sharded) - 1)

        others = _swapped(columns, Sharded, blank)
        tasks = partial(self._tasks, function, others, size, sharded)
        arrays = (a for column in others.values() for a in (column, *_fields(column).values()))
        sends_columns = any(isinstance(a, np.ndarray) and len(a) == self.n_rows for a in arrays)
        results, rows = tasks(), []
        totals: list[Total] = []
        wave = max(1, WAVE_ROWS * len(results) // self.n_rows) if sends_columns else len(results)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            for batch in (results[start : start + wave] for start in range(0, len(results), wave)):
                if sharded:
                    sums = _tree(list(map(dask.delayed(_without_rows), batch)))
                    *kept, total = dask.persist(*_rows(batch), sums, optimize_graph=False)
                    rows += kept
                else:
                    total = _tree(batch)
                totals = [reduce(_merge, [*totals, total.compute(optimize_graph=False)])]
        if not sharded:
            return totals[0]
        store = Store(lambda: _rows(tasks()), rows)
        found = iter(Sharded.stored(store, np.unique(self.edges), _per_row(totals[0])))
        return _with_rows(lambda _: PerRow([next(found)]), totals[0])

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


def _rows(results: Sequence[Delayed]) -> list[Delayed]:
    return list(map(dask.delayed(_per_row), results))


def _tree(level: list[Delayed]) -> Delayed:
    """One task that merges the tasks' results in pairs, in order."""
    while len(level) > 1:
        pairs = map(dask.delayed(_merge), level[::2], level[1::2])
        level = [*pairs, *level[len(level) // 2 * 2 :]]
    return level[0]
