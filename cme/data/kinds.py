"""Whether a context column holds numbers, times or a category."""

from __future__ import annotations

import numpy as np
import pandas as pd
from pandas.api import types

from cme.data.columns import Label
from cme.data.times import PROBE_ROWS, as_seconds, time_form
from cme.errors import Argument, InputError, Row

_NUMERIC = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}


def column_kind(column: pd.Series) -> str:
    """One of "number", "time" and "category". A time is a date, a duration or a clock time."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "category"
    inferred = types.infer_dtype(column, skipna=True)
    if inferred in _NUMERIC:
        return "number"
    if time_form(column):
        return "time"
    if inferred == "complex" or not column.head(PROBE_ROWS).map(types.is_hashable).all():
        raise InputError(context_column(column.name), " must hold real numbers, dates or labels.")
    return "category"


def context_column(name: Label) -> Argument:
    """How a message names a column of X."""
    return Argument("X", column=name)


def infinite_error(name: Label, row: Label) -> InputError:
    """For a column of X that is infinite in the row with this position or label."""
    place = Row(int(row)) if types.is_integer(row) else f"row {row}"
    advice = ". Use a finite number, or NaN for a gap."
    return InputError(context_column(name), " is infinite in ", place, advice)


def as_floats(column: pd.Series, kind: str) -> np.ndarray:
    """A column of the kind "number" or "time" as floats, with NaN for gaps. Times are in seconds.

    Neither kind is taken for the other, since a bare number does not say what unit it counts.
    """
    name = column.name
    is_numeric = types.is_numeric_dtype(column)
    if kind == "time" and is_numeric and column.notna().any():
        raise InputError(
            context_column(name), " holds plain numbers, but in the log it held times."
        )
    if kind == "number" and not is_numeric and (form := time_form(column)):
        raise InputError(
            context_column(name), f" holds {form}, but in the log it held plain numbers."
        )
    try:
        column = as_seconds(column) if kind == "time" else column
        values = column.to_numpy(dtype=float, na_value=np.nan)
    except (TypeError, ValueError):
        raise InputError(context_column(name), f" must hold {kind}s throughout.") from None
    if np.isinf(values).any():
        raise infinite_error(name, column.index[np.isinf(values)][0])
    return values
