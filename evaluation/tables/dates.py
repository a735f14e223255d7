"""Dates, read only where the order of day and month is certain."""

import re
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from cme.data.date_codes import coded_days
from cme.data.zones import OFFSET, in_stated_zones, utc_offsets
from evaluation.tables.column import GAPS, Column, Values, matches

ISO_8601 = "ISO8601"  # as pandas names that format

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?([T ].*)?"
_DATE_LIKE = (
    rf"(?i){_YEAR_FIRST}|\d\d?[-/.] ?\d\d?[-/.] ?(\d\d|\d{{4}})(,? .*)?"
    rf"|([a-z]+,? )?(\d\d?\.?[- ]?{_MONTH}|{_MONTH} \d\d?[a-z]*),?[- ]?\d\d.*"
)


class Dates(NamedTuple):
    """Each level of a column as a time in UTC, and the format that they were read by."""

    levels: np.ndarray
    form: str

    def rows(self, column: Column) -> np.ndarray:
        """Each row's date, with the offset from UTC that its cell states."""
        levels = self.levels
        if matches(column.levels, f".*{OFFSET}.*").any():
            levels = in_stated_zones(levels, column.levels.to_pandas())
        return np.asarray(levels[column.codes])


def typed_dates(column: Column) -> pd.Series:
    """A column of timestamps, which keeps its time zone unless its clock is that of UTC."""
    dates = pd.Series(np.array(column.cells).astype("datetime64[us]"))
    if zone := column.cells.type.tz:
        zoned = dates.dt.tz_localize("UTC").dt.tz_convert(zone)
        return zoned if utc_offsets(zoned).any() else dates
    return dates


def read_dates(
    column: Column, filled: np.ndarray, date_format: str | None, usual: str | None = None
) -> Dates | None:
    """The `filled` levels as dates, or None if the column does not hold dates.

    Without a `date_format`, the `usual` one is taken if it fits every level.
    """
    if not filled.any():
        return None
    text = column.levels.to_pandas().where(filled)
    if expected := date_format or usual:
        times = _parse(text, expected)
        if not np.isnat(times)[filled].any():
            return Dates(times, expected)
    if not looks_like_dates(column, filled):
        return None
    forms = [ISO_8601]
    if not matches(column.levels, _YEAR_FIRST)[filled].any():
        forms = [date_format] if date_format else _guess_formats(text.dropna().iloc[0]) or forms
    readings = [Dates(_parse(text, form), form) for form in forms]
    best, *others = sorted(readings, key=lambda dates: np.isnat(dates.levels).sum())
    column.refuse(
        filled & np.isnat(best.levels),
        "cannot be read as a date. Pass the column's --date-format (such as '%d/%m/%y'), "
        "--missing for a gap, or --categorical to keep the text.",
    )
    fix = f"Pass --date-format {' or '.join(map(repr, forms))}."
    for other in others:
        if not np.isnat(other.levels[filled]).any():
            differs = filled & (best.levels != other.levels)
            column.refuse(differs, f"may have the day or the month first. {fix}")
    return best


def looks_like_dates(column: Column, filled: np.ndarray) -> bool:
    return column.mostly(matches(column.levels, _DATE_LIKE), filled)


def spells_coded_days(column: Column, filled: np.ndarray) -> bool:
    """Whether all the `filled` levels are `coded_days`, such as 20230131."""
    numbers = pd.to_numeric(column.levels.to_pandas()[filled], errors="coerce").to_numpy(float)
    return len(numbers) > 0 and not np.isnat(coded_days(numbers)).any()


def time_order(column: Column, date_format: str | None) -> Values:
    """Each row's date, number or rank in time, missing if it is unreadable. Nothing is refused.

    The cells are dates by the format that reads most of them, or else numbers, or else text.
    """
    if pa.types.is_timestamp(column.cells.type):
        return typed_dates(column).array
    filled = ~column.among(GAPS)
    text = column.levels.to_pandas().where(filled)
    if looks_like_dates(column, filled):
        example = text[matches(column.levels, _DATE_LIKE)].iloc[0]
        forms = [*filter(None, [date_format]), ISO_8601, *_guess_formats(example)]
        readings = (Dates(_parse(text, form), form) for form in forms)
        dates = min(readings, key=lambda dates: np.isnat(dates.levels).sum())
        if 2 * np.sum(~np.isnat(dates.levels)) >= text.count():
            return dates.rows(column)
    levels = pd.to_numeric(text, errors="coerce")
    if 2 * levels.count() < text.count():
        levels = text.rank(method="dense")
    numbers = levels.to_numpy(float)
    return np.where(np.isinf(numbers), np.nan, numbers)[column.codes]


def has_time_zone(column: Column) -> bool:
    """Whether a column of dates states its zone: in its type, or as Z or an offset in any cell."""
    if not column.is_text:
        return bool(getattr(column.cells.type, "tz", None))
    return bool(matches(column.levels, r".*:\d\d(\.\d+)? ?(Z|UTC|[+-]\d\d(:?\d\d)?)").any())


def _guess_formats(example: str) -> list[str]:
    """The formats that fit one date, with the day first and with the month first."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that one order fits
        forms = {guess_datetime_format(example, dayfirst=first) or "" for first in (True, False)}
    # "May" is both a month's name and its abbreviation.
    return sorted((forms | {form.replace("%B", "%b") for form in forms}) - {""})


def _parse(text: pd.Series, form: str) -> np.ndarray:
    try:
        dates = pd.to_datetime(text, format=form, errors="coerce", utc=True, cache=False)
    except (ValueError, re.error) as error:
        raise ValueError(f"--date-format {form!r} is not a valid format: {error}") from None
    return dates.dt.tz_localize(None).to_numpy("datetime64[us]")
