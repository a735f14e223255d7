"""Rows that stay in a Dask DataFrame. Each pass is one graph on the user's scheduler."""

from __future__ import annotations

import warnings
import zlib
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import dask
import dask.dataframe
import numpy as np
import pandas as pd
from dask.delayed import Delayed

from cme.errors import Argument, InputError
from cme.linalg.backend import Backend
from cme.linalg.blocks import BlockFunction, Columns, InMemory, Total, merge, sliced

# The narrow columns travel in the graph, so a pass goes in waves of the larger of these.
WAVE_PARTITIONS, WAVE_ROWS = 32, 2_000_000
MARKED_ROWS = 64  # of a partition, spread over it: enough to see that it was dealt again

# New arrays, not in-place sums: a lost worker's task may be run again on the same inputs.
_merge = partial(merge, in_place=False)


class _Opaque:
    """Hides a value from Dask, which would otherwise search it for tasks."""

    def __init__(self, value: Any) -> None:
        self.value = value


def mark(frame: pd.DataFrame) -> int:
    """A number that changes if a partition's rows do, or their order."""
    some = frame.iloc[:: 1 + len(frame) // MARKED_ROWS]
    hashes = pd.util.hash_pandas_object(some, index=False).to_numpy() if some.size else np.zeros(0)
    return zlib.crc32(hashes.tobytes(), len(frame))


def _unchanged(frame: pd.DataFrame, expected: int) -> pd.DataFrame:
    if mark(frame) != expected:
        raise InputError(
            Argument("X"),
            " gave other rows, or another order, when it was read again. Call .persist() on the "
            "whole Dask table, or write it to Parquet, and take every column from that.",
        )
    return frame


def _run(frame: pd.DataFrame, function: _Opaque, columns: _Opaque, size: int) -> object:
    return InMemory(frame).run(function.value, columns.value, size, None)


def _take(frame: pd.DataFrame, rows: np.ndarray) -> pd.DataFrame:
    return frame.iloc[rows]


@dataclass(frozen=True, eq=False)
class Partitions:
    """`edges` holds each partition's first row number, and then the number of rows. Each
    reading is checked against `marks`."""

    frame: dask.dataframe.DataFrame
    edges: np.ndarray
    marks: list[int]

    @property
    def n_rows(self) -> int:
        return int(self.edges[-1])

    def _parts(self) -> list[tuple[Delayed, slice]]:
        parts = map(dask.delayed(_unchanged), self.frame.to_delayed(), self.marks)
        spans = zip(parts, self.edges[:-1], self.edges[1:], strict=True)
        return [(part, slice(int(start), int(stop))) for part, start, stop in spans if stop > start]

    def take(self, rows: np.ndarray) -> pd.DataFrame:
        order = np.sort(rows)
        pieces = [
            dask.delayed(_take)(part, order[(order >= own.start) & (order < own.stop)] - own.start)
            for part, own in self._parts()
        ]
        return pd.concat(dask.compute(*pieces)).iloc[np.searchsorted(order, rows)]

    def run(
        self, function: BlockFunction[Total], columns: Columns, size: int, backend: Backend | None
    ) -> Total:
        shared = dask.delayed(_Opaque(function))
        tasks = [
            dask.delayed(_run)(part, shared, _Opaque(sliced(columns, own)), size)
            for part, own in self._parts()
        ]
        wave = max(WAVE_PARTITIONS, WAVE_ROWS * len(tasks) // self.n_rows)
        waves = (tasks[start : start + wave] for start in range(0, len(tasks), wave))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return reduce(_merge, (_tree(level).compute() for level in waves))


def _tree(level: list[Delayed]) -> Delayed:
    """Merges in pairs, in order."""
    while len(level) > 1:
        pairs = map(dask.delayed(_merge), level[::2], level[1::2])
        level = [*pairs, *level[len(level) // 2 * 2 :]]
    return level[0]
