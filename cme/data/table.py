"""The wide input: a table of contexts that can be read in blocks of rows."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from array_api_compat import is_torch_array

from cme.compute.blocks import InMemory
from cme.data.columns import ColumnLike, check_aligned, is_dask, to_pandas
from cme.data.partitions import DaskTable
from cme.errors import Argument, InputError

COPIED_BYTES = 64 * 2**20  # a larger input is read in place where it can be: a copy would double it
COPIES_ON_WRITE = int(pd.__version__.split(".")[0]) >= 3  # pandas then copies what the user changes

TableLike = Any
"""A row for each decision: an array on any device, or a pandas, Polars, Arrow or Dask table."""


def as_frame(X: TableLike) -> pd.DataFrame:
    """Any table as a data frame, without copying where pandas allows."""
    if hasattr(type(X), "tocsr"):  # SciPy's sparse types, whose module is slow to import
        raise InputError(
            Argument("X"), " is a sparse matrix. Pass X.toarray(), or the original categories."
        )
    if hasattr(type(X), "collect"):
        raise InputError(Argument("X"), " is a lazy table. Pass X.collect().")
    X = to_pandas(X.compute() if is_dask(X) else X)
    if not isinstance(X, pd.DataFrame | pd.Series | Mapping | list) and np.ndim(X) not in (1, 2):
        raise InputError(
            Argument("X"), f" must have a row for each decision, not shape {np.shape(X)}."
        )
    frame = pd.DataFrame(X, copy=False)
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise InputError(
            Argument("X"),
            f" has two columns named {repeated!r}. Drop or rename one.",
            column=repeated,
        )
    if not len(frame):
        raise InputError(Argument("X"), " has no rows.")
    return frame


def _copied(X: TableLike) -> TableLike:
    """A copy of the table, so that the user's later changes do not alter a fit."""
    if is_torch_array(X):  # a policy may be a network, so it gets tensors
        return X.detach().clone()
    if isinstance(X, np.ndarray):
        return X.copy("F")  # by columns, as it will be read
    if isinstance(X, pd.DataFrame) and COPIES_ON_WRITE and 8 * X.size > COPIED_BYTES:
        return X.copy(deep=False)
    return copy.deepcopy(X)


@dataclass(frozen=True, eq=False)
class MemoryTable:
    """Contexts in memory. `raw` is a copy of the user's table; `source` reads it in blocks."""

    raw: TableLike
    source: InMemory
    in_memory: ClassVar[bool] = True

    @classmethod
    def of(cls, X: TableLike) -> MemoryTable:
        raw = _copied(X)
        return cls(raw, InMemory(as_frame(raw)))

    @property
    def n_rows(self) -> int:
        return self.source.n_rows

    @property
    def n_columns(self) -> int:
        return int(self.source.data.shape[1])

    def check_aligned(self, **inputs: ColumnLike) -> None:
        """Refuse in-memory columns that do not go with these rows."""
        indexed = isinstance(self.raw, pd.DataFrame | pd.Series)
        check_aligned(self.n_rows, X=self.raw if indexed else None, **inputs)

    @classmethod
    def empty(cls, like: ColumnLike) -> MemoryTable:
        """No columns, and the rows of an in-memory column."""
        like = to_pandas(like)
        indexed = isinstance(like, pd.Series | pd.DataFrame)
        return cls.of(pd.DataFrame(index=like.index if indexed else range(len(like))))

    def take(self, rows: np.ndarray) -> pd.DataFrame:
        return self.source.data.iloc[rows]


Contexts = MemoryTable | DaskTable


def as_table(X: TableLike) -> Contexts:
    return DaskTable.of(X) if is_dask(X) else MemoryTable.of(X)
