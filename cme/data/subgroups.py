"""A label or a ranking for each logged row, from the argument `by`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cme.data.columns import ColumnLike, combined, labels
from cme.data.given import gather
from cme.data.log import MIN_ROWS, Log
from cme.errors import Argument, InputError

MAX_SUBGROUPS = 50  # more levels are a column that was meant to be binned


def by_column(log: Log, by: ColumnLike) -> tuple[ColumnLike, bool]:
    """`by` in memory with a value for each logged row, and whether it named columns of X."""
    if np.ndim(by) == 0:
        return gather(log.table, by=log.column(by))["by"], True
    if isinstance(by, list | tuple) and 0 < len(by) < MIN_ROWS:
        return pd.DataFrame(gather(log.table, **{str(name): log.column(name) for name in by})), True
    return gather(log.table, by=log.aligned(by, "by"))["by"], False


@dataclass(frozen=True, eq=False)
class Subgroups:
    """The logged rows in subgroups. `codes` gives each row's place among the sorted `names`.

    `column` is as the user gave it, or as X has it if it `is_context`.
    """

    column: ColumnLike
    is_context: bool
    codes: np.ndarray
    names: list

    @classmethod
    def of(cls, log: Log, by: ColumnLike) -> Subgroups:
        """From a column's name, a list of names, or a label for each row."""
        column, is_context = by_column(log, by)
        codes, names = labels(combined(column, "by"), "by")
        if len(names) > MAX_SUBGROUPS:
            problem = f" has {len(names):,} levels, and the limit is {MAX_SUBGROUPS}. "
            raise InputError(Argument("by"), problem, "Bin it, for instance with pandas.qcut.")
        return cls(column, is_context, codes, names.tolist())
