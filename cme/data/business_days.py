"""The days on which a log is closed: its weekends and holidays."""

from __future__ import annotations

import numpy as np
import pandas as pd

DAY = pd.Timedelta(days=1)
SATURDAY = 5
LONGEST_STRIDE = pd.Timedelta(days=6)  # a weekend does not disturb steps that lie further apart
LONGEST_HOLIDAY = 2  # working days in a row, as at Easter; more are rows that the log has lost
BUSY_DAY = 10  # rows; where the usual day has fewer, one may be empty by chance


def closed_days_before(dates: pd.Series) -> np.ndarray:
    """(n,): how many closed days lie between the log's first date and each of its `dates`.

    A day of the week is closed if no row falls on it, and it is a Saturday or a Sunday or comes
    round twice. A busy log with such a weekend is also closed on holidays: one or two working days
    without any row. A log that runs all week is never closed, so an empty day there is a gap.
    """
    first_day = dates.min().normalize()
    day = ((dates - first_day) // DAY).to_numpy()
    rows_by_day = np.bincount(day)
    weekday = (first_day.weekday() + np.arange(len(rows_by_day))) % 7

    is_unused = np.bincount(weekday, rows_by_day)[weekday] == 0
    is_closed = is_unused & ((weekday >= SATURDAY) | (np.bincount(weekday)[weekday] >= 2))
    if is_closed.any() and np.median(rows_by_day[day]) >= BUSY_DAY:
        is_empty = (rows_by_day == 0) & ~is_closed
        last_logged = np.cumsum(rows_by_day > 0)  # the same throughout a run of empty days
        run_length = np.bincount(last_logged, is_empty)[last_logged]
        is_closed |= is_empty & (run_length <= LONGEST_HOLIDAY)
    return np.cumsum(is_closed)[day]
