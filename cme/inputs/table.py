"""The wide input: a table of contexts that can be read in blocks of rows."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np
import pandas as pd
import scipy.sparse

from cme.inputs.columns import check_aligned, to_pandas
from cme.linalg.backend import Backend
from cme.linalg.blocks import add_up, map_blocks, row_slices

Output = tuple[tuple[Any, ...], list[Any]]
"""What a pass gives: sums that merge, and a list of pieces in row order."""
BlockFunction = Callable[[int, pd.DataFrame, dict[str, Any]], Output]
"""Takes a block's first row number, its contexts, and its rows of the other columns."""


class Table(Protocol):
    """Contexts in memory, or in Dask partitions."""

    n_rows: int
    raw: Any
    """What the user gave, for a policy function to read."""
    in_memory: bool

    def check_aligned(self, **inputs: Any) -> None:
        """Refuse in-memory columns that do not go with these rows."""

    def take(self, rows: np.ndarray) -> pd.DataFrame: ...

    def run(
        self, function: BlockFunction, columns: Mapping[str, Any], size: int, backend: Backend
    ) -> Output: ...


def is_dask(value: Any) -> bool:
    return "dask" in sys.modules and sys.modules["dask"].is_dask_collection(value)


def as_table(X: Any) -> Table:
    if is_dask(X):
        from cme.inputs.partitions import DaskTable

        return DaskTable(X)
    return MemoryTable(X)


def as_frame(X: Any) -> pd.DataFrame:
    """Any in-memory table as a data frame, without copying where pandas allows."""
    if scipy.sparse.issparse(X):
        raise ValueError("X is a sparse matrix. Pass X.toarray(), or the original categories.")
    if hasattr(type(X), "collect"):
        raise ValueError("X is a lazy table. Pass X.collect().")
    X = to_pandas(X)
    if not isinstance(X, pd.DataFrame | pd.Series | Mapping | list) and np.ndim(X) not in (1, 2):
        raise ValueError(f"X must be a table with one row a decision, not of shape {np.shape(X)}.")
    frame = pd.DataFrame(X, copy=False)
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise ValueError(f"X has two columns named {repeated!r}. Drop or rename one.")
    if not len(frame):
        raise ValueError("X has no rows.")
    return frame


def run_blocks(
    function: BlockFunction,
    frame: pd.DataFrame,
    columns: Mapping[str, Any],
    size: int,
    mapper: Callable[..., Iterable[Output]] = map,
    first_row: int = 0,
) -> Output:
    """`function` over the blocks of one frame. Only the running sums are kept."""
    pieces: list[Any] = []

    def run(rows: slice) -> Output:
        own = {name: column[rows] for name, column in columns.items()}
        return function(first_row + rows.start, frame.iloc[rows], own)

    def keep_pieces(output: Output) -> tuple[Any, ...]:
        pieces.extend(output[1])
        return output[0]

    return add_up(map(keep_pieces, mapper(run, row_slices(len(frame), size)))), pieces


class MemoryTable:
    in_memory = True

    def __init__(self, X: Any) -> None:
        self.raw = X.copy(deep=False) if isinstance(X, pd.DataFrame) else X
        self.frame = as_frame(self.raw)
        self.n_rows = len(self.frame)

    def check_aligned(self, **inputs: Any) -> None:
        indexed = isinstance(self.raw, pd.DataFrame | pd.Series)
        check_aligned(self.n_rows, X=self.raw if indexed else None, **inputs)

    def take(self, rows: np.ndarray) -> pd.DataFrame:
        return self.frame.iloc[rows]

    def run(
        self, function: BlockFunction, columns: Mapping[str, Any], size: int, backend: Backend
    ) -> Output:
        return run_blocks(function, self.frame, columns, size, partial(map_blocks, backend=backend))
