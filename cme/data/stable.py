"""Dask tables whose rows come back in a new order at each reading, as after a merge."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from cme.data.columns import ColumnLike, Label, is_dask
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


def persisted_together(
    X: dask.dataframe.DataFrame, narrow: dict[str, ColumnLike]
) -> tuple[dask.dataframe.DataFrame, dict[str, ColumnLike]]:
    """A shuffled table and the columns taken from it, computed once together, and kept."""
    wide = X
    names: dict[
        str, dict[str, Label]
    ] = {}  # by role: from its columns' names in `wide` to their own
    for role, values in narrow.items():
        if values is None or isinstance(values, float):
            continue
        if not shuffles(values):
            raise InputError(Argument(role), ADVICE)
        parts = [values] if values.ndim == 1 else [values[name] for name in values.columns]
        added = {f"\0{role} {j}": part for j, part in enumerate(parts)}  # no user's names
        names[role] = {key: part.name for key, part in added.items()}
        wide = wide.assign(**added)
        if shuffles(wide) > shuffles(X):  # the column is from another table
            raise InputError(Argument(role), ADVICE)

    wide = wide.persist()
    found = dict(narrow)
    for role, own in names.items():
        if narrow[role].ndim > 1:
            found[role] = wide[list(own)].rename(columns=own)
        else:
            [(key, name)] = own.items()
            found[role] = wide[key].rename(name)
    return wide[list(X.columns)], found
