"""Dask tables whose rows come back in a new order at each reading, as after a merge."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from cme.data.columns import ColumnLike, is_dask
from cme.errors import Argument, InputError

if TYPE_CHECKING:
    import dask.dataframe

ADVICE = (
    " cannot be matched to the rows of X: after a merge or a shuffle, Dask gives rows in a new "
    "order at each reading. Call .persist() on the whole table, or write it to Parquet, and take "
    "every column from that."
)


def shuffles(values: ColumnLike) -> int:
    """How many steps of a Dask column's or table's plan deal its rows out again."""
    if not (is_dask(values) and hasattr(values, "expr")):
        return 0
    steps = values.expr.lower_completely().walk()
    return sum(bool(re.search("Shuffle|Join", type(step).__name__)) for step in steps)


def settled(
    X: dask.dataframe.DataFrame, narrow: dict[str, ColumnLike]
) -> tuple[dask.dataframe.DataFrame, dict[str, ColumnLike]]:
    """A shuffled table and the columns taken from it, computed once together, and kept."""
    wide, names = X, {}
    for role, values in narrow.items():
        if values is None or isinstance(values, float):
            continue
        if not shuffles(values):
            raise InputError(Argument(role), ADVICE)
        parts = [values] if values.ndim == 1 else [values[name] for name in values.columns]
        names[role] = {f"\0{role} {j}": part for j, part in enumerate(parts)}
        wide = wide.assign(**names[role])
        if shuffles(wide) > shuffles(X):  # the column is from another table
            raise InputError(Argument(role), ADVICE)
    wide = wide.persist()
    found = dict(narrow)
    for role, parts_by_key in names.items():
        frame = wide[list(parts_by_key)].rename(
            columns={key: part.name for key, part in parts_by_key.items()}
        )
        single = wide[next(iter(parts_by_key))].rename(next(iter(parts_by_key.values())).name)
        found[role] = frame if narrow[role].ndim > 1 else single
    return wide[list(X.columns)], found
