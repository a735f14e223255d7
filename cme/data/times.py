"""Dates, durations and clock times as numbers: in a context column, and as the time of a row."""

from __future__ import annotations

import re

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

from cme.data import columns
from cme.data.columns import ColumnLike
from cme.data.date_codes import coded_dates

DATES, DURATIONS, CLOCK_TIMES = "dates", "durations", "clock times"
PROBE_ROWS = 100  # enough to tell most text from clock times, without reading it all
EPOCH = pd.Timestamp(0, tz="UTC").as_unit("s")  # nanoseconds reach only from 1677 to 2262
FIRST_SECOND, LAST_SECOND = -62_135_596_800, 253_402_300_799
"""Of the years 1 to 9999. An offset or rounding can push a stand-in for "no end" beyond them."""

_CLOCK_TIME = re.compile(r"\s*([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?\s*")


def time_form(column: pd.Series) -> str | None:
    """Which of `DATES`, `DURATIONS` and `CLOCK_TIMES` a column holds, if any.

    Clock times may be text such as 08:24. Dates may not, since text leaves day and month unclear.
    """
    inferred = types.infer_dtype(column, skipna=True)
    if inferred.startswith(("date", "period")):
        return DATES
    if inferred.startswith("timedelta"):
        return DURATIONS
    if inferred == "time":
        return CLOCK_TIMES
    if inferred == "string" and _spells_clock_times(column):
        return CLOCK_TIMES
    return None


def _spells_clock_times(column: pd.Series) -> bool:
    if not all(map(_CLOCK_TIME.fullmatch, column.head(PROBE_ROWS).dropna())):
        return False
    texts = column.dropna().unique()
    return len(texts) > 0 and all(map(_CLOCK_TIME.fullmatch, texts))


def as_seconds(column: pd.Series) -> pd.Series:
    """Seconds since 1970 in UTC for dates, since midnight for clock times, or a duration's."""
    form = time_form(column)
    if form == CLOCK_TIMES:
        codes, times = pd.factorize(column)
        seconds = [seconds_since_midnight(time) for time in times]
        return pd.Series(np.append(seconds, np.nan)[codes], column.index)
    if form == DURATIONS:
        return pd.to_timedelta(column).dt.total_seconds()
    seconds = pd.to_timedelta(in_utc(column) - EPOCH).dt.total_seconds()
    return seconds.clip(FIRST_SECOND, LAST_SECOND)


def in_utc(dates: pd.Series) -> pd.Series:
    """Dates of any type as instants. A date with no zone is in UTC, and a period is its start."""
    inferred = types.infer_dtype(dates, skipna=True)
    if inferred == "period":
        dates = pd.Series(pd.PeriodIndex(dates).start_time, dates.index)
    elif dates.dtype == object and inferred == "datetime":
        # pandas is slower, and overflows in the last hours of 9999 west of Greenwich.
        instants = pa.array(dates, pa.timestamp("us"), from_pandas=True)
        dates = pd.Series(instants.to_numpy(zero_copy_only=False), dates.index)
    return pd.to_datetime(dates, utc=True)


def seconds_since_midnight(time: object) -> float:
    """For a `datetime.time`, or text such as 08:24. A time zone is ignored."""
    match = _CLOCK_TIME.match(str(time))
    assert match is not None
    hours, minutes, seconds = match.groups("0")
    return 3600 * int(hours) + 60 * int(minutes) + float(seconds)


def as_times(column: ColumnLike, argument: str) -> tuple[np.ndarray, pd.Series]:
    """A column that puts the rows in order, as (n,) numbers, and as labels to show for them.

    Dates and durations count seconds from the earliest. Text may be a date in the one order that
    cannot be misread, 2024-03-31, or a quarter, 2024Q1. Whole numbers may be `coded_dates`, such as
    202403. Periods and ordered categories are numbered.
    """
    shown = columns.one_column(column, argument)
    if isinstance(shown.dtype, pd.CategoricalDtype) and not shown.cat.ordered:
        shown = shown.astype(object).infer_objects()
    if _all_match(shown, r"\d{4}-?Q[1-4]$"):
        codes, quarters = pd.factorize(shown.astype(str))
        shown = pd.Series(pd.PeriodIndex(quarters, freq="Q")[codes], shown.index, name=shown.name)

    if isinstance(shown.dtype, pd.PeriodDtype):
        values = pd.Series(pd.PeriodIndex(shown).asi8, shown.index).where(shown.notna())
    elif isinstance(shown.dtype, pd.CategoricalDtype):
        values = shown.cat.codes.where(shown.notna())
    else:
        if _all_match(shown, r"\d{4}-\d\d"):
            dates = pd.to_datetime(shown.astype(str), format="ISO8601", errors="coerce", utc=True)
            shown = dates.dt.tz_localize(None)
        values = (shown - shown.min()).dt.total_seconds() if shown.dtype.kind in "mM" else shown
    advice = f"Give every row its {argument}, as a number or a date."
    numbers = columns.numbers(values, argument, advice)
    if values is shown and (dates := coded_dates(numbers)) is not None:
        numbers = (dates - dates.min()).total_seconds().to_numpy()
    return numbers, shown


def _all_match(column: pd.Series, pattern: str) -> bool:
    """Whether a column holds text or objects, and the text of each starts with the pattern."""
    if not (column.dtype == object or types.is_string_dtype(column.dtype)):
        return False
    parts = column.head(PROBE_ROWS), column
    return all(part.astype(str).str.match(pattern).all() for part in parts)


def as_dates(shown: pd.Series) -> pd.Series | None:
    """The labels from `as_times` as dates, or None if they are no dates. A zoned column keeps its
    local clock, and text with offsets is in UTC."""
    if isinstance(shown.dtype, pd.PeriodDtype):
        return shown.dt.start_time
    if shown.dtype.kind == "M":
        return pd.Series(pd.DatetimeIndex(shown).tz_localize(None), shown.index)
    if shown.dtype.kind == "m" or isinstance(shown.dtype, pd.CategoricalDtype):
        return None
    dates = coded_dates(columns.numbers(shown, "time"))
    return None if dates is None else pd.Series(dates, shown.index)
