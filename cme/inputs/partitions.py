"""Contexts that stay in a Dask DataFrame. Each pass is one graph on the user's scheduler."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import dask
import dask.dataframe
import numpy as np
import pandas as pd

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


class DaskTable:
    in_memory = False

    def __init__(self, X: Any) -> None:
        if not isinstance(X, dask.dataframe.DataFrame):
            raise ValueError("X must be a Dask DataFrame. Use dask.dataframe.from_dask_array.")
        self.raw = X
        lengths = dask.compute(*map(dask.delayed(len), X.to_delayed()))
        self.edges = np.cumsum([0, *lengths])
        self.n_rows = int(self.edges[-1])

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
