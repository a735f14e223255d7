"""A label or a ranking for each logged row, from the argument `by`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cme.data.categories import GAP_LEVEL
from cme.data.columns import ColumnLike, combined, labels, to_pandas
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
        """From a column's name, a list of names, or a label for each row. The rows with a gap are
        a subgroup of their own, which comes last."""
        column, is_context = by_column(log, by)
        codes, names = labels(combined(_with_gaps_named(column), "by"), "by")
        if len(names) > MAX_SUBGROUPS:
            problem = f" has {len(names):,} levels, and the limit is {MAX_SUBGROUPS}. "
            raise InputError(Argument("by"), problem, "Bin it, for instance with pandas.qcut.")
        return cls(column, is_context, codes, names.tolist())

    def is_adjusted_for(self, log: Log) -> bool:
        """Whether the labels are columns of the context, or bear the name of one."""
        return self.is_context or getattr(self.column, "name", None) in log.encoder.owners


def _with_gaps_named(by: ColumnLike) -> ColumnLike:
    """One column or several, with `GAP_LEVEL` for each gap."""
    values = to_pandas(by)
    if np.ndim(values) not in (1, 2):
        return by
    frame = pd.DataFrame(pd.Series(values) if np.ndim(values) == 1 else values)
    if not frame.isna().any(axis=None):
        return by
    named = [_gaps_last(column) for _, column in frame.items()]
    return named[0] if len(named) == 1 else pd.concat(named, axis=1)


def _gaps_last(column: pd.Series) -> pd.Series:
    """Ordered categories: the column's own levels in their order, and then `GAP_LEVEL`."""
    is_known = (column.notna() & ~column.astype(object).isin([GAP_LEVEL])).to_numpy()
    known_codes, levels = labels(column[is_known], "by")
    codes = np.full(len(column), len(levels))
    codes[is_known] = known_codes
    names = pd.Index([*levels.tolist(), GAP_LEVEL], dtype=object)
    return pd.Series(pd.Categorical.from_codes(codes, names, ordered=True), name=column.name)
