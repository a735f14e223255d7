"""Dates that are written as whole numbers, such as 20230131 or 202301."""

from __future__ import annotations

import numpy as np
import pandas as pd

FIRST_YEAR, LAST_YEAR = 1900, 2199
FORMATS = {7: "%Y%j", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
"""By a code's number of digits."""


def coded_dates(numbers: np.ndarray) -> pd.DatetimeIndex | None:
    """The start of the period that each of (n,) numbers spells, or None unless all spell one.

    The codes are YYYYQ, YYYYMM, YYYYWW, YYYYDDD and YYYYMMDD, the last with or without a time of
    day. Six digits are weeks if any ends in more than 12. Quarters, months and weeks of a single
    year give None: they may be any of the three, and are evenly spaced as they stand.
    """
    if not len(numbers):
        return None
    n_digits = len(str(int(numbers.min())))
    if n_digits not in (5, 6, *FORMATS) or np.any(numbers != np.round(numbers)):
        return None
    year_size = 10 ** (n_digits - 4)
    if numbers.min() < FIRST_YEAR * year_size or numbers.max() >= (LAST_YEAR + 1) * year_size:
        return None

    codes, rows = np.unique(numbers.astype(np.int64), return_inverse=True)
    years, places = np.divmod(codes, year_size)
    if n_digits in FORMATS:
        dates = _parsed(codes, FORMATS[n_digits])
    elif years[0] == years[-1]:
        dates = None
    elif n_digits == 5:
        dates = _quarters(years, places)
    elif places.max() <= 12:
        dates = _parsed(codes, "%Y%m")
    else:
        dates = _weeks(years, places)
    return None if dates is None else dates[rows]


def _parsed(codes: np.ndarray, form: str) -> pd.DatetimeIndex | None:
    """The dates, if each is written back as its code. The parser alone lets a digit be left out."""
    texts = codes.astype(str)
    dates = pd.to_datetime(texts, format=form, errors="coerce")
    return dates if not dates.hasnans and np.all(dates.strftime(form) == texts) else None


def _quarters(years: np.ndarray, places: np.ndarray) -> pd.DatetimeIndex | None:
    """A year has as many parts as the largest of the `places`, so halves and terms count too."""
    if places.min() < 1 or places.max() > 4:
        return None
    months = 12 * (years - 1970) + (places - 1) * (12 // places.max())
    return pd.DatetimeIndex(months.astype("datetime64[M]").astype("datetime64[s]"))


def _weeks(years: np.ndarray, weeks: np.ndarray) -> pd.DatetimeIndex | None:
    """For sorted, distinct weeks. Calendars differ in which years have a week 0 or a week 53, so a
    year has one only if it is among the `weeks`."""
    if weeks.max() > 53 or (0 in weeks and 1 not in weeks):
        return None
    week_before = np.append(0, weeks[:-1])
    is_split_off = (weeks == 0) & (week_before >= 52)  # otherwise week 0 stands for week 52
    extra_weeks = np.cumsum(is_split_off) + np.cumsum(week_before == 53)
    elapsed = 52 * (years - years[0]) + weeks - 1 + extra_weeks
    first_monday = pd.Timestamp.fromisocalendar(int(years[0]), 1, 1)
    return pd.DatetimeIndex(first_monday + pd.to_timedelta(7 * elapsed, "D"))
