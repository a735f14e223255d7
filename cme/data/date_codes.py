"""Dates that are written as numbers, such as 20230131, 202301 or the Unix time 1675123200."""

from __future__ import annotations

import numpy as np
import pandas as pd

FIRST_YEAR, LAST_YEAR = 1900, 2199
DAY_DIGITS = (7, 8, 10, 12, 14)
"""The lengths of YYYYDDD, and of YYYYMMDD alone and with hours, minutes and seconds."""
UNIX_SECONDS = (631_152_000, 2_524_608_000)  # 1990 to 2050: few other numbers keep to this range
UNIX_UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}  # so many make a second


def unix_seconds(numbers: np.ndarray, unit: str) -> np.ndarray:
    """Unix times in one of the `UNIX_UNITS`, as seconds. A number that is none becomes NaN."""
    seconds = numbers / UNIX_UNITS[unit]
    return np.where((seconds >= UNIX_SECONDS[0]) & (seconds < UNIX_SECONDS[1]), seconds, np.nan)


def coded_dates(numbers: np.ndarray) -> pd.DatetimeIndex | None:
    """The start of the period that each of (n,) numbers spells, or None unless all spell one.

    The codes are YYYYQ, YYYYMM, YYYYWW, YYYYDDD and YYYYMMDD, the last with or without a time of
    day. Six digits are weeks if any ends in more than 12. Quarters, months and weeks of a single
    year give None: they may be any of the three, and are evenly spaced as they stand.
    """
    if not len(numbers):
        return None
    n_digits = len(str(int(numbers.min())))
    if n_digits not in (5, 6, *DAY_DIGITS) or np.any(numbers != np.round(numbers)):
        return None
    year_size = 10 ** (n_digits - 4)
    if numbers.min() < FIRST_YEAR * year_size or numbers.max() >= (LAST_YEAR + 1) * year_size:
        return None

    codes, rows = np.unique(numbers.astype(np.int64), return_inverse=True)
    years, places = np.divmod(codes, year_size)
    if n_digits in DAY_DIGITS:
        dates = pd.DatetimeIndex(coded_days(codes))
    elif years[0] == years[-1]:
        dates = None
    elif n_digits == 5:
        dates = _quarters(years, places)
    elif places.max() <= 12:
        dates = pd.to_datetime(codes.astype(str), format="%Y%m", errors="coerce")
    else:
        dates = _weeks(years, places)
    return None if dates is None or dates.hasnans else dates[rows]


def coded_days(numbers: np.ndarray) -> np.ndarray:
    """The date that each of (n,) numbers spells as YYYYDDD, or as YYYYMMDD with or without a time
    of day. It is NaT for a number that spells none."""
    dates = np.full(len(numbers), "NaT", "datetime64[s]")
    for n_digits in DAY_DIGITS:
        years = numbers / 10 ** (n_digits - 4)
        rows = (years >= FIRST_YEAR) & (years < LAST_YEAR + 1) & (numbers == np.round(numbers))
        if not rows.any():
            continue
        codes = numbers[rows].astype(np.int64)
        if n_digits == 7:
            dates[rows] = _day_of((codes // 1000 - 1970).astype("datetime64[Y]"), codes % 1000)
        else:
            dates[rows] = _stamps(codes * 10 ** (14 - n_digits))
    return dates


def _stamps(codes: np.ndarray) -> np.ndarray:
    """The times that are written as YYYYMMDDhhmmss, or NaT."""
    month, day, hour, minute, second = (codes // 100**place % 100 for place in (4, 3, 2, 1, 0))
    months = (12 * (codes // 10**10 - 1970) + month - 1).astype("datetime64[M]")
    clocks = (3600 * hour + 60 * minute + second).astype("timedelta64[s]")
    is_valid = (month >= 1) & (month <= 12) & (hour < 24) & (minute < 60) & (second < 60)
    return np.where(is_valid, _day_of(months, day) + clocks, np.datetime64("NaT", "s"))


def _day_of(periods: np.ndarray, days: np.ndarray) -> np.ndarray:
    """The day of this number, from 1, in each month or year. It is NaT if that has no such day."""
    dates = periods.astype("datetime64[D]") + (days - 1).astype("timedelta64[D]")
    return np.where(dates.astype(periods.dtype) == periods, dates, np.datetime64("NaT", "D"))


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
