"""Contexts that stay in a Dask DataFrame. Each pass is one graph on the user's scheduler."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import dask
import dask.dataframe
import numpy as np
import pandas as pd

from cme.inputs.columns import check_aligned
from cme.inputs.encoder import infinite_error
from cme.inputs.table import BlockFunction, Output, run_blocks
from cme.linalg.backend import Backend


class _Opaque:
    """Hides a value from Dask, which would otherwise search it for tasks."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _run(frame: pd.DataFrame, function: _Opaque, columns: _Opaque, size: int, first: int) -> Output:
    return run_blocks(function.value, frame, columns.value, size, first_row=first)


def _merge(left: Output, right: Output) -> Output:
    # New arrays, not in-place sums: a lost worker's task may be run again on the same inputs.
    return tuple(a + b for a, b in zip(left[0], right[0], strict=True)), left[1] + right[1]


def _take(frame: pd.DataFrame, rows: np.ndarray) -> pd.DataFrame:
    return frame.iloc[rows]


def _fingerprint(index: pd.Index) -> np.ndarray:
    """Two sums, modulo 2⁶⁴: one that the labels decide, and one that their order does too."""
    hashes = pd.util.hash_pandas_object(index).to_numpy()
    return np.array([hashes.sum(), hashes @ np.arange(len(index), dtype=np.uint64)])


def _survey(frame: pd.DataFrame, rows: int) -> tuple[int, np.ndarray, pd.DataFrame, dict[Any, int]]:
    """A partition's length, fingerprint and first rows, and where a column is first infinite."""
    flags = {
        name: np.isinf(column.to_numpy(float, na_value=np.nan))
        for name, column in frame.select_dtypes("floating").items()
    }
    infinite = {name: int(flag.argmax()) for name, flag in flags.items() if flag.any()}
    return len(frame), _fingerprint(frame.index), frame.head(rows).copy(), infinite


class DaskTable:
    in_memory = False

    def __init__(self, X: Any) -> None:
        if not isinstance(X, dask.dataframe.DataFrame):
            raise ValueError("X must be a Dask DataFrame. Use dask.dataframe.from_dask_array.")
        self.raw = X
        surveys = (dask.delayed(_survey)(p, 1 + 400 // X.npartitions) for p in X.to_delayed())
        lengths, marks, heads, infinite = zip(*dask.compute(*surveys), strict=True)
        self.edges = np.cumsum([0, *lengths])
        self.n_rows = int(self.edges[-1])
        for start, found in zip(self.edges, infinite, strict=False):
            for name, row in found.items():  # a partition's own labels may each count from zero
                raise infinite_error(name, start + row)
        self.glimpse = pd.concat([head for head in heads if len(head)] or heads)
        sums = np.array(marks)
        sums[:, 1] += sums[:, 0] * self.edges[:-1].astype(np.uint64)
        self._mark = sums.sum(axis=0)

    def check_aligned(self, **inputs: Any) -> None:
        """Also refuse this table's index in another order. Other labels prove nothing, since the
        partitions of a folder each count from zero."""
        check_aligned(self.n_rows, **inputs)
        indexed = [item for item in inputs.items() if isinstance(item[1], pd.Series | pd.DataFrame)]
        for role, values in indexed[:1]:  # the rest share its index
            labels, order = _fingerprint(values.index) == self._mark
            if labels and not order:
                raise ValueError(
                    f"The indexes of X and {role} disagree: their rows are in different orders. "
                    "Sort or shuffle the whole table first, then take every column from it; or "
                    "pass .to_numpy() to match by position."
                )

    def _partitions(self) -> list[tuple[Any, int, int]]:
        spans = zip(self.raw.to_delayed(), self.edges[:-1], self.edges[1:], strict=True)
        return [(part, int(start), int(stop)) for part, start, stop in spans if stop > start]

    def take(self, rows: np.ndarray) -> pd.DataFrame:
        ordered = np.sort(rows)
        pieces = [
            dask.delayed(_take)(part, ordered[(ordered >= start) & (ordered < stop)] - start)
            for part, start, stop in self._partitions()
        ]
        return pd.concat(dask.compute(*pieces)).iloc[np.searchsorted(ordered, rows)]

    def run(
        self, function: BlockFunction, columns: Mapping[str, Any], size: int, backend: Backend
    ) -> Output:
        shared = dask.delayed(_Opaque(function))
        tasks = [
            dask.delayed(_run)(
                part, shared, _Opaque({k: v[start:stop] for k, v in columns.items()}), size, start
            )
            for part, start, stop in self._partitions()
        ]
        outputs: list[Output] = []
        with warnings.catch_warnings():
            # The narrow columns travel in the graph on purpose; waves keep each graph small.
            warnings.filterwarnings("ignore", "Sending large graph")
            wave = max(32, 2_000_000 * len(tasks) // self.n_rows)
            for start in range(0, len(tasks), wave):
                level = tasks[start : start + wave]
                while len(level) > 1:
                    pairs = map(dask.delayed(_merge), level[::2], level[1::2])
                    level = [*pairs, *level[len(level) // 2 * 2 :]]
                done = level[0].compute()
                outputs = [_merge(outputs[0], done) if outputs else done]
        return outputs[0]
