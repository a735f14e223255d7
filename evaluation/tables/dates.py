"""Dates, read only where the order of day and month is certain."""

import re
import warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from evaluation.tables.column import Column, matches

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?([T ].*)?"
_DATE_LIKE = (
    rf"(?i){_YEAR_FIRST}|\d\d?[-/.] ?\d\d?[-/.] ?(\d\d|\d{{4}})(,? .*)?"
    rf"|([a-z]+,? )?(\d\d?\.?[- ]?{_MONTH}|{_MONTH} \d\d?[a-z]*),?[- ]?\d\d.*"
    r"|\d\d?:\d\d(:[\d.]+)?( ?[ap]m)?"
)


def read_dates(column: Column, filled: np.ndarray, date_format: str | None) -> np.ndarray | None:
    """Each level as a time in UTC, or None if the column does not hold dates."""
    text = column.levels.to_pandas().where(filled)
    if date_format and not np.isnat(given := _parse(text, date_format))[filled].any():
        return given
    if not column.mostly(matches(column.levels, _DATE_LIKE), filled):
        return None
    forms = ["ISO8601"]
    if not matches(column.levels, _YEAR_FIRST)[filled].any():
        forms = [date_format] if date_format else _guess_formats(text.dropna().iloc[0]) or forms
    best, *others = sorted((_parse(text, form) for form in forms), key=lambda d: np.isnat(d).sum())
    column.refuse(
        filled & np.isnat(best),
        "cannot be read as a date. Pass the column's --date-format (such as '%d/%m/%y'), "
        "--missing for a gap, or --categorical to keep the text.",
    )
    fix = f"Pass --date-format {' or '.join(map(repr, forms))}."
    for other in (dates for dates in others if not np.isnat(dates[filled]).any()):
        column.refuse(filled & (best != other), f"may have the day or the month first. {fix}")
    return best


def _guess_formats(example: str) -> list[str]:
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
